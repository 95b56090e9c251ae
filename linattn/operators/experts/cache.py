"""A cache on the device for experts that lie in the host's memory.

The device itself finds what is missing, takes slots for it and copies it, so the host waits for nothing. The
products then read only the cache, and so give the same bits whatever it held before.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from linattn import dtypes
from linattn.operators.linear.launches import BYTE_WORK, Routes
from linattn.operators.linear.matrix import Matrix
from linattn.operators.linear.storage import CacheShape, Part
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor

MAX_EXPERTS = 1024
COUNTERS = 4  # words at the start of a directory
_MAP_HEADER = 4
_AT_ONCE = 32
_SCANNED_AGE = 2**30
_FETCHING_GROUPS = 128
_SCANNING_GROUPS = 32  # a prompt's fetches leave room for the launches beside them


def map_word(shape: CacheShape, matrix: int) -> int:
    """Where a matrix's part of the directory starts: a header, and then its map."""
    return COUNTERS + 2 * shape.slots + matrix * (_MAP_HEADER + shape.experts)


def empty_directory(shape: CacheShape) -> np.ndarray:
    """As experts_assign.cl reads it. Each map's header says where the map starts."""
    words = np.full(map_word(shape, shape.matrices), -1, np.int32)
    words[:COUNTERS] = 0
    for matrix in range(shape.matrices):
        words[map_word(shape, matrix)] = map_word(shape, matrix) + _MAP_HEADER
    return words


def _ages(a: Any, needed: np.ndarray, now: np.ndarray) -> np.ndarray:
    """Of each slot, or 0 if it may not be taken. It marks the needed ones as used."""
    owners, stamps = a.directory[COUNTERS:][: 2 * a.slots].reshape(2, -1)
    ages = np.where(owners < 0, 2**32 - 1, np.maximum((now - stamps).view(np.uint32), 1))
    experts = owners - a.own[0]
    if a.scans:
        ages[(experts >= 0) & (experts < a.experts)] = 1
    ages[np.isin(experts, needed)] = 0
    if not a.scans:
        stamps[ages == 0] = now
    return ages.astype(np.int64)


def _assign(a: Any) -> None:
    listed = np.arange(a.experts) if a.routes is None else a.routes[: a.tiles * a.pitch : a.pitch]
    needed, first, now = np.unique(listed[listed >= 0]), int(a.own[0]), a.directory[:1] + np.int32(1)
    owners, stamps = a.directory[COUNTERS:][: 2 * a.slots].reshape(2, -1)
    missing = needed[a.directory[first + needed] < 0].tolist()
    ages, slots = _ages(a, needed, now), list[int]()
    while len(slots) < len(missing):
        by_invocation = np.pad(ages, (0, -a.slots % a.GROUP)).reshape(-1, a.GROUP)
        offered = (by_invocation.argmax(axis=0) * a.GROUP + np.arange(a.GROUP))[by_invocation.any(axis=0)]
        oldest = offered[np.argsort(-ages[offered], kind="stable")]
        slots += oldest[: min(_AT_ONCE, len(missing) - len(slots))].tolist()
        ages[slots] = 0
    for index, (expert, slot) in enumerate(zip(missing, slots, strict=True)):
        replaces = owners[slot] >= 0
        if replaces:
            a.directory[owners[slot]] = -1
        a.directory[first + expert], owners[slot] = slot, first + expert
        stamps[slot : slot + 1] = now - np.int32(_SCANNED_AGE * (a.scans and replaces))
        a.fetches[2 + 2 * index :][:2] = expert, slot
    a.fetches[0] = len(slots)
    a.directory[:3] += np.array([1, len(needed), len(slots)], np.int32)


