"""Planned attention calls: append the keys to pages, then run the queries against them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from linattn.api.kv_cache import Contents, KVCache
from linattn.errors import StateError
from linattn.memory.page_format import FORMATS, PAGE, PageFormat
from linattn.memory.pages import PageStore, ScratchStore, segment_pages
from linattn.operators.attention.append import KV_CACHE_UPDATE, Mover
from linattn.operators.attention.attend import Attender, Pass, Query
from linattn.operators.attention.steps import Step, backed
from linattn.operators.base import Call, Spec
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device
from linattn.runtime.runtime import Runtime, Template

_MAX_LENGTH = 2**30
_COUNTED = -1  # the scalar `step` of a repeat that the device counts


def page_format(
    specs: Mapping[str, Spec], formats: tuple[str | None, str | None] = (None, None)
) -> PageFormat:
    k, v = specs["k"], specs["v"]
    k_type, v_type = (FORMATS[name] if name else x.dtype for name, x in zip(formats, (k, v), strict=True))
    return PageFormat(k.shape[2], k.shape[3], v.shape[3], k_type, v_type)


class _Planned(NamedTuple):
    """What a call needs for caches of one format."""

    layout: PageFormat
    mover: Mover
    attender: Attender | None


@dataclass
class _Schedule:
    """A call's launches on one cache. They serve `repeats` more such calls while `epoch` is the store's.

    Where both kernels run, the device counts the repeats (`kernels/include/pages.h`). They then
    have the same scalars, so a recorded submission serves again.
    """

    planned: _Planned
    appends: list[Step]
    passes: list[Pass]
    repeats: int
    epoch: int
    queued: int = 0  # repeats so far; more than a record's `step` if a call failed and was undone
    counter: Buffer | None = None
    templates: dict[int, list[Template]] = field(default_factory=dict)  # of a counted repeat, by splits

    def repeat(self, runtime: Runtime, buffers: dict[str, Buffer]) -> int:
        """Queues the next repeat's appends, and returns the scalar `step` for its passes."""
        self.queued += 1
        step = self.queued if self.appends else 0
        if self.appends and self.passes:
            self.counter = self.counter or runtime.upload(np.array([self.queued, 0], np.int32))
            buffers["counter"], step = self.counter, _COUNTED
        for append in self.appends:
            append.launch(runtime, buffers, step=step)
        return step

    def run(self, store: PageStore, buffers: dict[str, Buffer], longest: int) -> None:
        """Queues the next repeat, when the longest sequence will have `longest` keys."""
        runtime, attender = self.planned.mover.device.runtime, self.planned.attender
        if attender is None:
            self.repeat(runtime, buffers)
            return
        splits = attender.splits(longest)
        if templates := self.templates.get(splits):
            self.queued += 1
            runtime.relaunch(templates, buffers)
            return
        first, varying = len(runtime.pending), set(buffers)
        step = self.repeat(runtime, buffers)
        attender.launch(self.passes, store, buffers, step, longest)
        if step == _COUNTED and all(each.staging is None for each in self.passes):
            self.templates[splits] = runtime.templates(first, varying)


