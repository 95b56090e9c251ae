"""The NumPy forms of the attention kernels. They read the same tables and pages as a device."""

from __future__ import annotations

from typing import Any

import numpy as np

from linattn import dtypes
from linattn.memory.page_codes import SMALLEST_RANGE, decode, encode
from linattn.memory.page_format import CENTRES, PAGE, PageFormat, padded, page_count
from linattn.operators.attention.reference import NO_SCORE, finish, mask_bias
from linattn.operators.reference import weighted_sum

_TYPES = {code: dtype for dtype, code in dtypes.CODES.items()}
_BLOCK_PAGES = 16


def _page(a: Any, page: int, padding: bool = False) -> dict[str, np.ndarray]:
    format = PageFormat(a.kv_heads, a.D, a.DV, _TYPES[a.K_TYPE], _TYPES[a.V_TYPE])
    return format.views(getattr(a, f"segment{page & 7}")[page & ~7 :].view(np.uint8), padding)


def _rows(flat: np.ndarray, first: int, count: int, *shape: int) -> np.ndarray:
    size = int(np.prod(shape))
    return flat[first * size : (first + count) * size].reshape(count, *shape)


def _runs(a: Any) -> list[list[int]]:
    return [run for run in _rows(a.pages, 0, a.runs, 4).tolist() if run[1]]


def kv_cache_update(a: Any) -> None:
    for token, count, page, slot in _runs(a):
        for name, whole in _page(a, page, padding=True).items():
            whole[slice(0, 2 * (slot == 0)) if name == CENTRES else slice(slot, slot + count)] = 0
        views = _page(a, page)
        for name, flat, width in (("k", a.k, a.D), ("v", a.v, a.DV)):
            encode(name, views, slot, _rows(flat, token, count, a.kv_heads, width))


def kv_cache_read(a: Any) -> None:
    for token, count, page, slot in _runs(a):
        views = _page(a, page)
        _rows(a.k, token, count, a.kv_heads, a.D)[:] = views["k"][slot : slot + count]
        _rows(a.v, token, count, a.kv_heads, a.DV)[:] = views["v"][slot : slot + count]


def _partial(a: Any, rows: int) -> np.ndarray:
    return _rows(a.partial, 0, rows, padded(a.DV) + 4)


def _store_result(a: Any, rows: np.ndarray, top: np.ndarray, total: np.ndarray, acc: np.ndarray) -> None:
    sinks = None if a.sinks is None else a.sinks[rows % (a.kv_heads * a.share)]
    seen = np.where(total[..., None] == 0, 0.0, acc)  # as the kernels do, whatever an earlier launch left
    _rows(a.result, 0, int(rows.max()) + 1, a.DV)[rows] = finish(top, total, seen, sinks)


def _keys_and_values(a: Any, page_list: int, first: int, end: int) -> list[np.ndarray]:
    """[heads, keys, width] each, from a key that starts a page."""
    pages = [_page(a, int(a.pages[page_list + index])) for index in range(first // PAGE, page_count(end))]
    joined = [np.concatenate([decode(name, page) for page in pages])[: end - first] for name in "kv"]
    return [x.astype(np.float64).swapaxes(0, 1) for x in joined]


def _attend_tile(a: Any, tile: list[int]) -> None:
    sequence, first_row, count, queries, added, token, mask_start, _ = tile
    past, first_key, end_key, page_list = a.pages[a.sequences_at + 4 * sequence :][:4].tolist()
    query, member = np.divmod(np.arange(first_row, first_row + count), a.share)
    heads = np.arange(a.kv_heads)[:, None] * a.share + member
    rows = (token + query) * a.kv_heads * a.share + heads
    last = query + past + added - queries
    end_key = min(end_key, past + added)
    if a.window:
        first_key = max(first_key, (int(last[0]) + 1 - a.window) // PAGE * PAGE)
        end_key = min(end_key, int(last[-1]) + 1)

    q = _rows(a.q, 0, int(rows.max()) + 1, a.D)[rows].astype(np.float32)
    if a.Q_INT8:
        size = np.abs(q).max(axis=-1, keepdims=True)
        q = np.rint(q * (127 / np.maximum(size, SMALLEST_RANGE))).astype(np.float64) * (size / 127)
    stats = padded(a.DV)
    top, total, acc = np.full(rows.shape, NO_SCORE), np.zeros(rows.shape), np.zeros((*rows.shape, a.DV))
    if a.resume:
        held = _partial(a, int(rows.max()) + 1)[rows].astype(np.float64)
        top, total, acc = held[..., stats], held[..., stats + 1], held[..., : a.DV]

    for first in range(first_key, end_key, _BLOCK_PAGES * PAGE):
        keys = np.arange(first, min(end_key, first + _BLOCK_PAGES * PAGE))
        k, v = _keys_and_values(a, a.sequences_at + page_list, first, first + keys.size)
        bias = np.zeros((*rows.shape, keys.size))
        if a.mask is not None:
            columns = keys - past * a.mask_new
            starts = mask_start + heads * a.mask_head + query * a.mask_query
            bias[..., columns >= 0] = mask_bias(a.mask[starts[..., None] + columns[columns >= 0]])
        if a.window:
            behind = last[:, None] - keys
            bias[:, (behind < 0) | (behind >= a.window)] = -np.inf
        hidden = bias == -np.inf
        scores = q @ k.swapaxes(1, 2) * a.scale
        if a.softcap:
            scores = a.softcap * np.tanh(scores / a.softcap)
        scores = np.where(hidden, -np.inf, scores + bias)
        peak = np.maximum(top, scores.max(axis=-1))
        kept, weights = np.exp(top - peak), np.exp(scores - peak[..., None])
        top, total = peak, total * kept + weights.sum(axis=-1)
        acc = acc * kept[..., None] + weighted_sum(weights, v, ~hidden)

    if a.direct:
        _store_result(a, rows, top, total, acc)
    else:
        partial = _partial(a, int(rows.max()) + 1)
        # The sums follow `top` as it is stored.
        stored = top.astype(np.float32)
        shift = np.exp(np.where(np.abs(top - stored) < 1, top - stored, 0))
        partial[rows, : a.DV], partial[rows, a.DV : stats] = acc * shift[..., None], 0
        partial[rows, stats], partial[rows, stats + 1] = stored, total * shift


def kblock_softmax(a: Any) -> None:
    if a.splits > 1:
        raise NotImplementedError("how keys are dealt to splits is each kernel's own choice")
    for tile in _rows(a.pages, 0, a.groups // a.kv_heads, 8).tolist():
        if tile[2]:
            _attend_tile(a, tile)


def attention_combine(a: Any) -> None:
    stats, (first, end) = padded(a.DV), (a.extent[:2] * a.kv_heads * a.share).tolist()
    partial = _rows(a.partial, 0, end, a.splits, stats + 4)[first:].astype(np.float64)
    top = partial[..., stats].max(axis=1)
    merged = np.einsum("rs,rsi->ri", np.exp(partial[..., stats] - top[:, None]), partial)
    _store_result(a, np.arange(first, end), top, merged[:, stats + 1], merged[:, : a.DV])


def softmax_rows(a: Any) -> None:
    stats = padded(a.DV)
    rows = a.items // (stats + 4)
    partial = _partial(a, rows)
    if a.PACK:
        partial[:] = 0
    for outside, inside in (
        (_rows(a.sums, 0, rows, a.DV), partial[:, : a.DV]),
        (a.tops[:rows], partial[:, stats]),
        (a.totals[:rows], partial[:, stats + 1]),
    ):
        np.copyto(*((inside, outside) if a.PACK else (outside, inside)))
