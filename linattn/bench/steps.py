"""Times whole steps of an engine: all the mixers of Qwen3.5-9B, called from Python and waited for."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import linattn
from linattn import dtypes
from linattn.accuracy import relative_error
from linattn.bench import noise
from linattn.bench.catalogue import GPU, Sizes
from linattn.bench.timing import device_seconds, stopwatch, upload
from linattn.bench.workloads import Attention, DeltaLayer, reference
from linattn.errors import Error
from linattn.runtime.device import Device

_DRAFTS = 5


class Scale(NamedTuple):
    layers: int  # every fourth is attention
    context: int
    sequences: int
    steps: int  # timed ones, after as many to warm up


def scale_for(sizes: Sizes) -> Scale:
    return Scale(32, 1000, 32, 128) if sizes == GPU else Scale(4, sizes.short, 4, 4)


class Mixers:
    """The layers and their state. Every call takes the first tokens of one set of device arrays."""

    def __init__(self, device: Device, scale: Scale, lengths: Sequence[int], history: int = 0) -> None:
        self.device, most = device, max(2 * scale.context, scale.sequences + 64)
        self._delta = DeltaLayer(dtypes.FLOAT16, most)
        self._attention = Attention(dtypes.FLOAT16, most, q_heads=16, kv_heads=4, head=256)
        self._host = {kind: kind.inputs() for kind in (self._delta, self._attention)}
        self._resident = {kind: upload(inputs, device) for kind, inputs in self._host.items()}
        kinds = [self._attention if index % 4 == 3 else self._delta for index in range(scale.layers)]
        states = [
            linattn.KVCache() if x is self._attention else linattn.RecurrentState(history) for x in kinds
        ]
        self.state = linattn.ModelState(dict(enumerate(states)))
        self._layers = [(x.op, x.params, state) for x, state in zip(kinds, states, strict=True)]
        self.tokens: list[list[int]] = [[] for _ in lengths]  # of each sequence, as rows of the arrays
        self._outputs: dict[str, Any] = {}  # of the last layer of each kind
        for sequence, length in enumerate(lengths):
            counts = [length * (other == sequence) for other in range(len(lengths))]
            self.forward(self.inputs(counts))
            self.note(counts)

    def inputs(self, counts: Sequence[int]) -> dict[str, dict[str, Any]]:
        """By op, for sequences that get these numbers of tokens."""
        is_packed, total = len(set(counts)) > 1, sum(counts)
        shape = (1, total) if is_packed else (len(counts), counts[0])
        offsets = {"cu_seqlens": np.cumsum([0, *counts], dtype=np.int32)} if is_packed else {}

        def first(x: Any) -> Any:
            return x[0, :total].reshape(*shape, *x.shape[2:]) if len(x.shape) > 2 else x

        return {
            kind.op: {name: first(x) for name, x in arrays.items()} | offsets
            for kind, arrays in self._resident.items()
        }

    def forward(self, inputs: dict[str, dict[str, Any]]) -> None:
        for op, params, state in self._layers:
            self._outputs[op] = linattn.run(op, inputs[op], self.device, state=state, **params)["out"]

    def note(self, counts: Sequence[int]) -> None:
        """Notes the tokens of a `forward`."""
        for tokens, ends in zip(self.tokens, itertools.pairwise(np.cumsum([0, *counts])), strict=True):
            tokens += range(*ends)

    def error(self) -> float:
        """Of the last sequence's last output, against the float64 reference over all its tokens."""
        delta, attention = (
            {name: x[:, self.tokens[-1]] if x.ndim > 2 else x for name, x in self._host[kind].items()}
            for kind in (self._delta, self._attention)
        )
        sizes = {"num_k_heads": 1, "head_k_dim": self._delta.head}
        expected = {
            self._delta.op: reference(self._delta.op, self._delta.last_key_head(delta), **sizes),
            self._attention.op: reference(self._attention.op, attention | {"q": attention["q"][:, -1:]}),
        }
        return max(
            relative_error(self._outputs[op].numpy()[-1, -1, -exact["out"].shape[2] :], exact["out"][0, -1])
            for op, exact in expected.items()
        )


# A step makes its mixers, and then yields for ever what is to be timed next. Its own work is not timed.
Actions = Iterator[Callable[[], Any]]
Step = Callable[[Device, Scale], tuple[Mixers, Actions]]


