"""A compiled graph, and the dispatches that it becomes once its buffers are known."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from linattn.backends.base import Dispatch
from linattn.runtime.buffers import Buffer
from linattn.runtime.graph import Graph, Launch, Var

if TYPE_CHECKING:
    from linattn.runtime.runtime import Runtime

_TABLE_ALIGNMENT = 64  # in int32 elements


class _Binding(NamedTuple):
    slot: int  # into the externals, then the scratch slots, then the tables; -1 if absent
    start: int  # in bytes
    nbytes: int
    itemsize: int
    written: bool


def _scratch_slots(graph: Graph) -> tuple[dict[str, int], list[int]]:
    """Gives scratch buffers whose lifetimes do not overlap the same slot. Returns slots and sizes."""
    uses = [
        [ref.name for ref in launch.refs if ref and ref.name in graph.scratch_bytes]
        for launch in graph.launches
    ]
    last_use = {name: index for index, names in enumerate(uses) for name in names}
    slots: dict[str, int] = {}
    sizes: list[int] = []
    busy_until: list[int] = []
    for index, names in enumerate(uses):
        for name in names:
            if name not in slots:
                slot = next((slot for slot, end in enumerate(busy_until) if end < index), len(sizes))
                if slot == len(sizes):
                    sizes.append(0)
                    busy_until.append(0)
                slots[name], busy_until[slot] = slot, last_use[name]
                sizes[slot] = max(sizes[slot], graph.scratch_bytes[name])
    return slots, sizes


class Plan:
    """A graph with its kernels compiled, its tables uploaded and its scratch memory laid out."""

    def __init__(self, graph: Graph) -> None:
        runtime: Runtime = graph.device.runtime
        self.serial = next(runtime.serials)
        self.caps = graph.caps
        scratch, self.scratch_sizes = _scratch_slots(graph)
        names = dict.fromkeys(ref.name for launch in graph.launches for ref in launch.refs if ref)
        self.externals = tuple(name for name in names if name not in scratch and name not in graph.tables)
        operands = (x for launch in graph.launches for x in (launch.groups, launch.work, *launch.scalars))
        self.variables = tuple(dict.fromkeys(x.name for x in operands if isinstance(x, Var)))

        places = {name: (slot, 0) for slot, name in enumerate(self.externals)}
        places |= {name: (len(self.externals) + slot, 0) for name, slot in scratch.items()}
        rows, filled = [], 0
        for name, table in graph.tables.items():
            places[name] = (len(self.externals) + len(self.scratch_sizes), 4 * filled)
            rows += [table, np.zeros(-table.size % _TABLE_ALIGNMENT, np.int32)]
            filled += table.size + rows[-1].size
        self._tables = [runtime.upload(np.concatenate(rows))] if rows else []
        self._steps = [
            (launch, runtime.pipeline(launch, graph.caps), list(_bindings(launch, places)))
            for launch in graph.launches
        ]

    def dispatches(
        self, buffers: Sequence[Buffer], values: Sequence[Any], absent: Buffer
    ) -> Iterator[tuple[Launch, Dispatch, set[int], set[int], float]]:
        """Yields each launch with its dispatch, the memories it reads and writes, and its work.

        `buffers` are the externals and then the scratch slots; `values` are those of `variables`.
        """
        slots = [*buffers, *self._tables, absent]
        known = dict(zip(self.variables, values, strict=True))
        alignment, max_groups = self.caps.alignment, self.caps.max_groups
        for launch, pipeline, bindings in self._steps:
            operands: tuple[Any, ...] = (launch.groups, launch.work, *launch.scalars)
            groups, work, *scalars = [known[x.name] if type(x) is Var else x for x in operands]
            if not groups:
                continue
            ranges, firsts = [], []
            reads: set[int] = set()
            writes: set[int] = set()
            for slot, start, nbytes, itemsize, written in bindings:
                buffer = slots[slot]
                memory = buffer.memory
                start = start + buffer.offset if nbytes else 0
                base = start - start % alignment if alignment else 0
                end = min(memory.nbytes, (start + (nbytes or 1) + 15) & -16)
                ranges.append((memory.handle, base, end - base))
                firsts.append((start - base) // itemsize)
                if slot >= 0:
                    (writes if written else reads).add(memory.serial)
            down = -(-groups // max_groups)
            push = launch.kernel.push.pack(groups, *firsts, *scalars)
            yield (
                launch,
                Dispatch(pipeline, ranges, push, (-(-groups // down), down), False),
                reads,
                writes,
                work,
            )


def _bindings(launch: Launch, places: dict[str, tuple[int, int]]) -> Iterator[_Binding]:
    for index, ref in enumerate(launch.refs):
        if ref is None:
            yield _Binding(-1, 0, 0, 1, False)
        else:
            slot, base = places[ref.name]
            size = ref.dtype.itemsize
            yield _Binding(
                slot, base + ref.start * size, ref.size * size, size, index >= len(launch.kernel.reads)
            )


def submissions(
    steps: Iterable[tuple[Launch, Dispatch, set[int], set[int], float]], max_work: float
) -> list[tuple[list[str], list[Dispatch]]]:
    """Splits dispatches into submissions of bounded work, with their kernels' names.

    A dispatch gets a barrier if it touches what an unfinished one writes, or writes what one reads.
    """
    batches: list[tuple[list[str], list[Dispatch]]] = []
    read: set[int] = set()
    written: set[int] = set()
    total = 0.0
    for launch, dispatch, reads, writes, work in steps:
        if not batches or total + work > max_work:
            batches.append(([], []))
            read, written, total = set(), set(), 0.0
        if written & reads or written & writes or read & writes:
            dispatch = dispatch._replace(barrier=True)
            read, written = set(), set()
        read |= reads
        written |= writes
        total += work
        batches[-1][0].append(launch.kernel.name)
        batches[-1][1].append(dispatch)
    return batches
