"""Attention calls: append the keys to pages, then run the queries against them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from linattn.errors import StateError
from linattn.integers import bucket_size
from linattn.memory.layer import Holding, Layer, Ledger, OpenHolding
from linattn.memory.page_format import FORMATS, PAGE, PageFormat
from linattn.memory.page_store import PageHolding, PageStore, has_pages, reserve_pages
from linattn.memory.pages import CacheSettings, PageLedger, Usage, grow, numbers, segment_pages
from linattn.operators.attention.append import KV_CACHE_UPDATE, Run, Transfer, page_copies
from linattn.operators.attention.passes import PassPlanner, Query, planners
from linattn.operators.attention.segments import Tabled, joined_choices, paged
from linattn.operators.base import Signature, Spec
from linattn.operators.call import Call, StepPlan
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device

_STAGING_BYTES = 16 * 2**20


def page_format(specs: Mapping[str, Spec], settings: CacheSettings | None = None) -> PageFormat:
    k, v = specs["k"], specs["v"]
    names = (settings.k_format, settings.v_format) if settings else (None, None)
    k_type, v_type = (FORMATS[name] if name else x.dtype for name, x in zip(names, (k, v), strict=True))
    return PageFormat(k.shape[2], k.shape[3], v.shape[3], k_type, v_type)


class _Stride(NamedTuple):
    """While no sequence leaves its page, each step changes the table as the last one did."""

    planned: StepPlan  # the last
    usage: Usage
    steps: int  # that still fit in the pages
    change: np.ndarray | None  # known from the second step on


class CachedCall(Call):
    """Appends to a `KVCache`, and attends if `query` is given."""

    def __init__(
        self,
        signature: Signature,
        outputs: Mapping[str, Spec],
        offsets: tuple[int, ...],
        query: Callable[[PageFormat], Query] | None,
    ) -> None:
        super().__init__(signature, outputs)
        device, specs = signature.device, signature.specs
        self.format = format = page_format(specs, signature.settings)
        self._segment_pages = segment_pages(device, format)
        self._keys = specs["k"].shape[1]
        self._append = Transfer(
            device, KV_CACHE_UPDATE, format, {name: specs[name] for name in "kv"}, offsets, signature.room
        )
        self._doubts = signature.doubts if signature.doubts and any(signature.doubts) else ()
        self._query = query and query(format)._replace(doubts=self._doubts)
        self._planners = planners(device, self._query, signature.room) if self._query else []
        problem = self._query.problem if self._query else None
        is_even = problem is None or (problem.queries == self._append.counts and not problem.window)
        self._may_stride = is_even and not self._doubts
        self._stride: _Stride | None = None

    def open(self, layer: Layer) -> PageHolding:
        assert isinstance(layer.settings, CacheSettings)
        count = len(layer.held.ledger.lengths) or len(self._append.counts)
        store = PageStore(self.device, self.format, layer.settings)
        return Holding(store, PageLedger.empty(self.format, layer.settings, count))

    def _check(self, ledger: PageLedger, usage: Usage) -> None:
        counts = self._append.counts
        ledger.check(self.format, len(counts))
        if usage.segment_pages > self._segment_pages:
            raise StateError("state was made with a larger binding limit than this call's device has")
        if self._query is None:
            return
        problem, scoring = self._query.problem, self._query.scoring
        if scoring.mask:
            scoring.mask.check(max(map(sum, zip(ledger.lengths, counts, strict=True)), default=0), self._keys)
        if not ledger.window:
            return
        if not problem.window or problem.window > ledger.window:
            raise StateError(
                f"window is {problem.window}; state was made with window={ledger.window} and keeps no more"
            )
        for sequence, (length, added, queries) in enumerate(
            zip(ledger.lengths, counts, problem.queries, strict=True)
        ):
            oldest = max(0, length + added - queries + 1 - problem.window)
            if queries and oldest < ledger.first_token(sequence):
                raise StateError(
                    f"q has {queries} queries for {added} new keys, and the first would see token {oldest}; "
                    f"with window={ledger.window} state keeps those from {ledger.first_token(sequence)} on"
                )

    def plan(self, ledger: Ledger, usage: Usage | None, grows_ahead: bool = True) -> StepPlan | None:
        assert isinstance(ledger, PageLedger) and usage is not None
        self._check(ledger, usage)
        last, counts = self._stride, self._append.counts
        if last and not (last.steps and last.planned.ledger == ledger and last.usage == usage):
            last = None
        if last and last.change is not None:
            lengths = tuple(map(operator.add, ledger.lengths, counts))
            table = (np.frombuffer(last.planned.table, np.int32) + last.change).tobytes()
            moved = StepPlan(last.planned.bucket, table, PageLedger(*ledger[:3], lengths, *ledger[4:]))
            self._stride = _Stride(moved, usage, last.steps - 1, last.change)
            return moved
        planned, self._stride = self._plan(ledger, usage, grows_ahead), None
        if planned and planned.taken is None and self._may_stride and not ledger.window:
            change = None
            if last and last.planned.bucket == planned.bucket:
                change = np.frombuffer(planned.table, np.int32) - np.frombuffer(last.planned.table, np.int32)
            rooms = zip(planned.ledger.lengths, counts, strict=True)
            steps = min((-length % PAGE // count for length, count in rooms if count), default=0)
            self._stride = _Stride(planned, usage, steps, change)
        return planned

    def _plan(self, ledger: PageLedger, usage: Usage, grows_ahead: bool) -> StepPlan | None:
        if usage.limit is not None and numbers(*ledger.pages).min(initial=0) < 0:
            return None
        growth = grow(ledger, usage, self._append.counts, grows_ahead)
        if growth is None:
            return None
        grown, taken, copies = growth
        launches: list[Tabled] = [*page_copies(copies, taken, taken)] if copies else []
        if not any(planner.appends for planner in self._planners):
            launches += self._append.moves(self._runs(ledger), grown, taken)
        for planner in self._planners:
            launches += [planned.tabled for planned in planner.passes(grown, taken)]
        after, dropped = grown.trimmed()
        planned = StepPlan(*paged(self.format, launches), after, choices=joined_choices(launches))
        if taken is usage and not dropped:
            return planned
        kept = taken.counted(np.array([*numbers(dropped), *(source for source, _ in copies)], np.int32), -1)
        is_tight = not (dropped or copies) or kept.occupied() == kept.segments
        return planned._replace(taken=taken, kept=kept if is_tight else None)

    def _runs(self, ledger: PageLedger) -> Iterator[Run]:
        if not self._doubts:
            return self._append.runs(ledger.lengths)
        assert not ledger.window  # whose first page would be in doubt too
        return self._append.doubtful_runs(ledger.lengths, self._doubts)

    def _run(self, launches: Sequence[Tabled], buffers: list[Buffer]) -> None:
        planned = StepPlan(*paged(self.format, launches))
        self.device.runtime.run(self.program(planned, len(buffers)), buffers, planned.table)

    def stream(self, buffers: Sequence[Buffer], copy: OpenHolding) -> None:
        assert has_pages(copy) and copy.store.usage.limit is not None
        store, runtime = copy.store, self.device.runtime
        runs, limit = list(self._append.runs(copy.ledger.lengths)), copy.store.usage.limit
        for first in range(0, len(runs), limit):
            self._stream_keys(buffers, copy, runs[first : first + limit])
        for planner in self._planners:
            pages = max(1, min(limit, _STAGING_BYTES // self.format.nbytes, self._segment_pages))
            staging, partial = runtime.pool.take(pages * self.format.nbytes), runtime.absent
            for launch, table, spilled, _ in planner.passes(copy.ledger, store.usage, pages):
                if not launch.resume:
                    partial = runtime.pool.take(4 * launch.partial_floats)
                if spilled:
                    runtime.write(staging, np.stack([store.read(page) for page in spilled]))
                self._run([Tabled(launch, table)], [*buffers, *store.buffers, staging, partial])
        copy.cell.ledger, _ = copy.ledger.trimmed()

    def _stream_keys(self, buffers: Sequence[Buffer], copy: PageHolding, runs: list[Run]) -> None:
        """Appends runs whose pages fit on the device together."""
        store, counts = copy.store, [0] * len(copy.ledger.lengths)
        for run in runs:
            counts[run.sequence] += run.tokens
        needed = copy.ledger.needs(counts, store.usage)
        in_place = {(run.sequence, run.page) for run in runs} - set(needed)
        keep = numbers(*(copy.ledger.between(sequence, page, page + 1) for sequence, page in in_place))
        store.make_room(len(needed), keep.tolist())
        growth = grow(copy.ledger, store.usage, counts)
        assert growth is not None
        reserve_pages([store], growth.usage)
        for source, target in growth.copies:
            store.write(target, store.read(source))
        copy.cell.ledger = growth.ledger
        self._run(self._append.moves(runs, copy.ledger, store.usage), [*buffers, *store.buffers])


class ScratchPages:
    """Pages that live for one call, for kernels that read each key many times."""

    def __init__(self, device: Device, format: PageFormat, lengths: Sequence[int]) -> None:
        """Sequences will reach these lengths."""
        self._device, self._format = device, format
        empty = PageLedger.empty(format, CacheSettings(), len(lengths))
        growth = grow(empty, Usage.empty(device, format), lengths, grows_ahead=False)
        assert growth is not None
        self.ledger, self.usage, _ = growth
        self.launches: list[Tabled] = []

    def transfer(self, transfer: Transfer, position: int = 0) -> None:
        """Moves tokens, which start at this position of each sequence."""
        runs = transfer.runs(itertools.repeat(position, len(transfer.counts)))
        self.launches += transfer.moves(runs, self.ledger, self.usage)

    def plan(self) -> StepPlan:
        bucket, table = paged(self._format, self.launches)
        sizes = (min(bucket_size(segment.pages), self.usage.segment_pages) for segment in self.usage.segments)
        return StepPlan(bucket._replace(scratch=tuple(sizes)), table)


def uncached(
    signature: Signature, offsets: tuple[int, ...], query: Callable[[PageFormat], Query]
) -> StepPlan:
    """Attends to the call's own keys."""
    device, specs, format = signature.device, signature.specs, page_format(signature.specs)
    attend = PassPlanner(device, query(format), has_cache=False)
    if mask := attend.query.scoring.mask:
        mask.check(specs["k"].shape[1], specs["k"].shape[1])
    if attend.reads_in_place:
        return StepPlan(*paged(format, [planned.tabled for planned in attend.passes_in_place()]))
    append = Transfer(device, KV_CACHE_UPDATE, format, {name: specs[name] for name in "kv"}, offsets)
    pages = ScratchPages(device, format, append.counts)
    pages.transfer(append)
    pages.launches += [planned.tabled for planned in attend.passes(pages.ledger, pages.usage)]
    return pages.plan()
