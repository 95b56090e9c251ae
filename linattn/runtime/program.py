"""A graph with its kernels compiled and its memory laid out, and the dispatches that it becomes."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from linattn.backends.base import Capabilities, Dispatch
from linattn.integers import ceil_div, round_up
from linattn.runtime.buffers import PART_BYTES, Buffer, JoinedBuffer
from linattn.runtime.graph import BufferKind, Graph, Launch
from linattn.runtime.stages import scratch_of, stages_of
from linattn.runtime.tensor import UNBOUND

if TYPE_CHECKING:
    from linattn.runtime.runtime import Runtime

_serials = itertools.count()


class Submission(NamedTuple):
    """Launches of bounded work that go to the driver together."""

    launches: list[Launch]
    dispatches: list[Dispatch]


def unused_binding(absent: Buffer, caps: Capabilities) -> tuple[Any, int, int]:
    """What a dispatch binds for a buffer that the kernel does not touch."""
    return absent.memory.handle, 0, 16 if caps.alignment else 0


def _scratch_slots(graph: Graph, stages: list[list[int]]) -> tuple[dict[int, int], list[int]]:
    """Gives scratch buffers whose stages do not overlap the same slot. Returns slots and sizes."""
    uses = [[buffer for at in stage for buffer in scratch_of(graph, graph.launches[at])] for stage in stages]
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    slots: dict[int, int] = {}
    sizes: list[int] = []
    busy_until: list[int] = []
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in slots:
                nbytes = graph.buffers[buffer][1]
                free = [
                    (abs(sizes[slot] - nbytes), slot) for slot, end in enumerate(busy_until) if end < index
                ]
                slot = min(free)[1] if free else len(sizes)
                if not free:
                    sizes.append(0)
                    busy_until.append(0)
                slots[buffer], busy_until[slot] = slot, last_use[buffer]
                sizes[slot] = max(sizes[slot], nbytes)
    return slots, sizes


class Program:
    """It runs on any buffers. What differs from step to step, such as lengths and slots, is in its table."""

    def __init__(self, graph: Graph) -> None:
        runtime: Runtime = graph.device.runtime
        self.serial = next(_serials)
        self._caps = graph.caps
        stages = stages_of(graph)
        scratch, self.scratch_sizes = _scratch_slots(graph, stages)

        def of(source: BufferKind) -> list[int]:
            return [buffer for buffer, (own, _) in enumerate(graph.buffers) if own is source]

        # A buffer's place is an index into the externals, the scratch slots and `table`, and a byte there.
        externals = of(BufferKind.EXTERNAL)
        places = {buffer: (index, 0) for index, buffer in enumerate(externals)}
        places |= {buffer: (len(externals) + slot, 0) for buffer, slot in scratch.items()}
        filled = 0
        for buffer in of(BufferKind.TABLE) + of(BufferKind.CONSTANT):
            places[buffer] = (len(externals) + len(self.scratch_sizes), filled)
            filled += round_up(graph.buffers[buffer][1], 16)
        pipelines = runtime.compiled(graph.launches, graph.caps)
        self._launches = [
            (graph.launches[at], pipelines[at], _ranges(graph.launches[at], places))
            for stage in stages
            for at in stage
        ]

        self.table = runtime.pool.take(filled) if filled else runtime.absent  # and then the constants
        self.written: bytes | None = b""  # what the table holds
        self.overwritten: bytes | None = None  # and held before
        self._twin: Program | None = None
        self._pool = None if graph.constants else runtime.pool
        if graph.constants:
            words = np.zeros(filled // 4, np.int32)
            for buffer, values in graph.constants.items():
                words[places[buffer][1] // 4 :][: values.size] = values
            runtime.write(self.table, words)

    def for_table(self, table: bytes) -> Program:
        """A decode alternates between two tables. A twin keeps the second, so that neither is rewritten."""
        if table == self.written or table != self.overwritten or self._pool is None:
            return self
        if self._twin is None:
            twin = copy.copy(self)
            twin.serial, twin.table, twin.written = next(_serials), self._pool.take(self.table.nbytes), None
            self._twin = twin
        return self._twin

    def submissions(self, buffers: Sequence[Buffer], absent: Buffer) -> list[Submission]:
        """The launches on the externals and then the scratch slots, cut into submissions.

        A dispatch gets a barrier if it touches what an unfinished one writes, or writes what one reads.
        """
        caps, places = self._caps, [*buffers, self.table]
        alignment, unused = caps.alignment, unused_binding(absent, caps)
        submissions: list[Submission] = []
        read: set[int] = set()
        written: set[int] = set()
        total = 0.0
        for launch, pipeline, ranges in self._launches:
            bindings, firsts = [unused] * len(launch.tensors), [0] * len(launch.tensors)
            reads: set[int] = set()
            writes: set[int] = set()
            for index, place, start, nbytes, itemsize, is_written in ranges:
                buffer = places[place]
                if type(buffer) is JoinedBuffer:
                    part, start = divmod(start, PART_BYTES)
                    buffer = buffer.parts[part]
                handle, size, serial, _ = buffer.memory
                start += buffer.offset
                if not nbytes or start >= size:  # nothing of it is touched, but a binding must be valid
                    start = 0
                base = start - start % alignment if alignment else 0
                bindings[index] = (handle, base, min(size, (start + (nbytes or 1) + 15) & -16) - base)
                firsts[index] = (start - base) // itemsize
                (writes if is_written else reads).add(serial)
            if ranges and ranges[-1][-1]:
                # An absent output gets another's range, so that a validation layer sees no race on it.
                for index in range(len(launch.kernel.reads), len(bindings)):
                    bindings[index] = bindings[ranges[-1][0] if bindings[index] is unused else index]
            if not submissions or total + launch.work > caps.max_work:
                submissions.append(Submission([], []))
                read, written, total = set(), set(), 0.0
            barrier = launch.waits or bool(written & reads or written & writes or read & writes)
            if barrier:
                read, written = set(), set()
            read |= reads
            written |= writes
            total += launch.work
            down = ceil_div(launch.groups, caps.max_groups)
            push = launch.kernel.push.pack(launch.groups, *firsts, *launch.scalars)
            submissions[-1].launches.append(launch)
            submissions[-1].dispatches.append(
                Dispatch(pipeline, bindings, push, (ceil_div(launch.groups, down), down), barrier)
            )
        return submissions


def _ranges(launch: Launch, places: dict[int, tuple[int, int]]) -> list[tuple[int, int, int, int, int, bool]]:
    """For each buffer that is present: its binding, place, first byte, bytes, item size, and if written."""
    ranges = []
    for index, tensor in enumerate(launch.tensors):
        if tensor is not None and tensor.buffer != UNBOUND:
            place, start = places[tensor.buffer]
            size, is_written = tensor.dtype.itemsize, index >= len(launch.kernel.reads)
            ranges.append((index, place, start + tensor.start * size, tensor.nbytes, size, is_written))
    return ranges
