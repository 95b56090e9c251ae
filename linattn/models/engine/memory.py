"""What a scheduler asks of the memory that holds its sequences, and the simplest such memory."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import Any

from linattn.memory.layer import Layer
from linattn.models.decoder import Decoder, Drawn, Part


@dataclass(eq=False)
class Line:
    """A sequence's place in memory. When its request ends, it can stay as a prefix for later ones."""

    tokens: array[int]  # they only grow
    length: int = 0  # the tokens that the state has taken
    start: int = 0  # those of them that came from another line
    prompt: int = 0
    goal: int = 0  # the length for which pages are held back
    sound: int = 0  # up to here, a finite draw has shown that no NaN has spread back from a later token
    marked: int = 0  # its length at its last checkpoint
    pages: bytes = b""
    slot: tuple[int, ...] | None = None  # its place, base and peak in a `SlotLedger`, while it runs
    checkpoints: dict[int, Any] = field(default_factory=dict)  # by length
    stops: dict[int, bool] = field(default_factory=dict)  # lengths that get one, and whether it is major

    def wanted(self) -> int:
        """The tokens that its next pass may take."""
        return min([len(self.tokens), *(at for at in self.stops if at > self.length)]) - self.length


class Memory:
    """By default it has one sequence, which grows as it needs to, and keeps nothing for later requests."""

    decoder: Decoder
    sequences = 1

    def admit(self, tokens: array[int], prompt: int, most: int, crowd: int) -> Line | tuple[Line, int] | None:
        """A line for a sequence that may reach `most` tokens, while `crowd` requests want to run.

        If it has to wait, the result is None for memory, or the line and the stop that it waits for.
        """
        return Line(tokens)

    def keep(self) -> None:
        """Takes the checkpoints that are due."""

    def prepare(self, counts: dict[Line, int], may_keep: bool = True) -> bool:
        """Makes room for each line's next tokens, if it can. `may_keep` is false while a line has drafts."""
        return True

    def run(self, parts: dict[Line, Part]) -> list[list[Drawn]]:
        """Advances the lines, as `Decoder.run` does."""
        raise NotImplementedError

    def can_rewind(self, line: Line) -> bool:
        """Whether its next tokens could be taken back."""
        return False

    def rewind(self, counts: dict[Line, int]) -> None:
        raise NotImplementedError

    def release(self, line: Line, is_sound: bool = True) -> None:
        """Ends a line's run."""

    def clear(self) -> None:
        """Forgets every line."""


class OneState(Memory):
    """The layers of a `ModelState`."""

    def __init__(self, decoder: Decoder, layers: list[Layer]) -> None:
        self.decoder, self._layers = decoder, layers

    def run(self, parts: dict[Line, Part]) -> list[list[Drawn]]:
        drawn = self.decoder.run(self._layers, list(parts.values()))
        for line, part in parts.items():
            line.length += part.size
        return drawn
