"""The memory behind an engine's prefixes: what is allocated, what is evicted, and what goes to the disk."""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from linattn.api.sequence_pool import PagedKind, SequencePool
from linattn.engine.budget import Budget
from linattn.engine.checkpoints import Checkpoint, Checkpoints, Reason, latest_turns
from linattn.engine.saved_prefixes import SavedPrefix, SavedPrefixes
from linattn.errors import OutOfMemoryError, StateError

WORTH = 16  # the fewest tokens that a checkpoint has to save
_READING_SPEED = 3  # about so many tokens are read from a disk in the time that one is computed
_STATE_TO_PAGES = 4  # the most that a recurrent state may outweigh its pages, to be saved when evicted
_PAUSE = 64  # uses of checkpoints, for which evicting comes before growing once the device has refused
_ALWAYS_SAVED = 2048  # tokens


@dataclass(eq=False)
class Running:
    id: int  # in the pool
    tokens: array[int]
    prompt_length: int
    start: int  # the tokens that it took from another sequence
    goal: int  # the length for which pages are held back
    piece: int  # the most tokens of a pass
    last: Checkpoint | None  # the newest one of its text
    marked: int  # its length when it last had the chance of one
    is_due: bool = False  # for the next one
    planned: dict[int, Reason] = field(default_factory=dict)  # checkpoints, by length


def common_start(first: array[int], second: np.ndarray) -> int:
    """The length of their common start."""
    if not second.size or first[0] != second[0]:
        return 0
    differs = np.frombuffer(first[: second.size], np.int32) != second[: len(first)]
    return int(differs.argmax()) if differs.any() else differs.size


class PrefixMemory:
    """A pool with its checkpoints. `running` is a live view of the sequences that run in it."""

    def __init__(
        self,
        pool: SequencePool,
        budget: Budget,
        running: Collection[Running],
        max_sequences: int,
        saved: SavedPrefixes | None,
    ) -> None:
        self.pool = pool
        self.checkpoints = Checkpoints()
        self._budget = budget
        self._footprint = budget.footprint
        self._running = running
        self._saved = saved
        self._most_texts = max(32, 4 * max_sequences)  # that have ended, and are kept
        self._most_checkpoints = self._most_texts * (1 if self._footprint.can_cut else 2)
        self._grows_from = 0  # a time of `checkpoints`

    # Checkpoints

    def can_keep(self) -> bool:
        return bool(self.checkpoints.kept) or self._budget.checkpoint_room(self.pool) > 0

    def remove(self, checkpoint: Checkpoint) -> None:
        self.checkpoints.remove(checkpoint)
        for own in self._running:
            if own.last is checkpoint:
                own.last = checkpoint.parent
        self.pool.remove(checkpoint.id)

    def _evict_checkpoint(self) -> bool:
        spared = set()
        for own in self._running:
            spared.update(latest_turns(own.last))
            lineage = own.last.lineage() if own.last else ()
            spared.update(x for x in lineage if x.length >= own.start and x.reason > Reason.INTERVAL)
        checkpoint = self.checkpoints.least_worth(spared)
        if checkpoint is not None:
            self._evict(checkpoint)
        return checkpoint is not None

    def make_checkpoint_room(self) -> None:
        if (
            len(self.checkpoints.kept) >= self._most_checkpoints
            or self._budget.checkpoint_room(self.pool) < 1
        ):
            self._evict_checkpoint()

    def _evict(self, checkpoint: Checkpoint) -> None:
        if self._saved and self._is_worth_saving(checkpoint):
            self._saved.save(self.pool, checkpoint)
        self.remove(checkpoint)

    def _is_worth_saving(self, checkpoint: Checkpoint) -> bool:
        """Not if a later turn goes on from it, or if it is quicker to compute than to read."""
        turns = [x.prompt_length for x in self.checkpoints.kept if x.parent is checkpoint]
        is_live = checkpoint.reason > Reason.INTERVAL and max(turns, default=0) <= checkpoint.prompt_length
        pages = self._footprint.cache_bytes(checkpoint.length, 0)
        is_long = (
            checkpoint.length >= _ALWAYS_SAVED or _STATE_TO_PAGES * pages >= self._footprint.parked_bytes
        )
        return is_live and is_long and checkpoint.length >= WORTH

    # Pages

    def _grow(self, kind: PagedKind, pages: int, lacking: int) -> bool:
        for count in (pages, lacking):
            with contextlib.suppress(OutOfMemoryError):
                kind.grow(count)
                return True
            self._grows_from = self.checkpoints.now + _PAUSE
        return False

    def find_pages(self, counts: Mapping[int, int], evicts_in_use: bool = True) -> bool:
        """Allocates or frees the pages that sequences need for so many more tokens, by id."""
        kinds = self.pool.paged
        return all(self._find_pages_of(x, lambda kind: kind.lacking(counts), evicts_in_use) for x in kinds)

    def _find_pages_of(
        self, kind: PagedKind, lacks: Callable[[PagedKind], int], evicts_in_use: bool = True
    ) -> bool:
        while (lacking := lacks(kind)) > 0:
            idle = self.checkpoints.idle_ends([own.last for own in self._running])
            pages = self._budget.growth(self.pool, kind, lacking)
            is_worth_growing = 4 * pages >= kind.allocated and 2 * len(idle) <= self._most_texts
            may_grow = not idle or (is_worth_growing and self.checkpoints.now >= self._grows_from)
            if pages and may_grow and self._grow(kind, pages, lacking):
                continue
            if idle:
                self._evict(idle[0])
            elif not (evicts_in_use and self._evict_checkpoint()):
                return False
        return True

    # The disk

    def save_all(self) -> None:
        for checkpoint in sorted(self.checkpoints.kept, key=lambda each: each.used):
            if self._saved and checkpoint.reason > Reason.INTERVAL and checkpoint.length >= WORTH:
                self._saved.save(self.pool, checkpoint)

    def restore(self, saved: SavedPrefixes, known: np.ndarray, start: int) -> None:
        """Reads the longest saved start of the `known` tokens that adds enough to the `start` at hand."""
        shares = [(common_start(text, known), text) for text in saved.texts()]
        for length, text in sorted(shares, key=lambda pair: -pair[0]):
            if length - start < max(WORTH, length // _READING_SPEED) or not self.can_keep():
                return
            if length == len(text) or self._footprint.can_cut:
                with contextlib.suppress(StateError):
                    return self._read(saved, saved.open(text), length)

    def _read(self, saved: SavedPrefixes, prefix: SavedPrefix, length: int) -> None:
        """Makes a checkpoint of a saved one's first tokens, if there is room."""
        pool = self.pool
        self.make_checkpoint_room()
        for kind, peak in zip(pool.paged, prefix.peaks, strict=True):
            pages = kind.pages_of(length, peak)
            if not self._find_pages_of(kind, lambda each: pages - each.free()):  # noqa: B023 - it is called at once
                return
        if self._budget.checkpoint_room(pool) < 1:
            return
        try:
            id = pool.add_parked(length, prefix.peaks, prefix.recurrent)
        except OutOfMemoryError:
            return
        try:
            saved.fill(pool, id, prefix)
        except StateError:
            pool.remove(id)
            raise
        self.checkpoints.add(
            Checkpoint(id, prefix.tokens[:length], prefix.prompt_length, length, None, prefix.reason)
        )
