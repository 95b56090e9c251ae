"""Cases of the backward passes."""

from __future__ import annotations

import numpy as np

from linattn.check.case import Arrays, Case, Maker
from linattn.check.cases.recurrent import closed_gates, convolution, normal, repeated_key, rule
from linattn.dtypes import BFLOAT16, FLOAT16

_RULE, _CONV = "gated_delta_rule_backward", "conv_silu_backward"
_NORM = {"use_qk_l2norm": True}


def _with_gradients(forward: Maker, offsets: tuple[int, ...] = ()) -> Maker:
    """The inputs of a forward pass, and gradients of its outputs. With `offsets` its sequence is cut up."""

    def make(rng: np.random.Generator) -> Arrays:
        inputs = forward(rng)
        like = inputs["v" if "v" in inputs else "x"]
        inputs |= normal(rng, like.dtype, d_out=like.shape)
        if offsets:
            inputs["cu_seqlens"] = np.array(offsets, np.int32)
            for name in inputs.keys() & {"initial_state", "conv_state"}:
                inputs |= normal(
                    rng, inputs[name].dtype, **{name: (len(offsets) - 1, *inputs[name].shape[1:])}
                )
        if "initial_state" in inputs:
            inputs |= normal(rng, d_final_state=inputs["initial_state"].shape)
        return inputs

    return make


def _halved(make: Maker, dtype: np.dtype, **sizes: float) -> Maker:
    """The same with 16-bit rows, and with some inputs multiplied by their `sizes`."""

    def halved(rng: np.random.Generator) -> Arrays:
        inputs = make(rng)
        inputs |= {name: inputs[name] * size for name, size in sizes.items()}
        return inputs | {name: inputs[name].astype(dtype) for name in ("q", "k", "v", "d_out")}

    return halved


_PACKED = _with_gradients(rule(150), (0, 1, 1, 20, 150))
_WIDE = _with_gradients(rule(332, heads=(2, 4), widths=(128, 128)))
_BARE = _with_gradients(rule(100, batch=2, heads=(2, 2), widths=(64, 96), without="g initial_state"))

CASES = [
    Case(_RULE, "packed", _with_gradients(rule(70), (0, 1, 1, 20, 70))),
    Case(_RULE, "repeated-key", _with_gradients(repeated_key)),
    Case(_RULE, "closed-gates", _with_gradients(closed_gates)),
    Case(_RULE, "channel-gates", _with_gradients(rule(40, BFLOAT16, batch=2, channel_gates=True)), _NORM),
    Case(_RULE, "half", _halved(_PACKED, FLOAT16), _NORM),
    Case(_RULE, "half-repeated-key", _halved(_with_gradients(repeated_key), FLOAT16), full=True),
    Case(_RULE, "half-closed-gates", _halved(_with_gradients(closed_gates), FLOAT16), full=True),
    Case(_RULE, "half-no-gate", _halved(_BARE, BFLOAT16, d_out=1e-8), full=True),
    Case(_RULE, "half-wide", _halved(_WIDE, BFLOAT16, k=1e-6, v=1e6, d_out=1e4), _NORM, True),
    Case(_RULE, "odd", _with_gradients(rule(37, FLOAT16, heads=(2, 6), widths=(21, 35))), _NORM, True),
    Case(_RULE, "no-gate", _with_gradients(rule(37, without="g initial_state")), full=True),
    Case(_RULE, "wide", _WIDE, _NORM, True),
    Case(_RULE, "widest", _with_gradients(rule(300, heads=(1, 4), widths=(256, 256))), full=True),
    Case(_CONV, "packed", _with_gradients(convolution("x", 1, 70, batch=1), (0, 1, 1, 3, 70))),
    Case(_CONV, "long", _with_gradients(convolution("x", 1, 17000, BFLOAT16, conv_state=False)), full=True),
]
