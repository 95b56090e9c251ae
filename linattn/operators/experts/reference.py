"""`experts` and `head_linear` in float64."""

from __future__ import annotations

from typing import Any

import numpy as np

from linattn.operators.activation.reference import sigmoid, silu
from linattn.operators.experts.routing import Routing
from linattn.operators.linear.reference import gated_pairs, product
from linattn.operators.reference import Outputs, exact


def with_extras(out: np.ndarray, shared: Any, shared_gate: Any, residual: Any) -> np.ndarray:
    if shared is not None:
        out = out + exact(shared) * (1 if shared_gate is None else sigmoid(exact(shared_gate)))
    return out if residual is None else out + exact(residual)


def experts(
    x: Any,
    router_logits: Any,
    down_weight: Any,
    gate_weight: Any = None,
    up_weight: Any = None,
    router_bias: Any = None,
    shared: Any = None,
    shared_gate: Any = None,
    residual: Any = None,
    activation: str = "silu",
    **params: Any,
) -> Outputs:
    count, rows = router_logits.shape[-1], exact(x).reshape(-1, x.shape[-1])
    bias = None if router_bias is None else exact(router_bias)
    chosen, shares = Routing.of(params).route(exact(router_logits).reshape(-1, count), bias)
    out = np.zeros_like(rows)
    for expert in np.unique(chosen).tolist():

        def through(weight: Any, values: np.ndarray, expert: int = expert) -> np.ndarray:
            size = weight.shape[0] // count
            return product(values, weight[expert * size : (expert + 1) * size])

        tokens, ranks = np.nonzero(chosen == expert)
        if activation == "squared_relu":
            hidden = np.maximum(through(up_weight, rows[tokens]), 0) ** 2
        elif up_weight is None:
            hidden = gated_pairs(through(gate_weight, rows[tokens]))
        else:
            hidden = silu(through(gate_weight, rows[tokens])) * through(up_weight, rows[tokens])
        out[tokens] += shares[tokens, ranks, None] * through(down_weight, hidden)
    return {"out": with_extras(out.reshape(x.shape), shared, shared_gate, residual)}


def head_linear(x: Any, weight: Any, **_: Any) -> Outputs:
    heads = x.shape[-2]
    size = weight.shape[0] // heads
    results = [product(exact(x)[..., h, :], weight[h * size : (h + 1) * size]) for h in range(heads)]
    return {"out": np.stack(results, axis=-2)}
