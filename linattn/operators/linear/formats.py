"""ggml's block formats, and how each is rearranged into a `Layout` with no weight changed."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from linattn import dtypes
from linattn.operators.linear.layout import Layout, Scales

# The arguments of `Layout.pack`. Codes have the blocks along their last axis, where NumPy's loops are long.
Parts = tuple[np.ndarray, np.ndarray, "np.ndarray | None"]


def _fields(data: np.ndarray, run: int, bits: int) -> np.ndarray:
    """Codes from runs of `run` bytes.

    A run holds its first `run` codes at bit 0, the next at bit `bits`, and so on.
    """
    words = np.ascontiguousarray(data.view(np.uint32).T).reshape(-1, 1, run // 4, len(data))
    shifts = np.arange(0, 8, bits, dtype=np.uint32).reshape(-1, 1, 1)
    return (words >> shifts & ((1 << bits) - 1) * 0x01010101).reshape(-1, len(data))


def _bytes(codes: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(codes.T).view(np.uint8)


def _scale_only(half: np.ndarray) -> np.ndarray:
    return half.view(np.uint16).astype(np.uint32).view(np.uint8)


def _nibbles(head: int) -> Callable[[np.ndarray], Parts]:
    return lambda b: (_fields(b[:, head:], 16, 4), b[:, :head], None)


def _five_bits(head: int) -> Callable[[np.ndarray], Parts]:
    def parts(b: np.ndarray) -> Parts:
        fifth = np.unpackbits(b[:, head : head + 4], axis=1, bitorder="little").view(np.uint32).T
        return _fields(b[:, head + 4 :], 16, 4) | fifth << 4, b[:, :head], None

    return parts


def _q8_0(b: np.ndarray) -> Parts:
    return _fields(b[:, 2:], 32, 8) ^ 0x80808080, b[:, :2], None


def _q2_k(b: np.ndarray) -> Parts:
    return _fields(b[:, 16:80], 32, 2), b[:, :16], b[:, 80:]


def _q3_k(b: np.ndarray) -> Parts:
    scales = _bytes(_fields(b[:, 96:104], 8, 4) | _fields(b[:, 104:108], 4, 2) << 4) - np.uint8(32)
    return _fields(b[:, 32:96], 32, 2) | _fields(b[:, :32], 32, 1) << 2, scales, _scale_only(b[:, 108:])


def _six_bit_pairs(data: np.ndarray) -> np.ndarray:
    """The eight scales and minimums of Q4_K and Q5_K, in turn."""
    scales, minimums, rest = np.ascontiguousarray(data.view(np.uint32).T)
    first, second = (
        _bytes(np.stack([own & 0x3F3F3F3F, rest >> shift & 0x0F0F0F0F | own >> 2 & 0x30303030]))
        for own, shift in ((scales, 0), (minimums, 4))
    )
    return (first | second.astype(np.uint16) << 8).view(np.uint8)


def _q4_k(b: np.ndarray) -> Parts:
    return _fields(b[:, 16:], 32, 4), _six_bit_pairs(b[:, 4:16]), b[:, :4]


def _q5_k(b: np.ndarray) -> Parts:
    return _fields(b[:, 48:], 32, 4) | _fields(b[:, 16:48], 32, 1) << 4, _six_bit_pairs(b[:, 4:16]), b[:, :4]


def _q6_k(b: np.ndarray) -> Parts:
    codes = _fields(b[:, :128], 64, 4) | _fields(b[:, 128:192], 32, 2) << 4
    return codes, b[:, 192:208], _scale_only(b[:, 208:])


def _iq4_xs(b: np.ndarray) -> Parts:
    item = np.arange(8, dtype=np.uint32)
    scales = (
        b[:, 4:8].view(np.uint32) >> 4 * item & 15 | (b[:, 2:4].view(np.uint16) >> 2 * item & 3) << 4
    ) - 32
    return _fields(b[:, 8:], 16, 4), (scales & 255).astype(np.uint16).view(np.uint8), _scale_only(b[:, :2])


class Format(NamedTuple):
    block: int  # weights
    nbytes: int  # of a block
    layout: Layout
    parts: Callable[[np.ndarray], Parts] | None = None

    def pack(self, rows: np.ndarray) -> np.ndarray:
        """Rows of a file's bytes as those of the device."""
        rows = np.ascontiguousarray(rows)
        if self.parts is None:
            return self.layout.pack_floats(rows.view(self.layout.dtype))
        return self.layout.pack(len(rows), *self.parts(rows.reshape(-1, self.nbytes)))


FORMATS = {
    "f32": Format(1, 4, Layout(dtype=dtypes.FLOAT32)),
    "f16": Format(1, 2, Layout(dtype=dtypes.FLOAT16)),
    "bf16": Format(1, 2, Layout(dtype=dtypes.BFLOAT16)),
    "q8_0": Format(32, 34, Layout(8, 0, Scales.HALF_SCALE, 128), _q8_0),
    "q4_0": Format(32, 18, Layout(4, 0, Scales.HALF_SCALE, 8), _nibbles(2)),
    "q4_1": Format(32, 20, Layout(4, 0, Scales.HALF_SCALE_AND_OFFSET), _nibbles(4)),
    "q5_0": Format(32, 22, Layout(4, 1, Scales.HALF_SCALE, 16), _five_bits(2)),
    "q5_1": Format(32, 24, Layout(4, 1, Scales.HALF_SCALE_AND_OFFSET), _five_bits(4)),
    "q2_k": Format(256, 84, Layout(2, 0, Scales.TWO_NIBBLE_PAIRS), _q2_k),
    "q3_k": Format(256, 110, Layout(2, 1, Scales.TWO_BYTE_SCALES, 4), _q3_k),
    "q4_k": Format(256, 144, Layout(4, 0, Scales.BYTE_SCALE_AND_MINIMUM), _q4_k),
    "q5_k": Format(256, 176, Layout(4, 1, Scales.BYTE_SCALE_AND_MINIMUM), _q5_k),
    "q6_k": Format(256, 210, Layout(4, 2, Scales.TWO_BYTE_SCALES, 32), _q6_k),
    "iq4_nl": Format(32, 18, Layout(4, 0, Scales.HALF_SCALE, 128, True), _nibbles(2)),
    "iq4_xs": Format(256, 136, Layout(4, 0, Scales.BYTE_SCALE_AND_MINIMUM, 128, True), _iq4_xs),
}


# Where a block of each format has its float16 scales.
_HALVES = {
    "q4_1": (0, 2),
    "q5_1": (0, 2),
    "q2_k": (80, 82),
    "q3_k": (108,),
    "q4_k": (0, 2),
    "q5_k": (0, 2),
    "q6_k": (208,),
}


def random_blocks(rng: np.random.Generator, format: str, rows: int, depth: int) -> np.ndarray:
    """A matrix in a format, as a file has it. Its weights are of the order of 1 / sqrt(depth)."""
    block, nbytes, layout, _ = FORMATS[format]
    if block == 1:
        return (
            (rng.standard_normal((rows, depth), np.float32) * depth**-0.5).astype(layout.dtype).view(np.uint8)
        )
    blocks = rng.integers(256, size=(rows * depth // block, nbytes), dtype=np.uint8)
    size = (
        depth**-0.5 / (128 if layout.table else 2 ** (layout.low + layout.high)) / (16 if block > 32 else 1)
    )
    for at in _HALVES.get(format, (0,)):
        blocks[:, at : at + 2] = (
            (size * rng.standard_normal((len(blocks), 1))).astype(np.float16).view(np.uint8)
        )
    return blocks.reshape(rows, -1)
