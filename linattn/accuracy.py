"""The measure of accuracy that linattn promises and checks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np


def relative_error(result: Any, reference: Any) -> float:
    """‖result - reference‖ / ‖reference‖. Infinite if the shapes differ or anything is not finite."""
    ours, exact = np.asarray(result).astype(np.float64), np.asarray(reference).astype(np.float64)
    if ours.shape != exact.shape or not (np.isfinite(ours).all() and np.isfinite(exact).all()):
        return math.inf
    distance, size = float(np.linalg.norm(ours - exact)), float(np.linalg.norm(exact))
    if not size:
        return math.inf if distance else 0.0
    return distance / size
