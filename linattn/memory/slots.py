"""Recurrent state. Each sequence has a slot: one row in each of its store's buffers.

To rewind, a slot also keeps a checkpoint, which is an earlier copy of the matrices, and a journal of
the tokens since: each one's key, gate and what it wrote along the key. Replaying those is the rule
without its correction, S = exp(g) S + k ⊗ w, and needs neither weights nor parameters. When the journal
is full, its oldest tokens are replayed into the checkpoint.

A slot that `verifies` drafts has a short journal and no checkpoint. Its matrices lag behind by the
tentative tokens of its last step, and only those can be rewound.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from linattn import dtypes
from linattn.errors import InputError, StateError
from linattn.integers import round_up
from linattn.memory.layer import AnyHolding, Holding, Store, with_items, within_history
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device

MOST_TENTATIVE = 8  # tokens of a sequence in one step


class SlotSettings(NamedTuple):
    history: int
    verifies: bool = False  # only without a history, and in a model's own table

    def kind(self) -> tuple[str, dict[str, Any]]:
        """What a snapshot or a file keeps."""
        return "RecurrentState", {"history": self.history}


class LayerShape(NamedTuple):
    """A layer without a convolution has no channels, and one without a delta rule no heads."""

    channels: int = 0
    conv_width: int = 1
    key_heads: int = 0
    value_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0

    @property
    def conv(self) -> tuple[int, int]:
        return self.channels, self.conv_width - 1

    @property
    def matrices(self) -> tuple[int, int, int]:
        return self.value_heads, self.key_dim, self.value_dim


@dataclass(frozen=True, eq=False)
class SlotFormat:
    """What a slot holds. Equal formats are one object, from `slot_format`."""

    shape: LayerShape
    history: int
    verifies: bool
    gates: int  # in the journal, for each head
    interval: int  # tokens by which the checkpoint moves
    ring: int  # entries in the journal; the token at position n is in entry n % ring
    entry: dict[str, slice]  # the parts of an entry
    entry_size: int
    # The floats of a slot in each buffer. The convolution state has two sides: a step reads one and
    # writes the other, since several work-groups need the same inputs.
    sizes: dict[str, int]


@functools.cache
def _slot_format(shape: LayerShape, history: int, verifies: bool, gates: int) -> SlotFormat:
    channels, width, key_heads, heads, key_dim, value_dim = shape
    interval = 64 if history >= 64 else 16
    # The entries beyond the history also hold the inputs that the convolution needs.
    ring = round_up(history, interval) + interval if history else 2 * MOST_TENTATIVE * verifies
    ends = [0, *itertools.accumulate((key_heads * key_dim, heads * value_dim, heads * gates))]
    size = round_up(ends[-1] + channels, 4)  # keeps the keys of every entry aligned
    entry = dict(zip(("k", "written", "g"), itertools.starmap(slice, itertools.pairwise(ends)), strict=True))
    entry["conv"] = slice(size - channels, size)
    sizes = {"conv": 2 * channels * (width - 1), "state": heads * key_dim * value_dim}
    if ring:
        sizes["journal"] = ring * size
    if history:
        sizes["checkpoint"] = sizes["state"]
    return SlotFormat(shape, history, verifies, gates, interval, ring, entry, size, sizes)


def slot_format(shape: LayerShape, history: int, gates: int, verifies: bool = False) -> SlotFormat:
    return _slot_format(shape, history, verifies, gates if history or verifies else 0)


class SlotStore(Store):
    """`buffers` are those of `format.sizes`, in that order."""

    def __init__(self, device: Device, format: SlotFormat, capacity: int) -> None:
        if (most := capacity * max(format.sizes.values())) > dtypes.MAX_ELEMENTS:
            raise InputError(
                f"state would hold {most} elements in one array; the limit is {dtypes.MAX_ELEMENTS}"
            )
        take = device.runtime.pool.take
        super().__init__(device, [take(4 * capacity * size, exact=True) for size in format.sizes.values()])
        self.capacity = capacity
        self._format = format

    def _find(self, name: str, place: int) -> tuple[Buffer, tuple[int, ...], int]:
        """The buffer, the shape and the byte offset of one sequence's part."""
        format = self._format
        shapes = {"conv": format.shape.conv, "journal": (format.ring, format.entry_size)}
        shape, row = shapes.get(name, format.shape.matrices), place if name == "conv" else place >> 1
        return self.buffers[list(format.sizes).index(name)], shape, 4 * row * math.prod(shape)

    def read(self, name: str, place: int) -> np.ndarray:
        """What the sequence in a place has in one of the buffers."""
        buffer, shape, offset = self._find(name, place)
        return self.device.runtime.read(buffer, shape, dtypes.FLOAT32, offset)

    def write(self, name: str, place: int, values: np.ndarray) -> None:
        buffer, _, offset = self._find(name, place)
        self.device.runtime.write(buffer, np.ascontiguousarray(values), offset)


class JournalSpan(NamedTuple):
    """Tokens of a sequence's journal, from its checkpoint on."""

    sequence: int
    tokens: int


