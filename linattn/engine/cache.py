"""What a scheduler asks of the memory that holds its sequences, and the simplest such memory."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Protocol

from linattn.api.sequence_table import SequenceTable
from linattn.engine.sequence import Sequence


class Admission(enum.Enum):
    RUNS = enum.auto()
    FOLLOWS = enum.auto()  # it waits for a running sequence to compute the start that they share
    NO_ROOM = enum.auto()


class SequenceCache(Protocol):
    """Gives running sequences their rows in a table. Hold the runtime's lock."""

    @property
    def table(self) -> SequenceTable: ...

    @property
    def max_sequences(self) -> int: ...

    def admit(self, sequence: Sequence, waiting: int) -> Admission:
        """Gives a sequence a row if it can, while so many want one."""

    def id(self, sequence: Sequence) -> int: ...

    def length(self, sequence: Sequence) -> int:
        """Those of its tokens that have been computed."""

    def next_count(self, sequence: Sequence) -> int:
        """The most tokens that its next pass may take."""

    def can_rewind(self, sequence: Sequence) -> bool:
        """Whether drafts may follow its next token."""

    def take_checkpoints(self) -> None:
        """Keeps the prefixes that were planned at the present lengths."""

    def make_room(self, counts: Mapping[Sequence, int]) -> bool:
        """Prepares for each sequence's next tokens. Returns whether there is room for them."""

    def make_room_ahead(self, counts: Mapping[Sequence, int]) -> bool:
        """The same while the sequences' last tokens are in doubt. It fails if a checkpoint is due."""

    def release(self, sequence: Sequence, keeps: bool) -> None:
        """Takes a sequence's row back. With `keeps`, what it has computed may serve later ones."""

    def clear(self) -> None:
        """Forgets every sequence."""


class SingleSequence:
    """The one sequence of a `ModelState`, which grows as it needs to."""

    max_sequences = 1

    def __init__(self, table: SequenceTable, verifies: bool) -> None:
        self._verifies = verifies
        self.table = table
        self._past = table.lengths[0]

    def admit(self, sequence: Sequence, waiting: int) -> Admission:
        return Admission.RUNS

    def id(self, sequence: Sequence) -> int:
        return 0

    def length(self, sequence: Sequence) -> int:
        return self.table.lengths[0] - self._past

    def next_count(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - self.length(sequence)

    def can_rewind(self, sequence: Sequence) -> bool:
        return self._verifies

    def take_checkpoints(self) -> None:
        """It keeps none."""

    def make_room(self, counts: Mapping[Sequence, int]) -> bool:
        return True

    def make_room_ahead(self, counts: Mapping[Sequence, int]) -> bool:
        return True

    def release(self, sequence: Sequence, keeps: bool) -> None:
        """The state keeps it."""

    def clear(self) -> None:
        """The state's owner decides what becomes of it."""
