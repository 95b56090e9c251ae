"""Runs a network on a device. A pass is traced once for each number of rows, and is then one submission."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.api.arrays import Array
from linattn.api.recording import Notes, refuse
from linattn.api.replay import Recorded, Replay
from linattn.integers import bucket_size, round_up
from linattn.memory.layer import Layer
from linattn.memory.pages import CacheSettings
from linattn.memory.slots import SlotSettings
from linattn.models.forward import Forward, Precision
from linattn.models.network import Network
from linattn.operators.base import OPS, Request, Spec
from linattn.operators.call import Call
from linattn.operators.sample.reference import seeds_of
from linattn.recent import Recent
from linattn.runtime.buffers import Buffer, Memory
from linattn.runtime.device import Device

_TRACES = 24
_GPU_ROWS, _CPU_ROWS = 2048, 384  # of a pass, which bounds the scratch
_LOGITS_BYTES = 2**26


@dataclass(frozen=True, eq=False)
class _Site:
    """A call without its number of tokens or its state."""

    op: str
    specs: tuple[tuple[str, Spec], ...]
    params: tuple[tuple[str, Any], ...]

    def call(self, device: Device, settings: Any = None, batch: tuple[int, ...] = ()) -> Call:
        """`batch` is the number of sequences, and the tokens of each."""
        specs = {
            name: spec._replace(shape=(*batch, *spec.shape[2:])) if batch and len(spec.shape) > 2 else spec
            for name, spec in self.specs
        }
        return OPS[self.op].check(Request(OPS[self.op], device, specs, dict(self.params), None, settings))


class _Tracer(Forward):
    """Notes calls and runs none. Their outputs have no memory, and become a program's scratch."""

    def __init__(self, device: Device, precision: Precision, positions: Array) -> None:
        super().__init__(precision, positions)
        self.notes, self._device = Notes(), device
        self._calls: dict[Any, tuple[_Site, Call]] = {}

    def run(
        self, op: str, inputs: dict[str, Any], has_state: bool = False, **params: Any
    ) -> dict[str, Array]:
        given = {name: x for name, x in inputs.items() if x is not None}
        key = (op, tuple((name, x.spec) for name, x in given.items()), tuple(params.items()))
        if key not in self._calls:
            settings = (
                (CacheSettings() if OPS[op].state == "KVCache" else SlotSettings(0)) if has_state else None
            )
            site = _Site(*key)
            self._calls[key] = site, site.call(self._device, settings)
        site, call = self._calls[key]
        outputs = {
            name: Array(self._device, Buffer(Memory.new(None, nbytes), 0, nbytes), shape, dtype)
            for name, shape, dtype, nbytes in call.outputs
        }
        noted = self.notes.recorded(call, [x.buffer for x in (*given.values(), *outputs.values())], None)
        self.notes.calls.append(Recorded(site, noted.operands, self.layer) if has_state else noted)
        return outputs

    def keep(self, buffer: Buffer) -> None:
        """Sends the last call's output to real memory."""
        call, operands, layer = self.notes.calls[-1]
        self.notes.calls[-1] = Recorded(call, (*operands[:-1], buffer), layer)


class Draw(NamedTuple):
    """How to sample each sequence's token, as the inputs of the op `sample`. `seen` is for one sequence."""

    settings: np.ndarray
    seed: int
    number: int
    seen: np.ndarray | None


class Pending:
    """Each sequence's token, which the device is still working out. The next pass can take it from there."""

    def __init__(self, read: Callable[[], np.ndarray]) -> None:
        self._read = read

    @functools.cached_property
    def tokens(self) -> list[int]:
        return self._read().view(np.int32).tolist()