def _mixed_lengths(scale: Scale) -> list[int]:
    return (
        np.random.default_rng(0)
        .integers(scale.context // 2, scale.context * 3 // 2, scale.sequences)
        .tolist()
    )


def _verify(device: Device, scale: Scale) -> tuple[Mixers, Actions]:
    mixers = Mixers(device, scale, [scale.context], history=16)
    drafts = mixers.inputs([_DRAFTS])

    def step(rejected: int) -> None:
        mixers.forward(drafts)
        mixers.state.rewind(rejected)

    def actions() -> Actions:
        rng = np.random.default_rng(0)
        while True:
            rejected = int(rng.integers(4))
            mixers.note([_DRAFTS - rejected])
            yield functools.partial(step, rejected)

    return mixers, actions()


def _mixed(device: Device, scale: Scale) -> tuple[Mixers, Actions]:
    mixers = Mixers(device, scale, _mixed_lengths(scale))

    def actions() -> Actions:
        for step in itertools.count():
            counts = [1] * scale.sequences
            counts[step % scale.sequences] = 64
            inputs = mixers.inputs(counts)
            mixers.note(counts)
            yield functools.partial(mixers.forward, inputs)

    return mixers, actions()


def _reorder(device: Device, scale: Scale) -> tuple[Mixers, Actions]:
    mixers = Mixers(device, scale, _mixed_lengths(scale))

    def actions() -> Actions:
        rng = np.random.default_rng(0)
        while True:
            order = rng.permutation(scale.sequences).tolist()
            mixers.tokens = [mixers.tokens[index] for index in order]
            yield functools.partial(mixers.state.select, order)

    return mixers, actions()


def _prompt(device: Device, scale: Scale) -> tuple[Mixers, Actions]:
    mixers = Mixers(device, scale, [])

    def step(inputs: Any) -> None:
        mixers.state.reset()
        mixers.forward(inputs)

    def actions() -> Actions:
        lengths = scale.context // 2 - scale.steps + np.random.default_rng(0).permutation(2 * scale.steps)
        for length in itertools.cycle(lengths.tolist()):
            mixers.tokens = [list(range(length))]
            yield functools.partial(step, mixers.inputs([length]))

    return mixers, actions()


def _replayed(is_batch: bool, device: Device, scale: Scale) -> tuple[Mixers, Actions]:
    mixers = Mixers(device, scale, _mixed_lengths(scale) if is_batch else [scale.context])
    counts = [1] * len(mixers.tokens)
    with linattn.record() as recording:
        mixers.forward(mixers.inputs(counts))
    mixers.note(counts)

    def actions() -> Actions:
        while True:
            mixers.note(counts)
            yield recording.replay

    return mixers, actions()


STEPS: dict[str, tuple[str, Step]] = {
    "verify": (f"Verify {_DRAFTS} drafts, then rewind 0 to 3 (history=16)", _verify),
    "mixed": ("{others} decodes and a 64-token prefill, packed differently each step", _mixed),
    "reorder": ("Reorder {sequences} sequences", _reorder),
    "prompt": ("reset, then a prompt of about {prompt} tokens, a new length each time", _prompt),
    "replay-one": ("Decode of one sequence, replayed", functools.partial(_replayed, False)),
    "replay-batch": (
        "Decode of {sequences} sequences of mixed lengths, replayed",
        functools.partial(_replayed, True),
    ),
}


def describe(name: str, scale: Scale) -> str:
    return STEPS[name][0].format(
        others=scale.sequences - 1, sequences=scale.sequences, prompt=scale.context // 2
    )


def _quarters(samples: Sequence[float], average: Callable[[Any], float]) -> list[float]:
    """Steps differ in their work, so only stretches of them can be compared."""
    return [average(part) for part in np.array_split(samples, 4) if part.size]


def measure(name: str, device: Device, scale: Scale) -> dict[str, Any]:
    """A step's mean wall time and device time, taken in turns. A wrong result has a `failure` instead."""
    result: dict[str, Any] = {"step": name, "device": device.spec, "work": describe(name, scale), "ok": False}
    try:
        mixers, actions = STEPS[name][1](device, scale)
        walls, on_device = [], []
        for index, action in enumerate(itertools.islice(actions, 2 * scale.steps + scale.steps // 4)):
            if index % 9 == 8:
                on_device.append(device_seconds(device, action))
            else:
                walls.append(stopwatch(action) + stopwatch(device.synchronize))
        mixers.forward(mixers.inputs([1] * len(mixers.tokens)))
        mixers.note([1] * len(mixers.tokens))
        error = mixers.error()
    except Error as failure:
        return result | {"failure": str(failure)}
    result["error"] = error if math.isfinite(error) else None
    if not error <= dtypes.TOLERANCES[dtypes.FLOAT16]:
        return result | {"failure": f"wrong result: the error is {error:.1e}; run linattn-check"}
    walls, on_device = walls[len(walls) // 2 :], on_device[len(on_device) // 2 :]
    figures: dict[str, tuple[list[float], Callable[[Any], float]]] = {
        "mean_ms": (walls, statistics.fmean),
        "median_ms": (walls, statistics.median),
        "device_ms": (on_device, statistics.fmean),
    }
    doubts = noise.of_samples({key.replace("_", " "): _quarters(*each) for key, each in figures.items()})
    times = {key: 1e3 * average(samples) for key, (samples, average) in figures.items()}
    return result | {"ok": True} | times | {"noise": doubts}
