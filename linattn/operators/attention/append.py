"""Moves keys and values between a call's arrays and pages, and from page to page."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.integers import bucket_size, ceil_div, power_of_two
from linattn.memory.page_format import PAGE, PageFormat, page_count
from linattn.memory.pages import PageLedger, Usage, numbers
from linattn.operators.attention import host
from linattn.operators.attention.segments import SEGMENTS, Context, Tabled, page_arguments, segment_slots
from linattn.operators.base import Spec
from linattn.operators.call import room_for
from linattn.operators.choices import Choice, by_accepted
from linattn.operators.copy import add_row_copies, row_table
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor

_ARGUMENTS: dict[str, Any] = {"ints": "kv_heads runs longest", "constants": "D DV K_TYPE V_TYPE LANES"}
KV_CACHE_UPDATE = Kernel(
    "kv_cache_update", reads="k v pages", updates=" ".join(SEGMENTS), host=host.kv_cache_update, **_ARGUMENTS
)
KV_CACHE_READ = Kernel(
    "kv_cache_read", reads="pages " + " ".join(SEGMENTS), writes="k v", host=host.kv_cache_read, **_ARGUMENTS
)

_GPU_LANES = 16
_QUANTISING_LANES = 4
_MAX_INVOCATIONS = 2**30


class Run(NamedTuple):
    """Tokens of a call that are neighbours in one page."""

    sequence: int
    page: int  # counted from that sequence's token 0
    slot: int
    token: int  # the first, in the call's arrays
    tokens: int
    outcomes: tuple[Run, ...] = ()  # what it is for each count of accepted drafts, if that is in doubt


def _lanes(device: Device, format: PageFormat, longest: int) -> int:
    if device.kind == "cpu":
        return 1
    # Each lane of a quantiser reads the whole row, so where there are many rows, few lanes share one.
    is_quantised = 1 in (format.k_type.itemsize, format.v_type.itemsize)
    return _QUANTISING_LANES if is_quantised and longest == PAGE else _GPU_LANES


class Move(NamedTuple):
    """One launch between the arrays `names` and pages. Its table lists the runs."""

    kernel: Kernel
    names: tuple[str, ...]
    first: int  # the token at which the arrays' bindings start
    tokens: int  # that those cover
    segments: tuple[int, ...]
    runs: int
    longest: int

    def add(self, graph: Graph, context: Context, table: Tensor) -> None:
        format, lanes = context.format, _lanes(graph.device, context.format, self.longest)
        widths = (format.heads * format.d, format.heads * format.dv)
        k, v = (
            context.tensors[name].window(self.first * width, self.tokens * width)
            for name, width in zip(self.names, widths, strict=True)
        )
        group = graph.device.group_size(64 if lanes == 1 else 256)  # idle groups are not free on a GPU
        groups = ceil_div(self.runs * 2 * self.longest * format.heads * lanes, group)
        given = page_arguments(graph.device, context, self.segments, table)
        graph.launch(
            self.kernel, groups, group, k=k, v=v, runs=self.runs, longest=self.longest, LANES=lanes, **given
        )


class Transfer:
    """Plans `kernel` on the two arrays in `specs`, whose sequences start at `offsets`."""

    def __init__(
        self,
        device: Device,
        kernel: Kernel,
        format: PageFormat,
        specs: dict[str, Spec],
        offsets: Sequence[int],
        room: int = 0,
    ) -> None:
        self.counts = tuple(np.diff(offsets).tolist())
        self._device, self._kernel, self._names, self._offsets = device, kernel, tuple(specs), offsets
        # Arrays larger than a binding go through in windows of this many tokens.
        widths = [format.heads * format.d, format.heads * format.dv]
        limits = (
            device.capacity(spec.dtype) // width for spec, width in zip(specs.values(), widths, strict=True)
        )
        self._window = max(1, min(limits))
        # Launches have room for the most runs that the call can have, wherever in a page it starts.
        self._longest = min(PAGE, power_of_two(max(self.counts, default=1)))
        self._most_runs = bucket_size(sum(ceil_div(count - 1, PAGE) + 1 for count in self.counts if count))
        self._has_room = room > 0
        if room:
            count = room_for(len(self.counts), len(self.counts), room)
            self._longest = min(PAGE, power_of_two(room)) if self._longest > 1 else 1
            self._most_runs = count if self._longest == 1 else 2 * count + room // PAGE
        lanes = _lanes(device, format, self._longest)
        self._launch_runs = max(1, _MAX_INVOCATIONS // (2 * self._longest * format.heads * lanes))

    def runs(self, positions: Iterable[int]) -> Iterator[Run]:
        """The call's tokens, when each sequence's first has this position in its cache."""
        for sequence, position in enumerate(positions):
            token, end = self._offsets[sequence : sequence + 2]
            while token < end:
                page, slot = divmod(position, PAGE)
                count = min(end - token, PAGE - slot, self._window - token % self._window)
                yield Run(sequence, page, slot, token, count)
                token, position = token + count, position + count

    def doubtful_runs(self, positions: Sequence[int], doubts: Sequence[int]) -> Iterator[Run]:
        """As `runs`, for a few tokens, when so many of the last ones in each cache may be rejected.

        There is one for each page that a sequence may reach.
        """
        for sequence, (position, doubt) in enumerate(zip(positions, doubts, strict=True)):
            token, count = self._offsets[sequence], self.counts[sequence]
            for page in range((position - doubt) // PAGE, page_count(position + count)):
                outcomes = []
                for start in by_accepted(position - page * PAGE, doubt):
                    slot, end = max(start, 0), min(start + count, PAGE)
                    outcomes.append(
                        Run(sequence, page, slot % PAGE, token + slot - start, max(0, end - slot))
                    )
                yield outcomes[-1]._replace(outcomes=tuple(outcomes))

    def moves(self, runs: Iterable[Run], ledger: PageLedger, usage: Usage) -> list[Tabled]:
        """The launches and their tables for runs whose pages are on the device: one, if it binds all."""
        runs, slots, (homes, rows) = list(runs), segment_slots(self._device), usage.locate()
        pages = numbers(*[ledger.between(run.sequence, run.page, run.page + 1) for run in runs])
        touched, words = homes.take(pages).tolist(), (rows.take(pages) * (usage.page_bytes // 4)).tolist()
        is_whole = len(usage.segments) <= slots
        segments = list(range(len(usage.segments))) if is_whole else sorted(set(touched))
        bunches: dict[tuple[int, int], list[tuple[Run, int]]] = {}  # runs, each with the name of its page
        for run, home, word in zip(runs, touched, words, strict=True):
            bunch, slot = divmod(segments.index(home), slots)
            bunches.setdefault((run.token // self._window, bunch), []).append((run, word + slot))
        moves = []
        for (window, bunch), listed in sorted(bunches.items()):
            bound = tuple(segments[bunch * slots : (bunch + 1) * slots])
            for first in range(0, len(listed), self._launch_runs):
                moves.append(
                    self._move(window * self._window, bound, listed[first : first + self._launch_runs])
                )
        return moves

    def _move(self, first: int, segments: tuple[int, ...], listed: Sequence[tuple[Run, int]]) -> Tabled:
        # A few runs of a long call, as with a memory limit, get a small launch.
        is_near = self._has_room or self._most_runs <= max(64, 2 * len(listed))
        count = self._most_runs if is_near and len(listed) <= self._most_runs else bucket_size(len(listed))
        table: list[int] = []
        choices = []
        for run, page in listed:
            if run.outcomes:
                choices += [
                    Choice(len(table), run.sequence, [each.token - first for each in run.outcomes]),
                    Choice(len(table) + 1, run.sequence, [each.tokens for each in run.outcomes]),
                    Choice(len(table) + 3, run.sequence, [each.slot for each in run.outcomes]),
                ]
            table += (run.token - first, run.tokens, page, run.slot)
        move = Move(self._kernel, self._names, first, self._window, segments, count, self._longest)
        return Tabled(move, np.array(table, np.int32).tobytes().ljust(16 * count, b"\0"), choices)


class PageCopy(NamedTuple):
    """One launch that copies pages between two segments. Its table lists their rows."""

    source: int
    target: int

    def add(self, graph: Graph, context: Context, table: Tensor) -> None:
        size = graph.device.capacity(dtypes.INT32)
        source, target = (context.segments[index].window(0, size) for index in self)
        add_row_copies(graph, target, source, table, context.format.nbytes // 4)


def page_copies(
    pairs: Sequence[tuple[int, int]], sources: Usage, targets: Usage, first_source: int = 0
) -> list[Tabled]:
    """The launches for pairs of pages (source, target). The sources' segments count from `first_source`."""
    (source_homes, source_rows), (target_homes, target_rows) = sources.locate(), targets.locate()
    rows: dict[PageCopy, list[tuple[int, int]]] = {}
    for source, target in pairs:
        copy = PageCopy(first_source + int(source_homes[source]), int(target_homes[target]))
        rows.setdefault(copy, []).append((source_rows[source], target_rows[target]))
    return [Tabled(copy, row_table(listed)) for copy, listed in sorted(rows.items())]
