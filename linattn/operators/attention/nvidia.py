"""The attention kernels that rely on NVIDIA's own matrix instructions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from linattn import dtypes
from linattn.operators import matrix
from linattn.operators.attention.gpu_tiles import (
    CORES,
    DECODE_16,
    PREFILL_16,
    ROW_LIST,
    halvings,
    head_width,
    most_rows,
    spread,
)
from linattn.operators.attention.segments import SEGMENTS, segment_slots
from linattn.operators.attention.tiling import Problem, Tiling, attention_kernel, shape_constants
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor
from linattn.runtime.tuning import Knob

# The most subgroups in a decode's work-group. On Vulkan only a group's size limits its registers.
DIRECT_STREAMS = Knob("attention_direct_streams", 4, (4, 12, 16), DECODE_16, needs="matrix")
# Whether Hopper's asynchronous products take the calls that suit them.
WARPGROUPS = Knob("attention_warpgroups", 1, (0, 1), PREFILL_16, needs="warpgroup")

_PANEL = 64  # rows and columns
_REGISTERS = 2**16  # of a multiprocessor


def _direct_kernel(name: str, needs: str = "") -> Kernel:
    shared = {
        "stream_stats": ("float4", "(GROUP // 32 + 1) * ROWS"),
        "stream_acc": ("float4", "GROUP // 32 * ROWS * ceil_div(DV, 16) * 4"),
    }
    return attention_kernel(
        name,
        "SOFTCAP MAX_REGISTERS LAYOUT",
        can_append=True,
        shared=shared,
        needs=f"subgroup matrix {needs}",
    )


_DIRECT = {
    dtypes.FLOAT16: _direct_kernel("attention_direct"),
    dtypes.BFLOAT16: _direct_kernel("attention_direct_bfloat", "bfloat"),
}
_WARPGROUP = attention_kernel(
    "attention_warpgroup",
    "SOFTCAP MAX_REGISTERS LAYOUT",
    shared={
        "stage": ("uint4", "64 + ROWS * max(D, DV) // 8 + 16 * (D + DV)"),
        "segment_starts": ("uint2", "8"),
        **ROW_LIST,
    },
    needs="subgroup matrix warpgroup",
)


def direct_tilings(device: Device, problem: Problem) -> Iterator[Tiling]:
    """For one query of each sequence, with up to eight heads to a KV head."""
    kernel, width = _DIRECT.get(problem.q_type), head_width(problem)
    stored = (problem.k_type, problem.v_type)
    is_exact = all(kind == problem.q_type or kind.itemsize == 1 for kind in stored)
    if kernel is None or not kernel.needs <= device.caps.features or not is_exact or width > 256:
        return
    if device.caps.vendor != "nvidia" or not matrix.is_like_ptx(device):
        return
    # A multiprocessor holds as many subgroups as its registers allow, which is most for narrow rows.
    # Turning keys' codes into float16 takes as many registers as keys of that type do.
    row_bytes = width * max(problem.v_type.itemsize, 1 if problem.q_int8 else 2)
    resident = 8 if width > 128 else 12 if row_bytes > 128 else 16
    constants = {
        "MAX_REGISTERS": min(255, _REGISTERS // (32 * resident) // 8 * 8),
        "LAYOUT": matrix.layout(device),
    }
    for streams in halvings(min(resident, device.knob(DIRECT_STREAMS)), 2):
        groups = device.knob(CORES) * (resident // streams)
        tiling = spread(problem, groups, kernel, 32 * streams, problem.share, 4 * width, **constants)
        yield tiling._replace(split_keys=max(tiling.split_keys, 16 * streams))


def warpgroup_tilings(device: Device, problem: Problem) -> Iterator[Tiling]:
    """For many rows on Hopper."""
    width = head_width(problem)
    is_plain = problem.mask_type is None and not problem.softcap and problem.q_type.itemsize == 2
    is_plain &= problem.q_type == problem.k_type == problem.v_type
    is_whole = problem.d % _PANEL == problem.dv % _PANEL == 0 and width <= 256
    is_suited = is_plain and is_whole and most_rows(problem) > _PANEL
    if is_suited and _WARPGROUP.needs <= device.caps.features and device.knob(WARPGROUPS):
        # The sums of narrow heads leave room for a second group on a multiprocessor.
        registers, groups = 128 if problem.dv <= 128 else 255, device.knob(CORES)
        constants = {"MAX_REGISTERS": registers, "LAYOUT": matrix.PTX_LAYOUT}
        tiling = spread(problem, groups, _WARPGROUP, 4 * _PANEL, 2 * _PANEL, 4 * width, **constants)
        if _is_accepted(device, problem, tiling):
            yield tiling._replace(reads_in_place=True)


def _is_accepted(device: Device, problem: Problem, tiling: Tiling) -> bool:
    """Tries the kernel, since no driver promises its instructions or as much shared memory as it takes.

    The trial has the constants and types of the call's own launch, so it costs no second compile.
    """
    constants = {"ROWS": tiling.rows, "IN_PLACE": not problem.needs_pages}
    constants |= shape_constants(problem) | dict(tiling.constants)
    if not device.fits(tiling.kernel, tiling.group, **constants):
        return False
    segments = SEGMENTS[: segment_slots(device) if problem.needs_pages else 2]  # k and v take two
    types = dict.fromkeys(("pages", *segments), dtypes.INT32)
    types |= {"q": problem.q_type, "result": problem.q_type, "partial": dtypes.FLOAT32}
    if problem.sink_type is not None:
        types["sinks"] = problem.sink_type
    given: dict[str, Any] = {name: Tensor.unbound(dtype) for name, dtype in types.items()}
    given |= dict.fromkeys(tiling.kernel.ints + tiling.kernel.floats, 0)
    graph = Graph(device)
    graph.launch(tiling.kernel, 0, tiling.group, **given, **constants)
    return device.runtime.accepts(graph.launches[0], device.caps)
