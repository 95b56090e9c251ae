"""The interface of the kernels that take keys into running softmaxes.

`kernels/attention/attention.h` is its other side, and says what such a kernel must do.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.integers import ceil_div
from linattn.memory.page_format import padded
from linattn.operators.attention.segments import SEGMENTS
from linattn.runtime.kernel import Kernel


class Problem(NamedTuple):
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
    sink_type: np.dtype | None
    causal: bool
    window: int | None
    softcap: bool
    q_int8: bool
    needs_pages: bool = True  # if not, a kernel may read the keys from the call's own arrays

    def tiles(self, rows: int) -> int:
        """The work-groups of one split, with this many rows in a tile."""
        return self.kv_heads * sum(ceil_div(count * self.share, rows) for count in self.queries)

    def partial_floats(self, splits: int) -> int:
        """Of one query's running softmaxes."""
        return self.kv_heads * self.share * splits * (padded(self.dv) + 4)


class Tiling(NamedTuple):
    """A kernel from `attention_kernel`, and how to launch it: one work-group a tile, KV head and split.

    With n keys in sight, a launch has min(splits, ceil(n / split_keys)) splits, for n rounded up to a
    power of two.
    """

    kernel: Kernel
    group: int
    rows: int  # in a tile: the constant ROWS
    page_loops: int  # the most loop iterations that one invocation spends on a page of keys
    constants: tuple[tuple[str, int], ...] = ()  # the kernel's own
    splits: int = 1
    split_keys: int = 256
    combine_lanes: int = 1  # invocations that share the merging of a row's splits
    reads_in_place: bool = False  # whether it can do without pages, and is no faster with them

    @property
    def can_append(self) -> bool:
        return "appends" in self.kernel.ints


def attention_kernel(name: str, constants: str = "", can_append: bool = False, **declared: Any) -> Kernel:
    """Declares a kernel with the arguments that `attention.h` reads, and constants of its own.

    One that `can_append` writes each query's own key and value to its page first, if `appends` is set.
    """
    segments = " ".join(SEGMENTS)
    return Kernel(
        name,
        reads="q mask sinks pages " + ("k v" if can_append else segments),
        writes="result",
        updates=f"{segments * can_append} partial",
        ints="sequences_at kv_heads share splits resume direct window mask_head mask_query mask_new"
        + " appends" * can_append,
        floats="scale softcap",
        constants="D DV K_TYPE V_TYPE Q_INT8 IN_PLACE ROWS " + constants,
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
