"""`experts` in float64."""

from __future__ import annotations

from typing import Any

import numpy as np

from linattn.operators.activation.reference import sigmoid, silu
from linattn.operators.linear.reference import gated_pairs, product
from linattn.operators.reference import Outputs, exact


def route(logits: np.ndarray, top_k: int, normalize: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each row's experts, the best first, and their shares."""
    chosen = np.argsort(-np.nan_to_num(logits, nan=np.inf), axis=1, kind="stable")[:, :top_k]
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    shares = np.take_along_axis(weights, chosen, axis=1)
    return chosen, shares / (shares if normalize else weights).sum(axis=1, keepdims=True)


def with_extras(out: np.ndarray, shared: Any, shared_gate: Any, residual: Any) -> np.ndarray:
    if shared is not None:
        out = out + exact(shared) * (1 if shared_gate is None else sigmoid(exact(shared_gate)))
    return out if residual is None else out + exact(residual)


def experts(
    x: Any,
    router_logits: Any,
    gate_weight: Any,
    down_weight: Any,
    top_k: int,
    up_weight: Any = None,
    shared: Any = None,
    shared_gate: Any = None,
    residual: Any = None,
    normalize: bool = True,
    **_: Any,
) -> Outputs:
    count, rows = router_logits.shape[-1], exact(x).reshape(-1, x.shape[-1])
    chosen, shares = route(exact(router_logits).reshape(-1, count), top_k, normalize)
    out = np.zeros_like(rows)
    for expert in np.unique(chosen).tolist():

        def through(weight: Any, values: np.ndarray, expert: int = expert) -> np.ndarray:
            size = weight.shape[0] // count
            return product(values, weight[expert * size : (expert + 1) * size])

        tokens, ranks = np.nonzero(chosen == expert)
        y = through(gate_weight, rows[tokens])
        hidden = gated_pairs(y) if up_weight is None else silu(y) * through(up_weight, rows[tokens])
        out[tokens] += shares[tokens, ranks, None] * through(down_weight, hidden)
    return {"out": with_extras(out.reshape(x.shape), shared, shared_gate, residual)}