class CachedCall(Call):
    """Appends to a `KVCache`, and attends if `query` is given. That is planned for each format met."""

    def __init__(
        self,
        device: Device,
        outputs: Mapping[str, Spec],
        specs: Mapping[str, Spec],
        offsets: tuple[int, ...],
        query: Callable[[PageFormat], Query] | None,
    ) -> None:
        super().__init__(device, outputs)
        self._specs = {name: specs[name] for name in "kv"}
        self._offsets = offsets
        self._query = query
        self._planned: dict[Any, _Planned] = {}

    def _plan_for(self, formats: tuple[str | None, str | None]) -> _Planned:
        layout = page_format(self._specs, formats)
        segment_pages(self.device, layout)
        attender = self._query and Attender(self.device, self._query(layout))
        mover = Mover(self.device, KV_CACHE_UPDATE, layout, self._specs, self._offsets)
        planned = self._planned[formats] = _Planned(layout, mover, attender)
        return planned

    def execute(self, buffers: dict[str, Buffer], state: KVCache) -> None:
        planned = self._planned.get(state._formats) or self._plan_for(state._formats)
        layout, mover, attender = planned
        data = state._data
        schedule = data and data.schedule
        is_repeat = (
            schedule is not None
            and schedule.planned is planned
            and data.step == schedule.queued < schedule.repeats
            and schedule.epoch == data.store.epoch
        )
        if not is_repeat:
            data = state._open(self.device, layout, len(mover.counts))
        lengths = tuple(map(operator.add, data.lengths, mover.counts))
        longest = max(lengths) if lengths else 0
        if attender and attender.query.mask:
            attender.query.mask.check(longest, self._specs["k"].shape[1])
        if is_repeat:
            schedule.run(data.store, buffers, longest)
            data = Contents(data.device, data.store, lengths, data.pages, schedule, data.step + 1)
        else:
            data = self._append(planned, data, lengths, buffers)
            if attender:
                attender.launch(data.schedule.passes, data.store, buffers, 0, longest)
        state._data = data

    def _append(
        self, planned: _Planned, data: Contents, lengths: tuple[int, ...], buffers: dict[str, Buffer]
    ) -> Contents:
        layout, mover, attender = planned
        store = data.store
        if max(lengths, default=0) > _MAX_LENGTH:
            raise StateError(
                f"state would hold {max(lengths)} tokens of a sequence; the limit is {_MAX_LENGTH}"
            )
        if store.segment_pages > segment_pages(self.device, layout):
            raise StateError("state was made with a larger binding limit than this call's device has")
        pages = [list(own) for own in data.pages]
        parts = []
        for part in mover.extend(data, pages):
            parts.append(part)
            for step in part:
                step.launch(self.device.runtime, buffers, step=0)
        passes = attender.passes(store, lengths, pages) if attender else []
        # A repeat must find room in the one page that each sequence has just written.
        growing = [
            (start % PAGE, count) for start, count in zip(data.lengths, mover.counts, strict=True) if count
        ]
        repeats = min(((PAGE - slot) // count - 1 for slot, count in growing), default=PAGE)
        if len(parts) > 1 or sum(step.values["runs"] for part in parts for step in part) > len(growing):
            repeats = 0
        schedule = _Schedule(planned, parts[0] if parts else [], passes, repeats, store.epoch)
        return Contents(data.device, store, lengths, tuple(map(tuple, pages)), schedule)


class ScratchPages:
    """Pages that live for one call, and the launches that fill them."""

    def __init__(self, device: Device, layout: PageFormat, sequences: int) -> None:
        self.store = ScratchStore(device, layout)
        self.data = Contents.empty(self.store, sequences)
        self.steps: list[Step] = []

    def append(self, specs: dict[str, Spec], offsets: tuple[int, ...]) -> None:
        mover = Mover(self.store.device, KV_CACHE_UPDATE, self.store.layout, specs, offsets)
        pages = [list(own) for own in self.data.pages]
        self.steps += [step for part in mover.extend(self.data, pages) for step in part]
        lengths = tuple(map(operator.add, self.data.lengths, mover.counts))
        self.data = self.data._replace(lengths=lengths, pages=tuple(map(tuple, pages)))

    def run(self, buffers: dict[str, Buffer], then: Callable[[], None] | None = None) -> None:
        """Queues `steps`, and what `then` queues, while the pages have memory."""
        runtime = self.store.device.runtime
        with backed(runtime, self.store.segments(), self.store.page_bytes):
            for step in self.steps:
                step.launch(runtime, buffers, step=0)
            if then:
                then()


class UncachedCall(Call):
    """Attends to the call's own keys. They go through pages too, so that kernels know one layout."""

    def __init__(
        self,
        device: Device,
        outputs: Mapping[str, Spec],
        specs: Mapping[str, Spec],
        offsets: tuple[int, ...],
        query: Callable[[PageFormat], Query],
    ) -> None:
        super().__init__(device, outputs)
        layout = page_format(specs)
        self._attender = Attender(device, query(layout))
        if mask := self._attender.query.mask:
            mask.check(specs["k"].shape[1], specs["k"].shape[1])
        self._pages = ScratchPages(device, layout, len(offsets) - 1)
        self._pages.append({name: specs[name] for name in "kv"}, offsets)
        data = self._pages.data
        self._passes = self._attender.passes(data.store, data.lengths, data.pages)
        self._longest = max(data.lengths, default=0)

    def execute(self, buffers: dict[str, Buffer], state: None) -> None:
        store = self._pages.store
        self._pages.run(
            buffers, lambda: self._attender.launch(self._passes, store, buffers, 0, self._longest)
        )
