"""Notes the calls of a pass without running them, so that they can be replayed as one program."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from linattn import dtypes
from linattn.api.arrays import Array
from linattn.api.recording import Notes
from linattn.api.replay import Recorded
from linattn.memory.pages import CacheSettings
from linattn.memory.slots import SlotSettings
from linattn.models.forward import Forward, Precision
from linattn.operators.base import OPS, Request, Spec
from linattn.operators.call import Batch, Call, CopyRequest, Exact, Tensors
from linattn.operators.copy import add_row_copies
from linattn.runtime.buffers import Buffer, Memory
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph


@dataclass(frozen=True, eq=False)
class Site:
    """A call without its sequences or its state."""

    op: str
    specs: tuple[tuple[str, Spec], ...]
    params: tuple[tuple[str, Any], ...]

    def call(self, device: Device, settings: Any = None, counts: tuple[int, ...] = (), room: int = 0) -> Call:
        """`counts` has the tokens of each sequence, and `room` is a `Request`'s."""
        offsets = np.cumsum([0, *counts]) if counts else None
        specs = {
            name: spec._replace(shape=(1, sum(counts), *spec.shape[2:]))
            if counts and len(spec.shape) > 2
            else spec
            for name, spec in self.specs
        }
        op = OPS[self.op]
        return op.check(Request(op, device, specs, dict(self.params), offsets, settings, room))


def _move_words(graph: Graph, tensors: Tensors) -> None:
    add_row_copies(graph, tensors["target"], tensors["source"], tensors["moves"], 1)


class Tracer(Forward):
    """Outputs have no memory, and become a program's scratch."""

    def __init__(self, device: Device, precision: Precision, positions: Array) -> None:
        super().__init__(precision, positions)
        self.notes, self.device = Notes(), device
        self._calls: dict[Any, tuple[Site, Call]] = {}

    def run(
        self, op: str, inputs: dict[str, Any], has_state: bool = False, **params: Any
    ) -> dict[str, Array]:
        given = {name: x for name, x in inputs.items() if x is not None}
        key = (op, tuple((name, x.spec) for name, x in given.items()), tuple(params.items()))
        if key not in self._calls:
            settings = (
                (CacheSettings() if OPS[op].state == "KVCache" else SlotSettings(0)) if has_state else None
            )
            site = Site(*key)
            self._calls[key] = site, site.call(self.device, settings)
        site, call = self._calls[key]
        outputs = {
            name: Array(self.device, Buffer(Memory.new(None, nbytes), 0, nbytes), shape, dtype)
            for name, shape, dtype, nbytes in call.outputs
        }
        noted = self.notes.recorded(call, [x.buffer for x in (*given.values(), *outputs.values())], None)
        self.notes.calls.append(Recorded(site, noted.operands, self.layer) if has_state else noted)
        return outputs

    def keep(self, buffer: Buffer) -> None:
        """Sends the last call's output to real memory."""
        call, operands, layer = self.notes.calls[-1]
        self.notes.calls[-1] = Recorded(call, (*operands[:-1], buffer), layer)

    def move(self, source: Array, moves: Array, target: Array) -> None:
        """target[j] = source[i] for each pair (i, j) in `moves` whose j is not -1."""
        arrays = {"source": source, "moves": moves, "target": target}
        specs = {name: Spec(x.shape, dtypes.INT32) for name, x in arrays.items()}
        call = Call(CopyRequest(self.device, specs), {}, Batch(Exact(_move_words)))
        self.notes.calls.append(self.notes.recorded(call, [x.buffer for x in arrays.values()], None))
