"""`rope` in float64."""

from __future__ import annotations

from typing import Any

import numpy as np

from linattn.operators.norm.reference import normalised
from linattn.operators.reference import Outputs, exact


def rope(
    q: Any,
    positions: Any,
    frequencies: Any,
    k: Any = None,
    q_weight: Any = None,
    k_weight: Any = None,
    interleaved: bool = False,
    scale: float = 1.0,
    eps: float = 1e-6,
    **_: Any,
) -> Outputs:
    turns = scale * np.exp(1j * exact(positions)[..., None, None] * exact(frequencies))
    pairs = turns.shape[-1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )

    def rotated(x: np.ndarray, weight: Any) -> np.ndarray:
        x = x if weight is None else normalised(x, eps) * exact(weight)
        turned = (x[..., first] + 1j * x[..., second]) * turns
        x[..., first], x[..., second] = turned.real, turned.imag
        return x

    given = {"q": (q, q_weight), "k": (k, k_weight)}
    return {name: rotated(exact(x), weight) for name, (x, weight) in given.items() if x is not None}
