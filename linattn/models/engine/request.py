"""A prompt's generation: `Request` as its caller sees it, and `Job` as the scheduler does."""

from __future__ import annotations

import copy
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from linattn.errors import BackendError
from linattn.interrupts import Action, assign, perform
from linattn.models.decoder import Draw, Drawn
from linattn.models.options import Options
from linattn.models.text.stream import TextStream
from linattn.models.text.tokenizer import Tokenizer

_IN_PROMPT, _GENERATED = 1, 2


class Request:
    """One prompt's answer, from `Engine.submit`. It grows as the engine steps.

    tokens: the new ids so far, with the end token or the stop string's tokens that ended them.
    text: theirs, never with half a character or part of a stop string. It is empty without a tokenizer.
    finish_reason: None until it ends; then "stop", "length", "cancelled" or "error".
    error: with "error", the `BackendError` that says why, such as logits that are not finite.
    reused: the tokens of the prompt that were not computed again. It is known once the request runs.

    Those and `cancel` are public.
    """

    def __init__(self, stream: TextStream | None, ends: frozenset[int]) -> None:
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self.error: BackendError | None = None
        self.reused = 0
        self.cancelled: deque[Request] = deque()  # where its scheduler looks
        self._ends = ends
        self._decoded = (stream, (0, False), "")  # the stream after so many tokens, and whether it was closed

    def __repr__(self) -> str:
        return f"Request({len(self.tokens)} tokens, finish_reason={self.finish_reason!r})"

    def decoded(self) -> tuple[str, bool]:
        """The text, and whether a stop string ended it. Tokens are decoded only when someone asks."""
        stream, (count, was_closed), text = self._decoded
        is_closed, new = self.finish_reason is not None, self.tokens[count:]
        if stream and (new or is_closed > was_closed):
            stream = copy.copy(stream)  # an interrupt leaves the old one whole
            text += stream.add([token for token in new if token not in self._ends], is_closed)
            self._decoded = (stream, (count + len(new), is_closed), text)
        return text, bool(stream and stream.has_stopped)

    @property
    def text(self) -> str:
        """The answer so far, never with half a character or part of a stop string."""
        return self.decoded()[0]

    def cancel(self) -> None:
        """Ends the request, unless it has ended. It keeps the tokens that it has, and gains no more."""
        if self.finish_reason is None:
            perform([assign(self, "finish_reason", "cancelled"), Action(self.cancelled.append, self)])


def pieces(steps: Iterable[Request]) -> Iterator[str]:
    """The text that a request gains from step to step."""
    given = 0
    for request in steps:
        if piece := request.text[given:]:
            given += len(piece)
            yield piece


class Job:
    """`tokens` has the prompt and then the answer so far. The answer has at most `limit`."""

    def __init__(self, prompt: Sequence[int], options: Options, room: int, tokenizer: Tokenizer) -> None:
        stream = TextStream(tokenizer, options.stops) if tokenizer.is_present else None
        self.request, self.options = Request(stream, options.ends), options
        self.tokens, self.prompt = array("i", prompt), len(prompt)
        self.limit = room if options.max_tokens is None else min(room, options.max_tokens)
        self.awaited: Drawn | None = None  # its next token, while that is on the device
        self.has_run = False
        self.may_draft = True
        self._seen: np.ndarray | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt

    @property
    def has_ended(self) -> bool:
        return self.request.finish_reason is not None

    def draws(self, drafts: Sequence[int], vocabulary: int) -> list[Draw]:
        """For the token after those that it has, and for the one after each draft."""
        options, first = self.options, self.generated + (self.awaited is not None)
        if options.is_penalised and self._seen is None:
            self._seen = np.zeros(vocabulary, np.int8)
            self._seen[self.tokens[: self.prompt]] = _IN_PROMPT
        draws = [Draw(options.settings, options.seed, first, self._seen)]
        for number, draft in enumerate(drafts, first + 1):
            if (seen := draws[-1].seen) is not None:
                seen = seen.copy()
                seen[draft] = _GENERATED
            draws.append(Draw(options.settings, options.seed, number, seen))
        return draws

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.request.tokens.append(token)
        if self._seen is not None:
            self._seen[token] = _GENERATED
        if token in self.options.ends or self._has_stopped():
            self.end("stop")
        elif self.generated == self.limit:
            self.end("length")

    def _has_stopped(self) -> bool:
        return bool(self.options.stops) and self.request.decoded()[1]

    def end(self, reason: str, error: BackendError | None = None) -> None:
        self.request.finish_reason, self.request.error = reason, error
        if reason == "length" and self._has_stopped():  # by text that was held back until now
            self.request.finish_reason = "stop"