class SlotLedger(NamedTuple):
    format: SlotFormat
    # The next four have an item for each sequence.
    lengths: tuple[int, ...]
    places: tuple[int, ...]  # twice its slot, plus the side that holds its convolution state
    bases: tuple[int, ...]  # its length at its checkpoint, or before its tentative tokens
    peaks: tuple[int, ...]  # the longest that it was before a rewind
    is_fresh: bool = False  # whether the store has only just been allocated, and its first step must clear it

    @classmethod
    def empty(cls, format: SlotFormat, sequences: int) -> SlotLedger:
        zeros = (0,) * sequences
        return cls(format, zeros, tuple(range(0, 2 * sequences, 2)), zeros, zeros)

    @property
    def slots(self) -> list[int]:
        return [place >> 1 for place in self.places]

    @property
    def lags(self) -> list[int]:
        """The tentative tokens of each sequence, if the format `verifies`."""
        return list(map(operator.sub, self.lengths, self.bases))

    def shortened(self, counts: Sequence[int], are_earlier: bool) -> SlotLedger:
        """Without so many tentative tokens: of the last step, or of the one before if they `are_earlier`."""
        lengths = tuple(map(operator.sub, self.lengths, counts))
        bases = tuple(map(operator.sub, self.bases, counts)) if are_earlier else self.bases
        assert all(map(operator.ge, lengths, bases))
        return self._replace(lengths=lengths, bases=bases)

    def check(self, format: SlotFormat, sequences: int, other: str = "the call") -> None:
        """Refuses a call, or another state, of other sizes."""
        names = ("sequences", *LayerShape._fields)
        sizes = zip(names, (len(self.lengths), *self.format.shape), (sequences, *format.shape), strict=True)
        if differing := [size for size in sizes if size[1] != size[2]]:
            ours, theirs = (", ".join(f"{size[0]}={size[side]}" for size in differing) for side in (1, 2))
            raise StateError(
                f"state has {ours}; {other} has {theirs}. Use another state, or reset() this one"
            )
        if format.gates != self.format.gates:
            raise StateError(
                f"state has a history of {self.format.gates} gates for each head; {other} has {format.gates}"
            )

    def chosen(self, indices: Sequence[int]) -> SlotLedger:
        """These sequences, in the slots that they have."""
        lengths, places, bases, peaks = (tuple([column[i] for i in indices]) for column in self[1:5])
        return SlotLedger(self.format, lengths, places, bases, peaks)

    def with_rows(self, ids: Sequence[int], rows: SlotLedger) -> SlotLedger:
        """The ledger in which the sequences `ids` are those of `rows`."""
        return SlotLedger(
            self.format,
            with_items(self.lengths, ids, rows.lengths),
            with_items(self.places, ids, rows.places),
            with_items(self.bases, ids, rows.bases),
            with_items(self.peaks, ids, rows.peaks),
        )

    def joined(self, other: SlotLedger) -> SlotLedger:
        return SlotLedger(self.format, *map(operator.add, self[1:5], other[1:5]))

    def moved(self, slots: Sequence[int]) -> SlotLedger:
        """The same sequences, copied to other slots."""
        return self._replace(
            places=tuple(2 * slot + (old & 1) for slot, old in zip(slots, self.places, strict=True))
        )

    def checkpoints(self, lengths: tuple[int, ...]) -> tuple[tuple[int, ...], list[JournalSpan]]:
        """The bases after a step to these lengths, and what to replay into the checkpoints before it.

        Where a step has more tokens than the history, the step itself takes the checkpoint.
        """
        history, interval, ring = self.format.history, self.format.interval, self.format.ring
        bases, replays = list(self.bases), []
        for sequence, (base, old, new) in enumerate(zip(self.bases, self.lengths, lengths, strict=True)):
            earliest = new - history
            if earliest > old:
                bases[sequence] = earliest
            elif new - base > ring:
                bases[sequence] = earliest - earliest % interval
                replays.append(JournalSpan(sequence, bases[sequence] - base))
        return tuple(bases), replays

    def rewound(self, counts: tuple[int, ...]) -> tuple[SlotLedger, list[JournalSpan]]:
        """The ledger without each sequence's last tokens, and what leads there from the checkpoints."""
        history = self.format.history
        if not history:
            raise StateError(
                "cannot rewind a state made with history=0: use RecurrentState(history=n) or snapshot()"
            )
        peaks = tuple(map(max, self.peaks, self.lengths))
        lengths = within_history(self.lengths, peaks, counts, history)
        ends = enumerate(zip(self.bases, lengths, counts, strict=True))
        replays = [JournalSpan(sequence, length - base) for sequence, (base, length, count) in ends if count]
        return SlotLedger(self.format, lengths, self.places, self.bases, peaks), replays


SlotHolding = Holding[SlotStore, SlotLedger]


def has_slots(held: AnyHolding) -> TypeGuard[SlotHolding]:
    return isinstance(held.store, SlotStore)
