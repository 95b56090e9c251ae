"""How a matrix of weights lies on a device. linear_pack.cl writes it, and weights.h reads it.

Each row stands alone, so matrices are cut, joined and reordered by whole rows. A quantised row is

    low bits | high bits | scales | block scales | padding | unit

where each part has its share of every *item* of 32 weights in turn. In a plane of n bits an item has n words,
and weights 4q to 4q + 3 are in the four bytes of word q % n, from bit n * (q // n) up. The `unit` is a
float32 power of two, in whose units the row fits float16. A row of floats is those, the padding and, unless
they are float16, the unit.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np

from linattn import dtypes
from linattn.integers import ceil_div, round_up

ITEM = 32
LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)


class Scales(enum.IntEnum):
    """What an item has. The last three also have a float16 scale and minimum for every 8 items."""

    NONE = 0
    HALF_SCALE = 1
    HALF_SCALE_AND_OFFSET = 2
    BYTE_SCALE_AND_MINIMUM = 3
    TWO_BYTE_SCALES = 4  # one for every 16 weights
    TWO_NIBBLE_PAIRS = 5  # a scale and a minimum for every 16


class Layout(NamedTuple):
    """A weight is scale * (code - zero) + offset, or with `table` scale * LEVELS[code]."""

    low: int = 0  # bits of a code in the first plane; 0 for floats
    high: int = 0
    scales: Scales = Scales.NONE
    zero: int = 0
    table: bool = False
    dtype: np.dtype = dtypes.INT32  # in whose elements kernels address a row

    @property
    def has_units(self) -> bool:
        return self.dtype != dtypes.FLOAT16

    def ends(self, depth: int) -> list[int]:
        """The word after each of a quantised row's four parts."""
        items = depth // ITEM
        scales = items if self.scales == Scales.HALF_SCALE_AND_OFFSET else ceil_div(items, 2)
        blocks = items // 8 * (self.scales >= Scales.BYTE_SCALE_AND_MINIMUM)
        return np.cumsum([items * self.low, items * self.high, scales, blocks]).tolist()

    def row_bytes(self, depth: int) -> int:
        used = 4 * self.ends(depth)[-1] if self.low else round_up(depth, 8) * self.dtype.itemsize
        return round_up(
            used + 4 * self.has_units, 32 if used >= 1024 else 16
        )  # long rows start where memory's sectors do

    def stride(self, depth: int) -> int:
        return self.row_bytes(depth) // self.dtype.itemsize

    def constants(self) -> dict[str, int]:
        return dict(zip(("LOW", "HIGH", "SCALES", "ZERO", "TABLE"), map(int, self[:5]), strict=True))

    def decode(self, rows: np.ndarray, depth: int) -> np.ndarray:
        """The float32 weights of rows of bytes."""
        if not self.low:
            return rows.view(self.dtype)[:, :depth].astype(np.float32)
        count, items, ends = len(rows), depth // ITEM, [4 * end for end in self.ends(depth)]
        low, high, own, blocks, _ = np.split(rows, ends, axis=1)
        codes = np.zeros((count, items, ITEM), np.uint8)
        for plane, bits, shift in ((low, self.low, 0), (high, self.high, self.low)):
            if bits:
                fields = (
                    plane.reshape(count, items, 1, 4 * bits) >> np.arange(0, 8, bits, dtype=np.uint8)[:, None]
                )
                codes |= (fields & (1 << bits) - 1).reshape(codes.shape) << shift
        values = LEVELS[codes] if self.table else codes - np.float32(self.zero)
        with np.errstate(all="ignore"):
            scale, offset = self._scalings(own, blocks, items)
            values = values.reshape(count, items, 2, ITEM // 2) * scale[..., None]
            return (values if offset is None else values + offset[..., None]).reshape(count, depth)

    def _scalings(
        self, own: np.ndarray, blocks: np.ndarray, items: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The scale and the offset, each [rows, items, 1 or 2]."""
        if self.scales == Scales.HALF_SCALE:
            return own.view(np.float16)[:, :items, None].astype(np.float32), None
        if self.scales == Scales.HALF_SCALE_AND_OFFSET:
            pairs = own.view(np.float16).astype(np.float32)
            return pairs[:, ::2, None], pairs[:, 1::2, None]
        outer = blocks.view(np.float16).astype(np.float32).reshape(len(own), -1, 2).repeat(8, axis=1)
        scale, minimum, own = outer[..., :1], -outer[..., 1:], own.reshape(len(own), items, 2)
        if self.scales == Scales.TWO_BYTE_SCALES:
            return scale * own.view(np.int8), None
        if self.scales == Scales.TWO_NIBBLE_PAIRS:
            return scale * (own & 15), minimum * (own >> 4)
        return scale * own.view(np.int8)[..., :1], None if self.table else minimum * own[..., 1:]
