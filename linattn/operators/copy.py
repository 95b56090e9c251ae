"""Copies and fills on the device, for states."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from linattn import dtypes
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph, Ref
from linattn.runtime.kernel import Kernel
from linattn.runtime.program import Plan


def _copy_words(a: Any) -> None:
    a.target[: a.words] = 0 if a.source is None else a.source[: a.words]


COPY_WORDS = Kernel(
    "copy_words", reads="source", writes="target", ints="items words", constants="RUN", host=_copy_words
)


def add_copy(graph: Graph, target: Ref, source: Ref | None) -> None:
    """Adds launches that copy `source` to `target`, or zero it. Both are whole 32-bit words."""
    target = target.view(dtypes.INT32)
    source = source and source.view(dtypes.INT32)
    run = 1024 if "cpu" in graph.caps.features else 4
    step = graph.capacity(dtypes.INT32)
    for start in range(0, target.size, step):
        part = target[start : start + step]
        graph.launch_items(
            COPY_WORDS,
            -(-part.size // run),
            source=source and source[start : start + step],
            target=part,
            words=part.size,
            RUN=run,
        )


def copy(
    device: Device, target: Buffer, source: Buffer | None, spans: Iterable[tuple[int, int, int]]
) -> None:
    """Queues copies of (target offset, source offset, size), all in bytes and multiples of 4.

    With no source the spans are zeroed.
    """
    listed = tuple(spans)

    def planned() -> Plan:
        graph = Graph(device)
        for to, start, size in listed:
            origin = None if source is None else Ref("source", dtypes.UINT8, size, start)
            add_copy(graph, Ref("target", dtypes.UINT8, size, to), origin)
        return Plan(graph)

    # Whole states are copied again and again; lists of scattered rows or pages seldom recur.
    plan = device.cached(("copy", listed, source is None), planned) if len(listed) == 1 else planned()
    device.runtime.launch(plan, {"target": target, "source": source or target})
