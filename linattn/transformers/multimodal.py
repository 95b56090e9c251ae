"""The multimodal models that do more than hand a decoder its embeddings.

Gemma 3 and PaliGemma build the attention masks themselves, because the tokens of an image or of a prefix
see each other in both directions. Qwen3.5 keeps an offset of the rotary positions outside the cache.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin

from linattn.errors import InputError
from linattn.transformers.cache import DeviceCache, adopt
from linattn.transformers.decoder import HANDOVER, NO_MASK, Handover
from linattn.transformers.overrides import Override, override

# The value of `token_type_ids` at tokens that see each other, by the class that builds masks from it.
_TWO_WAY_TYPES = {"Gemma3Model": 1, "PaliGemmaModel": 0}
# These pass keys and values from one decoder to another, as tensors.
_SHARING_CACHES = ("PI0Model", "PI05Model")


class _Length(DynamicCache):
    """Stands in for a `DeviceCache` in the model's own code, which asks for its length and its layers."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length


def check(module: Any) -> None:
    if (name := type(module).__name__) in _SHARING_CACHES:
        raise InputError(f"model has a {name}, whose decoders share one cache; linattn does not support it")


def _two_way_type(module: Any) -> int | None:
    names = (base.__name__ for base in type(module).__mro__)
    return next((_TWO_WAY_TYPES[name] for name in names if name in _TWO_WAY_TYPES), None)


def _by_name(method: Override, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    named = dict(zip(inspect.signature(method.original).parameters, args, strict=False), **kwargs)
    if (former := named.pop("past_key_values", None)) is not None:
        named["cache"] = former
    return named


def _forward_with_masks(method: Override, *args: Any, **kwargs: Any) -> Any:
    """The model builds its masks only for a first pass that may need them. Any other pass is causal."""
    given = _by_name(method, args, kwargs)
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if tokens is None:
        return method.original(**given)
    cache = None if given.get("cache") is None else adopt(given["cache"])
    past = 0 if cache is None else cache.get_seq_length()
    marked, types = _two_way_type(method.owner), given.get("token_type_ids")
    is_two_way = types is not None and bool((types[:, -tokens.shape[1] :] == marked).sum(1).max() > 1)
    # PaliGemma, which marks its prefix with 0, heeds that in later passes only if they bring an image.
    if past and is_two_way and (marked or given.get("pixel_values") is not None):
        raise InputError(
            f"token_type_ids mark an image, and the cache holds {past} tokens; a patched "
            f"{type(method.owner).__name__} reads images only in a cache's first pass: "
            "pass the whole conversation, with an empty cache and no prefill_chunk_size"
        )
    may_be_packed = cache is None and given.get("position_ids") is not None
    builds_masks = not past and (
        is_two_way or may_be_packed or not method.decoder.layers[0].self_attn.is_causal
    )
    given[HANDOVER] = Handover(given.get("attention_mask"), cache, builds_masks)
    given["cache"] = None if cache is None else _Length(past)
    if not builds_masks:
        given.update(attention_mask=NO_MASK, token_type_ids=None)
    return method.original(**given)


def _restore_offsets(holder: Any, cache: Any) -> None:
    if isinstance(cache, DeviceCache) and cache.is_from_file:
        holder.rope_deltas = cache.rope_deltas


def _forward_with_offsets(method: Override, *args: Any, **kwargs: Any) -> Any:
    """The cache notes the model's offsets, so that a model in another process can continue from its file."""
    given = _by_name(method, args, kwargs)
    if given.get("position_ids") is None:
        _restore_offsets(method.owner, given.get("cache"))
    output = method.original(**given)
    for part in output if isinstance(output, tuple) else output.values():
        if isinstance(part, DeviceCache):
            part.rope_deltas = method.owner.rope_deltas
    return output


def _prepare_positions(method: Override, inputs: torch.Tensor, model_kwargs: dict[str, Any]) -> Any:
    _restore_offsets(method.owner.model, model_kwargs.get("cache"))
    return method.original(inputs, model_kwargs)


def take_over(module: Any, decoder: Any) -> None:
    """Changes `module`, which holds `decoder`, if it is one of these models."""
    if _two_way_type(module) is not None:
        override(module, "forward", _forward_with_masks, decoder)
    elif hasattr(module, "rope_deltas") and decoder in module.children():
        override(module, "forward", _forward_with_offsets, decoder)
    elif isinstance(module, GenerationMixin) and hasattr(getattr(module, "model", None), "rope_deltas"):
        holder: Any = module
        override(holder, "_prepare_position_ids_for_generation", _prepare_positions, decoder)
