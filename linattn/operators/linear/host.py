"""The NumPy forms of the kernels that read weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from linattn import dtypes
from linattn.integers import ceil_div
from linattn.operators.linear.layout import ITEM, Layout, Scales
from linattn.operators.linear.reference import gated_pairs
from linattn.operators.norm.reference import normalised

_DECODED_AT_ONCE = 2**22


def _strided(buffer: np.ndarray, rows: Any, width: int, stride: int) -> np.ndarray:
    return buffer[np.asarray(rows)[:, None] * stride + np.arange(width)]


def _units(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows).view(np.float32)[:, -1:]


def _decoded(a: Any, first: int, count: int) -> np.ndarray:
    rows = a.weight[first * a.weight_stride :][: count * a.weight_stride].reshape(count, -1)
    layout = Layout(a.LOW, a.HIGH, Scales(a.SCALES), a.ZERO, bool(a.TABLE), rows.dtype)
    values = layout.decode(rows.view(np.uint8), a.depth)
    is_in_units = getattr(a, "WEIGHT_UNITS", 0) and rows.dtype == dtypes.FLOAT16
    return values * _units(rows) if is_in_units else values


def _finish(a: Any, rows: np.ndarray, y: np.ndarray) -> None:
    if a.bias is not None:
        y = y + a.bias[: a.columns].astype(np.float64)
    y = gated_pairs(y) if a.PAIRS else y
    places = rows[:, None] * a.result_stride + np.arange(y.shape[1])
    a.result[places] = y if a.residual is None else y + a.residual[places].astype(np.float64)


def linear(a: Any) -> None:
    if a.routes is None:
        by_expert = {0: np.arange(a.rows)}
    else:
        routes = a.routes[: a.tiles * (1 + a.ROWS)].reshape(a.tiles, -1)
        experts = routes[:, 0] - a.first_expert
        by_expert = {e: routes[experts == e, 1:].ravel() for e in set(experts.tolist()) if 0 <= e < a.experts}
    step = max(1, _DECODED_AT_ONCE // a.depth)
    for expert, listed in by_expert.items():
        rows = listed[listed >= 0]
        stored = _strided(a.x, rows // a.share, a.x_stride, a.x_stride)
        x = stored[:, : a.depth].astype(np.float64) * (_units(stored) if getattr(a, "X_UNITS", 0) else 1)
        if a.norm_weight is not None:
            x = normalised(x, a.eps) * a.norm_weight[: a.depth].astype(np.float64)
        y = np.empty((a.splits, len(rows), a.columns))
        for first in range(0, a.columns, step):
            weights = _decoded(a, expert * a.columns + first, min(step, a.columns - first))
            for split in range(a.splits):
                own = slice(split * a.stretch, (split + 1) * a.stretch)
                y[split, :, first : first + step] = x[:, own] @ weights[:, own].T
        for split in range(a.splits):
            _finish(a, split * a.rows + rows, y[split])


def linear_finish(a: Any) -> None:
    partial = a.x[: a.splits * a.rows * a.x_stride].reshape(a.splits, a.rows, -1)
    _finish(a, np.arange(a.rows), partial[..., : a.columns].sum(axis=0, dtype=np.float64))


def linear_prepare(a: Any) -> None:
    x = a.x[: a.rows * a.depth].reshape(a.rows, -1).astype(np.float32)
    exponents = np.abs(x).max(axis=1, keepdims=True).view(np.int32) >> 23
    units = np.ldexp(np.float32(1), np.clip(exponents - 140, -126, 126))
    result = a.result[: a.rows * a.result_stride].reshape(a.rows, -1)
    result[:] = 0
    result[:, : a.depth] = x / units
    result.view(np.float32)[:, -1:] = units


def embedding(a: Any) -> None:
    tokens = a.items // ceil_div(a.depth, ITEM if a.LOW else 8)
    result = a.result[: tokens * a.depth].reshape(tokens, -1)
    for token, row in enumerate(a.ids[:tokens].tolist()):
        if not 0 <= row < a.total:
            result[token] = np.nan
        elif a.first <= row < a.first + a.count:
            result[token] = _decoded(a, row - a.first, 1)[0]
