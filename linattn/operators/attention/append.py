"""Moves keys and values between a call's arrays and pages."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from linattn import dtypes
from linattn.api.kv_cache import Contents
from linattn.memory.page_format import PAGE, PageFormat
from linattn.memory.pages import Page, Segment
from linattn.operators.attention import host
from linattn.operators.attention.fold import SEGMENTS
from linattn.operators.attention.steps import Step, page_refs, segment_slots
from linattn.operators.base import Spec
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph, Var
from linattn.runtime.kernel import Kernel
from linattn.runtime.program import Plan

_ARGUMENTS: dict[str, Any] = {"ints": "kv_heads runs longest step", "constants": "D DV K_TYPE V_TYPE LANES"}
KV_CACHE_UPDATE = Kernel(
    "kv_cache_update",
    reads="k v pages",
    updates="counter " + " ".join(SEGMENTS),
    host=host.kv_cache_update,
    **_ARGUMENTS,
)
KV_CACHE_READ = Kernel(
    "kv_cache_read",
    reads="pages " + " ".join(SEGMENTS),
    writes="k v",
    updates="counter",
    host=host.kv_cache_read,
    **_ARGUMENTS,
)

_GROUP = 64
_GPU_LANES = 16
_MAX_INVOCATIONS = 2**30


class Run(NamedTuple):
    """Tokens of a call that are neighbours in one page."""

    sequence: int
    page: int  # of that sequence
    slot: int
    token: int  # the first, in the call's arrays
    tokens: int


class Mover:
    """Runs `kernel` on the two arrays in `specs`, whose sequences start at `offsets`."""

    def __init__(
        self,
        device: Device,
        kernel: Kernel,
        layout: PageFormat,
        specs: dict[str, Spec],
        offsets: Sequence[int],
    ) -> None:
        self.device = device
        self.counts = tuple(end - start for start, end in itertools.pairwise(offsets))
        self._offsets = offsets
        self._heads = layout.heads
        self._lanes = 1 if device.kind == "cpu" else _GPU_LANES
        # Arrays larger than a binding go through in windows of this many tokens.
        widths = [layout.heads * layout.d, layout.heads * layout.dv]
        limits = (Graph(device).capacity(s.dtype) // w for s, w in zip(specs.values(), widths, strict=True))
        self._window = max(1, min(limits))
        self._plans = []
        for first in range(0, offsets[-1], self._window):
            graph = Graph(device)
            k, v = (
                graph.external(name, spec.dtype, spec.size)[first * width : (first + self._window) * width]
                for (name, spec), width in zip(specs.items(), widths, strict=True)
            )
            graph.launch(
                kernel,
                Var("groups"),
                _GROUP,
                k=k,
                v=v,
                **page_refs(graph),
                **{name: Var(name) for name in ("runs", "longest", "step")},
                kv_heads=layout.heads,
                D=layout.d,
                DV=layout.dv,
                K_TYPE=dtypes.CODES[layout.k_type],
                V_TYPE=dtypes.CODES[layout.v_type],
                LANES=self._lanes,
            )
            self._plans.append(Plan(graph))

    def runs(self, positions: Iterable[int]) -> Iterator[Run]:
        """The call's tokens, when each sequence's first has this position in its cache."""
        for sequence, position in enumerate(positions):
            token, end = self._offsets[sequence : sequence + 2]
            while token < end:
                page, slot = divmod(position, PAGE)
                count = min(end - token, PAGE - slot, self._window - token % self._window)
                yield Run(sequence, page, slot, token, count)
                token, position = token + count, position + count

    def steps(self, runs: Iterable[Run], pages: Sequence[Sequence[Page]]) -> list[Step]:
        """The launches for runs whose pages are on the device: one, if it can bind all that they touch."""
        slots = segment_slots(self.device)
        ranks: dict[Segment, int] = {}
        tables: dict[tuple[int, int], list[tuple[int, ...]]] = {}
        for run in runs:
            page = pages[run.sequence][run.page]
            bunch, slot = divmod(ranks.setdefault(page.home, len(ranks)), slots)
            window, token = divmod(run.token, self._window)
            tables.setdefault((window, bunch), []).append((token, run.tokens, page.at + slot, run.slot))
        steps, segments = [], list(ranks)
        for (window, bunch), table in tables.items():
            longest = max(row[1] for row in table)
            each = 2 * longest * self._heads * self._lanes
            most = max(1, _MAX_INVOCATIONS // each)
            for rows in (table[first : first + most] for first in range(0, len(table), most)):
                values = {
                    "groups": -(-len(rows) * each // _GROUP),
                    "runs": len(rows),
                    "longest": longest,
                }
                bound = segments[bunch * slots : (bunch + 1) * slots]
                steps.append(Step.new(self.device, self._plans[window], rows, bound, **values))
        return steps

    def extend(self, data: Contents, pages: list[list[Page]]) -> Iterator[list[Step]]:
        """Makes `pages`, a copy of the record's, ready for the call's tokens, and yields their launches.

        With a memory limit that is done in parts, and each must be launched before the next is
        asked for, which may spill it.
        """
        store = data.store
        runs = list(self.runs(data.lengths))
        size = store.limit or len(runs) or 1
        for first in range(0, len(runs), size):
            part = runs[first : first + size]
            places = dict.fromkeys((run.sequence, run.page) for run in part)
            held = {place: pages[place[0]][place[1]] for place in places if place[1] < len(pages[place[0]])}
            own = {
                place: page for place, page in held.items() if not page.shared and type(page.home) is Segment
            }
            lacking = [place for place in places if place not in own]
            fresh = dict(zip(lacking, store.take(len(lacking), set(own.values())), strict=True))
            store.copy([(page, held[place]) for place, page in fresh.items() if place in held])
            for (sequence, index), page in fresh.items():
                pages[sequence][index : index + 1] = [page]
            yield self.steps(part, pages)
