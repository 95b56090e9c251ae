"""What the choices of GPU-tuned attention kernels share: classes of calls, and how keys are split."""

from __future__ import annotations

from linattn.integers import power_of_two
from linattn.memory.page_format import PAGE
from linattn.operators.attention.tiling import Problem, Tiling
from linattn.runtime.kernel import Kernel
from linattn.runtime.tuning import Knob

PREFILL_16, PREFILL_32 = ("attention-prefill-f16",), ("attention-prefill-f32",)
DECODE_16 = ("attention-decode-f16", "attention-decode-int8")
DECODE = ("attention-decode-f32", *DECODE_16)

# The work-groups that fill the device. A call with fewer tiles splits its keys to reach this many.
_COUNTS = (64, 128, 256, 264, 396, 528, 792, 1056)
GROUPS = Knob("attention_groups", 256, _COUNTS, DECODE_16, needs="matrix")
SPLIT_GROUPS = Knob("attention_split_groups", 256, _COUNTS, DECODE)  # without matrix units, or for many rows
# The multiprocessors, for kernels whose groups are sized to fill one.
CORES = Knob("attention_cores", 64, (32, 64, 108, 132), DECODE_16, needs="matrix")

# A tile's rows are a compile-time constant, so calls fall into few classes: one query, up to this many
# rows, and the rest.
FEW_ROWS = 16
_BATCH_SPLITS = 8

# The shared arrays of key_blocks.h.
ROW_LIST = {
    "row_list": ("uint4", "ROWS"),
    "spoilt_rows": ("uint", "ROWS"),
    "query_sizes": ("float", "ROWS * Q_INT8"),
}


def halvings(most: int, least: int) -> list[int]:
    return [most >> step for step in range(most.bit_length()) if most >> step >= least]


def head_width(problem: Problem) -> int:
    """A power of two that holds a padded key or value."""
    return power_of_two(max(problem.d, problem.dv, 16))


def most_rows(problem: Problem) -> int:
    return max(problem.queries, default=0) * problem.share


def spread(
    problem: Problem, groups: int, kernel: Kernel, group: int, rows: int, page_loops: int, **constants: int
) -> Tiling:
    """A tiling that splits the keys until it has about `groups` work-groups."""
    tiles, live = problem.tiles(rows), min(rows, most_rows(problem))
    splits = max(1, groups // tiles)
    # A split should read several times the bytes of the partial sums that it writes.
    split_keys = max(PAGE, 4 * live)
    if live <= FEW_ROWS:
        # In a batch, one sequence may be much longer than the rest, so long ones are always split.
        splits = max(splits, min(_BATCH_SPLITS, 2 * _BATCH_SPLITS * groups // tiles))
        split_keys = min(16 * PAGE, max(split_keys, 4 * tiles))
    if "SOFTCAP" in kernel.constants:
        constants["SOFTCAP"] = problem.softcap
    own, is_few = tuple(constants.items()), most_rows(problem) <= FEW_ROWS
    return Tiling(kernel, group, rows, page_loops, own, splits, split_keys, reads_in_place=is_few)
