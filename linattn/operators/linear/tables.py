"""The tables in which the codes of some formats are looked up: 16 levels, or a codebook of short vectors.

The values are part of the formats, which ggml defines. `codebooks.npz` has each codebook as int8
[entries, 4 or 8].
"""

from __future__ import annotations

import enum
import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Table(enum.IntEnum):
    NONE = 0
    IQ4 = 1
    E2M1 = 2  # 4-bit floats, doubled
    IQ1 = 3
    IQ2_XXS = 4
    IQ2_XS = 5
    IQ2_S = 6
    IQ3_XXS = 7
    IQ3_S = 8


LEVELS = {
    Table.IQ4: np.array(
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
    ),
    Table.E2M1: np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32),
}


class Codebook(NamedTuple):
    """kernels/linear/codebooks.h has the same figures."""

    extra_bits: int  # of an index, beyond its first 8
    divisor: int  # of the scales


# The last extra bit of IQ1 is no part of the index. It takes 1/8 from each value, instead of adding that.
CODEBOOKS = {
    Table.IQ1: Codebook(extra_bits=4, divisor=8),
    Table.IQ2_XXS: Codebook(extra_bits=0, divisor=8),
    Table.IQ2_XS: Codebook(extra_bits=1, divisor=8),
    Table.IQ2_S: Codebook(extra_bits=2, divisor=8),
    Table.IQ3_XXS: Codebook(extra_bits=0, divisor=4),
    Table.IQ3_S: Codebook(extra_bits=1, divisor=1),
}


@functools.cache
def entries(table: Table) -> np.ndarray:
    """A codebook's whole numbers, by index and extra bits."""
    with np.load(Path(__file__).with_name("codebooks.npz")) as codebooks:
        values = codebooks[table.name.lower()]
    return np.concatenate([8 * values + 1, 8 * values - 1]) if table is Table.IQ1 else values


@functools.cache
def codebook_words(table: Table, zero: int) -> np.ndarray:
    """The buffer `codebook` of codebooks.h."""
    values = entries(table)
    if table is Table.IQ1:
        digits = (values[: len(values) // 2] + 7).astype(np.uint8) // 8
        return (digits[:, :4] | digits[:, 4:] << 4).view(np.int32).ravel()
    return (values + zero).astype(np.uint8).view(np.int32).T.ravel()
