"""Where the pages of a KV cache live: in segments of device memory, or in a spill file.

A cache, its forks and their snapshots share one `PageStore`. A page frees its place when the last
of them drops it, and a segment goes back to the device with its last page. Everything but that
happens under the device's lock.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from linattn import dtypes
from linattn.errors import InputError, OutOfMemoryError
from linattn.memory.page_format import PAGE, PageFormat
from linattn.memory.spill import SpillFile
from linattn.operators.copy import copy
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph

# A store doubles, by steps within these bounds, and by a quarter once that is more. Few segments
# let one launch read a whole cache; small steps waste less.
_SMALL_STEP_BYTES = 4 * 2**20
_SMALL_STEP_PAGES = 16
_LARGE_STEP_BYTES = 48 * 2**20
_MAX_SEGMENT_BYTES = 2**31
_STAGING_BYTES = 16 * 2**20


def segment_pages(device: Device, layout: PageFormat) -> int:
    """The most pages that a segment can have."""
    capacity = min(Graph(device).capacity(dtypes.INT32) * 4, _MAX_SEGMENT_BYTES)
    if layout.nbytes > capacity:
        raise InputError(
            f"k and v need {layout.nbytes} bytes for {PAGE} tokens ({layout}), and {device.name} "
            f"binds at most {capacity}: split the heads over several calls"
        )
    return capacity // layout.nbytes


class Segment:
    """One buffer of pages. That of a segment used as scratch is there only during a call."""

    __slots__ = ("__weakref__", "buffer", "count", "free")

    def __init__(self, count: int, page_bytes: int, buffer: Any = None) -> None:
        self.buffer = buffer
        self.count = count
        self.free = list(range((count - 1) * page_bytes // 4, -1, -page_bytes // 4))  # pages' first words


class Page:
    """At word `at` of a segment, or in slot `at` of a spill file. A shared page is never written."""

    __slots__ = ("__weakref__", "at", "home", "shared")

    def __init__(self, segment: Segment) -> None:
        self.at = segment.free.pop()
        self.home: Any = segment
        self.shared = False

    def __del__(self) -> None:
        self.home.free.append(self.at)


class PageStore:
    def __init__(
        self,
        device: Device,
        layout: PageFormat,
        memory_limit: int | None = None,
        spill_dir: str | None = None,
    ) -> None:
        self.device = device
        self.layout = layout
        self.page_bytes = layout.nbytes
        self.segment_pages = segment_pages(device, layout)
        self.limit = None if memory_limit is None else max(1, memory_limit // self.page_bytes)  # in pages
        self.epoch = 0  # changes when pages move or become shared, which outdates lists of them
        self._spill_dir = spill_dir
        self._file: SpillFile | None = None
        self._serials = itertools.count()
        self._segments: weakref.WeakValueDictionary[int, Segment] = weakref.WeakValueDictionary()
        # With a limit, the pages on the device, oldest first.
        self._resident: weakref.WeakValueDictionary[int, Page] = weakref.WeakValueDictionary()

    @property
    def staging_pages(self) -> int:
        """How many spilled pages are brought back at a time."""
        return max(1, min(self.limit or 1, _STAGING_BYTES // self.page_bytes, self.segment_pages))

    def take(self, count: int, keep: Collection[Page] = ()) -> list[Page]:
        """New pages on the device. To make room, the oldest pages other than `keep` are spilled."""
        segments = list(self._segments.values())
        while (lacking := count - sum(len(segment.free) for segment in segments)) > 0:
            total = sum(segment.count for segment in segments)
            if self.limit is not None and total >= self.limit:
                self._spill(lacking, keep)
            else:
                segments.append(self._grow(lacking, total))
        pages: list[Page] = []
        for segment in segments:
            pages += [Page(segment) for _ in range(min(len(segment.free), count - len(pages)))]
        if self.limit is not None:
            self._resident.update({next(self._serials): page for page in pages})
        return pages

    def _grow(self, needed: int, total: int) -> Segment:
        small = min(_SMALL_STEP_PAGES, _SMALL_STEP_BYTES // self.page_bytes) if total else 0
        step = max(small, min(total, _LARGE_STEP_BYTES // self.page_bytes), total // 4)
        room = self.segment_pages if self.limit is None else min(self.segment_pages, self.limit - total)
        try:
            segment = self._segment(min(max(needed, step), room))
        except OutOfMemoryError:
            if step <= needed:
                raise
            segment = self._segment(min(needed, room))
        self._segments[next(self._serials)] = segment
        return segment

    def _segment(self, count: int) -> Segment:
        return Segment(count, self.page_bytes, self.device.runtime.pool.take(count * self.page_bytes, False))

    def _spill(self, count: int, keep: Collection[Page]) -> None:
        if self._file is None:
            self._file = SpillFile(self._spill_dir, self.page_bytes)
        oldest = [(serial, page) for serial, page in self._resident.items() if page not in keep]
        self.epoch += 1
        for serial, page in oldest[:count]:
            slot = self._file.put(self.read(page))
            segment, word = page.home, page.at
            page.home, page.at = self._file, slot
            segment.free.append(word)
            del self._resident[serial]

    def read(self, page: Page, out: np.ndarray | None = None) -> np.ndarray:
        """A page's bytes, wherever it is."""
        out = np.empty(self.page_bytes, np.uint8) if out is None else out
        if type(page.home) is Segment:
            self.device.runtime.read_into(page.home.buffer, out, 4 * page.at)
        else:
            page.home.get(page.at, out)
        return out

    def write(self, page: Page, data: np.ndarray) -> None:
        self.device.runtime.write(page.home.buffer, data, 4 * page.at)

    def copy(self, pairs: Sequence[tuple[Page, Page]]) -> None:
        """Copies pages, given as (target, source), to ones that are on the device."""
        spans: dict[tuple[Segment, Segment], list[tuple[int, int, int]]] = {}
        for target, source in pairs:
            if type(source.home) is Segment:
                span = (4 * target.at, 4 * source.at, self.page_bytes)
                spans.setdefault((target.home, source.home), []).append(span)
            else:
                self.write(target, self.read(source))
        for (to, origin), moves in spans.items():
            copy(self.device, to.buffer, origin.buffer, moves)


class ScratchStore(PageStore):
    """The pages of a call that has no cache. They have memory only while it runs."""

    def _segment(self, count: int) -> Segment:
        return Segment(count, self.page_bytes)

    def segments(self) -> list[Segment]:
        return list(self._segments.values())
