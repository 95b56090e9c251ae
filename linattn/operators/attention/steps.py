"""Launches on pages: a plan, with the table and the segments that one launch of it reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.memory.pages import Segment
from linattn.operators.attention.fold import SEGMENTS
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.program import Plan
from linattn.runtime.runtime import Runtime
from linattn.runtime.tuning import Knob

SEGMENT_SLOTS = Knob("attention_segments", 8, (1, 2, 4, 8), ("attention-decode-f16",))


def segment_slots(device: Device) -> int:
    """How many segments a launch binds."""
    # Software Vulkan runs every arm of the branch that picks a segment.
    default = 1 if (device.kind, device.caps.language) == ("cpu", "spirv") else SEGMENT_SLOTS.default
    return device.knobs.get(SEGMENT_SLOTS.name, default)


def page_refs(graph: Graph) -> dict[str, Any]:
    """The buffers that a `Step` gives. A binding ends with its buffer, so one plan takes any size."""
    names = ("pages", "counter", *SEGMENTS[: segment_slots(graph.device)])
    return {name: graph.external(name, dtypes.INT32, graph.capacity(dtypes.INT32)) for name in names}


class Step(NamedTuple):
    plan: Plan
    table: Buffer
    segments: tuple[tuple[str, Segment], ...]
    values: dict[str, Any]

    @classmethod
    def new(cls, device: Device, plan: Plan, table: Any, segments: Iterable[Segment], **values: Any) -> Step:
        """Spare slots repeat a segment, so that more segments need no other kernel."""
        used = list(segments)
        used += used[:1] * (segment_slots(device) - len(used))
        uploaded = device.runtime.upload(np.array(table, np.int32))
        return cls(plan, uploaded, tuple(zip(SEGMENTS, used, strict=False)), values)

    def launch(self, runtime: Runtime, buffers: dict[str, Buffer], **values: Any) -> None:
        buffers["pages"] = self.table
        buffers.setdefault("counter", self.table)  # bound but never touched, unless the device counts
        for name, segment in self.segments:
            buffers[name] = segment.buffer
        runtime.launch(self.plan, buffers, self.values | values)


@contextmanager
def backed(runtime: Runtime, segments: Sequence[Segment], page_bytes: int) -> Iterator[None]:
    """Lends pooled memory to scratch segments. Queued launches keep it for as long as they need it."""
    try:
        for segment in segments:
            segment.buffer = runtime.pool.take(segment.count * page_bytes)
        yield
    finally:
        for segment in segments:
            segment.buffer = None
