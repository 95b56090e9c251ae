"""Plans the launches that run a call's queries against pages.

The queries are cut into *blocks*, so that bindings and submissions stay in bounds. A block goes through
its keys in *passes*, which carry the running softmaxes on. There is one pass, unless there are more
segments than a launch binds, spilled pages, or more keys than a launch may loop over.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from linattn import dtypes
from linattn.integers import bucket_size, ceil_div, power_of_four, power_of_two
from linattn.memory.page_format import PAGE, padded, page_count
from linattn.memory.pages import PageLedger, Usage, numbers
from linattn.operators.attention import cpu, gpu, portable
from linattn.operators.attention.launches import NO_WINDOW, Block, Keys, Pass, Scoring
from linattn.operators.attention.segments import Tabled, segment_slots
from linattn.operators.attention.tiling import Problem, Tiling
from linattn.operators.call import bucket_work, room_for
from linattn.operators.choices import Choice, by_accepted
from linattn.runtime.device import Device

_STAGED_PAGES = 4  # in a pass of mode="staged"
_FEWEST_BLOCK_TOKENS = 256  # below this, cutting the keys keeps a device busier than cutting the queries
_SETUP_LOOPS = 4096  # what a kernel may loop outside its pages
_COMBINE_LANES = 16
_FEWEST_LISTED = 256  # pages that a table has room for


class Query(NamedTuple):
    """A call, as far as it concerns the queries."""

    problem: Problem
    added: tuple[int, ...]  # each sequence's new keys
    scoring: Scoring
    resume: bool = False  # whether the running softmaxes come from an earlier call
    doubts: tuple[int, ...] = ()  # as in a `Signature`


class _Piece(NamedTuple):
    """The queries of one sequence that are in a block."""

    sequence: int
    first: int
    end: int


class Planned(NamedTuple):
    launch: Pass
    table: bytes
    spilled: list[int]  # the pages that must be in the staging segment, in order
    choices: list[Choice]

    @property
    def tabled(self) -> Tabled:
        return Tabled(self.launch, self.table, self.choices)


class _Listed(NamedTuple):
    """The keys of one pass."""

    table: bytes  # the part of `pages` that follows the tiles
    segments: tuple[int, ...]
    spilled: list[int]
    longest: int  # the most pages of a piece


def _choose(device: Device, problem: Problem, mode: str) -> Tiling:
    tuned = None
    if mode == "auto" and device.caps.language != "host":
        tuned = (cpu if "cpu" in device.caps.features else gpu).choose(device, problem)
    return tuned or portable.choose(device, problem, split=mode == "auto")


class PassPlanner:
    def __init__(
        self, device: Device, query: Query, room: int = 0, skipped: int = 0, has_cache: bool = True
    ) -> None:
        """Launches are sized for up to `room` sequences.

        The first `skipped` sequences have one query each, and are left out.
        """
        self.query = query
        self._device, self._skipped = device, skipped
        problem = query.problem
        key_elements = sum(query.added) * problem.kv_heads * max(problem.d, problem.dv)
        binds_keys = 0 < key_elements <= device.capacity(dtypes.FLOAT32)
        is_padded = (padded(problem.d), padded(problem.dv)) != (problem.d, problem.dv)
        if not has_cache and binds_keys and not is_padded:
            problem = problem._replace(needs_pages=False)
        self._problem = problem
        self._scoring = scoring = query.scoring
        own = problem.queries[skipped:]
        self._sequences = room_for(len(own), sum(own), room)
        # With a room, launches are chosen and sized for the largest call that they serve.
        largest = (1,) * self._sequences if sum(own) == len(own) else (room,)
        self._largest = problem._replace(queries=largest) if room else None
        self._tiling = _choose(device, self._largest or problem, scoring.mode)
        self._offsets = (0, *itertools.accumulate(problem.queries))
        heads = problem.kv_heads * problem.share
        self._pair_work = 2.0 * heads * (problem.d + problem.dv)  # of one query and one key
        self._mask_queries = scoring.mask.most_queries(device) if scoring.mask else None
        self._most_tokens = max(
            1,
            min(
                device.capacity(problem.q_type) // (heads * max(problem.d, problem.dv)),
                device.capacity(dtypes.FLOAT32) // problem.partial_floats(self._tiling.splits),
                int(device.caps.max_work / (self._pair_work * PAGE)),
                self._mask_queries or dtypes.MAX_ELEMENTS,
            ),
        )
        self._reach = problem.window + max(problem.queries, default=0) if problem.window else NO_WINDOW
        self._blocks: dict[tuple[int, int], tuple[list[_Piece], Block, bytes]] = {}
        # With one tile for each sequence, only the work-group that writes a new key reads it.
        is_decode = query.added == problem.queries and max(own, default=0) == 1 and not skipped
        self.appends = self._tiling.can_append and is_decode and binds_keys
        self.reads_in_place = self._tiling.reads_in_place and not problem.needs_pages

    def _pieces(self, first: int, end: int) -> list[_Piece]:
        offsets = self._offsets
        rows = range(
            max(self._skipped, bisect.bisect_right(offsets, first) - 1), bisect.bisect_left(offsets, end)
        )
        spans = ((s, max(first, offsets[s]), min(end, offsets[s + 1])) for s in rows)
        return [_Piece(s, a - offsets[s], b - offsets[s]) for s, a, b in spans if a < b]

    def _sights(self, pieces: Sequence[_Piece], lengths: Sequence[int]) -> list[tuple[int, int]]:
        """For each piece, the range of pages that its queries can see."""
        if not self._problem.causal:
            return [(0, page_count(lengths[piece.sequence])) for piece in pieces]
        queries, window, sights = self._problem.queries, self._problem.window or NO_WINDOW, []
        for sequence, first, end in pieces:
            diagonal = lengths[sequence] - queries[sequence]
            sights.append((max(0, diagonal + first + 1 - window) // PAGE, page_count(max(0, diagonal + end))))
        return sights

    def _work(self, pieces: Sequence[_Piece], sights: Sequence[tuple[int, int]]) -> float:
        pairs, half = 0.0, self._problem.causal / 2
        for (_, first, end), (first_page, end_page) in zip(pieces, sights, strict=True):
            keys, queries = (end_page - first_page) * PAGE, end - first
            pairs += queries * (keys - min(keys, queries) * half)
        return pairs * self._pair_work

    def _cuts(self, lengths: Sequence[int], longest: int) -> list[tuple[int, int]]:
        """The first and the end token of each block."""
        tokens, size, max_work = self._offsets[-1], self._most_tokens, self._device.caps.max_work
        token_work = self._pair_work * min(longest + PAGE, self._reach)
        if tokens * token_work > max_work:
            pieces = self._pieces(0, tokens)
            if self._work(pieces, self._sights(pieces, lengths)) > max_work:
                fitting = max(int(max_work / token_work), _FEWEST_BLOCK_TOKENS)
                size = min(size, 1 << fitting.bit_length() - 1)
        ends = itertools.pairwise(self._offsets if self._mask_queries else (0, tokens))
        cuts = ((at, min(at + size, stop)) for start, stop in ends for at in range(start, stop, size))
        return [cut for cut in cuts if cut[1] > self._skipped]

    def _block(self, first: int, end: int) -> tuple[list[_Piece], Block, bytes]:
        """A block's pieces, what its launches depend on, and its tables `tiles` and `extent`."""
        problem, tiling, mask, pieces = (
            self._problem,
            self._tiling,
            self._scoring.mask,
            self._pieces(first, end),
        )
        masked = tuple(pieces[0]) if self._mask_queries else None
        mask_start = mask.first_element(masked) if mask else 0
        share, rows, tiles = problem.share, tiling.rows, []
        for index, (s, start, stop) in enumerate(pieces):
            places = (self._offsets[s] - first, mask.starts[s] - mask_start if mask else 0, 0)
            sequence = (problem.queries[s], self.query.added[s], *places)
            starts = range(start * share, stop * share, rows)
            tiles += [(index, row, min(rows, stop * share - row), *sequence) for row in starts]
        count, tokens = bucket_size(len(tiles)), min(bucket_size(end - first), self._most_tokens)
        if self._largest and end - first == self._offsets[-1]:
            spare = self._sequences - len(self._largest.queries)
            count = self._largest.tiles(rows) // problem.kv_heads + spare
            tokens = min(sum(self._largest.queries), self._most_tokens)
        table = (
            np.array(sorted(tiles, key=lambda tile: -tile[1]), np.int32).tobytes().ljust(32 * count, b"\0")
        )
        table += np.array([max(0, self._skipped - first), end - first, 0, 0], np.int32).tobytes()
        is_narrow = tiling.splits >= _COMBINE_LANES >= rows  # many rows fill a GPU by themselves
        lanes = _COMBINE_LANES if is_narrow and self._device.kind == "gpu" else 1
        kernel = tiling._replace(splits=min(2, tiling.splits), split_keys=0, combine_lanes=lanes)
        block = Block(problem._replace(queries=()), self._scoring, kernel, first, tokens, count, masked)
        return pieces, block, table

    def passes(self, ledger: PageLedger, usage: Usage, staging_pages: int = 0) -> Iterator[Planned]:
        """The launches for a ledger that already counts the call's keys. They write those if `appends`.

        Spilled pages go through a segment of `staging_pages`, which comes after the store's own. With
        such a segment the keys must have been written.
        """
        keys = Keys.TO_APPEND if self.appends and not staging_pages else Keys.IN_PAGES
        pages = functools.partial(self._pages, ledger, usage, staging_pages)
        return self._passes(ledger.lengths, pages, keys, staging_pages > 0)

    def passes_in_place(self) -> Iterator[Planned]:
        """The launches of a call without a cache, if it `reads_in_place`."""
        return self._passes(self.query.added, self._own_keys, Keys.IN_PLACE, False)

    def _passes(
        self,
        lengths: Sequence[int],
        take: Callable[[Sequence[_Piece], list[tuple[int, int]], int], _Listed],
        keys: Keys,
        is_alone: bool,
    ) -> Iterator[Planned]:
        caps, tiling = self._device.caps, self._tiling
        longest = max(lengths, default=0)
        # Rounded up, the count of splits changes only when the length doubles.
        splits = min(tiling.splits, ceil_div(power_of_two(min(longest, self._reach)), tiling.split_keys))
        blocks, self._blocks = self._blocks, {}
        for cut in self._cuts(lengths, longest):
            pieces, block, tiles = self._blocks[cut] = blocks.get(cut) or self._block(*cut)
            sights = self._sights(pieces, lengths)
            work, page_work = self._work(pieces, sights), (cut[1] - cut[0]) * self._pair_work * PAGE
            most = (caps.max_loop - _SETUP_LOOPS) // tiling.page_loops
            if work > caps.max_work:
                most = min(most, int(caps.max_work / page_work))
            if self._scoring.mode == "staged":
                most = min(most, _STAGED_PAGES)
            resume, is_last = self.query.resume, False
            while not is_last:
                table, segments, spilled, taken = take(pieces, sights, max(1, most))
                is_last = all(first >= end for first, end in sights)
                rounded = bucket_work(min(work, taken * page_work), caps.max_work)
                if self._largest and is_last and not resume:
                    most_work = block.tokens * power_of_two(max(longest, 4 * PAGE)) * self._pair_work
                    rounded = max(rounded, min(bucket_work(most_work, caps.max_work), caps.max_work))
                launch = Pass(block, splits, segments, rounded, resume, is_last, is_alone, keys)
                yield Planned(launch, tiles + table, spilled, self._choices(pieces, lengths, len(tiles) // 4))
                resume = True

    def _choices(self, pieces: Sequence[_Piece], lengths: Sequence[int], first_word: int) -> list[Choice]:
        """For each piece's length before the call."""
        added, doubts = self.query.added, self.query.doubts
        return [
            Choice(first_word + 4 * index, s, by_accepted(lengths[s] - added[s], doubts[s]))
            for index, (s, _, _) in enumerate(pieces if doubts else ())
        ]

    def _own_keys(self, pieces: Sequence[_Piece], sights: list[tuple[int, int]], most: int) -> _Listed:
        """As `_pages`, for keys that stay in the call's arrays."""
        starts, header, longest = (0, *itertools.accumulate(self.query.added)), list[int](), 0
        for index, (piece, (first, end)) in enumerate(zip(pieces, sights, strict=True)):
            stop = min(end, first + most)
            header += (0, first * PAGE, stop * PAGE, starts[piece.sequence])
            sights[index], longest = (stop, end), max(longest, stop - first)
        table = np.array(header, np.int32).tobytes().ljust(16 * power_of_two(len(pieces)), b"\0")
        return _Listed(table, (), [], longest)

    def _pages(
        self,
        ledger: PageLedger,
        usage: Usage,
        staging_pages: int,
        pieces: Sequence[_Piece],
        sights: list[tuple[int, int]],
        most: int,
    ) -> _Listed:
        """Takes up to `most` pages of each piece for one pass. `sights` moves on.

        Each sequence goes as far as the pass's segments allow, in the order of its keys, so that
        sums do not depend on where pages lie.
        """
        (homes, rows), bindable, staging = usage.locate(), segment_slots(self._device), len(usage.segments)
        binds_all = staging <= bindable and not staging_pages
        segments = list(range(staging)) if binds_all else []
        spilled: list[int] = []
        header, lists, listed, longest = list[int](), [], 4 * len(pieces), 0
        for index, ((sequence, _, _), (first, end)) in enumerate(zip(pieces, sights, strict=True)):
            own = ledger.between(sequence, first, min(end, first + most))
            for count, page in enumerate(() if binds_all else memoryview(own).cast("i")):
                home = staging if page < 0 else int(homes[page])
                is_full = page < 0 and len(spilled) == staging_pages
                if is_full or (home not in segments and len(segments) == bindable):
                    own = own[: 4 * count]
                    break
                segments += [home] * (home not in segments)
                spilled += [page] * (page < 0)
            count = len(own) // 4
            past = ledger.lengths[sequence] - self.query.added[sequence]
            header += (past, first * PAGE, (first + count) * PAGE, listed - first)
            lists.append(own)
            sights[index], listed, longest = (first + count, end), listed + count, max(longest, count)
        pages = numbers(*lists)
        slots, at = homes.take(pages, mode="clip"), rows.take(pages, mode="clip")
        if not binds_all:
            slots[pages < 0], at[pages < 0] = staging, range(len(spilled))
            slots = np.array([segments.index(home) for home in slots.tolist()], np.int32)
        table = np.array(header, np.int32).tobytes() + (at * (usage.page_bytes // 4) + slots).tobytes()
        words = (
            power_of_four(max(listed, 1024)) if self._largest else power_of_two(max(listed, _FEWEST_LISTED))
        )
        return _Listed(table.ljust(4 * words, b"\0"), tuple(segments), spilled, longest)


def planners(device: Device, query: Query, room: int) -> list[PassPlanner]:
    """With a room, sequences of one query that come before longer ones get the kernel for decodes."""
    queries = query.problem.queries
    singles = next((at for at, count in enumerate(queries) if count != 1), 0) if room else 0
    decodes = query._replace(problem=query.problem._replace(queries=queries[:singles]))
    first = [PassPlanner(device, decodes, room)] if singles else []
    return [*first, PassPlanner(device, query, room, singles)]
