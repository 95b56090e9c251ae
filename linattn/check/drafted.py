"""A case that goes through the steps of a model that verifies drafts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from linattn.api.arrays import Array, asarray
from linattn.api.capture import Capture, CapturedCall, Verdicts
from linattn.api.sequence_table import LayerCalls, SequenceTable
from linattn.check.case import PER_TOKEN, Arrays, Case
from linattn.memory.layer import Layer
from linattn.memory.pages import CacheSettings
from linattn.memory.slots import SlotSettings
from linattn.operators.base import OPS, Signature
from linattn.runtime.device import Device


@dataclass(frozen=True, eq=False)
class DraftedCase(Case):
    """One sequence takes a `prompt`, some `rounds`, and the rest, and must give what one call gives.

    A round is a token and drafts, given as the number that are right and the number that follow those and are
    NaN. Each is planned while only the device knows how many of the last one's were right.
    """

    prompt: int = 0
    rounds: tuple[tuple[int, int], ...] = ()

    def run(self, inputs: Arrays, device: Device) -> Arrays:
        with device.runtime.lock:
            sequence = _Sequence(self, inputs, device)
            parts = [sequence.take(0, self.prompt)]
            length, doubt, right, wrong = self.prompt, 0, 0, 0
            for own_right, own_wrong in self.rounds:
                parts.append(sequence.take(length, 1 + own_right, own_wrong, doubt, right))
                sequence.table.resolve_doubts({0: wrong})
                length += 1 + own_right
                doubt, right, wrong = own_right + own_wrong, own_right, own_wrong
            sequence.table.rewind({0: wrong})
            sequence.table.catch_up([0])
            parts.append(sequence.take(length, sequence.tokens - length))
        return {"out": np.concatenate(parts, axis=1)}


class _Sequence:
    table: SequenceTable  # from its first step on

    def __init__(self, case: Case, inputs: Arrays, device: Device) -> None:
        self._case = case
        self._inputs = inputs
        self._device = device
        is_cache = OPS[case.op].state == "KVCache"
        self._layer = Layer(CacheSettings() if is_cache else SlotSettings(history=0, verifies=True))
        self.tokens = next(x.shape[1] for name, x in inputs.items() if name in PER_TOKEN)

    def _arrays(self, start: int, count: int, wrong: int) -> dict[str, Array]:
        arrays = {}
        for name, x in self._inputs.items():
            if name in PER_TOKEN:
                spoilt = np.full((1, wrong, *x.shape[2:]), np.nan, x.dtype)
                x = np.concatenate([x[:, start : start + count], spoilt], axis=1)
            arrays[name] = asarray(x, self._device)
        return arrays

    def take(
        self, start: int, count: int, wrong: int = 0, doubt: int | None = None, accepted: int = 0
    ) -> np.ndarray:
        """The results of `count` tokens, after which come `wrong` ones. With a `doubt`, all are tentative."""
        device, op, arrays = self._device, OPS[self._case.op], self._arrays(start, count, wrong)
        specs, doubts = {name: x.spec for name, x in arrays.items()}, None if doubt is None else (doubt,)
        call: Any = op.check(
            Signature(op, device, specs, self._case.params, None, self._layer.settings, doubts=doubts)
        )
        ((_, shape, dtype, nbytes),) = call.outputs
        out = Array(device, device.runtime.pool.take(nbytes), shape, dtype)
        operands = tuple(x.buffer for x in (*arrays.values(), out))
        if not start:
            self.table = SequenceTable(device, [self._layer], [call.format])
        verdicts = doubts and Verdicts(asarray(np.array([-1, accepted], np.int32), device).buffer, [1])
        self.table.settle()
        capture = Capture([CapturedCall(call, operands, 0)], device)
        self.table.advance(capture, [0], [LayerCalls(self.table.kinds[0], call)], verdicts or None)
        return out.numpy()[:, :count]