class Decoder:
    def __init__(self, network: Network, device: Device, precision: Precision) -> None:
        self.network, self.device, self.precision = network, device, precision
        self._most_rows = _GPU_ROWS if device.kind == "gpu" else _CPU_ROWS
        self._logit_rows = max(1, min(self._most_rows, _LOGITS_BYTES // (4 * network.vocabulary)))
        self._ids = self._array(self._most_rows)  # drawn tokens take the place of the first
        self._drawn: Callable[[], Pending | None] = lambda: None  # the one that is there now
        self._marked: np.ndarray | None = None  # what `_seen` holds
        self._traces: Recent[tuple[Replay, Array]] = Recent(_TRACES)
        self._calls: Recent[Call] = Recent(256)

    def _array(self, size: int, dtype: np.dtype = dtypes.INT32) -> Array:
        with self.device.runtime.lock:
            return Array(self.device, self.device.runtime.pool.take(size * dtype.itemsize), (size,), dtype)

    @functools.cached_property
    def _logits(self) -> Array:
        return self._array(self._logit_rows * self.network.vocabulary, dtypes.FLOAT32)

    @functools.cached_property
    def _seen(self) -> Array:
        return self._array(self.network.vocabulary, dtypes.INT8)

    def _trace(self, rows: int, drawn: int, ending: str) -> tuple[Replay, Array]:
        """The pass and its controls: positions, then the indices, seeds and settings of `drawn` rows."""
        ends = np.cumsum([0, *(round_up(size, 4) for size in (rows, drawn, 3 * drawn, 6 * drawn))]).tolist()
        controls, network = self._array(ends[-1]), self.network
        positions, picked, seeds, settings = (controls[start:] for start in ends[:-1])
        f = _Tracer(self.device, self.precision, positions[:rows])

        def trace() -> None:
            x = network.hidden(f, self._ids[:rows])
            if ending == "logits":
                network.logits(f, x)
                f.keep(self._logits.buffer)
            elif drawn:
                last = x if rows == drawn else f("embedding", {"weight": x, "ids": picked[:drawn]})
                inputs = {"logits": network.logits(f, last), "seeds": seeds[: 3 * drawn].reshape(drawn, 3)}
                inputs["settings"] = Array(self.device, settings.buffer, (drawn, 6), dtypes.FLOAT32)
                f("sample", inputs | ({"seen": self._seen.reshape(1, -1)} if ending == "penalised" else {}))
                f.keep(self._ids.buffer)

        trace()  # every traced array is dropped with its frame
        return Replay(f.notes.calls, self.device), controls

    def _rows(self, count: int) -> int:
        """Passes of similar sizes share a trace, whose further rows no mixer reads."""
        if count <= 8:
            return count
        return bucket_size(count) if self.device.kind == "gpu" else round_up(count, 8)

    def _pass(
        self, layers: list[Layer], tokens: Sequence[int] | Pending, ending: str, draw: Draw | None = None
    ) -> None:
        """A state of several sequences takes one token for each. Hold the runtime's lock."""
        refuse("a model takes its own steps, which cannot be recorded: call it outside record()")
        runtime, pasts = self.device.runtime, layers[0].held.ledger.lengths or (0,)
        count = len(pasts) if isinstance(tokens, Pending) else len(tokens)
        batch, rows = (len(pasts), count // len(pasts)), self._rows(count)
        rows = min(rows, self._logit_rows) if ending == "logits" else rows
        drawn = 0 if draw is None else rows if len(pasts) > 1 else 1
        replay, controls = self._traces.fetch((rows, drawn, ending), lambda: self._trace(rows, drawn, ending))
        is_there, self._drawn = tokens is self._drawn(), lambda: None
        if not is_there:
            ids = np.zeros(rows, np.int32)
            ids[:count] = tokens.tokens if isinstance(tokens, Pending) else tokens
            runtime.write(self._ids.buffer, ids)
        parts = [np.add.outer(pasts, np.arange(batch[1])).ravel()]
        if draw:
            seeds = seeds_of(draw.seed, range(draw.number * drawn, (draw.number + 1) * drawn))
            parts += [np.array([count - 1]), seeds.ravel(), np.tile(draw.settings.view(np.int32), drawn)]
        words, start = np.zeros(controls.shape, np.int32), 0
        for part, size in zip(parts, (rows, drawn, 3 * drawn, 6 * drawn), strict=False):
            words[start : start + part.size], start = part, start + round_up(size, 4)
        runtime.write(controls.buffer, words)

        def call_at(site: _Site, layer: Layer) -> Call:
            key = (site, layer.settings, batch)
            return self._calls.fetch(key, lambda: site.call(self.device, layer.settings, batch))

        replay.take(layers=layers, resolve=(batch, call_at))

    def _mark(self, seen: np.ndarray) -> None:
        """Brings the device's copy up to date."""
        marked, self._marked = self._marked, None
        changed = np.arange(seen.size) if marked is None else np.flatnonzero(seen != marked)
        if changed.size:
            self.device.runtime.write(self._seen.buffer, seen[changed[0] : changed[-1] + 1], int(changed[0]))
        self._marked = seen.copy()

    def feed(self, layers: list[Layer], tokens: Sequence[int]) -> None:
        """Advances the states by some tokens."""
        for first in range(0, len(tokens), self._most_rows):
            with self.device.runtime.lock:
                self._pass(layers, tokens[first : first + self._most_rows], "none")

    def draw(self, layers: list[Layer], tokens: Sequence[int] | Pending, draw: Draw) -> Pending:
        """Advances the states, and draws the token that follows in each sequence. It does not wait."""
        runtime = self.device.runtime
        if not isinstance(tokens, Pending):
            early = (len(tokens) - 1) // self._most_rows * self._most_rows
            self.feed(layers, tokens[:early])
            tokens = tokens[early:]
        with runtime.lock:
            if draw.seen is not None:
                self._mark(draw.seen)
            self._pass(layers, tokens, "drawn" if draw.seen is None else "penalised", draw)
            pending = Pending(runtime.read_later(self._ids.buffer, 4 * len(layers[0].held.ledger.lengths)))
            self._drawn = weakref.ref(pending)
        return pending

    def logits(self, layers: list[Layer], tokens: Sequence[int]) -> np.ndarray:
        logits = np.empty((len(tokens), self.network.vocabulary), np.float32)
        for first in range(0, len(tokens), self._logit_rows):
            own = slice(first, first + self._logit_rows)
            with self.device.runtime.lock:
                self._pass(layers, tokens[own], "logits")
                self.device.runtime.read_into(self._logits.buffer, logits[own].reshape(-1).view(np.uint8))
        return logits
