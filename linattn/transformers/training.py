"""The token mixers in a pass that needs gradients. Only the gated-delta layer has backward ops."""

from __future__ import annotations

import sys
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from linattn.transformers.batch import Batch


def needs_gradients(decoder: Any, input_ids: torch.Tensor | None, inputs_embeds: torch.Tensor | None) -> bool:
    if not torch.is_grad_enabled():
        return False
    if any(weight.requires_grad for weight in decoder.parameters()):
        return True
    if inputs_embeds is None and input_ids is not None:  # a hook may make the embeddings need them
        inputs_embeds = decoder.get_input_embeddings()(input_ids[:, :1])
    return inputs_embeds is not None and inputs_embeds.requires_grad


def delta_rule(
    module: Any, batch: Batch, qkv: torch.Tensor, g: torch.Tensor, beta: torch.Tensor
) -> torch.Tensor:
    """What the op `linear_attention` computes, in the two ops that have a backward pass."""
    weights = {"conv_weight": module.conv1d.weight, "conv_bias": module.conv1d.bias}
    mixed = batch.run("conv_silu", module.layer_idx, {"x": qkv}, weights)
    q, k, v = mixed.split([module.key_dim, module.key_dim, module.value_dim], dim=-1)
    tokens = {
        "q": q.unflatten(2, (module.num_k_heads, -1)),
        "k": k.unflatten(2, (module.num_k_heads, -1)),
        "v": v.unflatten(2, (module.num_v_heads, -1)),
        "g": g,
        "beta": beta,
    }
    return batch.run("gated_delta_rule", module.layer_idx, tokens, {}, use_qk_l2norm=True)


def _causal_mask(count: int, window: int | None, dtype: torch.dtype) -> torch.Tensor:
    distances = torch.arange(count)[:, None] - torch.arange(count)
    is_hidden = (distances < 0) | (distances >= (window or count))
    return torch.zeros(1, 1, count, count, dtype=dtype).masked_fill(is_hidden, torch.finfo(dtype).min)


def attention(
    module: Any,
    batch: Batch,
    heads: list[torch.Tensor],
    mask: torch.Tensor,
    window: int | None,
    **options: Any,
) -> torch.Tensor:
    """transformers' own, on q, k and v [B,T,heads,D]. PyTorch's fused kernel has no softcap and no sinks."""
    is_plain = options["softcap"] is None and options["s_aux"] is None
    is_fused = is_plain and module.config.original._attn_implementation != "eager"  # noqa: SLF001
    own = sdpa_attention_forward if is_fused else sys.modules[type(module).__module__].eager_attention_forward

    def attend(*heads: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.transpose(1, 2) for x in heads)
        if mask.numel():
            return own(module, q, k, v, mask, **options)[0]
        causal = None if is_fused and window is None else _causal_mask(q.shape[2], window, q.dtype)
        return own(module, q, k, v, causal, **options)[0]

    # A mask that the model around the decoder built has the padding and the window in it.
    return attend(*heads) if mask.numel() else batch.each_sequence(attend, *heads)
