"""The vector kernel for attention on CPU OpenCL."""

from __future__ import annotations

import os

from linattn.integers import ceil_div, power_of_two
from linattn.memory.page_format import PAGE, padded
from linattn.operators.attention.tiling import Problem, Tiling, attention_kernel
from linattn.runtime.device import Device
from linattn.runtime.tuning import Knob

ATTENTION_CPU = attention_kernel("attention_cpu", "TOGETHER", needs="cpu")

ROWS = Knob("attention_cpu_rows", 128, (32, 64, 128), ("attention-prefill-f32",), needs="cpu")

# A tile lives on a thread's stack, which may be as small as 512 KiB.
_TILE_FLOATS = 2**15
_MOST_WIDTH = 1152  # of a key and a value together
_TILES_FOR_A_CORE = 2
_CORES = os.cpu_count() or 1


def choose(device: Device, problem: Problem) -> Tiling | None:
    """One kernel serves prefill and decode, so that neither compiles anything for the other."""
    width = padded(problem.d) + padded(problem.dv)
    if width > _MOST_WIDTH:
        return None
    rows = min(device.knob(ROWS), max(32, _TILE_FLOATS // width // 32 * 32))
    splits = ceil_div(_TILES_FOR_A_CORE * _CORES, max(1, problem.tiles(rows)))
    together = min(4, power_of_two(problem.share))
    return Tiling(ATTENTION_CPU, 1, rows, rows * PAGE * width // 16, (("TOGETHER", together),), splits, 512)
