"""How a matrix of weights lies on a device. linear_pack.cl writes it, and weights.h reads it.

Each row stands alone, so matrices are cut, joined and reordered by whole rows. A quantised row is

    low bits | high bits | extra bits | scales | block scales | padding | unit

where each part has its share of every *item* of 32 weights in turn. In a plane of n bits an item has n words,
and weights 4q to 4q + 3 are in the four bytes of word q % n, from bit n * (q // n) up. The `unit` is a
float32 power of two, in whose units the row fits float16. A row of floats is those, the padding and, unless
they are float16, the unit.

With a codebook, the low words have the first 8 bits of each index, the high plane has the weights' signs, and
the extra bits are the rest of the indices. Such rows are so short that the unit shares the last word.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np

from linattn import dtypes
from linattn.integers import ceil_div, round_up
from linattn.operators.linear.tables import CODEBOOKS, LEVELS, Table, entries

ITEM = 32
_LONG_ROW = 1024  # bytes, from which rows start where memory's sectors do


class Scales(enum.IntEnum):
    """What an item has. From 3 to 7 there is also a float16 scale, and minimum, for every 8 items."""

    NONE = 0
    HALF_SCALE = 1
    HALF_SCALE_AND_OFFSET = 2
    BYTE_SCALE_AND_MINIMUM = 3
    TWO_BYTE_SCALES = 4  # one for every 16 weights
    TWO_NIBBLE_PAIRS = 5  # a scale and a minimum for every 16
    ODD_NIBBLE = 6  # n stands for 2n + 1
    TWO_ODD_NIBBLES = 7
    EXPONENT = 8  # e stands for 2^(e - 128)
    TWO_FLOAT8 = 9  # halves of unsigned E4M3 numbers, and in place of block scales one float32 for the row

    @property
    def bits(self) -> int:
        narrow = {Scales.ODD_NIBBLE: 4, Scales.TWO_ODD_NIBBLES: 8, Scales.EXPONENT: 8}
        return 32 if self is Scales.HALF_SCALE_AND_OFFSET else narrow.get(self, 16)

    @property
    def in_blocks(self) -> bool:
        return Scales.BYTE_SCALE_AND_MINIMUM <= self <= Scales.TWO_ODD_NIBBLES


def fields(data: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` numbers of 1, 2, 4 or 8 bits in each row of bytes, the lowest bits first."""
    parts = data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return parts.reshape(len(data), -1)[:, :count]


def float8_halves(codes: np.ndarray) -> np.ndarray:
    """As `Scales.TWO_FLOAT8` says. The code of NaN gives 0."""
    exponent, mantissa = codes >> 3 & 15, np.float32(codes & 7)
    values = np.ldexp(
        mantissa + np.float32(8) * (exponent > 0), np.maximum(exponent, 1).astype(np.int32) - 11
    )
    return np.where(codes == 0x7F, np.float32(0), values)


