"""The activations in float64."""

from __future__ import annotations

from typing import Any

import numpy as np

from linattn.operators.reference import Outputs, exact


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def silu(x: np.ndarray) -> np.ndarray:
    return x * sigmoid(x)


def softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, x)


def gated_activation(gate: Any, up: Any, activation: str = "silu", **_: Any) -> Outputs:
    return {"out": (silu if activation == "silu" else sigmoid)(exact(gate)) * exact(up)}
