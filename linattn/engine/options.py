"""The options of one answer, checked."""

from __future__ import annotations

import functools
import math
import numbers
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from linattn.engine.defaults import UNSUPPORTED, Defaults
from linattn.engine.sampler import Sampling
from linattn.errors import InputError, TooLongError
from linattn.integers import round_up
from linattn.models.prompts import PromptEncoder
from linattn.models.tools.offer import Offer, checked_offer
from linattn.models.tools.syntax import CallSyntax
from linattn.operators.base import Param
from linattn.operators.sample.logprobs import MOST_TOP
from linattn.operators.sample.op import PARAMS

BYTE_COUNT = Param(range(2**63), None, "a limit on memory or on disk")
_NUMBERS = PARAMS | {
    "frequency_penalty": Param(float, 0.0, ""),
    "max_tokens": Param(range(2**63), None, ""),
    "min_tokens": Param(range(2**63), None, ""),
    "logprobs": Param(range(MOST_TOP + 1), None, ""),
    "prompt_logprobs": Param(bool, False, ""),
    "ignore_eos": Param(bool, False, ""),
    "special": Param(bool, False, ""),
    "parallel_tool_calls": Param(bool, True, ""),
    "thinking_budget": Param(range(2**63), None, ""),
}
_ID_LISTS = ("stop_token_ids", "suppress_tokens", "begin_suppress_tokens")
_OF_GRAMMARS = ("tools", "tool_choice", "schema")
OPTION_NAMES = frozenset(
    {*_NUMBERS, *_ID_LISTS, *_OF_GRAMMARS, "stop", "logit_bias", "bad_words_ids", *UNSUPPORTED}
)


def _stop_strings(stop: Any) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple | set | frozenset) or not all(
        isinstance(x, str) and x for x in stops
    ):
        raise InputError(f"stop is {stop!r}; expected a string or a list of strings, none of them empty")
    return tuple(stops)


def _biases(given: Any, prompts: PromptEncoder) -> dict[int, float]:
    """JSON makes strings of the ids."""
    if not isinstance(given, Mapping):
        raise InputError(f"logit_bias is {repr(given)[:80]}; expected a dict from token ids to numbers")
    ids = [int(id) if isinstance(id, str) and id.isascii() and id.isdecimal() else id for id in given]
    for bias in given.values():
        is_number = isinstance(bias, numbers.Real) and not isinstance(bias, bool)
        if not is_number or not (abs(bias) < 1e30 or bias == -math.inf):
            raise InputError(f"logit_bias has the bias {bias!r}; expected a finite number, or -inf")
    return dict(zip(prompts.token_ids("logit_bias", ids), map(float, given.values()), strict=True))


def _checked(name: str, value: Any, prompts: PromptEncoder) -> Any:
    if name in _NUMBERS:
        return _NUMBERS[name].check(name, value)
    if name == "schema" and not isinstance(value, Mapping):
        raise InputError(f"schema is {repr(value)[:80]}; expected a JSON schema, as a dict")
    if name in _OF_GRAMMARS:
        return value
    if name in _ID_LISTS:
        return frozenset(
            prompts.token_ids(name, list(value) if isinstance(value, set | frozenset) else value)
        )
    if name == "bad_words_ids":
        if not isinstance(value, list | tuple):
            raise InputError(f"bad_words_ids is {repr(value)[:80]}; expected lists of token ids")
        return tuple(words for each in value if (words := prompts.token_ids(name, each)))
    return _stop_strings(value) if name == "stop" else _biases(value, prompts)


def checked_defaults(defaults: Defaults, prompts: PromptEncoder) -> dict[str, Any]:
    try:
        return {name: _checked(name, value, prompts) for name, value in defaults.options.items()}
    except InputError as error:
        raise InputError(f"{defaults.path}: {error}") from None


@functools.lru_cache(64)
def ban_mask(ids: frozenset[int], vocabulary: int) -> np.ndarray:
    """A bit for each token, as the op `penalize` takes them."""
    bits = np.zeros(round_up(vocabulary, 32), bool)
    bits[[id for id in ids if 0 <= id < vocabulary]] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


