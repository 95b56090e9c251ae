"""How a recurrent state rewinds: one checkpoint that lags behind, and a journal of the tokens since.

The journal keeps each token's key, gate and what it wrote along the key, so replaying it is the
rule without its correction, S = exp(g) S + k ⊗ w, and needs neither weights nor parameters. When
the journal is full, its oldest tokens are folded into the checkpoint by the same replay.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from linattn import dtypes
from linattn.errors import StateError
from linattn.memory.slots import Contents, Layout, allocate
from linattn.operators.conv.launches import Conv, add_conv_state_recall
from linattn.operators.copy import add_copy
from linattn.operators.delta import choice
from linattn.operators.delta.rule import Rule
from linattn.operators.journal import Journal
from linattn.operators.slabs import Sequences
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph, Ref
from linattn.runtime.program import Plan

Parts = tuple[tuple[int, int], ...]  # for each sequence, a first slot and a count of tokens


class Ring(NamedTuple):
    """The sizes of a journal. The token at position n of a sequence is in slot n % slots."""

    layout: Layout
    reach: int  # the state's `history`
    gates: int  # for each head

    @property
    def interval(self) -> int:
        """Tokens folded at once. The spare slots also hold the inputs that the convolution needs."""
        return 64 if self.reach >= 64 else 16

    @property
    def slots(self) -> int:
        return self.reach - self.reach % -self.interval + self.interval

    @property
    def widths(self) -> dict[str, int]:
        """The parts of a slot, in order. Padding keeps the keys of every slot aligned."""
        layout = self.layout
        rule = {
            "k": layout.key_heads * layout.key_dim,
            "written": layout.value_heads * layout.value_dim,
            "g": layout.value_heads * self.gates,
        }
        return rule | {"padding": -(sum(rule.values()) + layout.channels) % 4, "conv": layout.channels}

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.layout.sequences, self.slots, sum(self.widths.values())

    def journal(self, steps_cursor: bool = False) -> Journal:
        rows, slots, stride = self.shape
        cursor, following = (Ref(name, dtypes.INT32, rows) for name in ("cursor", "next_cursor"))
        ring = Ref("journal", dtypes.FLOAT32, rows * slots * stride)
        return Journal(ring, cursor, slots, stride, following if steps_cursor else None)


class History(NamedTuple):
    ring: Ring
    journal: Buffer
    checkpoint: Buffer
    bases: tuple[int, ...]  # each sequence's length at its checkpoint
    peaks: tuple[int, ...]  # the longest that each was before a rewind
    # The slot of each sequence's next token. It is on the device, and a decode step writes the
    # next one there, so that successive steps are the same recorded commands.
    cursor: Buffer
    spare_cursor: Buffer
    room: int  # tokens that every sequence can take before a fold


def _cursor(device: Device, ring: Ring, lengths: Sequence[int]) -> Buffer:
    return device.runtime.upload(np.array([length % ring.slots for length in lengths], np.int32))


def assemble(
    data: Contents,
    ring: Ring,
    journal: Buffer,
    checkpoint: Buffer,
    bases: Sequence[int],
    peaks: Sequence[int],
) -> Contents:
    """`data` with a history made of these parts."""
    room = min(ring.slots + base - length for base, length in zip(bases, data.lengths, strict=True))
    cursor, spare = (_cursor(data.device, ring, data.lengths) for _ in range(2))
    return data._replace(
        past=History(ring, journal, checkpoint, tuple(bases), tuple(peaks), cursor, spare, room)
    )


def begin(data: Contents, ring: Ring) -> Contents:
    journal, checkpoint = (
        allocate(data.device, shape, zeroed=True) for shape in (ring.shape, ring.layout.state_shape)
    )
    return assemble(data, ring, journal, checkpoint, data.lengths, data.lengths)


def _add_replay(graph: Graph, ring: Ring, parts: Parts, initial: Ref | None = None) -> None:
    """Advances the buffer `state`, or `initial` into it, by those tokens of each sequence's journal."""
    layout, widths, journal = ring.layout, ring.widths, ring.journal()
    rule = Rule(
        *layout[3:],
        Conv(None, widths["k"]),
        k=journal.ring,
        v=journal.ring[widths["k"] :],
        g=journal.ring[widths["k"] + widths["written"] :],
        gates=ring.gates,
        state=layout.state_ref("state"),
        stride=journal.stride,
    )
    to_the_end = [(first, min(first + count, ring.slots)) for first, count in parts]
    wrapped = [(0, max(0, first + count - ring.slots)) for first, count in parts]
    for slots, source in ((to_the_end, initial), (wrapped, None)):
        ranges = tuple((row * ring.slots + a, row * ring.slots + b) for row, (a, b) in enumerate(slots))
        if layout.value_heads and (source or any(end > start for start, end in ranges)):
            sequences = Sequences((*(start for start, _ in ranges), len(ranges) * ring.slots), ranges)
            choice.add_rule(graph, replace(rule, fresh=bool(source), initial=source), sequences, "auto")


