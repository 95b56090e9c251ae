"""The attention kernels that run on every device."""

from __future__ import annotations

from linattn.memory.page_format import PAGE, padded
from linattn.operators.attention import host
from linattn.operators.attention.fold import Fold, Problem, fold_kernel
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel

KBLOCK_SOFTMAX = fold_kernel(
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
    reads="partial sinks",
    writes="result",
    ints="rows kv_heads share splits",
    constants="DV LANES",
    shared={"sums": ("float4", "GROUP"), "lane_stats": ("float2", "GROUP")},
    host=host.attention_combine,
)

_HOST_ROWS = 256
_GPU_GROUPS = 1024  # that keep a large GPU busy
_MAX_SPLITS = 64


def choose(graph: Graph, problem: Problem, split: bool) -> Fold:
    rows = _HOST_ROWS if graph.caps.language == "host" else 4
    scoring = padded(problem.d) // (1 if problem.q_int8 else 4)
    splits = 1
    if split and graph.device.kind == "gpu":
        splits = max(1, min(_MAX_SPLITS, _GPU_GROUPS // max(1, problem.tiles(rows))))
    return Fold(KBLOCK_SOFTMAX, PAGE, rows, scoring + 3 * PAGE + 16, splits=splits)
