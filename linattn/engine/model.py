"""`Model`: what users do with a loaded model."""

from __future__ import annotations

from array import array
from collections import abc
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from linattn.api.kv_cache import KVCache
from linattn.api.model_state import ModelState
from linattn.api.origin import Identity, Origin
from linattn.api.recurrent_state import RecurrentState
from linattn.api.state import replace_contents
from linattn.api.step import check_device
from linattn.engine.defaults import Defaults
from linattn.engine.options import OPTION_NAMES, Options
from linattn.engine.sampler import Sampler
from linattn.engine.sequence import Sequence
from linattn.engine.solo import Solo, StateStream
from linattn.errors import InputError, StateError
from linattn.memory.layer import Layer
from linattn.memory.slots import SlotSettings
from linattn.models.decoder import Decoder
from linattn.models.predictor import Predictor
from linattn.models.prompts import Prompt, PromptEncoder
from linattn.models.text.detokenizer import detokenize
from linattn.operators.choices import MOST_DRAFTS

_CACHE_OPTIONS = ("k_format", "v_format", "memory_limit", "spill_dir")


@dataclass(frozen=True)
class Completion:
    """What `Model.generate` gives.

    tokens: the new ids, with the end token or the stop string's tokens that ended them.
    text: theirs, without special tokens or the stop string. It is empty if the model has no tokenizer.
    finish_reason: "stop" or "length".
    message: the answer as a chat message that can be sent back as it is. It has `role` and `content`; if the
        model thought, `reasoning_content`; and if it called tools, `tool_calls`.
    logprobs: with the option `logprobs`, each new token's log probability; else None. It is the model's own,
        before biases, penalties and temperature.
    top_logprobs: with that option, a dict for each new token of the likeliest ids, likeliest first.
    prompt_logprobs: with that option, the log probability of each token of the prompt but the first.
    """

    tokens: list[int]
    text: str
    finish_reason: str
    message: dict[str, Any] = field(default_factory=dict)
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float] | None = None


