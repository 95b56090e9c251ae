"""What the references share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

Outputs = dict[str, np.ndarray]


def exact(x: Any) -> np.ndarray:
    return np.asarray(x).astype(np.float64)


def weighted_sum(weights: np.ndarray, values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """`weights @ values`, where a value that is not finite reaches only the rows that have `seen` it."""
    is_finite = np.isfinite(values)
    if is_finite.all():
        return weights @ values
    is_spoilt = seen.astype(np.float32) @ ~is_finite > 0
    with np.errstate(invalid="ignore"):
        return np.where(is_spoilt, weights @ values, weights @ np.where(is_finite, values, 0))


def each_sequence(
    layer: Callable[..., Outputs],
    cu_seqlens: Sequence[int],
    tokens: dict[str, Any],
    states: dict[str, Any],
    summed: Collection[str] = (),
) -> Outputs:
    """Runs a layer on each packed sequence alone. `tokens` are cut along T and `states` along S.

    `out` and the gradients of `tokens` are joined along T, `summed` outputs added, the rest joined along S.
    """
    results = [
        layer(
            **{name: x[:, start:end] for name, x in tokens.items() if x is not None},
            **{name: x[row : row + 1] for name, x in states.items() if x is not None},
        )
        for row, (start, end) in enumerate(itertools.pairwise(np.asarray(cu_seqlens).tolist()))
    ]
    per_token = {"out", *(f"d_{name}" for name in tokens)}
    joined = {}
    for name in results[0]:
        parts = [result[name] for result in results]
        axis = int(name in per_token)
        joined[name] = np.sum(parts, axis=0) if name in summed else np.concatenate(parts, axis)
    return joined
