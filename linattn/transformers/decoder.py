"""The forward of a patched decoder: it checks the call, and takes over the cache and the masks."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from linattn.errors import InputError
from linattn.runtime.device import Device
from linattn.runtime.selection import device
from linattn.transformers.batch import Batch
from linattn.transformers.cache import DeviceCache, UnfilledCache, adopt
from linattn.transformers.mixers import BATCH
from linattn.transformers.model_version import ModelVersion, version_of
from linattn.transformers.training import needs_gradients

# transformers passes a mask of four axes on as it is, so with this one it builds none.
NO_MASK = torch.empty(0, 0, 0, 0, device="cpu")

# Keywords with which the model around a decoder passes a `Handover`, or asks that the cache start again.
HANDOVER = "linattn_handover"
RESTART = "linattn_restart"

_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")


class Handover(NamedTuple):
    """What the user gave a model that calls its decoder with masks of its own."""

    attention_mask: Any
    cache: DeviceCache | None
    has_masks: bool  # whether those masks apply; otherwise the pass is causal


def _refuse_features(decoder: Any, kwargs: dict[str, Any]) -> None:
    config = decoder.config
    if kwargs.get("output_attentions", config.output_attentions):
        raise InputError("output_attentions is set, but linattn never forms the attention weights")
    if kwargs.get("is_causal", getattr(config, "is_causal", None)) is False:
        raise InputError("is_causal is False; a patched model is causal")
    for name in _PACKING:
        if kwargs.get(name) is not None:
            raise InputError(
                f"{name} is given; a patched model finds packed sequences from position_ids, "
                "with use_cache=False and no attention_mask"
            )


def _refuse_bidirectional(decoder: Any) -> None:
    for layer in decoder.layers:
        if hasattr(layer, "self_attn") and not layer.self_attn.is_causal:
            raise InputError(f"{type(layer.self_attn).__name__} is bidirectional; a patched model is causal")


def _model_masks(decoder: Any, built: Any, rows: int, count: int) -> Any:
    """The masks of a first pass: one, or one for each kind of layer. With None the layers decide."""
    if isinstance(built, dict):
        return {kind: _model_masks(decoder, mask, rows, count) for kind, mask in built.items()}
    if built is None:
        is_causal = decoder.layers[0].self_attn.is_causal
        return NO_MASK if is_causal else torch.ones(rows, 1, count, count, dtype=torch.bool)
    if not isinstance(built, torch.Tensor):
        raise InputError(
            f"the model built a {type(built).__name__}; load it with attn_implementation='sdpa' or 'eager'"
        )
    return built


def _refuse_repeated_prompt(position_ids: torch.Tensor, past: int) -> None:
    """Assisted `generate` does not skip the tokens that a cache has, and would consume them twice."""
    if (position_ids == torch.arange(position_ids.shape[-1])).all():
        raise InputError(
            f"position_ids start at 0 and the cache holds {past} tokens: "
            "pass only the new input_ids, with an attention_mask for the old and the new"
        )


def _real_tokens(mask: Any, rows: int, past: int, count: int) -> np.ndarray:
    """[B, past + T], False at padding."""
    if mask is None:
        return np.ones((rows, past + count), bool)
    is_tensor = isinstance(mask, torch.Tensor)
    if not is_tensor or mask.shape != (rows, past + count):
        given = f"has shape {list(mask.shape)}" if is_tensor else f"is a {type(mask).__name__}"
        raise InputError(
            f"attention_mask {given}; expected a padding mask [B={rows}, {past} cached + {count} new "
            "tokens]. If the model around the decoder built it, patch that whole model"
        )
    if (mask < 0).any():
        raise InputError("attention_mask has negative values; expected 1 at tokens and 0 at padding")
    return (mask != 0).numpy(force=True)


def _sequence_starts(position_ids: torch.Tensor, rows: int) -> np.ndarray | None:
    """As transformers has it, a new sequence begins wherever a position does not follow the last."""
    if position_ids.ndim == 3:  # Qwen3.5's three rotary axes, which may follow the text's own positions
        if len(position_ids) != 4:
            return None
        position_ids = position_ids[0]
    positions = position_ids.expand(rows, -1).numpy(force=True)
    starts = np.diff(positions, prepend=positions[:, :1]) != 1
    return starts if starts[:, 1:].any() else None


class DecoderForward:
    """Takes the place of one decoder's `forward`, whose own layers then see no cache and no padding mask.

    `model` is the transformers model around the decoder, all of whose weights identify a cache's model.
    """

    def __init__(self, decoder: Any, target: Device, model: Any) -> None:
        self._decoder = decoder
        self._device = target
        self._model = weakref.ref(model)

    def __getstate__(self) -> tuple[Any, str, Any]:
        """A copy of the model opens the same device by its name."""
        return self._decoder, self._device.spec, self._model() or self._decoder

    def __setstate__(self, state: tuple[Any, str, Any]) -> None:
        self._decoder, spec, model = state
        self._device = device(spec)
        self._model = weakref.ref(model)

    def _version(self) -> ModelVersion:
        model = self._model()
        if model is None or self._decoder not in model.modules():  # dropped, or given another decoder
            model = self._decoder
        return version_of(model, self._decoder)

    @torch.compiler.disable
    def __call__(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: Any = None,
        position_ids: torch.Tensor | None = None,
        cache: Any = None,
        inputs_embeds: torch.Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        decoder = self._decoder
        _refuse_features(decoder, kwargs)
        tokens = inputs_embeds if input_ids is None else input_ids
        if tokens is None or tokens.ndim < 2:
            raise InputError("the model needs input_ids [B,T] or inputs_embeds [B,T,H]")
        rows, count = tokens.shape[:2]
        return_dict = kwargs.pop("return_dict", decoder.config.return_dict)
        former = kwargs.pop("past_key_values", None)  # transformers' former name for `cache`
        cache = former if cache is None else cache
        masks = NO_MASK
        if handover := kwargs.pop(HANDOVER, None):
            if handover.has_masks:
                masks = _model_masks(decoder, attention_mask, rows, count)
            attention_mask, cache = handover.attention_mask, handover.cache
        else:
            _refuse_bidirectional(decoder)
        trains = needs_gradients(decoder, input_ids, inputs_embeds)
        wants_cache = decoder.config.use_cache if use_cache is None else use_cache
        if cache is not None and trains:
            raise InputError(
                "a cache is given in a pass that needs gradients, which do not go through a cache: "
                "call the model under torch.no_grad(), or train without one"
            )
        if cache is not None:
            cache = adopt(cache)
        elif wants_cache and not trains:
            cache = DeviceCache()

        restarts = kwargs.pop(RESTART, False)
        past = 0 if cache is None or restarts else cache.get_seq_length()
        if count > past > 0 and position_ids is not None and attention_mask is None:
            _refuse_repeated_prompt(position_ids, past)
        real, starts = _real_tokens(attention_mask, rows, past, count), None
        if position_ids is None:
            position_ids = torch.arange(past, past + count).expand(rows, -1)
        elif cache is None and attention_mask is None:
            starts = _sequence_starts(position_ids, rows)
        layers = decoder.layers[: decoder.config.num_hidden_layers]
        attends = tuple(hasattr(layer, "self_attn") for layer in layers)

        extending = None
        if cache is not None:
            extending = cache.extending(self._device, attends, real, restarts, self._version())
        with extending or contextlib.nullcontext() as state:
            kwargs[BATCH] = Batch(self._device, state, real[:, past:], starts, trains)
            output = type(decoder).forward(
                decoder,
                input_ids=input_ids,
                attention_mask=masks,
                position_ids=position_ids,
                inputs_embeds=inputs_embeds,
                use_cache=False,
                return_dict=True,
                **kwargs,
            )
        if wants_cache and trains:
            cache = UnfilledCache()
        result = type(output)(last_hidden_state=output.last_hidden_state, cache=cache)
        for name, value in output.items():  # one at a time, which keeps their order in the tuple
            result[name] = value
        return result.to_tuple() if return_dict is False else result