class Model:
    """A language model on a device. Make one with `linattn.load_model`.

    device: the `Device` that holds it.
    dtype: the name of the type of its activations and its cache.
    context: the most tokens in a sequence.
    vocabulary: the number of token ids.
    placement: one line that says where its weights are.

    `generate` and `stream` give text, and `logits` gives scores. For many prompts at once, use an `Engine`.
    `decoder`, `sampler`, `predictor`, `prompts`, `defaults`, `identity`, `own_graph`, `drafts_by_default`,
    `sequence` and `new_layers` are internal.
    """

    def __init__(
        self,
        name: str,
        decoder: Decoder,
        prompts: PromptEncoder,
        defaults: Defaults,
        identity: Identity,
        fingerprint: str,
        own_graph: str | None,
        placement: str = "",
    ) -> None:
        self.device = decoder.device
        self.dtype = decoder.precision.mixer
        self.context = decoder.network.context
        self.vocabulary = decoder.network.vocabulary
        self.decoder = decoder
        self.sampler = Sampler(decoder)
        self.predictor = decoder.network.predictor and Predictor(decoder, decoder.network.predictor)
        # Each draft needs experts of its own, so with a cache of those it costs about as much as a token.
        self.drafts_by_default = self.predictor is not None and not decoder.network.caches
        self.placement = placement
        self.prompts = prompts
        self.defaults = defaults
        self._name = name
        self.identity = identity
        self.own_graph = own_graph  # a digest of it, where a user's family has built it
        # The names tell most other models' states from this one's at no cost; the identity tells the rest.
        self._layer_names = [f"{index}@{fingerprint}" for index in range(len(decoder.network.mixers))]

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
            raise InputError(f"unknown option {min(unknown)!r}; expected {', '.join(_CACHE_OPTIONS)}")
        history = RecurrentState(history).history
        options = self._cache_options(cache_options)
        states: list[KVCache | RecurrentState] = []
        for mixer in self.decoder.network.mixers:
            if mixer.node.op == "attention":
                window = mixer.node.params["window"]
                states.append(KVCache(**options, window=window, history=history if window else 0))
            else:
                states.append(RecurrentState(history))
        state = ModelState(dict(zip(self._layer_names, states, strict=True)))
        state.origin = Origin(self.identity)
        return state

    def new_layers(self, drafts: str | None, has_predictor: bool, **cache_options: Any) -> list[Layer]:
        """Those of `new_state(**cache_options)`, and with `has_predictor` that one's cache too.

        drafts: "verified" if passes will verify drafts, or "made" if they will make them, one in each.
        """
        state = self.new_state(MOST_DRAFTS + 1 if drafts else 0, **cache_options)
        layers = [each.layer for each in state.values()]
        for index, layer in enumerate(layers):
            if drafts == "verified" and isinstance(layer.settings, SlotSettings):
                layers[index] = Layer(SlotSettings(history=0, verifies=True))
        if has_predictor:
            layers.append(KVCache(**self._cache_options(cache_options)).layer)
        return layers

    def _cache_options(self, given: abc.Mapping[str, Any]) -> dict[str, Any]:
        formats = {} if self.dtype == "float32" else dict.fromkeys(_CACHE_OPTIONS[:2], self.dtype)
        return formats | {name: value for name, value in given.items() if value is not None}

    def _past(self, state: ModelState) -> array[int]:
        """The tokens that a state holds, once it is found to be one sequence of this model."""
        if not isinstance(state, ModelState):
            raise StateError(f"state is a {type(state).__name__}; expected one from this model's new_state()")
        if state.keys() != set(self._layer_names):
            raise StateError(
                f"state is not of this model: it has the layers {list(state)[:2]}..., and not "
                f"{self._layer_names[:2]}..."
            )
        if state.origin:
            self.identity.check(state.origin.identity, "state")
        lengths = {layer.lengths or (0,) for layer in state.values()}
        if len(lengths) > 1 or len(min(lengths)) > 1:
            raise StateError(
                f"state has the lengths {sorted(lengths)}; expected one sequence, as long in every layer"
            )
        for layer in state.values():
            check_device(layer.home or self.device, self.device)
        return (state.origin or Origin(self.identity)).tokens_of(0, min(lengths)[0])

    def _solo(self, state: ModelState | None, sequence: Sequence) -> Solo:
        """A caller's state has no cache for the predictor, so only an answer without one has drafts."""
        if state is not None:
            layers = [state[name].layer for name in self._layer_names]
            return Solo(self.decoder, self.sampler, layers, sequence, keeps_all=True)
        predictor = self.predictor if self.drafts_by_default and sequence.limit > 2 else None
        layers = self.new_layers("verified" if predictor else None, has_predictor=predictor is not None)
        return Solo(self.decoder, self.sampler, layers, sequence, keeps_all=False, predictor=predictor)

    def tokenize(self, prompt: Prompt, **template_options: Any) -> list[int]:
        """Returns the list of ids that `generate` makes of a prompt that starts a sequence.

        prompt: text, token ids or chat messages, as for `generate`.
        template_options: for the chat template, such as `enable_thinking=False`, and
            `continue_final_message`; only with messages.

        Raises `InputError` if the prompt is empty, malformed or longer than `context`, or if the model lacks
        the tokenizer or the template that it needs.
        """
        return self.prompts.encode(prompt, template_options).ids

    def detokenize(self, ids: abc.Sequence[int], *, special: bool = False) -> str:
        """Returns the text of token ids.

        ids: a list of them.
        special: whether the text has special tokens too, such as `<|im_end|>`.

        Raises `InputError` for an id outside the vocabulary, or if the model has no tokenizer.
        """
        return detokenize(self.prompts.tokenizer, self.prompts.token_ids("ids", ids), special)

    def logits(self, tokens: abc.Sequence[int], state: ModelState | None = None) -> np.ndarray:
        """Returns a float32 NumPy array [T, vocabulary], whose row i scores the token after `tokens[i]`.

        tokens: a list of T ids.
        state: one from `new_state`, which is continued and advanced. Without it the tokens start a sequence.

        Raises `InputError` for no ids, an id outside the vocabulary, or more tokens than `context`;
        `StateError` for another model's state; and `BackendError` if the device is full or failing. After
        an error or Ctrl-C, the state has all of the tokens or none.
        """
        past = array("i") if state is None else self._past(state)
        ids = self.prompts.sequence_ids("tokens", tokens, len(past))
        # One pass happens wholly or not at all. Several go through a fork, which then replaces the state.
        if state is None:
            working = self.new_state()
        else:
            working = state if past and len(ids) <= self.decoder.logits_at_once else state.fork()
        working.origin = Origin(self.identity, (past + array("i", ids),))
        with self.device.runtime.lock:
            table = self.decoder.table([working[name].layer for name in self._layer_names])
            logits = self.decoder.logits(table, ids)
        if state is not None and working is not state:
            replace_contents(state, working)
        return logits

    def sequence(
        self, prompt: Prompt, given: abc.Mapping[str, Any], past: array[int] | None = None
    ) -> Sequence:
        """A checked prompt with its options, which follows the tokens `past`."""
        past = array("i") if past is None else past
        own = {name: value for name, value in given.items() if name in OPTION_NAMES and value is not None}
        for_template = {name: x for name, x in given.items() if name not in OPTION_NAMES or name == "tools"}
        encoded = self.prompts.encode(prompt, for_template, past)
        options = Options.of(own, self.defaults, self.prompts, len(past) + len(encoded.ids), encoded.syntax)
        return Sequence(encoded, past, options, self.prompts)

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Continues a prompt, and returns a `Completion` with `tokens`, `text`, `message` and more.

        prompt: text, a list of token ids, or chat messages such as [{"role": "user", "content": "Hi"}].
            A model with no tokenizer takes only ids.

        The `options` are below. One that is left out, or None, comes from the model's generation config.

        max_tokens: the most new tokens; by default until the context is full.
        temperature: 0 is greedy. So is the default, unless the config asks for sampling or a filter is given.
        top_k, top_p, min_p: filters that keep the likeliest tokens, in this order.
        presence_penalty: is subtracted from the logits of tokens that this call has generated.
        frequency_penalty: the same, for each time that it has.
        repetition_penalty: scales down the logits of those, and of this call's prompt too.
        logit_bias: a dict from ids to numbers, which are added to their logits.
        min_tokens: the fewest new tokens before an end token or a stop string can end the answer.
        suppress_tokens, begin_suppress_tokens, bad_words_ids: ids and runs of ids that cannot be drawn, as in
            transformers.
        logprobs: from 0 to 20. It asks for `logprobs`, and for this many of the likeliest in `top_logprobs`.
        prompt_logprobs: whether to give those. With `max_tokens=0` this scores a text.
        seed: the same seed gives the same draws; by default they are new each time.
        stop: a string or a list of strings that end the text, and are left out of it.
        stop_token_ids: more ids that end the answer.
        ignore_eos: whether to go on after an end token of the model's own.
        special: whether the text keeps special tokens.
        continue_final_message: whether the last chat message is the start of the answer.
        tools, tool_choice, parallel_tool_calls: as OpenAI's. The calls come in `message["tool_calls"]`.
        schema: a JSON schema that the answer, after any thinking, must match.
        thinking_budget: the most tokens of thinking, after which the answer begins.
        state: one from `new_state`. It is continued, and takes the prompt and all the new tokens.

        With chat messages, any other option, such as `enable_thinking`, goes to the chat template.

        Raises `InputError` for a bad prompt or option, or a prompt longer than `context`; `StateError` for
        another model's state; and `BackendError` if the device fails or the logits are not finite. After an
        error or Ctrl-C, a `state` has the prompt and the whole answer, or is as it was.
        """
        state = options.pop("state", None)
        past = array("i") if state is None else self._past(state)
        sequence = self.sequence(prompt, options, past)
        working = None if state is None else state.fork()
        solo = self._solo(working, sequence)
        while not sequence.is_finished:
            solo.step()
        if working is not None:
            working.origin = Origin(self.identity, (past + sequence.tokens,))
            replace_contents(state, working)
        request = sequence.request
        return Completion(
            tokens=request.tokens,
            text=request.text,
            finish_reason=str(request.finish_reason),
            message=request.message,
            logprobs=request.logprobs,
            top_logprobs=request.top_logprobs,
            prompt_logprobs=request.prompt_logprobs,
        )

    def stream(self, prompt: Prompt, **options: Any) -> abc.Iterator[str]:
        """Returns an iterator of the text as it comes: never half a character or part of a stop string.

        `prompt`, `options` and the errors are those of `generate`. Bad arguments raise at once, as does a
        model with no tokenizer. The device works as you iterate. However that ends, a `state` holds
        the prompt and the tokens of the text that was yielded, or is as it was if there is none.
        """
        self.prompts.tokenizer.require()
        state = options.pop("state", None)
        past = array("i") if state is None else self._past(state)
        sequence = self.sequence(prompt, options, past)
        if state is None:
            return self._pieces(sequence)
        origin = Origin(self.identity, (past,))
        return StateStream(self.decoder, self.sampler, state, self._layer_names, origin).pieces(sequence)

    def _pieces(self, sequence: Sequence) -> abc.Iterator[str]:
        solo = self._solo(None, sequence)
        while not sequence.is_finished:
            if piece := solo.next_text():
                yield piece
