"""`linear` and `embedding` in float64.

A matrix of weights may be anything whose rows can be sliced and given to NumPy, so it is never held whole.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from linattn.operators.activation.reference import gated_activation, sigmoid, silu, softplus
from linattn.operators.norm.reference import normalised
from linattn.operators.reference import Outputs, exact

_AT_ONCE = 2**22  # weights

# The write strengths of Gated DeltaNet, without and with negative eigenvalues, and of Mamba-2.
STRENGTHS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sigmoid": sigmoid,
    "double_sigmoid": lambda b: 2 * sigmoid(b),
    "softplus": softplus,
}


def gated_pairs(y: np.ndarray) -> np.ndarray:
    return silu(y[..., 0::2]) * y[..., 1::2]


def product(x: np.ndarray, weight: Any) -> np.ndarray:
    step = max(1, _AT_ONCE // weight.shape[1])
    return np.concatenate(
        [x @ exact(weight[n : n + step]).T for n in range(0, weight.shape[0], step)], axis=-1
    )


def operand(
    x: Any, norm_weight: Any, gate: Any, gate_activation: str, interleave: int, eps: float
) -> np.ndarray:
    x = exact(x)
    opened = 1 if gate is None else gated_activation(gate, 1, gate_activation)["out"]
    if norm_weight is None:
        return x * opened
    width = norm_weight.shape[0]
    heads = (*x.shape[:-1], x.shape[-1] // width // interleave, interleave, width)
    normed = (normalised(x.reshape(heads), eps) * exact(norm_weight)).reshape(x.shape)
    return (normed * opened).reshape(heads).swapaxes(-2, -3).reshape(x.shape)


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    residual: Any = None,
    norm_weight: Any = None,
    gate: Any = None,
    rates: Any = None,
    activation: str | None = None,
    gate_activation: str = "silu",
    beta_activation: str = "sigmoid",
    interleave: int = 1,
    sections: tuple[int, ...] | None = None,
    eps: float = 1e-6,
    **_: Any,
) -> Outputs:
    y = product(operand(x, norm_weight, gate, gate_activation, interleave, eps), weight)
    y, gates = y + (0 if bias is None else exact(bias)), {}
    if rates is not None:
        y, a, b = np.split(y, [-2 * rates.shape[0], -rates.shape[0]], axis=-1)
        gates = {"g": exact(rates) * softplus(a), "beta": STRENGTHS[beta_activation](b)}
    y = gated_pairs(y) if activation else y
    y = y if residual is None else y + exact(residual)
    if sections:
        y = np.concatenate(
            [part.ravel() for part in np.split(y, np.cumsum(sections[:-1], dtype=int), axis=-1)]
        )
    return {"out": y} | gates


def embedding(ids: Any, weight: Any, scale: float = 1.0, **_: Any) -> Outputs:
    ids, (count, width) = np.asarray(ids), weight.shape
    rows = [
        exact(weight[i : i + 1])[0] if 0 <= i < count else np.full(width, np.nan)
        for i in ids.ravel().tolist()
    ]
    return {"out": scale * np.array(rows).reshape(*ids.shape, width)}
