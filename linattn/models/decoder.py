"""Runs a network on a device. A pass is traced once for each number of rows, and is then one submission."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.api.arrays import Array
from linattn.api.recording import refuse
from linattn.api.replay import Replay
from linattn.integers import bucket_size, power_of_two, round_up
from linattn.memory.layer import Layer
from linattn.models.forward import Precision
from linattn.models.network import Network
from linattn.models.tracer import Site, Tracer
from linattn.operators.call import Call
from linattn.recent import Recent
from linattn.runtime.device import Device

MOST_DRAWS = 256  # in a pass
_TRACES = 64
_GPU_ROWS, _CPU_ROWS = 2048, 384  # of a pass, which bounds the scratch
_LOGITS_BYTES = 2**26
_GREEDY = np.array([0, 0, 1, 0, 0, 1], np.float32)


class Draw(NamedTuple):
    """How to sample a token, as the inputs of the op `sample`."""

    settings: np.ndarray
    seed: int
    number: int
    seen: np.ndarray | None = None


class Pending:
    """The tokens that a pass draws, which the device may still be working out."""

    def __init__(self, read: Callable[[], np.ndarray]) -> None:
        self._read = read

    @functools.cached_property
    def tokens(self) -> list[int]:
        return self._read().view(np.int32).tolist()


class Drawn(NamedTuple):
    """One of those. The next pass can take it where it is, so the device need not wait for the host."""

    pending: Pending
    place: int

    def read(self) -> int:
        """Waits for it. It is -1 if its logits were not finite."""
        return self.pending.tokens[self.place]


class Part(NamedTuple):
    """A sequence's tokens in a pass, and a draw for each of the last few."""

    tokens: Sequence[int] | Drawn
    draws: Sequence[Draw] = ()

    @property
    def size(self) -> int:
        return 1 if isinstance(self.tokens, Drawn) else len(self.tokens)


class _Trace:
    """A pass of `rows` tokens, with `drawn` draws. `ending` is "logits", "drawn" or "penalised"."""

    def __init__(self, decoder: Decoder, rows: int, drawn: int, ending: str) -> None:
        network, self._runtime = decoder.network, decoder.device.runtime
        # The host writes these together before each pass.
        sizes = {"ids": rows, "moves": 2 * min(rows, MOST_DRAWS), "positions": rows, "picked": drawn}
        sizes |= {"seeds": 3 * drawn, "settings": 6 * drawn}
        ends = np.cumsum([0, *(round_up(size, 4) for size in sizes.values())]).tolist()
        self._parts = {name: slice(at, at + sizes[name]) for name, at in zip(sizes, ends, strict=False)}
        self._controls, self._idle = decoder.array(ends[-1]), np.zeros(ends[-1], np.int32)
        self._idle[self._parts["moves"]][1::2] = -1
        self._idle[self._parts["settings"]] = np.tile(_GREEDY.view(np.int32), drawn)
        self._seen = decoder.array(drawn * network.vocabulary, dtypes.INT8) if ending == "penalised" else None
        self._marked: dict[int, np.ndarray] = {}  # what its rows hold
        given = {name: self._controls[part] for name, part in self._parts.items()}
        f = decoder.tracer(given["positions"])
        f.move(decoder.drawn, given["moves"], given["ids"])
        x = network.hidden(f, given["ids"])
        if ending == "logits":
            network.logits(f, x)
            f.keep(decoder.kept_logits.buffer)
        elif drawn:
            last = x if rows == drawn else f("embedding", {"weight": x, "ids": given["picked"]})
            inputs: dict[str, Any] = {"logits": network.logits(f, last)}
            inputs["seeds"] = given["seeds"].reshape(drawn, 3)
            inputs["settings"] = Array(f.device, given["settings"].buffer, (drawn, 6), dtypes.FLOAT32)
            f("sample", inputs | {"seen": None if self._seen is None else self._seen.reshape(drawn, -1)})
            f.keep(decoder.drawn.buffer)
        f.notes.drop_outputs()  # they have no memory, and the frame of a held signal can keep one alive
        self.replay = Replay(f.notes.calls, decoder.device)

    def write(self, draws: dict[int, Draw], **controls: Sequence[int]) -> None:
        """`draws` are by their place among the drawn tokens."""
        words = self._idle.copy()
        for name, values in controls.items():
            words[self._parts[name]][: len(values)] = values
        seeds, settings = words[self._parts["seeds"]].view(np.uint32), words[self._parts["settings"]]
        for place, (own, seed, number, seen) in draws.items():
            seeds[3 * place : 3 * place + 3] = seed & 0xFFFFFFFF, seed >> 32, number
            settings[6 * place : 6 * place + 6] = own.view(np.int32)
            if seen is not None:
                self._mark(place, seen)
        self._runtime.write(self._controls.buffer, words)

    def _mark(self, row: int, seen: np.ndarray) -> None:
        """Brings the device's copy up to date."""
        assert self._seen is not None
        marked = self._marked.pop(row, None)
        changed = np.array([0, seen.size - 1]) if marked is None else np.flatnonzero(seen != marked)
        if changed.size:
            first = int(changed[0])
            self._runtime.write(self._seen.buffer, seen[first : changed[-1] + 1], row * seen.size + first)
        self._marked[row] = seen.copy()


