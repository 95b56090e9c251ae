"""The three kinds of token mixer. Projections, norms and rotations stay in PyTorch."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from linattn.errors import InputError
from linattn.transformers import training
from linattn.transformers.batch import Batch

# The keyword under which a decoder hands its layers the `Batch`.
BATCH = "linattn_batch"


def _batch(module: Any, kwargs: dict[str, Any]) -> Batch:
    if BATCH not in kwargs:
        raise InputError(
            f"a patched {type(module).__name__} was called on its own; call the model, or unpatch it"
        )
    return kwargs[BATCH]


def attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor,
    *,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """For `AttentionInterface`. The keys and values are only those of this pass's tokens."""
    batch = _batch(module, kwargs)
    tokens = {"q": query.transpose(1, 2), "k": key.transpose(1, 2), "v": value.transpose(1, 2)}
    if batch.trains:
        options = {"scaling": scaling, "dropout": dropout, "softcap": softcap, "s_aux": s_aux}
        heads = list(tokens.values())
        return training.attention(module, batch, heads, attention_mask, sliding_window, **options), None
    if dropout:
        raise InputError(f"attention_dropout is {dropout} in a pass without gradients; call model.eval()")
    others = {"sinks": s_aux}
    params: dict[str, Any] = {"scale": scaling, "softcap": softcap}
    if attention_mask.numel():  # the model around the decoder built it, with the window in it
        others["mask"] = batch.visible(attention_mask)
    else:
        params |= {"causal": True, "window": sliding_window}
    return batch.run("attention", module.layer_idx, tokens, others, **params), None


def _delta_inputs(module: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """qkv, the output's gate, and the logits of beta and of the decay."""
    if hasattr(module, "in_proj_qkv"):
        projections = (module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a)
        return tuple(project(hidden_states) for project in projections)
    # Qwen3-Next has two projections, whose outputs are interleaved by key head.
    *qkv, z, b, a = module.fix_query_key_value_ordering(
        module.in_proj_qkvz(hidden_states), module.in_proj_ba(hidden_states)
    )
    return torch.cat([part.flatten(2) for part in qkv], dim=-1), z, b, a


def _log_decay(module: Any, a: torch.Tensor) -> torch.Tensor:
    """-exp(A_log) softplus(a + dt_bias), by logarithms: one factor may overflow as the other vanishes."""
    x = a.double() + module.dt_bias
    return -(module.A_log + x.where(x < -40, functional.softplus(x.clamp(min=-40)).log())).exp().float()


def gated_delta_net(module: Any, hidden_states: torch.Tensor, *_: Any, **kwargs: Any) -> torch.Tensor:
    """The forward of the Qwen models' `GatedDeltaNet`."""
    batch = _batch(module, kwargs)
    qkv, z, b, a = _delta_inputs(module, hidden_states)
    if qkv.dtype == torch.float16:  # the output takes this type, and may not fit it until after the norm
        qkv = qkv.float()
    g, beta = _log_decay(module, a), b.float().sigmoid()
    if batch.trains:
        out = training.delta_rule(module, batch, qkv, g, beta)
    else:
        out = batch.run(
            "linear_attention",
            module.layer_idx,
            {"qkv": qkv, "g": g, "beta": beta},
            {"conv_weight": module.conv1d.weight, "conv_bias": module.conv1d.bias},
            num_k_heads=module.num_k_heads,
            head_k_dim=module.head_k_dim,
        )
    gated = module.norm(out.reshape(-1, module.head_v_dim), z.reshape(-1, module.head_v_dim)).to(z.dtype)
    return module.out_proj(gated.reshape(*hidden_states.shape[:2], module.value_dim))


def short_conv(module: Any, hidden_states: torch.Tensor, *_: Any, **kwargs: Any) -> torch.Tensor:
    """The forward of LFM2's `ShortConv`."""
    batch = _batch(module, kwargs)
    if batch.trains:
        return batch.each_sequence(partial(type(module).forward, module), hidden_states)
    tokens = {"bcx": module.in_proj(hidden_states)}
    weights = {"conv_weight": module.conv.weight, "conv_bias": module.conv.bias}
    return module.out_proj(batch.run("short_conv", module.layer_idx, tokens, weights))
