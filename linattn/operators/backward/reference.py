"""The backward passes in float64, token by token. `d_x` is the gradient of x."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from linattn.operators.conv.reference import convolve, with_past
from linattn.operators.delta.reference import per_value_head, with_rows
from linattn.operators.reference import Outputs, each_sequence, exact

_KEPT_EVERY = 64  # tokens between the states that are kept; the others are computed again


def _through_rule(q: Any, k: Any, v: Any, decay: Any, beta: Any, S: Any, d_out: Any, dS: Any) -> Outputs:
    """q, k and `decay` are [B,T,Hv,K]."""

    def step(S: np.ndarray, t: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        decayed = S * decay[:, t, :, :, None]
        residual = v[:, t] - (k[:, t, :, None] @ decayed)[:, :, 0]
        written = beta[:, t, :, None] * residual
        return decayed, residual, decayed + k[:, t, :, :, None] * written[:, :, None]

    tokens, kept = v.shape[1], {}
    for t in range(tokens):
        if t % _KEPT_EVERY == 0:
            kept[t] = S
        S = step(S, t)[2]
    dq, dk, dv, dg, dbeta = map(np.empty_like, (q, k, v, k, beta))
    for first, S in reversed(kept.items()):
        steps = {}
        for t in range(first, min(tokens, first + _KEPT_EVERY)):
            steps[t] = step(S, t)
            S = steps[t][2]
        for t, (decayed, residual, after) in reversed(steps.items()):
            dq[:, t] = (after @ d_out[:, t, :, :, None])[..., 0]
            dS = dS + q[:, t, :, :, None] * d_out[:, t, :, None]
            d_written = (k[:, t, :, None] @ dS)[:, :, 0]
            dbeta[:, t] = (d_written * residual).sum(-1)
            dv[:, t] = beta[:, t, :, None] * d_written
            written = beta[:, t, :, None] * residual
            dk[:, t] = (dS @ written[..., None] - decayed @ dv[:, t, :, :, None])[..., 0]
            dS = dS - k[:, t, :, :, None] * dv[:, t, :, None]
            dg[:, t] = (dS * decayed).sum(-1)
            dS = dS * decay[:, t, :, :, None]
    return {"d_q": dq, "d_k": dk, "d_v": dv, "d_g": dg, "d_beta": dbeta, "d_initial_state": dS}


def gated_delta_rule_backward(
    q: Any,
    k: Any,
    v: Any,
    beta: Any,
    d_out: Any,
    g: Any = None,
    initial_state: Any = None,
    d_final_state: Any = None,
    cu_seqlens: Any = None,
    scale: float | None = None,
    use_qk_l2norm: bool = False,
) -> Outputs:
    if cu_seqlens is not None:
        backward = functools.partial(gated_delta_rule_backward, scale=scale, use_qk_l2norm=use_qk_l2norm)
        tokens = {"q": q, "k": k, "v": v, "beta": beta, "d_out": d_out, "g": g}
        states = {"initial_state": initial_state, "d_final_state": d_final_state}
        return each_sequence(backward, cu_seqlens, tokens, states)
    (batch, count, key_heads, depth), heads = k.shape, v.shape[2]
    rows = {"d_q": exact(q), "d_k": exact(k)}
    norms = {name: np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for name, x in rows.items()}
    if use_qk_l2norm:
        rows = {name: x / norms[name] for name, x in rows.items()}
    zeros = np.zeros((batch, heads, depth, v.shape[3]))
    result = _through_rule(
        per_value_head(rows["d_q"], heads),
        per_value_head(rows["d_k"], heads),
        exact(v),
        np.ones((batch, count, heads, 1)) if g is None else np.exp(with_rows(g)),
        exact(beta),
        zeros if initial_state is None else exact(initial_state),
        exact(d_out) * (depth**-0.5 if scale is None else scale),
        zeros if d_final_state is None else exact(d_final_state),
    )
    for name, x in rows.items():
        summed = result[name].reshape(batch, count, key_heads, heads // key_heads, depth).sum(3)
        along = (summed * x).sum(-1, keepdims=True)
        result[name] = (summed - along * x) / norms[name] if use_qk_l2norm else summed
    if g is None:
        del result["d_g"]
    elif g.ndim == 3:
        result["d_g"] = result["d_g"].sum(-1)
    if initial_state is None:
        del result["d_initial_state"]
    return result


def conv_silu_backward(
    x: Any,
    conv_weight: Any,
    d_out: Any,
    conv_bias: Any = None,
    conv_state: Any = None,
    cu_seqlens: Any = None,
) -> Outputs:
    if cu_seqlens is not None:
        backward = functools.partial(conv_silu_backward, conv_weight=conv_weight, conv_bias=conv_bias)
        tokens, states = {"x": x, "d_out": d_out}, {"conv_state": conv_state}
        return each_sequence(backward, cu_seqlens, tokens, states, summed=("d_conv_weight", "d_conv_bias"))
    weight, count = exact(conv_weight).reshape(x.shape[2], -1), x.shape[1]
    width = weight.shape[1]
    inputs, y = with_past(x, conv_state, width), convolve(x, conv_weight, conv_bias, conv_state)
    rising, falling = np.exp(-np.logaddexp(0, -y)), np.exp(-np.logaddexp(0, y))
    dy = exact(d_out) * rising * (1 + y * falling)
    d_inputs, d_weight = np.zeros_like(inputs), np.empty_like(weight)
    for tap in range(width):
        d_inputs[:, tap : tap + count] += dy * weight[:, tap]
        d_weight[:, tap] = (dy * inputs[:, tap : tap + count]).sum((0, 1))
    result = {"d_x": d_inputs[:, width - 1 :], "d_conv_weight": d_weight.reshape(conv_weight.shape)}
    if conv_bias is not None:
        result["d_conv_bias"] = dy.sum((0, 1))
    if conv_state is not None:
        result["d_conv_state"] = d_inputs[:, : width - 1].transpose(0, 2, 1)
    return result
