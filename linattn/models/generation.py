"""Generates one sequence's tokens and their text."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from linattn.errors import BackendError, InputError
from linattn.memory.layer import Layer
from linattn.models.decoder import Decoder, Draw
from linattn.models.files.checkpoint import Settings
from linattn.models.text.stream import TextStream
from linattn.models.text.tokenizer import Tokenizer
from linattn.operators.base import Param
from linattn.operators.sample.op import PARAMS
from linattn.operators.sample.reference import SETTINGS, settings_of

_PARAMS = PARAMS | {"max_tokens": Param(range(2**63), None, ""), "ignore_eos": Param(bool, False, "")}
_IN_PROMPT, _GENERATED = 1, 2


@dataclass(frozen=True)
class Completion:
    """What `Model.generate` gives.

    tokens: the new ids, with the end token or the stop string's tokens that ended them.
    text: theirs, without special tokens or the stop string. It is empty if the model has no tokenizer.
    finish_reason: "stop" or "length".
    """

    tokens: list[int]
    text: str
    finish_reason: str


class Defaults(NamedTuple):
    """What a model's generation config says."""

    values: dict[str, Any]
    samples: bool
    ends: frozenset[int]

    @classmethod
    def read(cls, config: Settings) -> Defaults:
        given = {name: config.values.get(name) for name in SETTINGS} | {
            "max_tokens": config.values.get("max_new_tokens")
        }
        given["top_k"] = None if given["top_k"] == -1 else given["top_k"]
        try:
            values = {
                name: _PARAMS[name].check(name, value) for name, value in given.items() if value is not None
            }
        except InputError as error:
            config.refuse(str(error))
        return cls(values, config.flag("do_sample"), frozenset(config.items("eos_token_id", int, [])))


class Options(NamedTuple):
    settings: np.ndarray  # of the op `sample`
    seed: int
    max_tokens: int | None
    stops: tuple[str, ...]
    ends: frozenset[int]

    @classmethod
    def of(cls, given: Mapping[str, Any], stop: Any, defaults: Defaults) -> Options:
        """`given` has None for what the caller leaves to the model."""
        own = {name: _PARAMS[name].check(name, value) for name, value in given.items() if value is not None}
        values = {name: param.default for name, param in _PARAMS.items()} | defaults.values
        if not defaults.samples and not own.keys() & {"top_k", "top_p", "min_p"}:
            values["temperature"] = 0
        values |= {"seed": secrets.randbits(64)} | own
        stops = () if stop is None else (stop,) if isinstance(stop, str) else stop
        if not isinstance(stops, list | tuple | set | frozenset) or not all(
            isinstance(x, str) and x for x in stops
        ):
            raise InputError(f"stop is {stop!r}; expected a string or a list of strings, none of them empty")
        ends = frozenset() if values["ignore_eos"] else defaults.ends
        return cls(settings_of(values), values["seed"], values["max_tokens"], tuple(stops), ends)


class Generation:
    """Iterate over it for the text. With `keeps_state`, the layers take the last token too."""

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer,
        layers: list[Layer],
        prompt: Sequence[int],
        options: Options,
        room: int,
        keeps_state: bool,
    ) -> None:
        self._decoder, self._layers, self._options, self._keeps_state = decoder, layers, options, keeps_state
        self._text = TextStream(tokenizer, options.stops) if tokenizer.is_present else None
        self._limit = room if options.max_tokens is None else min(room, options.max_tokens)
        self.prompt = prompt
        self.tokens: list[int] = []
        self.finish_reason = "length"

    def _drawn(self) -> Iterator[int]:
        """The next pass is queued before a token is read, unless a penalty has to know of that token."""
        decoder, layers, options, seen = self._decoder, self._layers, self._options, None
        if not self._limit:
            decoder.feed(layers, self.prompt if self._keeps_state else [])
            return
        if options.settings[4] != 0 or options.settings[5] != 1:
            seen = np.zeros(decoder.network.vocabulary, np.int8)
            seen[self.prompt] = _IN_PROMPT
        following = decoder.draw(layers, self.prompt, Draw(options.settings, options.seed, 0, seen))
        for number in range(1, self._limit + 1):
            pending = following
            if seen is not None:
                seen[pending.tokens] = _GENERATED
            if number < self._limit or self._keeps_state:
                following = decoder.draw(layers, pending, Draw(options.settings, options.seed, number, seen))
            (token,) = pending.tokens
            if token < 0:
                raise BackendError(
                    f"the logits of token {number} are not finite on {decoder.device.name}: "
                    "the weights or the driver are at fault, and `linattn-check --model` tells which"
                )
            yield token

    def __iter__(self) -> Iterator[str]:
        """A piece for each token, which may be empty, and one at the end."""
        text = self._text
        for token in self._drawn():
            self.tokens.append(token)
            if token in self._options.ends:
                self.finish_reason = "stop"
                break
            yield text.add([token]) if text else ""
            if text and text.has_stopped:
                break
        rest = text.add([], is_last=True) if text else ""
        if text and text.has_stopped:
            self.finish_reason = "stop"
        yield rest