class Layout(NamedTuple):
    """A weight is scale * (code - zero) + offset. With a `table`, code - zero is what that gives."""

    low: int = 0  # bits of a code in the first plane; 0 for floats
    high: int = 0
    scales: Scales = Scales.NONE
    zero: int = 0
    table: Table = Table.NONE
    dtype: np.dtype = dtypes.INT32  # in whose elements kernels address a row

    @property
    def has_units(self) -> bool:
        return self.dtype != dtypes.FLOAT16

    @property
    def has_codebook(self) -> bool:
        return self.table in CODEBOOKS

    @property
    def extra_bits(self) -> int:
        """Of each index."""
        return CODEBOOKS[self.table].extra_bits if self.has_codebook else 0

    def ends(self, depth: int) -> list[int]:
        """The word after each of a quantised row's five parts."""
        items = depth // ITEM
        extras = items * self.low * self.extra_bits // 8
        scales = ceil_div(items * self.scales.bits, 32)
        blocks = items // 8 if self.scales.in_blocks else int(self.scales is Scales.TWO_FLOAT8)
        return np.cumsum([items * self.low, items * self.high, extras, scales, blocks]).tolist()

    def row_bytes(self, depth: int) -> int:
        used = 4 * self.ends(depth)[-1] if self.low else round_up(depth, 8) * self.dtype.itemsize
        if self.has_codebook:
            return round_up(used, 32 if used >= _LONG_ROW else 4 * self.low)
        return round_up(used + 4 * self.has_units, 32 if used >= _LONG_ROW else 16)

    def stride(self, depth: int) -> int:
        return self.row_bytes(depth) // self.dtype.itemsize

    def constants(self) -> dict[str, int]:
        return dict(zip(("LOW", "HIGH", "SCALES", "ZERO", "TABLE"), map(int, self[:5]), strict=True))

    def decode(self, rows: np.ndarray, depth: int) -> np.ndarray:
        """The float32 weights of rows of bytes."""
        if not self.low:
            return rows.view(self.dtype)[:, :depth].astype(np.float32)
        count, items, ends = len(rows), depth // ITEM, [4 * end for end in self.ends(depth)]
        low, high, extras, own, blocks, _ = np.split(rows, ends, axis=1)
        if self.has_codebook:
            values = self._looked_up(low, extras)
            if self.high:
                values = np.where(_codes(high, 1, items), -values, values)
        else:
            codes = _codes(low, self.low, items)
            if self.high:
                codes |= _codes(high, self.high, items) << self.low
            values = LEVELS[self.table][codes] if self.table else codes - np.float32(self.zero)
        with np.errstate(all="ignore"):
            scale, offset = self._scalings(own, blocks, items)
            values = values.reshape(count, items, 2, ITEM // 2) * scale[..., None]
            return (values if offset is None else values + offset[..., None]).reshape(count, depth)

    def _looked_up(self, low: np.ndarray, extras: np.ndarray) -> np.ndarray:
        indices = low.astype(np.int32)
        if self.extra_bits:
            indices |= fields(extras, self.extra_bits, low.shape[1]).astype(np.int32) << 8
        return entries(self.table)[indices].reshape(len(low), -1).astype(np.float32)

    def _scalings(
        self, own: np.ndarray, blocks: np.ndarray, items: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The scale and the offset, each [rows, items, 1 or 2]."""
        if self.scales == Scales.HALF_SCALE:
            return own.view(np.float16)[:, :items, None].astype(np.float32), None
        if self.scales == Scales.HALF_SCALE_AND_OFFSET:
            pairs = own.view(np.float16).astype(np.float32)
            return pairs[:, ::2, None], pairs[:, 1::2, None]
        if self.scales == Scales.EXPONENT:
            return np.ldexp(np.float32(1), own[:, :items, None].astype(np.int32) - 128), None
        if self.scales == Scales.TWO_FLOAT8:
            return float8_halves(own).reshape(len(own), items, 2) * blocks.view(np.float32)[..., None], None
        outer = blocks.view(np.float16).reshape(len(own), -1, 2).repeat(8, axis=1)
        scale = outer[..., :1].astype(np.float32)
        if self.has_codebook:
            nibbles = fields(own, 4, 2 * own.shape[1]).reshape(len(own), items, -1)
            return scale * (2 * nibbles + 1) / np.float32(CODEBOOKS[self.table].divisor), None
        minimum, own = -outer[..., 1:].astype(np.float32), own.reshape(len(own), items, 2)
        if self.scales == Scales.TWO_BYTE_SCALES:
            return scale * own.view(np.int8), None
        if self.scales == Scales.TWO_NIBBLE_PAIRS:
            return scale * (own & 15), minimum * (own >> 4)
        return scale * own.view(np.int8)[..., :1], None if self.table else minimum * own[..., 1:]


def _codes(plane: np.ndarray, bits: int, items: int) -> np.ndarray:
    """A byte for each weight of each row."""
    parts = plane.reshape(len(plane), items, 1, 4 * bits) >> np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (parts & (1 << bits) - 1).reshape(len(plane), -1)
