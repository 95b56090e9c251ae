"""Batches and packed sequences, for the references."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Outputs = dict[str, np.ndarray]


def exact(x: Any) -> np.ndarray:
    return np.asarray(x).astype(np.float64)


def each_sequence(
    layer: Callable[..., Outputs], cu_seqlens: Sequence[int], tokens: dict[str, Any], states: dict[str, Any]
) -> Outputs:
    """Runs a layer on each packed sequence alone. `tokens` are cut along T and `states` along S."""
    results = [
        layer(
            **{name: x[:, start:end] for name, x in tokens.items() if x is not None},
            **{name: x[row : row + 1] for name, x in states.items() if x is not None},
        )
        for row, (start, end) in enumerate(itertools.pairwise(np.asarray(cu_seqlens).tolist()))
    ]
    return {name: np.concatenate([r[name] for r in results], axis=int(name == "out")) for name in results[0]}
