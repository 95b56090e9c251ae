"""`Model`: what users do with a loaded model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from linattn.api.model_state import ModelState
from linattn.api.recurrent_state import RecurrentState
from linattn.api.state import is_integer
from linattn.api.step import check_device
from linattn.errors import InputError, StateError
from linattn.memory.layer import Layer
from linattn.models.decoder import Decoder
from linattn.models.engine.memory import OneState
from linattn.models.engine.request import Job, Request, pieces
from linattn.models.engine.scheduler import Scheduler
from linattn.models.options import Defaults, Options
from linattn.models.text.tokenizer import Tokenizer
from linattn.operators.sample.reference import SETTINGS

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_OPTIONS = (*SETTINGS, "max_tokens", "seed", "ignore_eos")
_CACHE_OPTIONS = ("k_format", "v_format", "memory_limit", "spill_dir")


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


class Model:
    """A language model on a device. Make one with `linattn.load_model`.

    device: the `Device` that holds it.
    dtype: the name of the type of its activations and its cache.
    context: the most tokens in a sequence.
    vocabulary: the number of token ids.

    `generate` and `stream` give text, and `logits` gives scores. For many prompts at once, use an `Engine`.
    `decoder`, `tokenizer`, `job` and `layers` are internal.
    """

    def __init__(
        self, name: str, decoder: Decoder, tokenizer: Tokenizer, defaults: Defaults, fingerprint: str
    ) -> None:
        self.decoder, self.tokenizer = decoder, tokenizer
        self.device, self.dtype = decoder.device, decoder.precision.mixer
        self.context, self.vocabulary = decoder.network.context, decoder.network.vocabulary
        self._name, self._defaults = name, defaults
        # The names tell this model's states from another's, also after `save` and `load`.
        self._layer_names = [f"{index}@{fingerprint}" for index in range(len(decoder.network.layers))]

    def __repr__(self) -> str:
        return f"Model({self._name!r}, device={self.device.spec!r}, dtype={self.dtype!r})"

    def new_state(self, history: int = 0, **cache_options: Any) -> ModelState:
        """Returns an empty `ModelState` of one sequence, for `generate`, `stream` and `logits` to continue.

        history: the state can rewind at least this many tokens; at most 32,768.
        cache_options: `KVCache`'s `k_format`, `v_format`, `memory_limit` and `spill_dir`, for each attention
            layer.

        Raises `InputError` for any other option, or a bad value.
        """
        if unknown := cache_options.keys() - set(_CACHE_OPTIONS):
            raise InputError(
                f"{min(unknown)} is no option of the cache; expected {', '.join(_CACHE_OPTIONS)}"
            )
        history = RecurrentState(history).history
        formats = {} if self.dtype == "float32" else dict.fromkeys(_CACHE_OPTIONS[:2], self.dtype)
        options = formats | {name: value for name, value in cache_options.items() if value is not None}
        states = (mixer.new_state(history, options) for mixer, _ in self.decoder.network.layers)
        return ModelState(dict(zip(self._layer_names, states, strict=True)))

    def layers(self, state: ModelState | None) -> tuple[list[Layer], int]:
        """A state's layers in order, and its tokens so far."""
        state = self.new_state() if state is None else state
        if not isinstance(state, ModelState):
            raise StateError(f"state is a {type(state).__name__}; expected one from this model's new_state()")
        if state.keys() != set(self._layer_names):
            raise StateError(
                f"state is not of this model: it has the layers {list(state)[:2]}..., and not "
                f"{self._layer_names[:2]}..."
            )
        lengths = {layer.lengths or (0,) for layer in state.values()}
        if len(lengths) > 1 or len(min(lengths)) > 1:
            raise StateError(
                f"state has the lengths {sorted(lengths)}; expected one sequence, as long in every layer"
            )
        for layer in state.values():
            check_device(layer.home or self.device, self.device)
        return [state[name].layer for name in self._layer_names], min(lengths)[0]

    def _ids(self, name: str, tokens: Any, past: int) -> list[int]:
        ids = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        if not isinstance(ids, list | tuple | range) or not (
            set(map(type, ids)) <= {int} or all(map(is_integer, ids))
        ):
            raise InputError(f"{name} is {repr(tokens)[:80]}; expected a list of token ids")
        if not ids:
            raise InputError(f"{name} is empty; expected at least one token")
        if not 0 <= min(ids) <= max(ids) < self.vocabulary:
            outside = min(ids) if min(ids) < 0 else max(ids)
            raise InputError(
                f"{name} has the id {outside}; the vocabulary has {self.vocabulary}, from 0 to "
                f"{self.vocabulary - 1}"
            )
        if past + len(ids) > self.context:
            after = f", or {past + len(ids)} with the state's" if past else ""
            raise InputError(f"{name} has {len(ids)} tokens{after}; the model's context is {self.context}")
        return list(map(int, ids))

    def _encoded(self, prompt: Any, template_options: Mapping[str, Any], starts: bool) -> Any:
        if isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt):
            for index, message in enumerate(prompt):
                is_whole = isinstance(message, Mapping) and isinstance(message.get("role"), str)
                if not is_whole or not (
                    isinstance(message.get("content"), str | list) or "tool_calls" in message
                ):
                    raise InputError(
                        f"prompt[{index}] is {repr(message)[:80]}; expected a dict with a role and a content"
                    )
            return self.tokenizer.encode_chat(prompt, template_options)
        if template_options:
            raise InputError(
                f"{min(template_options)} is no option of generation, and only chat messages have others"
            )
        return (
            (self.tokenizer.encode(prompt, starts) if prompt else []) if isinstance(prompt, str) else prompt
        )

    def tokenize(self, prompt: Prompt, **template_options: Any) -> list[int]:
        """Returns the list of ids that `generate` makes of a prompt that starts a sequence.

        prompt: text, token ids or chat messages, as for `generate`.
        template_options: for the chat template, such as `enable_thinking=False`; only with messages.

        Raises `InputError` if the prompt is empty, malformed or longer than `context`, or if the model lacks
        the tokenizer or the template that it needs.
        """
        return self._ids("prompt", self._encoded(prompt, template_options, starts=True), 0)

    def logits(self, tokens: Sequence[int], state: ModelState | None = None) -> np.ndarray:
        """Returns a float32 NumPy array [T, vocabulary], whose row i scores the token after `tokens[i]`.

        tokens: a list of T ids.
        state: one from `new_state`, which is continued and advanced. Without it the tokens start a sequence.

        Raises `InputError` for no ids, an id outside the vocabulary, or more tokens than `context`;
        `StateError` for another model's state; and `BackendError` if the device is full or failing.
        """
        layers, past = self.layers(state)
        return self.decoder.logits(layers, self._ids("tokens", tokens, past))

    def job(self, prompt: Prompt, past: int, given: dict[str, Any]) -> Job:
        """A checked prompt that follows `past` tokens. The options are taken out of `given`."""
        own = {name: given.pop(name, None) for name in _OPTIONS}
        options = Options.of(own, given.pop("stop", None), self._defaults)
        if options.stops and not self.tokenizer.is_present:
            raise InputError("stop is given, and this model has no tokenizer to make text with")
        ids = self._ids("prompt", self._encoded(prompt, given, starts=not past), past)
        return Job(ids, options, self.context - past - len(ids), self.tokenizer)

    def _steps(self, prompt: Prompt, state: ModelState | None = None, **given: Any) -> Iterator[Request]:
        layers, past = self.layers(state)
        scheduler = Scheduler(OneState(self.decoder, layers), keeps_all=state is not None)
        return scheduler.run_alone(self.job(prompt, past, given))

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Continues a prompt, and returns a `Completion` with `tokens`, `text` and `finish_reason`.

        prompt: text, a list of token ids, or chat messages such as [{"role": "user", "content": "Hi"}].
            A model with no tokenizer takes only ids.

        The `options` are below. One that is left out, or None, comes from the model's generation config.

        max_tokens: the most new tokens; by default until the context is full.
        temperature: 0 is greedy. So is the default, unless the config asks for sampling or a filter is given.
        top_k, top_p, min_p: filters that keep the likeliest tokens, in this order.
        presence_penalty: is subtracted from the logits of tokens that this call has generated.
        repetition_penalty: scales down the logits of those, and of this call's prompt too.
        seed: the same seed gives the same draws; by default they are new each time.
        stop: a string or a list of strings that end the text, and are left out of it.
        ignore_eos: whether to go on after an end token.
        state: one from `new_state`. It is continued, and takes the prompt and all the new tokens.

        With chat messages, any other option, such as `enable_thinking`, goes to the chat template.

        Raises `InputError` for a bad prompt or option, or a prompt longer than `context`; `StateError` for
        another model's state; and `BackendError` if the device fails or the logits are not finite.
        """
        *_, request = self._steps(prompt, **options)
        return Completion(request.tokens, request.text, str(request.finish_reason))

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Returns an iterator of the text as it comes: never half a character or part of a stop string.

        `prompt`, `options` and the errors are those of `generate`. Bad arguments raise at once, as does a
        model with no tokenizer. The device works as you iterate.
        """
        if not self.tokenizer.is_present:
            self.tokenizer.encode("", False)  # refuses, and names what is missing
        return pieces(self._steps(prompt, **options))
