"""Causal depthwise convolutions. x is [B,T,D], weights [D,W] and states [B,D,W-1], oldest first."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from linattn.operators.reference import Outputs, each_sequence, exact


def with_past(x: Any, conv_state: Any, width: int) -> np.ndarray:
    """x behind the W-1 inputs that came before it."""
    x = exact(x)
    past = np.zeros((x.shape[0], x.shape[2], width - 1)) if conv_state is None else exact(conv_state)
    return np.concatenate([past.transpose(0, 2, 1), x], axis=1)


def convolve(x: Any, conv_weight: Any, conv_bias: Any, conv_state: Any) -> np.ndarray:
    weight = exact(conv_weight).reshape(x.shape[2], -1)
    inputs, tokens = with_past(x, conv_state, weight.shape[1]), x.shape[1]
    taps = [inputs[:, tap : tap + tokens] * weight[:, tap] for tap in range(weight.shape[1])]
    return sum(taps, np.zeros(x.shape) if conv_bias is None else exact(conv_bias))


def conv_silu(
    x: Any, conv_weight: Any, conv_bias: Any = None, conv_state: Any = None, cu_seqlens: Any = None
) -> Outputs:
    if cu_seqlens is not None:
        layer = functools.partial(conv_silu, conv_weight=conv_weight, conv_bias=conv_bias)
        return each_sequence(layer, cu_seqlens, {"x": x}, {"conv_state": conv_state})
    y = convolve(x, conv_weight, conv_bias, conv_state)
    return {"out": y * np.exp(-np.logaddexp(0, -y))}


def conv_state_update(x: Any, conv_state: Any = None, width: int | None = None) -> Outputs:
    inputs = with_past(x, conv_state, width or conv_state.shape[2] + 1)
    return {"conv_state": inputs[:, x.shape[1] :].transpose(0, 2, 1)}


def short_conv(
    bcx: Any,
    conv_weight: Any,
    conv_bias: Any = None,
    conv_state: Any = None,
    cu_seqlens: Any = None,
    channels_first: bool = False,
) -> Outputs:
    bcx = exact(bcx).transpose(0, 2, 1) if channels_first else exact(bcx)
    if cu_seqlens is not None:
        layer = functools.partial(short_conv, conv_weight=conv_weight, conv_bias=conv_bias)
        return each_sequence(layer, cu_seqlens, {"bcx": bcx}, {"conv_state": conv_state})
    b, c, x = np.split(bcx, 3, axis=2)
    out = c * convolve(b * x, conv_weight, conv_bias, conv_state)
    return {"out": out} | conv_state_update(b * x, conv_state, conv_weight.shape[-1])
