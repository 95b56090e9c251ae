"""The interface of the kernels that fold keys into running softmaxes.

`kernels/include/attention.h` is its other side, and says what such a kernel must do.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from linattn import dtypes
from linattn.runtime.kernel import Kernel

SEGMENTS = tuple(f"segment{slot}" for slot in range(8))


@dataclass(frozen=True)
class Problem:
    """What a choice of kernel may depend on. The number of keys is left out: it compiles nothing."""

    queries: tuple[int, ...]  # of each sequence
    kv_heads: int
    share: int  # query heads for each KV head
    d: int
    dv: int
    q_type: np.dtype  # also that of the result
    k_type: np.dtype  # as stored: a float type, int8 or fp8
    v_type: np.dtype
    mask_type: np.dtype | None
    causal: bool
    window: int | None
    softcap: bool
    q_int8: bool

    def tiles(self, rows: int) -> int:
        """The work-groups of one split, with this many rows in a tile."""
        return self.kv_heads * sum(-(-count * self.share // rows) for count in self.queries)


@dataclass(frozen=True)
class Fold:
    """A kernel from `fold_kernel`, and how to launch it: one work-group a tile, KV head and split.

    With n keys in sight, a launch has min(splits, ceil(n / split_keys)) splits.
    """

    kernel: Kernel
    group: int
    rows: int  # in a tile: the constant ROWS
    page_loops: int  # the most loop iterations that one invocation spends on a page of keys
    constants: Mapping[str, int] = field(default_factory=dict)  # the kernel's own
    splits: int = 1
    split_keys: int = 256


def fold_kernel(name: str, constants: str = "", **declared: Any) -> Kernel:
    """Declares a kernel with the arguments that `attention.h` reads, and constants of its own."""
    return Kernel(
        name,
        reads="q mask sinks tiles pages " + " ".join(SEGMENTS),
        writes="result",
        updates="partial counter",
        ints="kv_heads share step splits resume direct window mask_head mask_query mask_new",
        floats="scale softcap",
        constants="D DV K_TYPE V_TYPE Q_INT8 ROWS " + constants,
        **declared,
    )


def shape_constants(problem: Problem) -> dict[str, int]:
    """The constants of every such kernel, but for ROWS."""
    return {
        "D": problem.d,
        "DV": problem.dv,
        "K_TYPE": dtypes.CODES[problem.k_type],
        "V_TYPE": dtypes.CODES[problem.v_type],
        "Q_INT8": problem.q_int8,
    }
