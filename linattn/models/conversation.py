"""A chat that keeps its state from turn to turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from linattn.errors import InputError
from linattn.models.generation import Generation
from linattn.models.model import Model


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


class Conversation:
    """A template may write an answer otherwise once it is in the past, as Qwen's does with its thinking.

    So the state is also kept as it was where the next turn's prompt will part from this one's.
    """

    def __init__(self, model: Model, template_options: Mapping[str, Any], system: str | None = None) -> None:
        self._model, self._template_options = model, template_options
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        self._state = model.new_state()
        self._fed: list[int] = []  # what the state had before `_last`
        self._last: Generation | None = None
        self._kept = (list[int](), self._state.snapshot())

    def _tokens(self) -> list[int]:
        """Those that the state has, or at least a start of them after an interrupt."""
        return self._fed + (list(self._last.prompt) + self._last.tokens if self._last else [])

    def _lasting(self, ids: list[int]) -> int:
        following = [{"role": "assistant", "content": "."}, {"role": "user", "content": "."}]
        try:
            return _shared(
                ids[:-1], self._model.tokenize(self.messages + following, **self._template_options)
            )
        except InputError:  # there is no room for another turn
            return 0

    def ask(self, question: str, **options: Any) -> Generation:
        """The answer, yet to be generated. Give its text, whole or not, to `answered`."""
        model, state, asked = (
            self._model,
            self._state,
            [*self.messages, {"role": "user", "content": question}],
        )
        ids = model.tokenize(asked, **self._template_options)
        self.messages, (length,) = asked, state.lengths or (0,)
        if _shared(self._tokens(), ids[:-1]) < length:
            tokens, snapshot = self._kept
            if _shared(tokens, ids[:-1]) == len(tokens):
                state.restore(snapshot)
            else:
                state.reset()
            (length,) = state.lengths or (0,)
        self._fed, self._last, lasting = ids, None, self._lasting(ids)
        if lasting > length:
            model.generate(ids[length:lasting], max_tokens=0, state=state)
            self._kept, length = (ids[:lasting], state.snapshot()), lasting
        self._fed = ids[:length]
        self._last = model.start(ids[length:], state=state, **options)
        return self._last

    def answered(self, text: str) -> None:
        if self.messages and self.messages[-1]["role"] == "user":
            self.messages.append({"role": "assistant", "content": text})