@dataclass(frozen=True)
class Options:
    sampling: Sampling
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    max_tokens: int | None
    min_tokens: int
    stops: tuple[str, ...]
    ends: frozenset[int]
    suppressed: frozenset[int]
    suppressed_first: frozenset[int]
    bad_words: tuple[list[int], ...]
    special: bool
    logprobs: int | None
    prompt_logprobs: bool
    offer: Offer
    schema: Mapping[str, Any] | None
    thinking_budget: int | None

    @property
    def has_grammar(self) -> bool:
        return self.governs_answer or any(tool.is_strict for tool in self.offer.tools.values())

    @property
    def governs_answer(self) -> bool:
        """Whether a grammar holds for all that follows the thinking."""
        return self.schema is not None or self.offer.is_required

    @classmethod
    def of(
        cls,
        given: Mapping[str, Any],
        defaults: Defaults,
        prompts: PromptEncoder,
        length: int,
        syntax: CallSyntax | None,
    ) -> Options:
        """`given` has those of `OPTION_NAMES` that the caller does not leave to the model.

        `length` is that of the sequence before the answer, and `syntax` that of its tool calls.
        """
        own = {
            name: _checked(name, value, prompts) for name, value in given.items() if name not in UNSUPPORTED
        }
        values = {name: param.default for name, param in _NUMBERS.items()} | checked_defaults(
            defaults, prompts
        )
        if not defaults.samples and not own.keys() & {"top_k", "top_p", "min_p"}:
            values["temperature"] = 0
        values |= {"seed": secrets.randbits(64)} | own
        defaults.refuse_unsupported(given, values["temperature"] > 0, values["repetition_penalty"] != 1)
        if values.get("stop") and not prompts.tokenizer.is_present:
            raise InputError("stop is given, and this model has no tokenizer to make text with")
        if own.get("min_tokens", 0) > own.get("max_tokens", math.inf):
            raise InputError(f"min_tokens is {own['min_tokens']}; expected at most max_tokens")
        if values["max_tokens"] is None and defaults.max_length is not None:
            if length >= defaults.max_length:
                raise TooLongError(
                    f"{defaults.path} sets max_length to {defaults.max_length}, and the prompt has {length} "
                    "tokens: pass max_tokens to go past it"
                )
            values["max_tokens"] = defaults.max_length - length
        if values["min_tokens"] is None:
            values["min_tokens"] = max(0, defaults.min_length - length)
        ends = values.get("stop_token_ids", frozenset())
        words = values.get("bad_words_ids", ())
        offer = checked_offer(
            own.get("tools", ()), own.get("tool_choice", "auto"), values["parallel_tool_calls"]
        )
        if syntax and own.get("tools") and not offer.tools:  # they stay in the prompt, which may be cached
            words = (*words, prompts.tokenizer.encode(syntax.opening, after=-1))
        single_words = {word[0] for word in words if len(word) == 1}
        return cls(
            sampling=Sampling(
                values["temperature"], values["top_k"] or 0, values["top_p"], values["min_p"], values["seed"]
            ),
            presence_penalty=values["presence_penalty"],
            frequency_penalty=values["frequency_penalty"],
            repetition_penalty=values["repetition_penalty"],
            logit_bias=values.get("logit_bias", {}),
            max_tokens=values["max_tokens"],
            min_tokens=values["min_tokens"],
            stops=values.get("stop", ()),
            ends=ends if values["ignore_eos"] else ends | defaults.ends,
            # As in transformers, an end token is no bad word.
            suppressed=values.get("suppress_tokens", frozenset())
            | (single_words and single_words - defaults.ends),
            suppressed_first=values.get("begin_suppress_tokens", frozenset()),
            bad_words=tuple(word for word in words if len(word) > 1),
            special=values["special"],
            logprobs=values["logprobs"],
            prompt_logprobs=values["prompt_logprobs"],
            offer=offer,
            schema=own.get("schema"),
            thinking_budget=values["thinking_budget"],
        )

    def banned(self, number: int, tokens: Sequence[int], drafts: Sequence[int]) -> frozenset[int]:
        """The tokens that cannot be the answer's token `number`, which follows `tokens` and then `drafts`."""
        banned = self.suppressed
        if number == 0:
            banned |= self.suppressed_first
        if number < self.min_tokens:
            banned |= self.ends
        for *start, last in self.bad_words:
            if [*tokens[-len(start) :], *drafts][-len(start) :] == start:
                banned |= {last}
        return banned
