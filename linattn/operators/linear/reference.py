"""`linear` and `embedding` in float64.

A matrix of weights may be anything whose rows can be sliced and given to NumPy, so it is never held whole.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from linattn.operators.activation.reference import silu
from linattn.operators.norm.reference import normalised
from linattn.operators.reference import Outputs, exact

_AT_ONCE = 2**22  # weights


def gated_pairs(y: np.ndarray) -> np.ndarray:
    return silu(y[..., 0::2]) * y[..., 1::2]


def product(x: np.ndarray, weight: Any) -> np.ndarray:
    step = max(1, _AT_ONCE // weight.shape[1])
    return np.concatenate(
        [x @ exact(weight[n : n + step]).T for n in range(0, weight.shape[0], step)], axis=-1
    )


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    residual: Any = None,
    norm_weight: Any = None,
    activation: str | None = None,
    eps: float = 1e-6,
    **_: Any,
) -> Outputs:
    x = exact(x) if norm_weight is None else normalised(exact(x), eps) * exact(norm_weight)
    y = product(x, weight) + (0 if bias is None else exact(bias))
    y = gated_pairs(y) if activation else y
    return {"out": y if residual is None else y + exact(residual)}


def embedding(ids: Any, weight: Any, **_: Any) -> Outputs:
    ids, (count, width) = np.asarray(ids), weight.shape
    rows = [
        exact(weight[i : i + 1])[0] if 0 <= i < count else np.full(width, np.nan)
        for i in ids.ravel().tolist()
    ]
    return {"out": np.array(rows).reshape(*ids.shape, width)}
