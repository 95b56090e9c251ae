"""The NumPy forms of the kernels that read weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from linattn import dtypes
from linattn.integers import ceil_div
from linattn.operators.activation.reference import softplus
from linattn.operators.linear import reference
from linattn.operators.linear.layout import ITEM, Layout, Scales
from linattn.operators.linear.tables import Table

_DECODED_AT_ONCE = 2**22


def _strided(buffer: np.ndarray, rows: Any, width: int, stride: int) -> np.ndarray:
    return buffer[np.asarray(rows)[:, None] * stride + np.arange(width)]


def _units(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows).view(np.float32)[:, -1:]


def _decoded(a: Any, first: int, count: int) -> np.ndarray:
    rows = a.weight[first * a.weight_stride :][: count * a.weight_stride].reshape(count, -1)
    layout = Layout(a.LOW, a.HIGH, Scales(a.SCALES), a.ZERO, Table(a.TABLE), rows.dtype)
    values = layout.decode(rows.view(np.uint8), a.depth)
    is_in_units = getattr(a, "WEIGHT_UNITS", 0) and rows.dtype == dtypes.FLOAT16
    return values * _units(rows) if is_in_units else values


def _operand(a: Any, rows: np.ndarray, stride: int) -> np.ndarray:
    """As operand.h has it."""
    gate, weight = getattr(a, "gate", None), getattr(a, "norm_weight", None)
    return reference.operand(
        _strided(a.x, rows, a.depth, stride),
        None if weight is None else weight[: a.depth // getattr(a, "HEADS", 1)],
        None if gate is None else _strided(gate, rows, a.depth, stride),
        "sigmoid" if getattr(a, "SIGMOID", 0) else "silu",
        getattr(a, "INTERLEAVE", 1),
        a.eps,
    )


def _spread(count: int, item: int) -> np.ndarray:
    """Which element linear_prepare.cl puts in each place."""
    if not item:
        return np.arange(count)
    quads = np.arange(count).reshape(-1, 4, item // 4, 2, 2)
    return quads.transpose(0, 2, 4, 1, 3).ravel() if item == ITEM else quads.transpose(0, 2, 3, 1, 4).ravel()


def _finish(a: Any, rows: np.ndarray, y: np.ndarray) -> None:
    if a.bias is not None:
        y = y + a.bias[a.first :][: a.columns].astype(np.float64)
    y, rows = reference.gated_pairs(y) if a.PAIRS else y, rows[:, None]
    columns = (a.first >> a.PAIRS) + np.arange(y.shape[1])
    if a.rates is not None:
        heads, strength = columns - a.width, list(reference.STRENGTHS.values())[a.STRENGTH]
        decays, strengths = (heads >= 0) & (heads < a.heads), heads >= a.heads
        a.g[rows * a.heads + heads[decays]] = a.rates[heads[decays]].astype(np.float64) * softplus(
            y[:, decays]
        )
        a.beta[(rows - 1) * a.heads + heads[strengths]] = strength(y[:, strengths])
        y, columns = y[:, heads < 0], columns[heads < 0]
    if a.result is not None:
        cuts = np.array([0, a.cut1, a.cut2, a.cut3, a.width])
        section = np.searchsorted(cuts, columns, side="right")
        start, end = cuts[section - 1], cuts[section]
        places = a.rows * start + rows * (end - start) + columns - start
        a.result[places] = y if a.residual is None else y + a.residual[places].astype(np.float64)


def linear(a: Any) -> None:
    if a.routes is None:
        by_expert = {0: np.arange(a.rows)}
    else:
        routes = a.routes[: a.tiles * (1 + a.ROWS)].reshape(a.tiles, -1)
        listed = routes[:, 0]
        experts = (listed if a.slots is None else np.where(listed < 0, -1, a.slots[listed])) - a.first_expert
        by_expert = {e: routes[experts == e, 1:].ravel() for e in set(experts.tolist()) if 0 <= e < a.experts}
    step = max(1, _DECODED_AT_ONCE // a.depth)
    for expert, listed in by_expert.items():
        rows = listed[listed >= 0]
        if getattr(a, "X_UNITS", 0):
            stored = _strided(a.x, rows // a.share, a.x_stride, a.x_stride)
            order = _spread(a.x_stride - 16, (ITEM if a.LOW else 8) * hasattr(a, "DEEP"))
            x = stored[:, order.argsort()[: a.depth]].astype(np.float64) * _units(stored)
        else:
            x = _operand(a, rows // a.share, a.x_stride)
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
    x = np.pad(_operand(a, np.arange(a.groups), a.depth), ((0, 0), (0, a.width - 16 - a.depth)))
    factors = np.ones((a.groups, 1))
    if a.norm_weight is not None and a.HEADS == 1:  # it goes into the unit
        plain = a.x[: a.groups * a.depth].reshape(a.groups, -1).astype(np.float64)
        factors = ((plain * plain).mean(axis=1, keepdims=True) + a.eps) ** -0.5
    exponents = np.abs(x / factors).max(axis=1, keepdims=True).astype(np.float32).view(np.int32) >> 23
    units = np.ldexp(factors, np.clip(exponents - 140, -126, 126))
    result = a.result[: a.groups * a.width].reshape(a.groups, -1)
    result[:] = 0
    result[:, :-16] = (x / units)[:, _spread(a.width - 16, a.SPREAD)]
    result.view(np.float32)[:, -1:] = units


def embedding(a: Any) -> None:
    tokens = a.items // ceil_div(a.depth, ITEM if a.LOW else 8)
    result = a.result[: tokens * a.depth].reshape(tokens, -1)
    for token, row in enumerate(a.ids[:tokens].tolist()):
        if not 0 <= row < a.total:
            result[token] = np.nan
        elif a.first <= row < a.first + a.count:
            result[token] = _decoded(a, row - a.first, 1)[0] * a.scale
