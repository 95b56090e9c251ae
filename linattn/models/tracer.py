"""Notes calls without running them, so that they can be submitted as one program, again and again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from linattn import dtypes
from linattn.api.arrays import Array
from linattn.api.capture import Capture, CapturedCall, InTemporary, Temporary
from linattn.integers import round_up
from linattn.memory.layer import LayerSettings
from linattn.memory.pages import CacheSettings
from linattn.memory.slots import SlotSettings
from linattn.models.forward import Forward, Precision
from linattn.operators.base import OPS, Signature, Spec
from linattn.operators.call import Call, CopyRequest, Exact, StepPlan, Tensors
from linattn.operators.choices import Choice, add_choices, choice_table, choice_words
from linattn.operators.copy import add_row_copies
from linattn.runtime.buffers import Buffer, Memory
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph

Choices = Mapping[str, Sequence[Choice]]  # by the name of the control whose words they count


def empty_array(device: Device, shape: tuple[int, ...], dtype: np.dtype = dtypes.INT32) -> Array:
    with device.runtime.lock:
        return Array(device, device.runtime.pool.take(Spec(shape, dtype).nbytes), shape, dtype)


class Controls:
    """The small inputs of a program, which the host writes with one copy before each run.

    `idle` has each one's values for the rows that a run does not use. They are int32 or float32.
    There is room for so many `choices`, which `Tracer.choose` makes.
    """

    def __init__(self, device: Device, choices: int = 0, **idle: np.ndarray) -> None:
        self._runtime = device.runtime
        self._parts: dict[str, slice] = {}
        size = 0
        for name, values in idle.items():
            self._parts[name] = slice(size, size + values.size)
            size += round_up(values.size, 4)
        self.first_choice = size
        self._idle = np.zeros(size + (choice_words(choices) if choices else 0), np.int32)
        self.words = empty_array(device, self._idle.shape)
        self._buffer = self.words.buffer
        self.arrays: dict[str, Array] = {}
        for name, values in idle.items():
            part = self._parts[name]
            self._idle[part] = values.ravel().view(np.int32)
            self.arrays[name] = Array(device, self._buffer.after(4 * part.start), values.shape, values.dtype)

    def write(self, choices: Choices | None = None, /, **given: Sequence[float] | np.ndarray) -> None:
        """Each input starts with these values, and is idle after them."""
        words = self._idle.copy()
        if room := words.size - self.first_choice:
            listed = [
                Choice(self._parts[name].start + word, place, values)
                for name, own in (choices or {}).items()
                for word, place, values in own
            ]
            words[self.first_choice :] = choice_table(listed, room)
        for name, values in given.items():
            words[self._parts[name]].view(self.arrays[name].dtype)[: len(values)] = values
        self._runtime.write(self._buffer, words)


@dataclass(frozen=True, eq=False)
class Site:
    """A call without its sequences or its state."""

    op: str
    specs: tuple[tuple[str, Spec], ...]
    params: tuple[tuple[str, Any], ...]

    def call(
        self,
        device: Device,
        settings: LayerSettings | None,
        counts: tuple[int, ...] = (),
        room: int = 0,
        doubts: tuple[int, ...] | None = None,
    ) -> Call:
        """The call for sequences with these `counts` of tokens. The rest is as in a `Signature`."""
        specs = dict(self.specs)
        offsets = None
        if counts:
            offsets = np.cumsum([0, *counts])
            for name, spec in self.specs:
                if len(spec.shape) > 2:  # the others are weights
                    specs[name] = spec._replace(shape=(1, sum(counts), *spec.shape[2:]))
        op = OPS[self.op]
        return op.check(Signature(op, device, specs, dict(self.params), offsets, settings, room, doubts))


def _scatter(graph: Graph, tensors: Tensors) -> None:
    add_row_copies(graph, tensors["target"], tensors["source"], tensors["moves"], 1)


class Tracer(Forward):
    """Its outputs have no memory. They become a program's scratch, unless it is told to `keep` them."""

    def __init__(self, device: Device, precision: Precision) -> None:
        super().__init__(precision)
        self.device = device
        self.sites: dict[Site, list[int]] = {}  # of the calls with a state, and the layers that each serves
        # If set, it gives the memory for a mixer's output, in place of scratch.
        self.mixer_memory: Callable[[Spec], Buffer] | None = None
        self._calls: list[tuple[Call, list[Buffer], int | None]] = []
        self._checked: dict[Hashable, tuple[Site, Call]] = {}
        self._outputs: dict[Buffer, Buffer | Temporary] = {}

    def run(
        self, op: str, inputs: Mapping[str, Array | None], state: int | None = None, **params: Any
    ) -> dict[str, Array]:
        given = {name: x for name, x in inputs.items() if x is not None}
        key = (op, tuple((name, x.spec) for name, x in given.items()), tuple(params.items()))
        if key not in self._checked:
            settings = CacheSettings() if OPS[op].state == "KVCache" else SlotSettings(0)
            site = Site(*key)
            self._checked[key] = site, site.call(self.device, None if state is None else settings)
        site, call = self._checked[key]
        outputs = {}
        for name, shape, dtype, nbytes in call.outputs:
            outputs[name] = Array(self.device, Buffer(Memory.new(None, nbytes), 0, nbytes), shape, dtype)
            self._outputs[outputs[name].buffer] = Temporary(nbytes)
        if state is not None:
            self.sites.setdefault(site, []).append(state)
        self.note(call, [*given.values(), *outputs.values()], state)
        return outputs

    def note(self, call: Call, arrays: Sequence[Array], state: int | None = None) -> None:
        """Adds a call with its inputs and then its outputs."""
        self._calls.append((call, [array.buffer for array in arrays], state))

    def scatter(self, source: Array, moves: Array, target: Array) -> None:
        """target[j] = source[i], counted in words, for each pair (i, j) in `moves` whose j is not -1."""
        arrays = {"source": source, "moves": moves, "target": target}
        specs = {name: x.spec for name, x in arrays.items()}
        self.note(Call(CopyRequest(self.device, specs), {}, StepPlan(Exact(_scatter))), list(arrays.values()))

    def choose(self, controls: Controls, accepted: Array) -> None:
        """Makes the choices that were written with the controls, by the counts of `accepted` drafts."""

        def launch(graph: Graph, tensors: Tensors) -> None:
            add_choices(graph, tensors["words"], controls.first_choice, tensors["accepted"])

        request = CopyRequest(self.device, {"accepted": accepted.spec, "words": controls.words.spec})
        self.note(Call(request, {}, StepPlan(Exact(launch))), [accepted, controls.words])

    def pick(self, matrix: Array, rows: Array) -> Array:
        """The rows of a matrix that have these numbers."""
        return self.run("embedding", {"weight": matrix, "ids": rows})["out"]

    def keep(self, output: Array, memory: Array) -> Array:
        """Sends an output to the start of some real memory, and returns it there."""
        self._outputs[output.buffer] = memory.buffer
        return Array(self.device, memory.buffer, output.shape, output.dtype)

    def _operand(self, buffer: Buffer) -> Buffer | InTemporary:
        home = self._outputs.get(buffer.whole or buffer)
        if home is None:
            return buffer
        return InTemporary(home, buffer.offset) if isinstance(home, Temporary) else home.after(buffer.offset)

    def _place_mixer_outputs(self, memory: Callable[[Spec], Buffer]) -> None:
        """Sends mixers' outputs to `memory` in turn. While one is still needed, others stay in scratch."""
        last_uses = {x.whole or x: index for index, (_, own, _) in enumerate(self._calls) for x in own}
        taken_until = -1
        for index, (call, buffers, state) in enumerate(self._calls):
            output = buffers[-1]
            if state is not None and index > taken_until and isinstance(self._outputs[output], Temporary):
                _, shape, dtype, _ = call.outputs[-1]
                self._outputs[output] = memory(Spec(shape, dtype))
                taken_until = last_uses[output]

    def capture(self) -> Capture:
        if self.mixer_memory:
            self._place_mixer_outputs(self.mixer_memory)
        calls = [
            CapturedCall(call, tuple(map(self._operand, own)), state) for call, own, state in self._calls
        ]
        return Capture(calls, self.device)