def _fetch(a: Any) -> None:
    chunk = 4 * a.GROUP * (4 if a.ALIGNED else 1)
    each = -(-a.words // chunk)
    start, stop = (int(np.float32(a.fetches[0] * each) * np.float32(share)) for share in (a.start, a.stop))
    for index, (expert, slot) in enumerate(a.fetches[2:][: 2 * a.fetches[0]].reshape(-1, 2).tolist()):
        if 0 <= (expert := expert - a.first_expert) < a.experts:
            own = slice(*(min(max(end - index * each, 0) * chunk, a.words) for end in (start, stop)))
            a.cache[slot * a.words :][own] = a.source[expert * a.words :][own]


ASSIGN = Kernel(
    "experts_assign",
    reads="routes own",
    writes="fetches",
    updates="directory",
    ints="tiles pitch experts slots scans",
    constants="ALIGNED",
    shared={
        "needed": ("uint", str(MAX_EXPERTS)),
        "missing": ("int", str(MAX_EXPERTS)),
        "found": ("uint", "GROUP"),
    },
    host=_assign,
)
FETCH = Kernel(
    "experts_fetch",
    reads="fetches source",
    writes="cache",
    ints="words first_expert experts",
    floats="start stop",
    constants="ALIGNED",
    host=_fetch,
)


class CachedExperts:
    """The launches that bring experts of one matrix into its cache. With `scans`, they are a prompt's."""

    def __init__(self, graph: Graph, weights: Matrix, shape: CacheShape, scans: bool) -> None:
        self.shape = shape
        self._graph = graph
        self._weights = weights
        self._scans = scans
        self._holds_all = False
        self._columns = weights.rows // shape.experts
        self._own = weights.stored(Part.MAP, dtypes.INT32, _MAP_HEADER + shape.experts)
        rows = shape.slots * self._columns
        cache = weights.stored(Part.CACHE, weights.tensor.dtype, rows * weights.stride)
        self.matrix = weights._replace(tensor=cache, rows=rows, storage=None)

    def fetch_all(self) -> None:
        """`overlap.py` moves these launches ahead, beside those of the layer before."""
        self._fetch(self._assign(None))
        self._holds_all = True

    def takes_waves(self, tiles: int) -> bool:
        return self.shape.slots < min(tiles, self.shape.experts)

    def waves(self, routes: Routes) -> Iterator[Routes]:
        """The routes in runs of tiles whose experts fit. Each is fetched as it is taken from the result.

        The first run's slots are assigned at once, so that another matrix's launch can run beside that.
        """
        step = self.shape.slots if self.takes_waves(routes.tiles) else routes.tiles
        mapped = routes._replace(slots=self._own[_MAP_HEADER:])
        waves = [mapped._replace(tensor=routes.tensor[at : at + step]) for at in range(0, routes.tiles, step)]
        return iter(waves) if self._holds_all else self._fetching(waves, self._assign(waves[0].tensor))

    def _fetching(self, waves: list[Routes], fetches: Tensor) -> Iterator[Routes]:
        for index, wave in enumerate(waves):
            self._fetch(self._assign(wave.tensor) if index else fetches)
            yield wave

    def _assign(self, routes: Tensor | None) -> Tensor:
        graph, shape = self._graph, self.shape
        fetches = graph.scratch(dtypes.INT32, 2 + 2 * shape.experts)
        tiles, pitch = routes.shape if routes else (0, 0)
        graph.launch(
            ASSIGN,
            1,
            graph.device.group_size(128),
            routes=routes,
            own=self._own[:_MAP_HEADER],
            fetches=fetches,
            directory=self._weights.stored(Part.DIRECTORY, dtypes.INT32, map_word(shape, shape.matrices)),
            tiles=tiles,
            pitch=pitch,
            experts=shape.experts,
            slots=shape.slots,
            scans=self._scans,
            ALIGNED=0,
        )
        return fetches

    def _fetch(self, fetches: Tensor) -> None:
        graph, cache = self._graph, self.matrix.tensor.view(dtypes.INT32)
        words = cache.size // self.shape.slots
        for first, part in self._weights.parts(graph.device, unit=self._columns):
            graph.launch(
                FETCH,
                _SCANNING_GROUPS if self._scans else _FETCHING_GROUPS,
                graph.device.group_size(256),
                BYTE_WORK * part.tensor.nbytes,
                fetches=fetches,
                source=part.tensor.view(dtypes.INT32),
                cache=cache,
                words=words,
                first_expert=first // self._columns,
                experts=part.rows // self._columns,
                start=0.0,
                stop=1.0,
                ALIGNED=words % 4 == 0,
            )
