"""How launches reach the segments that hold pages, and the bucket that such launches make up."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from linattn import dtypes
from linattn.memory.page_format import PageFormat
from linattn.operators.call import Tensors
from linattn.operators.choices import Choice
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.tensor import Tensor
from linattn.runtime.tuning import Knob

SEGMENTS = tuple(f"segment{slot}" for slot in range(8))
SEGMENT_SLOTS = Knob("attention_segments", 8, (1, 2, 4, 8), ("attention-decode-f16",))


def segment_slots(device: Device) -> int:
    """How many segments a launch binds."""
    # Software Vulkan runs every arm of the branch that picks a segment.
    default = 1 if (device.kind, device.caps.language) == ("cpu", "spirv") else SEGMENT_SLOTS.default
    return device.knobs.get(SEGMENT_SLOTS.name, default)


class Context(NamedTuple):
    """What the launches of one bucket share."""

    format: PageFormat
    tensors: Tensors
    segments: Sequence[Tensor]
    partials: dict[Any, Tensor]  # the running softmaxes of each block of queries


def page_arguments(
    device: Device, context: Context, segments: Sequence[int], table: Tensor
) -> dict[str, Any]:
    """What pages.h needs of a launch. It has all slots, so that more segments need no other kernel."""
    format, size = context.format, device.capacity(dtypes.INT32)
    bound = [context.segments[index].window(0, size) for index in segments]
    bound += [Tensor.unbound(dtypes.INT32)] * (segment_slots(device) - len(bound))
    shape = {"kv_heads": format.heads, "D": format.d, "DV": format.dv}
    types = {"K_TYPE": dtypes.CODES[format.k_type], "V_TYPE": dtypes.CODES[format.v_type]}
    return dict(zip(SEGMENTS, bound, strict=False)) | shape | types | {"pages": table}


class PageLaunch(Protocol):
    def add(self, graph: Graph, context: Context, table: Tensor) -> None: ...


class PagedBucket(NamedTuple):
    """Launches on pages. Its stored buffers are the segments."""

    format: PageFormat
    launches: tuple[PageLaunch, ...]
    words: tuple[int, ...]  # of each launch's table
    scratch: tuple[int, ...] = ()  # the pages of each segment, if there is no cache and they are scratch

    def add(self, graph: Graph, tensors: Tensors, table: Tensor, stored: Sequence[Tensor]) -> None:
        scratch = [graph.scratch(dtypes.INT32, pages * self.format.nbytes // 4) for pages in self.scratch]
        context, at = Context(self.format, tensors, scratch or stored, {}), 0
        for launch, words in zip(self.launches, self.words, strict=True):
            launch.add(graph, context, table.window(at, words))
            at += words


class Tabled(NamedTuple):
    """A launch with its own table."""

    launch: PageLaunch
    table: bytes
    choices: Sequence[Choice] = ()


def joined_choices(planned: Iterable[Tabled]) -> list[Choice]:
    """Those of the table that `paged` makes."""
    choices, first = [], 0
    for _, table, own in planned:
        choices += [Choice(first + word, sequence, values) for word, sequence, values in own]
        first += len(table) // 4
    return choices


def paged(format: PageFormat, planned: Iterable[Tabled]) -> tuple[PagedBucket, bytes]:
    """The bucket and the table of some launches."""
    launches, tables, _ = tuple(zip(*planned, strict=True)) or ((), (), ())
    return PagedBucket(format, launches, tuple([len(table) // 4 for table in tables])), b"".join(tables)