def _parts(past: History, lengths: Sequence[int]) -> Parts:
    """The tokens from each sequence's checkpoint to its length."""
    slots = past.ring.slots
    return tuple([(base % slots, length - base) for base, length in zip(past.bases, lengths, strict=True)])


def _fold_plan(device: Device, ring: Ring, parts: Parts) -> Plan:
    graph = Graph(device)
    _add_replay(graph, ring, parts)
    return Plan(graph)


def _fold(device: Device, past: History, lengths: Sequence[int]) -> None:
    """Advances the checkpoint to the given lengths."""
    ring, parts = past.ring, _parts(past, lengths)
    if ring.layout.value_heads and any(count for _, count in parts):
        plan = device.cached((ring, parts), lambda: _fold_plan(device, ring, parts))
        device.runtime.launch(plan, {"journal": past.journal, "state": past.checkpoint})


def advance(
    data: Contents,
    grown: tuple[int, ...],
    longest: int,
    gates: int,
    steps_cursor: bool,
    buffers: dict[str, Buffer],
) -> History:
    """Makes room for a call that takes the sequences to `grown`, and names the buffers that it needs.

    Returns the history as it will be after that call.
    """
    assert data.past is not None
    ring, journal, checkpoint, bases, peaks, cursor, spare, room = data.past
    if gates != ring.gates:
        raise StateError(f"state has a history with {ring.gates} gates for each head; the call has {gates}")
    room -= longest
    if room < 0 or longest > ring.reach:
        folded, moved = [], []
        for base, length, end in zip(bases, data.lengths, grown, strict=True):
            earliest = end - ring.reach
            is_full = earliest <= length and end - base > ring.slots
            folded.append(earliest - earliest % ring.interval if is_full else base)
            moved.append(
                earliest if earliest > length else folded[-1]
            )  # the call itself moves that checkpoint
        _fold(data.device, data.past, folded)
        bases = tuple(moved)
        room = min(ring.slots + base - end for base, end in zip(bases, grown, strict=True))
    buffers["journal"], buffers["checkpoint"] = journal, checkpoint
    buffers["cursor"], buffers["next_cursor"] = cursor, spare
    cursor, spare = (spare, cursor) if steps_cursor else (_cursor(data.device, ring, grown), spare)
    return History(ring, journal, checkpoint, bases, peaks, cursor, spare, room)


def rewound(data: Contents, counts: tuple[int, ...]) -> Contents:
    device, layout, before, conv, spare, _, past = data
    if past is None:
        raise StateError(
            "cannot rewind a state made with history=0: use RecurrentState(history=n) or snapshot()"
        )
    ring = past.ring
    peaks, lengths = tuple(map(max, past.peaks, before)), tuple(map(operator.sub, before, counts))
    if max(map(operator.sub, peaks, lengths)) > ring.reach:
        allowed = tuple(min(n, ring.reach + n - peak) for n, peak in zip(before, peaks, strict=True))
        raise StateError(f"cannot rewind {counts} tokens: history={ring.reach} still reaches back {allowed}")
    parts, known = _parts(past, lengths), tuple([min(length, layout.conv_width) for length in lengths])
    plan = device.cached((ring, parts, known), functools.partial(_rewind_plan, device, ring, parts, known))
    # `data` must stay as it is. The spare buffers mean nothing to it, and the matrices go to pooled
    # memory, so that a loop of rewinds allocates nothing and finds its launches recorded.
    state, cursor = device.runtime.pool.take(data.state.nbytes), past.spare_cursor
    buffers = {"journal": past.journal, "checkpoint": past.checkpoint, "conv": spare, "state": state}
    buffers["cursor"] = cursor
    device.runtime.launch(plan, buffers)
    room = ring.slots - max(map(operator.sub, lengths, past.bases))
    past = History(ring, past.journal, past.checkpoint, past.bases, peaks, cursor, past.cursor, room)
    return Contents(device, layout, lengths, spare, conv, state, past)


def _rewind_plan(device: Device, ring: Ring, parts: Parts, known: tuple[int, ...]) -> Plan:
    graph, layout, journal = Graph(device), ring.layout, ring.journal()
    _add_replay(graph, ring, parts, layout.state_ref("checkpoint"))
    slots = graph.table([(first + count) % ring.slots for first, count in parts])
    if layout.channels and layout.conv_width > 1:
        conv = Conv(None, layout.channels, layout.conv_width, next_state=layout.conv_ref("conv"))
        add_conv_state_recall(graph, conv, replace(journal, cursor=slots, next_cursor=journal.cursor), known)
    else:
        add_copy(graph, journal.cursor, slots)
    return Plan(graph)