class Decoder:
    def __init__(self, network: Network, device: Device, precision: Precision) -> None:
        self.network, self.device, self.precision = network, device, precision
        self.most_rows = _GPU_ROWS if device.kind == "gpu" else _CPU_ROWS
        self._logit_rows = max(1, min(self.most_rows, _LOGITS_BYTES // (4 * network.vocabulary)))
        self.drawn = self.array(MOST_DRAWS)
        self._pending: Callable[[], Pending | None] = lambda: None  # the tokens that are there now
        self._traces: Recent[_Trace] = Recent(_TRACES)
        self._calls: Recent[Call] = Recent(256)

    def array(self, size: int, dtype: np.dtype = dtypes.INT32) -> Array:
        with self.device.runtime.lock:
            return Array(self.device, self.device.runtime.pool.take(size * dtype.itemsize), (size,), dtype)

    @functools.cached_property
    def kept_logits(self) -> Array:
        return self.array(self._logit_rows * self.network.vocabulary, dtypes.FLOAT32)

    def tracer(self, positions: Array) -> Tracer:
        return Tracer(self.device, self.precision, positions)

    def _trace(self, *key: Any) -> _Trace:
        return self._traces.fetch(key, lambda: _Trace(self, *key))

    def formats(self, layers: Sequence[Layer]) -> list[Any]:
        """What each layer's store will hold: a `SlotFormat` or a `PageFormat`."""
        with self.device.runtime.lock:
            sites = [each.call for each in self._trace(1, 1, "drawn").replay.calls if each.layer is not None]
            pairs = zip(sites, layers, strict=True)
            return [self._call((1,), 0, site, layer).format for site, layer in pairs]

    def _call(self, counts: tuple[int, ...], room: int, site: Site, layer: Layer) -> Any:
        key = (site, layer.settings, counts, room)
        return self._calls.fetch(key, lambda: site.call(self.device, layer.settings, counts, room))

    def _rows(self, count: int, sequences: int) -> int:
        """Passes of similar sizes share a trace, whose further rows no mixer reads."""
        if count <= 8:
            return count
        if self.device.kind != "gpu":
            return round_up(count, 8)
        return max(bucket_size(count), round_up(count, 128) if count > 64 and 1 < sequences < count else 0)

    def advance(self, layers: list[Layer], parts: Sequence[Part], ending: str = "drawn") -> list[int]:
        """Submits one pass, and returns each draw's place in `drawn`. Hold the runtime's lock."""
        refuse("a model takes its own steps, which cannot be recorded: call it outside record()")
        pasts, there = layers[0].held.ledger.lengths or (0,), self._pending()
        ids, moves, positions, draws = list[int](), list[int](), list[int](), dict[int, Draw]()
        for past, (tokens, own) in zip(pasts, parts, strict=True):
            if isinstance(tokens, Drawn) and tokens.pending is there:
                moves += (tokens.place, len(ids))
                tokens = [0]
            ids += [tokens.read()] if isinstance(tokens, Drawn) else tokens
            positions += range(past, past + len(ids) - len(positions))
            draws.update(enumerate(own, len(ids) - len(own)))
        rows = self._rows(len(ids), len(parts))
        rows = min(rows, self._logit_rows) if ending == "logits" else rows
        drawn = min(rows, power_of_two(len(draws))) if draws else 0
        ending = "penalised" if any(draw.seen is not None for draw in draws.values()) else ending
        trace, picked = self._trace(rows, drawn, ending), [] if drawn == rows else list(draws)
        draws = dict(enumerate(draws.values())) if picked else draws
        trace.write(draws, ids=ids, moves=moves, positions=positions, picked=picked)
        if draws:
            self._pending = lambda: None
        counts = tuple([part.size for part in parts])
        resolve = functools.partial(self._call, counts, rows if rows > 1 else 0)
        trace.replay.take(layers=layers, resolve=(counts, resolve))
        return list(draws)

    def run(self, layers: list[Layer], parts: Sequence[Part]) -> list[list[Drawn]]:
        """Advances each of the state's sequences by its part, and gives its draws. It does not wait."""
        runtime = self.device.runtime
        with runtime.lock:
            places = iter(self.advance(layers, parts))
            if not any(part.draws for part in parts):
                return [[] for _ in parts]
            pending = Pending(runtime.read_later(self.drawn.buffer, 4 * MOST_DRAWS))
            self._pending = weakref.ref(pending)
        return [[Drawn(pending, next(places)) for _ in part.draws] for part in parts]

    def feed(self, layers: list[Layer], tokens: Sequence[int]) -> None:
        """Advances a state of one sequence."""
        for first in range(0, len(tokens), self.most_rows):
            self.run(layers, [Part(tokens[first : first + self.most_rows])])

    def logits(self, layers: list[Layer], tokens: Sequence[int]) -> np.ndarray:
        logits = np.empty((len(tokens), self.network.vocabulary), np.float32)
        for first in range(0, len(tokens), self._logit_rows):
            own = slice(first, first + self._logit_rows)
            with self.device.runtime.lock:
                self.advance(layers, [Part(tokens[own])], "logits")
                self.device.runtime.read_into(self.kept_logits.buffer, logits[own].reshape(-1).view(np.uint8))
        return logits
