"""Rearranges a file's rows into a `Layout`: the launch of linear_pack.cl, and its NumPy form."""

from __future__ import annotations

from typing import Any

import numpy as np

from linattn import dtypes
from linattn.operators.linear.formats import BlockFormat, Format, Packing
from linattn.operators.linear.layout import Layout, Scales
from linattn.operators.linear.small_formats import PACK_SMALL
from linattn.operators.teams import TEAM_VALUES, whole_team
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor


def _codes(blocks: np.ndarray, at: int, count: int, run: int, bits: int) -> np.ndarray:
    """`count` codes of each block, a byte each."""
    data = blocks[:, at : at + count * bits // 8]
    if not run:
        return np.unpackbits(data, axis=1, bitorder="little")
    words = np.ascontiguousarray(data).view(np.uint32).reshape(len(data), -1, 1, run // 4)
    fields = words >> np.arange(0, 8, bits, dtype=np.uint32)[:, None] & ((1 << bits) - 1) * 0x01010101
    return fields.reshape(len(data), -1).view(np.uint8)


def _plane(a: Any, blocks: np.ndarray, at: int, run: int, bits: int) -> np.ndarray:
    if not bits:
        return blocks[:, :0]
    fields = (
        _codes(blocks, at, 256 if a.halves else 32, run, bits).view(np.uint32).reshape(-1, 8 // bits, bits)
    )
    words = sum(fields[:, index] << bits * index for index in range(8 // bits))
    return np.asarray(words ^ np.uint32(0x80808080 * (bits == 8))).view(np.uint8)


def _scales(a: Any, blocks: np.ndarray) -> np.ndarray:
    own = blocks[:, a.scales_at :]
    if a.packing == Packing.SIX_BIT_PAIRS:
        pairs, rest = (
            np.stack([own[:, :4], own[:, 4:8]], axis=2),
            own[:, 8:12, None] >> np.array([0, 4], np.uint8),
        )
        return np.concatenate([pairs & 63, rest & 15 | pairs >> 2 & 48], axis=1)
    if a.packing == Packing.SIX_BIT_SIGNED:
        return (_codes(own, 0, 16, 8, 4) | _codes(own, 8, 16, 4, 2) << 4) - np.uint8(32)
    if a.packing == Packing.SIX_BIT_SINGLES:
        low = (own[:, 2:6, None] >> np.array([0, 4], np.uint8) & 15).reshape(-1, 8)
        high = (own[:, :2, None] >> np.array([0, 2, 4, 6], np.uint8) & 3).reshape(-1, 8)
        return ((low | high << 4) - np.uint8(32)).astype(np.uint16).view(np.uint8)
    return own[:, : 16 if a.halves else 4 if a.scales == Scales.HALF_SCALE_AND_OFFSET else 2]


def _pack(a: Any) -> None:
    rows = a.blocks[: a.groups * a.source_stride].view(np.uint8).reshape(a.groups, -1)
    result = a.result[: a.groups * a.words].reshape(a.groups, -1)
    result[:] = 0
    if a.low:
        blocks, ends = rows.reshape(-1, a.block_bytes), Layout(a.low, a.high, Scales(a.scales)).ends(a.depth)
        del ends[2]  # there are no extra bits
        halves = np.pad(blocks[:, a.halves_at :][:, : 2 * a.halves], ((0, 0), (0, 2 * (a.halves == 1))))
        planes = (
            _plane(a, blocks, a.low_at, a.low_run, a.low),
            _plane(a, blocks, a.high_at, a.high_run, a.high),
        )
        for start, part in zip([0, *ends], (*planes, _scales(a, blocks), halves), strict=False):
            result[:, start:].view(np.uint8)[:, : part.size // a.groups] = part.reshape(a.groups, -1)
        # The largest float16 scale, times the most that it can be multiplied by.
        scales = result[:, ends[2] : ends[3]] if a.halves else result[:, ends[1] : ends[2]]
        largest = (scales.view(np.uint16) & 0x7FFF).max(axis=1).view(np.float16).astype(np.float32)
        exponents = (largest * (8192 if a.halves else 256)).view(np.int32) >> 23
    else:
        result.view(np.uint8)[:, : rows.shape[1]] = rows
        upper = rows.view(np.uint16)[:, a.block_bytes // 2 - 1 :: a.block_bytes // 2]
        exponents = (upper & 0x7FFF).max(axis=1).astype(np.int32) >> 7
    if a.has_units:
        result[:, -1] = np.clip(exponents - 14, 1, 241) << 23


PACK = Kernel(
    "linear_pack",
    reads="blocks",
    writes="result",
    ints=f"depth source_stride words block_bytes low high scales has_units {' '.join(BlockFormat._fields)}",
    constants="TEAM",
    shared=TEAM_VALUES,
    host=_pack,
)


def add_packing(
    graph: Graph, format: Format, depth: int, blocks: Tensor, result: Tensor, factors: Tensor | None
) -> None:
    """`blocks` has a file's rows as bytes, and `result` those of the device as words.

    `factors` multiply the rows of NVFP4.
    """
    layout, team, (rows, words) = format.layout, whole_team(graph.device, 128), result.shape
    given: dict[str, Any] = {"depth": depth, "block_bytes": format.nbytes, "result": result, "words": words}
    given |= {"low": layout.low, "high": layout.high, "scales": layout.scales}
    if format.is_small:
        given |= {"table": layout.table, "extra_bits": layout.extra_bits, "scale_bits": layout.scales.bits}
        given["factors"] = factors
    else:
        given |= format.source._asdict() | {"has_units": layout.has_units}
        blocks = blocks.view(dtypes.FLOAT16)
    given |= {"blocks": blocks, "source_stride": blocks.size // rows}
    graph.launch(PACK_SMALL if format.is_small else PACK, rows, team, 100.0 * result.size, TEAM=team, **given)
