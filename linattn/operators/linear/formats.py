"""ggml's block formats: where a block keeps its parts, and the `Layout` that holds them on a device."""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np

from linattn import dtypes
from linattn.operators.linear.layout import Layout, Scales, fields
from linattn.operators.linear.tables import CODEBOOKS, Table, entries


class Packing(enum.IntEnum):
    """Of the scales of a block's items."""

    PLAIN = 0
    SIX_BIT_PAIRS = 1  # a scale and a minimum for each item
    SIX_BIT_SIGNED = 2  # a scale for each half of an item
    SIX_BIT_SINGLES = 3  # a scale for each item


class BlockFormat(NamedTuple):
    """Places are bytes from a block's start.

    A plane of n-bit codes is runs of bytes. A run holds its first codes at bit 0 of its bytes, the next at
    bit n, and so on. With a run of 0, bit i is that of weight i.
    """

    low_at: int = 0
    low_run: int = 0
    high_at: int = 0
    high_run: int = 0
    scales_at: int = 0
    packing: Packing = Packing.PLAIN
    halves_at: int = 0
    halves: int = 0  # the float16 scale and minimum of a block of 256, or the scale alone


class Format(NamedTuple):
    block: int  # weights
    nbytes: int  # of a block
    layout: Layout
    source: BlockFormat = BlockFormat()

    @property
    def is_small(self) -> bool:
        """Whether it has a codebook or 4-bit floats."""
        return self.layout.table > Table.IQ4


_PAIRS, _SIGNED, _SINGLES = Packing.SIX_BIT_PAIRS, Packing.SIX_BIT_SIGNED, Packing.SIX_BIT_SINGLES
_WITH_MINIMUM = Scales.BYTE_SCALE_AND_MINIMUM

FORMATS = {
    "f32": Format(1, 4, Layout(dtype=dtypes.FLOAT32)),
    "f16": Format(1, 2, Layout(dtype=dtypes.FLOAT16)),
    "bf16": Format(1, 2, Layout(dtype=dtypes.BFLOAT16)),
    "q8_0": Format(32, 34, Layout(8, 0, Scales.HALF_SCALE, 128), BlockFormat(2, 32)),
    "q4_0": Format(32, 18, Layout(4, 0, Scales.HALF_SCALE, 8), BlockFormat(2, 16)),
    "q4_1": Format(32, 20, Layout(4, 0, Scales.HALF_SCALE_AND_OFFSET), BlockFormat(4, 16)),
    "q5_0": Format(32, 22, Layout(4, 1, Scales.HALF_SCALE, 16), BlockFormat(6, 16, 2)),
    "q5_1": Format(32, 24, Layout(4, 1, Scales.HALF_SCALE_AND_OFFSET), BlockFormat(8, 16, 4)),
    "q2_k": Format(
        256, 84, Layout(2, 0, Scales.TWO_NIBBLE_PAIRS), BlockFormat(16, 32, halves_at=80, halves=2)
    ),
    "q3_k": Format(
        256, 110, Layout(2, 1, Scales.TWO_BYTE_SCALES, 4), BlockFormat(32, 32, 0, 32, 96, _SIGNED, 108, 1)
    ),
    "q4_k": Format(256, 144, Layout(4, 0, _WITH_MINIMUM), BlockFormat(16, 32, 0, 0, 4, _PAIRS, 0, 2)),
    "q5_k": Format(256, 176, Layout(4, 1, _WITH_MINIMUM), BlockFormat(48, 32, 16, 32, 4, _PAIRS, 0, 2)),
    "q6_k": Format(
        256,
        210,
        Layout(4, 2, Scales.TWO_BYTE_SCALES, 32),
        BlockFormat(0, 64, 128, 32, 192, halves_at=208, halves=1),
    ),
    "iq4_nl": Format(32, 18, Layout(4, 0, Scales.HALF_SCALE, 128, Table.IQ4), BlockFormat(2, 16)),
    "iq4_xs": Format(
        256, 136, Layout(4, 0, _WITH_MINIMUM, 128, Table.IQ4), BlockFormat(8, 16, 0, 0, 2, _SINGLES, 0, 1)
    ),
    # small_formats.py knows the blocks of the rest.
    "iq1_s": Format(256, 50, Layout(1, 0, Scales.ODD_NIBBLE, 16, Table.IQ1)),
    "iq1_m": Format(256, 56, Layout(1, 0, Scales.TWO_ODD_NIBBLES, 16, Table.IQ1)),
    "iq2_xxs": Format(256, 66, Layout(1, 1, Scales.ODD_NIBBLE, 64, Table.IQ2_XXS)),
    "iq2_xs": Format(256, 74, Layout(1, 1, Scales.TWO_ODD_NIBBLES, 64, Table.IQ2_XS)),
    "iq2_s": Format(256, 82, Layout(1, 1, Scales.TWO_ODD_NIBBLES, 64, Table.IQ2_S)),
    "iq3_xxs": Format(256, 98, Layout(2, 1, Scales.ODD_NIBBLE, 64, Table.IQ3_XXS)),
    "iq3_s": Format(256, 110, Layout(2, 1, Scales.ODD_NIBBLE, 16, Table.IQ3_S)),
    "mxfp4": Format(32, 17, Layout(4, 0, Scales.EXPONENT, 16, Table.E2M1)),
    "nvfp4": Format(64, 36, Layout(4, 0, Scales.TWO_FLOAT8, 16, Table.E2M1)),
}


def _set_small_scales(rng: np.random.Generator, layout: Layout, blocks: np.ndarray, size: float) -> None:
    """Gives random blocks of a small format weights of about this size."""
    if layout.scales is Scales.EXPONENT:
        blocks[:, 0] = 128 + np.log2(size / 8) + rng.integers(-2, 2, len(blocks))
    elif layout.scales is Scales.TWO_FLOAT8:
        blocks[:, :4] %= max(2, int(8 * np.log2(size * 256)))
    else:
        levels = 16 * entries(layout.table).max().item() / CODEBOOKS[layout.table].divisor
        scales = (size / levels * rng.standard_normal((len(blocks), 1))).astype(np.float16)
        if (layout.table, layout.scales) == (Table.IQ1, Scales.TWO_ODD_NIBBLES):
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | fields(scales.view(np.uint8), 4, 4) << 4
        else:
            blocks[:, :2] = scales.view(np.uint8)


def random_blocks(rng: np.random.Generator, format: str, rows: int, depth: int) -> np.ndarray:
    """A matrix in a format, as a file has it. Its weights are of the order of 1 / sqrt(depth)."""
    block, nbytes, layout, source = FORMATS[format]
    if block == 1:
        values = rng.standard_normal((rows, depth), np.float32) * depth**-0.5
        return values.astype(layout.dtype).view(np.uint8)
    blocks = rng.integers(256, size=(rows * depth // block, nbytes), dtype=np.uint8)
    if FORMATS[format].is_small:
        _set_small_scales(rng, layout, blocks, depth**-0.5)
        return blocks.reshape(rows, -1)
    levels = (128 if layout.table else 2 ** (layout.low + layout.high)) * (16 if source.halves else 1)
    for index in range(source.halves or 1 + (layout.scales == Scales.HALF_SCALE_AND_OFFSET)):
        scales = depth**-0.5 / levels * rng.standard_normal((len(blocks), 1))
        blocks[:, source.halves_at + 2 * index :][:, :2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)
