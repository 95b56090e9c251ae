"""Turns tokens into text as they come."""

from __future__ import annotations

from collections.abc import Sequence

from linattn.models.text.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """Holds back half a character, and whatever may turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self._decode, self._stops = tokenizer.decode, stops
        self.has_stopped = False
        # A token's text can depend on the one before, so the last that gave text are decoded with it.
        self._context: list[int] = []
        self._waiting: list[int] = []
        self._given = 0  # characters of the waiting tokens' text that have gone on
        self._held = ""

    def _decoded(self, is_last: bool) -> str:
        before, both = self._decode(self._context), self._decode(self._context + self._waiting)
        text = both[len(before) :] if both.startswith(before) else self._decode(self._waiting)
        whole = text if is_last else text.rstrip(_UNFINISHED)
        new, self._given = whole[self._given :], max(self._given, len(whole))
        if whole == text and self._decode(self._waiting):
            self._context, self._waiting, self._given = self._waiting, [], 0
        return new

    def add(self, tokens: Sequence[int], is_last: bool = False) -> str:
        """The text that is now certain."""
        if self.has_stopped:
            return ""
        self._waiting = [*self._waiting, *tokens]
        text = self._held + self._decoded(is_last)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        certain = len(text) if is_last else next(starts, len(text))
        self._held = text[certain:]
        return text[:certain]
