"""Orders a graph's launches so that those which need nothing from each other run side by side.

A barrier makes a launch wait for all earlier ones, and small launches leave most of a GPU idle. So two
chains, such as a router's and a shared expert's, are interleaved, and then share their barriers.
"""

from __future__ import annotations

from linattn.runtime.graph import BufferKind, Graph, Launch
from linattn.runtime.tensor import UNBOUND

# A stage's scratch all exists at once. These three bound it.
_MOST_LAUNCHES = 4  # in a stage
_FURTHEST_BACK = 8  # stages, by which a launch is brought forward
_LARGE_BYTES = 2**22  # a launch that writes more scratch fills a device, and stays in its place

_OUTSIDE = -1  # stands for every buffer but scratch, since any two of those may be the same memory


def scratch_of(graph: Graph, launch: Launch) -> list[int]:
    """The scratch buffers that a launch names."""
    named = (x.buffer for x in launch.tensors if x is not None and x.buffer != UNBOUND)
    return [buffer for buffer in named if graph.buffers[buffer][0] is BufferKind.SCRATCH]


def _accesses(graph: Graph, launch: Launch) -> tuple[set[int], set[int]]:
    """The buffers that a launch reads, and those that it writes. None passes one that writes outside."""
    reads = {_OUTSIDE}
    writes: set[int] = set()
    for index, tensor in enumerate(launch.tensors):
        if tensor is not None and tensor.buffer != UNBOUND:
            is_scratch = graph.buffers[tensor.buffer][0] is BufferKind.SCRATCH
            accesses = reads if index < len(launch.kernel.reads) else writes
            accesses.add(tensor.buffer if is_scratch else _OUTSIDE)
    return reads, writes


def stages_of(graph: Graph) -> list[list[int]]:
    """The numbers of the launches that have work, in stages. Each is in the first that its inputs allow."""
    stages: list[list[int]] = []
    readable_from: dict[int, int] = {}  # the stage after a buffer's last write
    writable_from: dict[int, int] = {}  # and after its last read or write
    for number, launch in enumerate(graph.launches):
        if not launch.groups:
            continue
        reads, writes = _accesses(graph, launch)
        if any(buffer == _OUTSIDE or graph.buffers[buffer][1] > _LARGE_BYTES for buffer in writes):
            stage = len(stages)
        else:
            stage = max(
                0,
                len(stages) - _FURTHEST_BACK,
                *(readable_from.get(buffer, 0) for buffer in reads),
                *(writable_from.get(buffer, 0) for buffer in writes),
            )
        while stage < len(stages) and len(stages[stage]) == _MOST_LAUNCHES:
            stage += 1
        if stage == len(stages):
            stages.append([])
        stages[stage].append(number)
        for buffer in reads | writes:
            writable_from[buffer] = max(writable_from.get(buffer, 0), stage + 1)
        for buffer in writes:
            readable_from[buffer] = stage + 1
    return stages
