"""The gated delta rule, token by token, and the Gated DeltaNet layer around it."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from linattn.operators.conv.reference import conv_silu, conv_state_update
from linattn.operators.reference import Outputs, each_sequence, exact


def l2_norm(x: Any) -> Outputs:
    x = exact(x)
    return {"out": x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)}


def per_value_head(x: Any, heads: int) -> np.ndarray:
    """[B,T,Hk,K] as [B,T,Hv,K]: value head h uses key head h // (Hv // Hk)."""
    return np.repeat(exact(x), heads // x.shape[2], axis=2)


def with_rows(g: Any) -> np.ndarray:
    """Gates with a last axis over the rows of S, of size K or 1."""
    return exact(g) if g.ndim == 4 else exact(g)[..., None]


def skipped(skip: Any, v: Any) -> np.ndarray:
    return exact(skip)[:, None] * exact(v)


def recurrence(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, delta: bool) -> tuple[np.ndarray, ...]:
    """Returns Sᵀq for each token, what each token wrote along its key, and the last S."""
    batch, tokens, heads, width = v.shape
    q, k, written = per_value_head(q, heads), per_value_head(k, heads), exact(v)
    S = np.zeros((batch, heads, k.shape[3], width)) if state is None else exact(state)
    out = np.empty(v.shape)
    decay = None if g is None else np.exp(with_rows(g))
    for t in range(tokens):
        if decay is not None:
            S *= decay[:, t, :, :, None]
        if delta:
            written[:, t] -= (k[:, t, :, None] @ S)[:, :, 0]
        if beta is not None:
            written[:, t] *= exact(beta[:, t, :, None])
        S += k[:, t, :, :, None] * written[:, t, :, None]
        out[:, t] = (q[:, t, :, None] @ S)[:, :, 0]
    return out, written, S


def gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any = None,
    beta: Any = None,
    initial_state: Any = None,
    cu_seqlens: Any = None,
    scale: float | None = None,
    use_qk_l2norm: bool = False,
    delta: bool = True,
    dt: Any = None,
    skip: Any = None,
) -> Outputs:
    if cu_seqlens is not None:
        layer = functools.partial(
            gated_delta_rule, scale=scale, use_qk_l2norm=use_qk_l2norm, delta=delta, skip=skip
        )
        tokens = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "dt": dt}
        return each_sequence(layer, cu_seqlens, tokens, {"initial_state": initial_state})
    if use_qk_l2norm:
        q, k = l2_norm(q)["out"], l2_norm(k)["out"]
    out, _, state = recurrence(q, k, v, g, beta if delta else dt, initial_state, delta)
    out *= k.shape[3] ** -0.5 if scale is None else scale
    return {"out": out if skip is None else out + skipped(skip, v), "final_state": state}


def linear_attention(
    qkv: Any,
    conv_weight: Any,
    g: Any = None,
    beta: Any = None,
    conv_bias: Any = None,
    conv_state: Any = None,
    initial_state: Any = None,
    cu_seqlens: Any = None,
    *,
    dt: Any = None,
    skip: Any = None,
    num_k_heads: int,
    head_k_dim: int,
    num_v_heads: int | None = None,
    use_qk_l2norm: bool = True,
    scale: float | None = None,
    delta: bool = True,
    channels_first: bool = False,
) -> Outputs:
    qkv = exact(qkv).transpose(0, 2, 1) if channels_first else exact(qkv)
    heads = num_v_heads or next(x for x in (g, beta, dt) if x is not None).shape[2]
    keys = num_k_heads * head_k_dim

    def layer(qkv: np.ndarray, conv_state: Any = None, **gates: Any) -> Outputs:
        q, k, v = np.split(
            conv_silu(qkv, conv_weight, conv_bias, conv_state)["out"], [keys, 2 * keys], axis=2
        )
        q, k = (x.reshape(*x.shape[:2], num_k_heads, head_k_dim) for x in (q, k))
        v = v.reshape(*v.shape[:2], heads, v.shape[2] // heads)
        result = gated_delta_rule(
            q, k, v, **gates, scale=scale, use_qk_l2norm=use_qk_l2norm, delta=delta, skip=skip
        )
        return result | conv_state_update(qkv, conv_state, conv_weight.shape[-1])

    tokens = {"qkv": qkv, "g": g, "beta": beta, "dt": dt}
    states = {"conv_state": conv_state, "initial_state": initial_state}
    return (
        layer(**tokens, **states) if cu_seqlens is None else each_sequence(layer, cu_seqlens, tokens, states)
    )
