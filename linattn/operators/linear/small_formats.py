"""linear_pack_small.cl, which rearranges rows with a codebook or with 4-bit floats, and its NumPy form."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from linattn.operators.linear.layout import Layout, Scales, fields, float8_halves
from linattn.operators.linear.tables import Table
from linattn.operators.teams import TEAM_VALUES
from linattn.runtime.kernel import Kernel

_LARGEST_MULTIPLE = 2048  # of a block's scale, that a weight can be


class _Parts(NamedTuple):
    """Of some blocks, with a number for each index, weight or scale."""

    codes: np.ndarray  # or indices, with their extra bits
    scales: np.ndarray
    signs: np.ndarray | None = None
    block_scales: np.ndarray | None = None  # the bits of a float16


def _numbers(data: np.ndarray, dtype: type) -> np.ndarray:
    return np.ascontiguousarray(data).view(dtype)


def _all_fields(data: np.ndarray, bits: int) -> np.ndarray:
    return fields(data, bits, data.shape[1] * 8 // bits).astype(np.uint16)


def _shifted(words: np.ndarray, step: int, mask: int) -> np.ndarray:
    """Four numbers from each word."""
    return (words[..., None] >> np.arange(0, 4 * step, step, dtype=words.dtype) & mask).reshape(
        len(words), -1
    )


def _with_parity(sevens: np.ndarray) -> np.ndarray:
    """Eight signs from each seven: the last makes their number even."""
    bits = np.unpackbits(sevens.astype(np.uint8)[..., None], axis=-1, bitorder="little")
    bits[..., 7] = bits.sum(axis=-1) & 1
    return bits.reshape(len(sevens), -1)


def _iq1_parts(blocks: np.ndarray, scales: Scales) -> _Parts:
    if scales is Scales.ODD_NIBBLE:
        words = _numbers(blocks[:, 34:], np.uint16)
        extras = _shifted(words, 3, 7) | (words >> 15 << 3).repeat(4, axis=1)
        return _Parts(
            blocks[:, 2:34] | extras << 8, words >> 12 & 7, None, _numbers(blocks[:, :2], np.uint16)
        )
    words = _numbers(blocks[:, 48:], np.uint16)
    scale = np.bitwise_or.reduce(words >> 12 << np.array([0, 4, 8, 12], np.uint16), axis=1, keepdims=True)
    return _Parts(blocks[:, :32] | _all_fields(blocks[:, 32:48], 4) << 8, _shifted(words, 3, 7), None, scale)


def _codebook_parts(blocks: np.ndarray, table: Table) -> _Parts:
    scale, rest = _numbers(blocks[:, :2], np.uint16), blocks[:, 2:]
    if table is Table.IQ2_XS:
        words = _numbers(rest[:, :64], np.uint16)
        return _Parts(words & 511, _all_fields(rest[:, 64:], 4), _with_parity(words >> 9), scale)
    if table is Table.IQ2_S:
        codes = rest[:, :32] | _all_fields(rest[:, 64:72], 2) << 8
        return _Parts(codes, _all_fields(rest[:, 72:], 4), _all_fields(rest[:, 32:64], 1), scale)
    if table is Table.IQ3_S:
        codes = rest[:, :64] | _all_fields(rest[:, 64:72], 1) << 8
        return _Parts(codes, _all_fields(rest[:, 104:], 4), _all_fields(rest[:, 72:104], 1), scale)
    if table is Table.IQ2_XXS:
        codes, words = rest.reshape(len(rest), 8, 8)[..., :4], _numbers(rest, np.uint32)[:, 1::2]
    else:
        codes, words = rest[:, :64], _numbers(rest[:, 64:], np.uint32)
    return _Parts(codes, words >> 28, _with_parity(_shifted(words, 7, 127)), scale)


def _parts(blocks: np.ndarray, layout: Layout) -> _Parts:
    if layout.table is Table.IQ1:
        return _iq1_parts(blocks, layout.scales)
    if layout.has_codebook:
        return _codebook_parts(blocks, layout.table)
    scales, run = (1, 16) if layout.scales is Scales.EXPONENT else (4, 8)
    codes = blocks[:, scales:].reshape(len(blocks), -1, 1, run) >> np.array([[0], [4]], np.uint8) & 15
    return _Parts(codes, blocks[:, :scales])


def _joined(numbers: np.ndarray, bits: int, rows: int) -> np.ndarray:
    """The bytes from which `fields` gives these."""
    grouped = numbers.astype(np.uint8).reshape(rows, -1, 8 // bits)
    return np.bitwise_or.reduce(grouped << np.arange(0, 8, bits, dtype=np.uint8), axis=2)


def _plane(codes: np.ndarray, bits: int, rows: int) -> np.ndarray:
    return _joined(codes.reshape(-1, 8 // bits, 4 * bits).swapaxes(1, 2), bits, rows)


def _pack(a: Any) -> None:
    rows, layout = a.groups, Layout(a.low, a.high, Scales(a.scales), table=Table(a.table))
    parts = _parts(a.blocks[: rows * a.source_stride].reshape(-1, a.block_bytes), layout)
    result = a.result[: rows * a.words].reshape(rows, -1)
    result[:] = 0
    low, high, extras, scales, blocks, _ = np.split(result, layout.ends(a.depth), axis=1)
    own_scales = _joined(parts.scales, 4 if layout.has_codebook else 8, rows)
    scales.view(np.uint8)[:, : own_scales.shape[1]] = own_scales
    if parts.block_scales is not None:
        low.view(np.uint8)[:] = parts.codes.reshape(rows, -1) & 255
        if parts.signs is not None:
            high.view(np.uint8)[:] = _plane(parts.signs, 1, rows)
        if layout.extra_bits:
            extras.view(np.uint8)[:] = _joined(parts.codes >> 8, layout.extra_bits, rows)
        blocks[:] = parts.block_scales.reshape(rows, -1)
        largest = (blocks & 0x7FFF).max(axis=1).astype(np.uint16).view(np.float16).astype(np.float32)
        exponents = (largest * _LARGEST_MULTIPLE).view(np.int32) >> 23
    elif layout.scales is Scales.EXPONENT:
        low.view(np.uint8)[:] = _plane(parts.codes, 4, rows)
        exponents = own_scales.max(axis=1).astype(np.int32) + 2
    else:
        low.view(np.uint8)[:] = _plane(parts.codes, 4, rows)
        factors = blocks.view(np.float32)[:, 0]
        factors[:] = 1 if a.factors is None else a.factors[:rows]
        exponents = (float8_halves(own_scales).max(axis=1) * np.abs(factors) * 12).view(np.int32) >> 23
    result[:, -1] |= np.clip(exponents - 14, 1, 241) << 23


PACK_SMALL = Kernel(
    "linear_pack_small",
    reads="blocks factors",
    writes="result",
    ints="depth source_stride words block_bytes low high extra_bits scales scale_bits table",
    constants="TEAM",
    shared=TEAM_VALUES,
    host=_pack,
)
