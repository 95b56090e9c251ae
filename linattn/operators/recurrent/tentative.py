"""Steps whose tokens may be dropped again: those of a pass that verifies drafts.

Such tokens go to the journal and not into the state. Dropping some only shortens the sequence, and the next
step starts by applying those that are left. A GPU does all that in one launch.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from linattn import dtypes
from linattn.integers import power_of_two
from linattn.memory.slots import MOST_TENTATIVE, SlotFormat, SlotLedger
from linattn.operators.call import StepPlan, Tensors
from linattn.operators.choices import Choice, by_accepted
from linattn.operators.delta.replay import Replaying, replaying
from linattn.operators.journal import Journal
from linattn.operators.recurrent.launches import Recurrence
from linattn.operators.recurrent.slots import places, slot_rows, stored_by_name
from linattn.operators.slabs import SPAN_WORDS, Schedule, Slab, TokenSpan
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.tensor import Tensor

# By a slab's role, the word of its spans that counts the tokens to apply.
_KEPT_WORD = {"verify": 7, "catch up": 1}


def _places(ledger: SlotLedger, rows: int) -> list[tuple[int, int, int, int]]:
    """A sequence's tentative tokens are in the half of the journal that goes with its convolution's side."""
    return places(ledger, rows, [MOST_TENTATIVE * (place & 1) for place in ledger.places])


def _catching_up(format: SlotFormat, stored: dict[str, Tensor]) -> Replaying:
    return Replaying(format, stored["journal"], stored["state"], conv_state=stored["conv"])


class CatchUp(NamedTuple):
    """The bucket that applies tentative tokens. Its buffers are a store's."""

    format: SlotFormat
    slabs: tuple[Slab, ...]

    def add(self, graph: Graph, tensors: Tensors, table: Tensor, stored: Sequence[Tensor]) -> None:
        for slab in self.slabs:
            slab.add(graph, _catching_up(self.format, stored_by_name(self.format, stored)), table)


def catching_up(device: Device, ledger: SlotLedger) -> tuple[SlotLedger, CatchUp, bytes]:
    """The ledger whose states have taken all their tokens, and the bucket and the table that lead there."""
    rows = slot_rows(device, ledger.format)
    schedule = Schedule(device, rows, [slot // rows for slot in ledger.slots])
    spans = [TokenSpan(sequence, 0, lag) for sequence, lag in enumerate(ledger.lags) if lag]
    schedule.add(replaying(ledger.format), spans)
    bucket = CatchUp(ledger.format, tuple(schedule.slabs))
    return ledger._replace(bases=ledger.lengths), bucket, schedule.table(_places(ledger, rows))


class TentativeBucket(NamedTuple):
    layer: Recurrence
    slabs: tuple[Slab, ...]
    spare_slots: int  # of scratch, in which the ordinary kernels advance their copies of S

    def add(self, graph: Graph, tensors: Tensors, table: Tensor, stored: Sequence[Tensor]) -> None:
        format = self.layer.format
        named = stored_by_name(format, stored)
        journal = Journal(named["journal"], format.ring, format.entry_size)
        operands = self.layer.operands(tensors, named, from_zeros=False)
        operands["catch up"] = _catching_up(format, named)
        operands["tentative conv"] = replace(operands["conv"], journal=journal)
        if rule := operands.get("rule"):
            rule = operands["verify"] = replace(rule, front=operands["tentative conv"], journal=journal)
            spare = graph.scratch(dtypes.FLOAT32, self.spare_slots * format.sizes["state"])
            operands["tentative rule"] = replace(rule, state=spare, initial=rule.state, fresh=True)
        for slab in self.slabs:
            slab.add(graph, operands[slab.role], table)


def plan_tentative(
    layer: Recurrence, schedule: Schedule, ledger: SlotLedger, counts: Sequence[int], doubts: Sequence[int]
) -> StepPlan:
    """`doubts` has, for each sequence, how many of its last tokens the device may have rejected.

    A sequence that takes more than `MOST_TENTATIVE` tokens takes them for good, and must have caught up.
    """
    table = np.frombuffer(schedule.table(_places(ledger, layer.bank_rows)), np.int32).copy()
    lags, choices = ledger.lags, []
    for role, own_word in _KEPT_WORD.items():
        for row, sequence in schedule.rows_of(role):
            word = row * SPAN_WORDS + own_word
            table[word] = lags[sequence]
            if doubts[sequence]:
                choices.append(Choice(word, sequence, by_accepted(lags[sequence], doubts[sequence])))

    lengths = tuple(map(operator.add, ledger.lengths, counts))
    bases, sides = list(ledger.lengths), list(ledger.places)
    for sequence, count in enumerate(counts):
        if count > MOST_TENTATIVE:
            bases[sequence] = lengths[sequence]
        if count > MOST_TENTATIVE or layer.verifies_at_once:
            sides[sequence] ^= 1
    spare_slots = 0 if layer.verifies_at_once else power_of_two(max(ledger.slots) + 1)
    after = SlotLedger(ledger.format, lengths, tuple(sides), tuple(bases), ledger.peaks)
    bucket = TentativeBucket(layer, tuple(schedule.slabs), spare_slots)
    return StepPlan(bucket, table.tobytes(), after, choices=choices)
