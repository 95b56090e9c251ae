"""The attention kernels that run on every device."""

from __future__ import annotations

from linattn.memory.page_format import PAGE, padded
from linattn.operators.attention import host
from linattn.operators.attention.tiling import Problem, Tiling, attention_kernel
from linattn.runtime.device import Device
from linattn.runtime.kernel import Kernel

KBLOCK_SOFTMAX = attention_kernel(
    "kblock_softmax",
    shared={
        "queries": ("float4", "(D + 15) // 16 * 16"),
        "scores": ("float4", "GROUP"),
        "weights": ("float4", "GROUP"),
    },
    host=host.kblock_softmax,
)
ATTENTION_COMBINE = Kernel(
    "attention_combine",
    reads="partial sinks extent",
    writes="result",
    ints="rows kv_heads share splits",
    constants="DV LANES",
    shared={"sums": ("float4", "GROUP"), "lane_stats": ("float2", "GROUP")},
    host=host.attention_combine,
)

_HOST_ROWS = 256
_GPU_GROUPS = 1024  # that keep a large GPU busy
_MAX_SPLITS = 64


def choose(device: Device, problem: Problem, split: bool) -> Tiling:
    rows = _HOST_ROWS if device.caps.language == "host" else 4
    scoring = padded(problem.d) // (1 if problem.q_int8 else 4)
    scoring += padded(problem.d) // 4 * (problem.k_type.itemsize == 1)  # for the centre
    splits = 1
    if split and device.kind == "gpu":
        splits = max(1, min(_MAX_SPLITS, _GPU_GROUPS // max(1, problem.tiles(rows))))
    return Tiling(KBLOCK_SOFTMAX, PAGE, rows, scoring + 3 * PAGE + 16, splits=splits)
