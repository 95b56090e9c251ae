"""Plans the launches that run a call's queries against pages.

The queries are cut into slabs, each with a plan, so that bindings and submissions stay in bounds.
A slab goes through its keys in passes, which carry the running softmaxes on: one pass, unless there
are more segments than a launch binds, spilled pages, or more keys than a launch may loop over.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.memory.page_format import PAGE, padded, page_count
from linattn.memory.pages import Page, PageStore, Segment
from linattn.operators.attention import cpu, gpu, portable
from linattn.operators.attention.fold import Fold, Problem, shape_constants
from linattn.operators.attention.masks import Mask
from linattn.operators.attention.steps import Step, backed, page_refs, segment_slots
from linattn.operators.base import OUTPUT, Spec
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph, Var
from linattn.runtime.program import Plan

_NO_WINDOW = 2**31 - 1
_STAGED_PAGES = 4  # in a block of keys of mode="staged"
_FEWEST_SLAB_TOKENS = 256  # below this, cutting the keys keeps a device busier than cutting the queries
_SETUP_LOOPS = 4096  # what a kernel may loop outside its pages
_COMBINE_GROUP = 128
_GPU_COMBINE_LANES = 16


@dataclass(frozen=True)
class Query:
    """A call, as far as it concerns the queries.

    `mode` is "auto", "staged", or "block": the result stays in the buffer `partial`, which on
    `resume` already holds one.
    """

    problem: Problem
    added: tuple[int, ...]  # each sequence's new keys
    mask: Mask | None
    sinks: Spec | None
    scale: float
    softcap: float
    mode: str
    resume: bool = False


class _Piece(NamedTuple):
    """The queries of one sequence that are in a slab."""

    sequence: int
    first: int
    end: int


class Pass(NamedTuple):
    step: Step
    groups: int  # of one split
    combine_groups: int  # 0 in all but a slab's last pass
    staging: Segment | None
    spilled: tuple[Page, ...]  # what `staging` must hold


def _choose(graph: Graph, problem: Problem, mode: str) -> Fold:
    tuned = None
    if mode == "auto" and graph.caps.language != "host":
        tuned = (cpu if "cpu" in graph.caps.features else gpu).choose(graph, problem)
    return tuned or portable.choose(graph, problem, split=mode == "auto")


class Attender:
    def __init__(self, device: Device, query: Query) -> None:
        self.device = device
        self.query = query
        self.problem = problem = query.problem
        graph = Graph(device)
        self.fold = _choose(graph, problem, query.mode)
        self._offsets = (0, *itertools.accumulate(problem.queries))
        self._heads = problem.kv_heads * problem.share
        self._pair_work = 2.0 * self._heads * (problem.d + problem.dv)  # of one query and one key
        self._partial_floats = self._heads * self.fold.splits * (padded(problem.dv) + 4)  # of one query
        self._lanes = (
            _GPU_COMBINE_LANES if self.fold.splits >= _GPU_COMBINE_LANES and device.kind == "gpu" else 1
        )
        self._mask_queries = query.mask.most_queries(graph) if query.mask else None
        self._most_tokens = max(
            1,
            min(
                graph.capacity(problem.q_type) // (self._heads * max(problem.d, problem.dv)),
                graph.capacity(dtypes.FLOAT32) // self._partial_floats,
                int(device.caps.max_work / (self._pair_work * PAGE)),
                self._mask_queries or dtypes.MAX_ELEMENTS,
            ),
        )
        self._reach = problem.window + max(problem.queries, default=0) if problem.window else _NO_WINDOW
        self._plans: dict[tuple[int, int, bool], tuple[Plan, int]] = {}

    def _pieces(self, first: int, end: int) -> list[_Piece]:
        offsets = self._offsets
        rows = range(bisect.bisect_right(offsets, first) - 1, bisect.bisect_left(offsets, end))
        spans = ((s, max(first, offsets[s]), min(end, offsets[s + 1])) for s in rows)
        return [_Piece(s, a - offsets[s], b - offsets[s]) for s, a, b in spans if a < b]

    def _sight(self, piece: _Piece, length: int) -> tuple[int, int]:
        """The pages that a piece's queries can see, as a range."""
        if not self.problem.causal:
            return 0, page_count(length)
        diagonal = length - self.problem.queries[piece.sequence]
        first = max(0, diagonal + piece.first + 1 - (self.problem.window or _NO_WINDOW))
        # One page more, which repeats of the call may reach.
        return first // PAGE, min(page_count(length), page_count(max(0, diagonal + piece.end)) + 1)

    def _work(self, pieces: Sequence[_Piece], lengths: Sequence[int]) -> float:
        pairs = 0.0
        for piece in pieces:
            first, end = self._sight(piece, lengths[piece.sequence])
            keys, queries = (end - first) * PAGE, piece.end - piece.first
            pairs += queries * (keys - min(keys, queries) / 2 * self.problem.causal)
        return pairs * self._pair_work

    def _slabs(self, lengths: Sequence[int]) -> Iterator[tuple[int, int]]:
        tokens, size = self._offsets[-1], self._most_tokens
        if self._work(self._pieces(0, tokens), lengths) > self.device.caps.max_work:
            fitting = int(
                self.device.caps.max_work / (self._pair_work * min(max(lengths) + PAGE, self._reach))
            )
            size = min(size, 1 << max(fitting, _FEWEST_SLAB_TOKENS).bit_length() - 1)
        for start, stop in itertools.pairwise(self._offsets if self._mask_queries else (0, tokens)):
            for first in range(start, stop, size):
                yield first, min(first + size, stop)

    def _tiles(self, pieces: Sequence[_Piece], token: int, mask_start: int) -> np.ndarray:
        """The table `tiles` of attention.h, for bindings that start at this token and mask element."""
        share, rows, mask = self.problem.share, self.fold.rows, self.query.mask
        tiles = []
        for index, (s, first, end) in enumerate(pieces):
            places = (self._offsets[s] - token, mask.starts[s] - mask_start if mask else 0, 0)
            sequence = (self.problem.queries[s], self.query.added[s], *places)
            starts = range(first * share, end * share, rows)
            tiles += [(index, row, min(rows, end * share - row), *sequence) for row in starts]
        return np.array(sorted(tiles, key=lambda tile: -tile[1]), np.int32)

    def _combine_groups(self, tokens: int) -> int:
        return -(-tokens * self._heads * -(-self.problem.dv // 4) * self._lanes // _COMBINE_GROUP)

    def _plan(self, first: int, end: int, carried: bool) -> tuple[Plan, int]:
        """A slab's plan and its work-groups for each split. Only a `carried` one has room for partials."""
        query, problem, fold, heads = self.query, self.problem, self.fold, self._heads
        graph, pieces = Graph(self.device), self._pieces(first, end)

        def slab(name: str, dtype: np.dtype, width: int) -> Any:
            return graph.external(name, dtype, self._offsets[-1] * width)[first * width : end * width]

        if query.mode == "block":
            partial, result = slab("partial", dtypes.FLOAT32, self._partial_floats), None
        else:
            partial = graph.scratch(dtypes.FLOAT32, (end - first) * self._partial_floats if carried else 4)
            result = slab(OUTPUT + "out", problem.q_type, heads * problem.dv)
        shared = {
            "partial": partial,
            "result": result,
            "sinks": query.sinks and graph.external("sinks", query.sinks.dtype, heads),
            "kv_heads": problem.kv_heads,
            "share": problem.share,
            "splits": Var("splits"),
        }
        mask, mask_start, mask_head = query.mask.bind(graph, *pieces[0]) if query.mask else (None, 0, 0)
        tiles = self._tiles(pieces, first, mask_start)
        graph.launch(
            fold.kernel,
            Var("groups"),
            fold.group,
            Var("work"),
            q=slab("q", problem.q_type, heads * problem.d),
            mask=mask,
            tiles=graph.table(tiles),
            **page_refs(graph),
            **shared,
            **{name: Var(name) for name in ("step", "resume", "direct")},
            window=problem.window or _NO_WINDOW * problem.causal,
            mask_head=mask_head,
            mask_query=query.mask.query_stride if query.mask else 0,
            mask_new=int(query.mask.new_only) if query.mask else 0,
            scale=query.scale,
            softcap=query.softcap,
            **shape_constants(problem),
            ROWS=fold.rows,
            **fold.constants,
        )
        if query.mode == "staged" or fold.splits > 1:
            graph.launch(
                portable.ATTENTION_COMBINE,
                Var("combine_groups"),
                _COMBINE_GROUP,
                **shared,
                rows=(end - first) * heads,
                DV=problem.dv,
                LANES=self._lanes,
            )
        return Plan(graph), len(tiles) * problem.kv_heads

    def passes(self, store: PageStore, lengths: Sequence[int], pages: Sequence[Sequence[Page]]) -> list[Pass]:
        """The launches for a cache that already has the call's keys.

        They stay right for repeats of the call until a sequence needs another page.
        """
        caps, query = self.device.caps, self.query
        plans, self._plans = self._plans, {}
        staging = Segment(store.staging_pages, store.page_bytes)
        passes = []
        for first, end in self._slabs(lengths):
            pieces = self._pieces(first, end)
            work, page_work = self._work(pieces, lengths), (end - first) * self._pair_work * PAGE
            most = (caps.max_loop - _SETUP_LOOPS) // self.fold.page_loops
            if work > caps.max_work:
                most = min(most, int(caps.max_work / page_work))
            if query.mode == "staged":
                most = min(most, _STAGED_PAGES)
            tables = list(self._tables(pieces, lengths, pages, max(1, most), staging))
            key = (first, end, len(tables) > 1 or self.fold.splits > 1 or query.mode == "staged")
            plan, groups = self._plans[key] = plans.get(key) or self._plan(*key)
            for index, (table, segments, spilled, longest) in enumerate(tables):
                values = {"resume": int(index > 0 or query.resume), "work": min(work, longest * page_work)}
                step = Step.new(self.device, plan, table, segments, **values)
                combine_groups = self._combine_groups(end - first) if index == len(tables) - 1 else 0
                passes.append(
                    Pass(step, groups, combine_groups, staging if staging in segments else None, spilled)
                )
        return passes

    def _tables(
        self,
        pieces: Sequence[_Piece],
        lengths: Sequence[int],
        pages: Sequence[Sequence[Page]],
        most: int,
        staging: Segment,
    ) -> Iterator[tuple[list[int], list[Segment], tuple[Page, ...], int]]:
        """For each pass: its table `pages`, its segments, its spilled pages and its longest run of pages.

        Each sequence goes as far as the pass's segments allow, in the order of its keys, so that
        sums do not depend on where pages lie.
        """
        bindable = segment_slots(self.device)
        sights = [self._sight(piece, lengths[piece.sequence]) for piece in pieces]
        while True:
            header: list[int] = []
            listed: list[int] = []
            slots: dict[Segment, int] = {}
            spilled: list[Page] = []
            longest = 0
            for index, ((sequence, _, _), (first, end)) in enumerate(zip(pieces, sights, strict=True)):
                before = len(listed)
                for page in pages[sequence][first : min(end, first + most)]:
                    slot = slots.get(page.home)
                    if slot is not None:
                        listed.append(page.at + slot)
                        continue
                    home = page.home if type(page.home) is Segment else staging
                    is_full = home is staging and len(spilled) == staging.count
                    if is_full or (home not in slots and len(slots) == bindable):
                        break
                    slot = slots.setdefault(home, len(slots))
                    if home is staging:
                        spilled.append(page)
                    listed.append((staging.free[-len(spilled)] if home is staging else page.at) + slot)
                reached = first + len(listed) - before
                past = lengths[sequence] - self.query.added[sequence]
                header += (past, first * PAGE, reached * PAGE, 4 * len(pieces) + before - first)
                sights[index], longest = (reached, end), max(longest, reached - first)
            yield header + listed, list(slots) or [staging], tuple(spilled), longest
            if all(first >= end for first, end in sights):
                return

    def splits(self, longest: int) -> int:
        """How many work-groups share the keys when the longest sequence has `longest`."""
        return min(self.fold.splits, -(-min(longest, self._reach) // self.fold.split_keys)) or 1

    def launch(
        self, passes: Sequence[Pass], store: PageStore, buffers: dict[str, Buffer], step: int, longest: int
    ) -> None:
        """Queues repeat number `step` of the passes, when the longest sequence has `longest` keys."""
        runtime, splits = self.device.runtime, self.splits(longest)
        fused = splits == 1 and self.query.mode == "auto"
        for launch, groups, combine_groups, staging, spilled in passes:
            values = {
                "step": step,
                "splits": splits,
                "groups": groups * splits,
                "direct": int(fused and combine_groups > 0),
                "combine_groups": 0 if fused else combine_groups,
            }
            if staging is None:
                launch.launch(runtime, buffers, **values)
                continue
            with backed(runtime, [staging], store.page_bytes):
                data = np.empty((len(spilled), store.page_bytes), np.uint8)
                for page, row in zip(spilled, data, strict=True):
                    store.read(page, row)
                runtime.write(staging.buffer, data)
                launch.launch(runtime, buffers, **values)
                runtime.flush()  # so that the next pass can have the same memory
            for name, _ in launch.segments:
                del buffers[name]
