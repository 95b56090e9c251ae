"""A call of one of the three recurrent layers, with or without a `RecurrentState`."""

from __future__ import annotations

import functools
import operator

from linattn import dtypes
from linattn.errors import InputError, StateError
from linattn.memory.layer import Holding, Layer, Ledger
from linattn.memory.pages import Usage
from linattn.memory.slots import LayerShape, SlotHolding, SlotLedger, SlotStore, slot_format
from linattn.operators.base import Signature, Spec
from linattn.operators.call import Call, StepPlan
from linattn.operators.conv.launches import Conv
from linattn.operators.delta.rule import Rule
from linattn.operators.recurrent.launches import Recurrence, RecurrentBucket
from linattn.operators.recurrent.slots import places, replay_table
from linattn.operators.recurrent.tentative import plan_tentative
from linattn.operators.slabs import Schedule
from linattn.recent import Recent


class RecurrentCall(Call):
    """`conv` alone is `short_conv`. With a rule it is the front of that, and `x` names its input."""

    def __init__(
        self, signature: Signature, x: str, out: Spec, offsets: tuple[int, ...], conv: Conv, rule: Rule | None
    ) -> None:
        device, settings, count = signature.device, signature.settings, len(offsets) - 1
        convolves = rule is None or rule.convolves
        shape = LayerShape(
            *((conv.channels, conv.width) if convolves else (0, 1)),
            *((rule.key_heads, rule.heads, rule.K, rule.V) if rule else (0, 0, 0, 0)),
        )
        history, verifies = settings or (0, False)
        self.format = slot_format(shape, history, rule.gates if rule else 0, verifies)
        self._doubts = signature.doubts if verifies else None
        form = (x, conv, rule, signature.params.get("mode", "auto"), self.format, settings is not None)
        self._layer: Recurrence = device.choices.fetch(form, lambda: Recurrence(device, *form))
        self._offsets, self._room = offsets, signature.room
        self._counts = tuple(map(operator.sub, offsets[1:], offsets))
        self._flips = tuple(int(count > 0) for count in self._counts)
        self._seeds = sorted({"conv_state", "initial_state"} & signature.specs.keys())
        self._schedules: Recent[Schedule] = Recent(8)
        self._plans: Recent[tuple[RecurrentBucket, bytes, tuple[int, ...]]] = Recent(4)
        if settings is not None:
            super().__init__(signature, {"out": out})
            return
        outputs = {"out": out}
        if convolves:
            outputs["conv_state"] = Spec((count, *shape.conv), dtypes.FLOAT32)
        if rule:
            outputs["final_state"] = Spec((count, *shape.matrices), dtypes.FLOAT32)
        schedule, rows = self._schedule(tuple(range(0, 2 * count, 2))), self._layer.bank_rows
        table = schedule.table([(row % rows, 0, row % rows, row % rows) for row in range(count)])
        super().__init__(
            signature, outputs, StepPlan(RecurrentBucket(self._layer, tuple(schedule.slabs)), table)
        )

    def _schedule(self, own: tuple[int, ...]) -> Schedule:
        """The slabs for sequences in these places."""
        rows, first = self._layer.bank_rows, own[0]
        banks = tuple([(place >> 1) // rows for place in own]) if max(own) >> 1 >= rows else ()
        side = first if first < 2 and own == tuple(range(first, 2 * len(own), 2)) else -1
        is_tentative = self._doubts is not None
        return self._schedules.fetch(
            (banks, side), lambda: self._layer.schedule(self._offsets, banks, side, self._room, is_tentative)
        )

    def open(self, layer: Layer) -> SlotHolding:
        count, waiting = len(self._counts), len(layer.held.ledger.lengths)
        if waiting and waiting != count:
            raise StateError(f"state has sequences={waiting}; the call has sequences={count}")
        return Holding(SlotStore(self.device, self.format, count), self._fresh)

    @functools.cached_property
    def _fresh(self) -> SlotLedger:
        return SlotLedger.empty(self.format, len(self._counts))._replace(is_fresh=True)

    def plan(self, ledger: Ledger, usage: Usage | None, grows_ahead: bool = True) -> StepPlan:
        assert isinstance(ledger, SlotLedger)
        format, before, own, bases, peaks, is_fresh = ledger
        if self._seeds and not is_fresh:
            raise InputError(f"{self._seeds[0]} is given together with a state in use, which holds its own")
        if format is not self.format or len(before) != len(self._counts):
            ledger.check(self.format, len(self._counts))
        if self._doubts is not None:
            assert not is_fresh
            return plan_tentative(self._layer, self._schedule(own), ledger, self._counts, self._doubts)
        lengths = tuple(map(operator.add, before, self._counts))
        if format.verifies:
            assert bases == before
            bases = lengths
        # Without a history the table does not depend on the lengths, so a decode finds it here.
        known = None if format.history else self._plans.get(own)
        if known is None:
            schedule = self._schedule(own)
            bucket = RecurrentBucket(self._layer, tuple(schedule.slabs))
            table = schedule.table(places(ledger, self._layer.bank_rows, before))
            known = bucket, table, tuple(map(operator.xor, own, self._flips))
            if not format.history:
                self._plans.put(own, known)
        bucket, table, after = known
        if format.history:
            bases, replays = ledger.checkpoints(lengths)
            if replays and format.shape.value_heads:
                slabs, words = replay_table(self.device, ledger, replays)
                bucket, table = bucket._replace(replays=slabs, replays_at=len(table) // 4), table + words
        if is_fresh:
            # Without a history or a seed, kernels that see every sequence can start from zeros themselves.
            from_zeros = all(self._counts) and not format.history and "initial_state" not in self._seeds
            bucket = bucket._replace(cleared=len(lengths), from_zeros=from_zeros)
        return StepPlan(bucket, table, SlotLedger(format, lengths, after, bases, peaks))
