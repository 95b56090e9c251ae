"""A model's tokenizer and chat template."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tokenizers

from linattn.errors import InputError
from linattn.models.text.template import ChatTemplate

_PRIVATE_USE = range(0x10FFFD, 0x100000, -1)


def _strings(value: Any, change: Callable[[str], str]) -> Any:
    """A value of JSON's kinds with each string changed."""
    if isinstance(value, Mapping):
        return {_strings(key, change): _strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


class Tokenizer:
    """`build` is called when text is first needed. `named` has the text of `bos_token` and the like."""

    def __init__(
        self,
        build: Callable[[], tokenizers.Tokenizer],
        is_present: bool,
        template: str | None,
        named: Mapping[str, str],
    ) -> None:
        self._build, self._named = build, named
        self.is_present = is_present
        self.template = ChatTemplate(template, named) if template else None

    def _built(self, finds_special: bool) -> tokenizers.Tokenizer:
        built = self._build()
        built.no_padding()
        built.no_truncation()
        built.encode_special_tokens = not finds_special
        return built

    @functools.cached_property
    def _usual(self) -> tokenizers.Tokenizer:
        return self._built(finds_special=True)

    @functools.cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        return self._built(finds_special=False)

    @functools.cached_property
    def _special(self) -> dict[int, str]:
        return {
            i: token.content for i, token in self._usual.get_added_tokens_decoder().items() if token.special
        }

    @functools.cached_property
    def _spelling(self) -> re.Pattern[str]:
        """Finds the first character of a special token, or of its start at a string's end."""
        whole = list(self._special.values())
        starts = {re.escape(text[:end]) + r"\s*\Z" for text in whole for end in range(1, len(text))}
        return re.compile(
            f"(?=(?:{'|'.join([*map(re.escape, whole), *sorted(starts), '(?!)'])})).", re.DOTALL
        )

    def prepare(self) -> None:
        """Does now what the first text would wait for."""
        if self.is_present:
            self.decode([])

    def named_ids(self, name: str) -> list[int]:
        found = (
            self._usual.token_to_id(self._named[name]) if self.is_present and name in self._named else None
        )
        return [] if found is None else [found]

    def _encoding(self, text: str, starts: bool = False) -> tokenizers.Encoding:
        try:
            text.encode()
        except UnicodeError as error:
            raise InputError(f"prompt is not valid Unicode: {error}") from None
        return self._usual.encode(text, add_special_tokens=starts)

    def encode(self, text: str, starts: bool) -> list[int]:
        """With `starts`, the text begins a sequence, and gets what the tokenizer puts there."""
        return self._encoding(text, starts).ids

    def encode_chat(self, messages: Sequence[Any], options: Mapping[str, Any]) -> list[int]:
        """Only the template makes special tokens: where a message spells one, that stays text.

        Such a spelling is broken by a mark, which is taken out again when the text around it is encoded.
        """
        self.prepare()
        if self.template is None:
            raise InputError(
                "prompt is a list of messages, and this model has no chat template: give text or token ids"
            )
        texts: list[str] = [self.template.source]
        _strings([messages, options], lambda text: texts.append(text) or text)  # type: ignore[func-returns-value]
        mark = next(chr(code) for code in _PRIVATE_USE if not any(chr(code) in text for text in texts))

        def broken(text: str) -> str:
            return self._spelling.sub(lambda found: found[0] + mark, text)

        text = self.template.render(_strings(messages, broken), _strings(options, broken))
        encoding, ids, start = self._encoding(text), [], 0
        if mark not in text:
            return encoding.ids
        tokens = zip(encoding.ids, encoding.offsets, strict=True)
        for is_special, run in itertools.groupby(
            tokens, lambda token: token[0] in self._special and mark not in text[slice(*token[1])]
        ):
            if is_special:
                for token, (first, end) in run:
                    ids += [*self._encode_literally(text[start:first], mark), token]
                    start = end
        return ids + self._encode_literally(text[start:], mark)

    def _encode_literally(self, text: str, mark: str) -> list[int]:
        tokenizer = self._literal if mark in text else self._usual
        return tokenizer.encode(text.replace(mark, ""), add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._usual.decode(list(ids), skip_special_tokens=True) if self.is_present else ""
