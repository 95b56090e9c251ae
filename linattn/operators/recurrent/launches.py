"""The launches of a recurrent layer: which sequences and tokens go to which kernels, and with what."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from linattn.memory.slots import MOST_TENTATIVE, SlotFormat
from linattn.operators.call import OUTPUT, Tensors
from linattn.operators.conv.launches import Conv, convolving, state_updating, tails
from linattn.operators.conv.stage_ops import with_inputs
from linattn.operators.delta.choice import Methods
from linattn.operators.delta.replay import Replaying, replaying
from linattn.operators.delta.rule import Rule
from linattn.operators.journal import Journal
from linattn.operators.recurrent.slots import add_start, slot_rows, stored_by_name
from linattn.operators.slabs import Schedule, Slab, TokenSpan, whole_sequences
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.tensor import Tensor

# Sequences of one token get the decode kernel when they are at least one in so many.
_STEPS_APART = 4


class Recurrence:
    """A layer's sizes and settings on one device, whatever the lengths. Equal ones are one object."""

    def __init__(
        self,
        device: Device,
        x: str,
        conv: Conv,
        rule: Rule | None,
        mode: str,
        format: SlotFormat,
        stateful: bool,
    ) -> None:
        self._device, self._x, self.format, self._stateful = device, x, format, stateful
        self._conv = replace(conv, sides=1 + stateful)
        self._rule = rule and replace(rule, front=self._conv)
        self._methods = Methods(device, self._rule, mode) if self._rule else None
        self._convolving, self._updating = convolving(device, self._conv), state_updating(device, self._conv)
        self._verifying = self._methods.for_verifying() if self._methods and format.verifies else None
        self.verifies_at_once = self._verifying is not None
        self.bank_rows = slot_rows(device, format)

    def schedule(
        self, offsets: Sequence[int], banks: Sequence[int], side: int, room: int, is_tentative: bool = False
    ) -> Schedule:
        """`side` is -1 unless sequence i is in slot i, and all have their convolution state on that side."""
        schedule, sequences = Schedule(self._device, self.bank_rows, banks, room), whole_sequences(offsets)
        # A state's empty sequences stay as they are, but without a state they are copied to the outputs.
        parts = [part for part in sequences if part.end > part.start] if self._stateful else sequences
        if is_tentative:
            self._schedule_tentative(schedule, [x for x in parts if x.end - x.start <= MOST_TENTATIVE])
            parts = [x for x in parts if x.end - x.start > MOST_TENTATIVE]
        if self._methods is None:
            schedule.add(self._convolving, parts, "conv")
            parts = tails(parts, self._journaled_inputs)
        else:
            steps = [part for part in parts if part.end == part.start + 1]
            is_in_order = len(steps) == len(sequences) and not banks and not room
            method = self._methods.for_steps(side if is_in_order else -1)
            if method and (room or len(steps) * _STEPS_APART >= len(parts)):
                schedule.add(method, steps, "rule")
                if len(schedule.slabs) > 1 and is_in_order and side >= 0:
                    return self.schedule(offsets, banks, -1, room)
                parts = [part for part in parts if part.end != part.start + 1]
            parts = self._schedule_rule(schedule, self._methods, parts) if parts else []
        if self.format.sizes["conv"]:
            schedule.add(self._updating, parts, "conv")
        return schedule

    @property
    def _journaled_inputs(self) -> int:
        return self.format.ring if self.format.history else 0

    def _schedule_tentative(self, schedule: Schedule, parts: list[TokenSpan]) -> None:
        """The roles are those of `tentative.py`."""
        if not parts:
            return
        if self._verifying:
            return schedule.add(self._verifying, parts, "verify")
        kept = [TokenSpan(part.sequence, 0, MOST_TENTATIVE) for part in parts]
        schedule.add(replaying(self.format), kept, "catch up")
        method = self._methods.for_parts(parts, journals=True) if self._methods else self._convolving
        schedule.add(method, parts, "tentative rule" if self._methods else "conv")
        if not method.moves_conv_state and self.format.sizes["conv"]:
            schedule.add(self._updating, parts, "tentative conv")

    def _schedule_rule(self, schedule: Schedule, methods: Methods, parts: list[TokenSpan]) -> list[TokenSpan]:
        """Returns the tokens whose inputs the convolution state or the journal still lack."""
        history, heads = self.format.history, []
        if history:
            # Only the last tokens can be rewound. So those before them go without a journal, and the
            # state between the two becomes the checkpoint.
            long = [part for part in parts if part.end - part.start > history]
            if heads := [TokenSpan(s, start, end - history, 0, history) for s, start, end, _, _ in long]:
                schedule.add(methods.for_parts(heads, journals=False), heads, "unjournaled")
                # A replay of no tokens is a copy.
                schedule.add(
                    replaying(self.format), [TokenSpan(part.sequence, 0, 0) for part in long], "checkpoint"
                )
        journaled = tails(parts, history) if history else parts
        method = methods.for_parts(journaled, journals=history > 0)
        schedule.add(method, journaled, "rule")
        if not method.moves_conv_state:
            return tails(parts, self._journaled_inputs)
        # A rewind to the checkpoint needs the inputs just before it.
        return tails(heads, self._conv.width - 1) + [part for part in parts if part.start == part.end]

    def operands(self, tensors: Tensors, stored: dict[str, Tensor], from_zeros: bool) -> dict[str, Any]:
        """What each slab's method takes, by the slab's `role`."""
        format, result = self.format, tensors[OUTPUT + "out"]
        journal = Journal(stored["journal"], format.ring, format.entry_size) if format.history else None
        conv = replace(with_inputs(self._conv, self._x, tensors), result=result, journal=journal)
        if not stored:
            conv = replace(conv, next_state=tensors.get(OUTPUT + "conv_state"))
        elif format.shape.channels:
            conv = replace(conv, state=stored["conv"], next_state=stored["conv"])
        if self._rule is None:
            return {"conv": conv}
        given: dict[str, Any] = {name: tensors.get(name) for name in ("k", "v", "g", "skip")}
        given["beta"] = tensors.get("beta" if self._rule.delta else "dt")
        if stored:
            given["state"] = stored["state"]
        else:
            given |= {"state": tensors[OUTPUT + "final_state"], "initial": tensors.get("initial_state")}
        rule = replace(self._rule, front=conv, result=result, fresh=from_zeros or not stored, **given)
        checkpoint = journal and Replaying(format, journal.tensor, stored["checkpoint"], stored["state"])
        return {
            "conv": conv,
            "rule": replace(rule, journal=journal),
            "unjournaled": rule,
            "checkpoint": checkpoint,
        }


class RecurrentBucket(NamedTuple):
    layer: Recurrence
    slabs: tuple[Slab, ...]
    cleared: int = 0  # slots that are first zeroed, or seeded from the call's inputs
    from_zeros: bool = False  # whether their matrices are left to the kernels
    replays: tuple[Slab, ...] = ()  # which first move checkpoints on
    replays_at: int = 0  # the first word of their table

    def add(self, graph: Graph, tensors: Tensors, table: Tensor, stored: Sequence[Tensor]) -> None:
        format = self.layer.format
        named = stored_by_name(format, stored) if stored else {}
        if self.cleared:
            started = {name: x for name, x in named.items() if name != "state" or not self.from_zeros}
            add_start(
                graph, format, started, self.cleared, tensors.get("conv_state"), tensors.get("initial_state")
            )
        for slab in self.replays:
            slab.add(
                graph, Replaying(format, named["journal"], named["checkpoint"]), table[self.replays_at :]
            )
        operands = self.layer.operands(tensors, named, self.from_zeros)
        for slab in self.slabs:
            slab.add(graph, operands[slab.role], table)
