"""Guesses a request's next tokens, for the model to verify in one pass.

The model draws after each draft just as it would have without one, with the same random numbers, and a
draft is accepted only if it is the token drawn. So drafts change the speed and never the output.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections import abc
from dataclasses import dataclass
from typing import Any, NamedTuple

from linattn.engine.sampler import Record
from linattn.engine.sequence import Sequence, Share
from linattn.operators.choices import MOST_DRAFTS

_VERIFIED_ROWS = 64  # of a pass's decodes and drafts, up to which a row costs little
_PAUSES = (0, 0, 8, 64, 256)  # in tokens, by the misses in a row
_SHORT_MATCH, _LONG_MATCH = 3, 8


class Place(NamedTuple):
    """Where a token is drawn."""

    record: Record
    row: int

    @property
    def place(self) -> int:
        """In `Decoder.last_tokens`."""
        return self.record.first_place + self.row


class DrawnDrafts(abc.Sequence[int]):
    """Drafts that a pass can take on the device. Reading one waits for it."""

    def __init__(self, drawn: abc.Sequence[Place]) -> None:
        self._drawn = drawn
        self.places = [each.place for each in drawn]

    def __len__(self) -> int:
        return len(self._drawn)

    def __getitem__(self, index: Any) -> Any:
        return [record.tokens[row] for record, row in self._drawn][index]


class Drafter(ABC):
    """What a scheduler asks of a source of drafts."""

    needs_hidden = False  # whether passes must keep their hidden state for it

    def spare_rows(self, sequences: int) -> int:
        """The most drafts in a pass of so many sequences."""
        return max(0, _VERIFIED_ROWS - sequences)

    @abstractmethod
    def wants(self, sequence: Sequence) -> bool:
        """Whether it expects to draft after the sequence's next token."""

    @abstractmethod
    def most(self, sequence: Sequence) -> int:
        """The most drafts that are worth verifying."""

    def follow(  # noqa: B027 - most drafters have nothing to do here
        self, shares: abc.Mapping[Sequence, Share], record: Record | None, drafting: abc.Sequence[Sequence]
    ) -> None:
        """Is told of each pass once its draws are submitted. Those `drafting` will be asked for drafts."""

    @abstractmethod
    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, abc.Sequence[int]]:
        """At most so many tokens to follow each sequence's."""

    def runs_ahead(self, shares: abc.Mapping[Sequence, Share]) -> bool:
        """Whether it should be asked to `propose` before the tokens of the pass that it followed are read."""
        return False

    @abstractmethod
    def note(self, sequence: Sequence, proposed: int, accepted: int) -> None: ...

    @abstractmethod
    def forget(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def clear(self) -> None: ...


@dataclass
class _Pace:
    drafts: int = 4
    misses: int = 0
    resumes: int = 0  # at this length


class PacedDrafter(Drafter):
    """A request drafts more while its drafts are accepted, and pauses ever longer while few are."""

    def __init__(self) -> None:
        self._paces: dict[Sequence, _Pace] = {}

    def _pace(self, sequence: Sequence) -> _Pace:
        return self._paces.setdefault(sequence, _Pace())

    def wants(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) >= self._pace(sequence).resumes

    def most(self, sequence: Sequence) -> int:
        return self._pace(sequence).drafts

    def note(self, sequence: Sequence, proposed: int, accepted: int) -> None:
        pace = self._pace(sequence)
        pace.drafts = min(MOST_DRAFTS, pace.drafts + 2) if accepted == proposed else max(2, accepted + 2)
        # A pass that verifies takes longer, so a few accepted drafts among many do not pay for it.
        pace.misses = 0 if 3 * accepted >= proposed else min(pace.misses + 1, len(_PAUSES) - 1)
        pace.resumes = len(sequence.tokens) + _PAUSES[pace.misses]

    def forget(self, sequence: Sequence) -> None:
        self._paces.pop(sequence, None)

    def clear(self) -> None:
        self._paces.clear()


def _after_match(tokens: array[int], size: int) -> int:
    """Where the tokens go on after the latest earlier run of their last `size`, or 0."""
    text = tokens.tobytes()
    end = len(text) - 4
    while (at := text.rfind(text[-4 * size :], 0, end)) > 0 and at % 4:
        end = at + 4 * size - 1
    return 0 if at < 0 else at // 4 + size


class Lookup(PacedDrafter):
    """Drafts what followed the last few tokens when they were last seen."""

    def _source(self, sequence: Sequence) -> int:
        """A long match shows that the text repeats now, so it also ends a pause."""
        is_paused = not super().wants(sequence)
        short = 0 if is_paused else _after_match(sequence.tokens, _SHORT_MATCH)
        if not short and not is_paused:
            return 0
        return _after_match(sequence.tokens, _LONG_MATCH) or short

    def wants(self, sequence: Sequence) -> bool:
        return self._source(sequence) > 0

    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, abc.Sequence[int]]:
        drafts: dict[Sequence, abc.Sequence[int]] = {}
        for sequence, count in counts.items():
            if start := self._source(sequence):
                # A repeat that is shorter than the draft goes round again.
                drafts[sequence] = (sequence.tokens[start : start + count] * count)[:count]
        return drafts
