"""Decides what a pool keeps for later requests, and what goes when memory is short.

A new sequence shares the pages of a line that starts alike. A recurrent state cannot be cut back, so it
starts from a checkpoint: a copy of that line's slot at some length. *Major* ones are taken shortly
before a prompt's end, where prompts branch, and at an answer's end. Those in between go sooner.
"""

from __future__ import annotations

import contextlib
import itertools
from array import array
from dataclasses import dataclass

import numpy as np

from linattn.errors import OutOfMemoryError
from linattn.memory.page_format import PAGE, page_count
from linattn.memory.pages import MAX_LENGTH, numbers
from linattn.models.decoder import Drawn, Part
from linattn.models.engine.memory import Line, Memory
from linattn.models.engine.pool import Pool
from linattn.runtime.buffers import Buffer

_IN_ANSWER, _IN_PROMPT = 64, 2048  # the most tokens from one checkpoint to the next
_WORTH = 16  # the fewest tokens that a checkpoint has to save
_MINOR_AGEING = 4
_FIRST_PAGES = 32


@dataclass(eq=False)
class _Checkpoint:
    buffer: Buffer | None
    is_major: bool
    used: int


def _shared(first: array[int], second: np.ndarray) -> int:
    if not second.size or first[0] != second[0]:
        return 0
    differs = np.frombuffer(first[: second.size], np.int32) != second[: len(first)]
    return int(differs.argmax()) if differs.any() else differs.size


class Prefixes(Memory):
    """Slots, pages and checkpoints together take at most `limit` bytes. Hold the runtime's lock."""

    def __init__(self, pool: Pool, sequences: int, limit: int) -> None:
        self.decoder, self.sequences, self._pool, self._limit = pool.decoder, sequences, pool, limit
        self._most_kept = max(32, 4 * sequences)  # lines that do not run; and twice as many checkpoints
        self._clock = itertools.count()

    def most_tokens(self, slots: int = 1) -> int:
        """Of all lines together, beside so many slots."""
        room, page = self._limit - self._pool.slot_bytes(slots), self._pool.page_bytes
        return 0 if room < 0 else room // page * PAGE if page else MAX_LENGTH

    def _checkpoints(self) -> set[_Checkpoint]:
        return {each for line in self._pool.lines for each in line.checkpoints.values()}

    def _allocated(self) -> int:
        pool = self._pool
        return (
            pool.slot_bytes(pool.capacity)
            + pool.pages * pool.page_bytes
            + len(self._checkpoints()) * pool.checkpoint_bytes
        )

    def _idle(self) -> list[Line]:
        return [line for line in self._pool.lines if line.slot is None]

    def _shape(self, goal: int, most: int, crowd: int) -> None:
        """While nothing runs, shares the memory out anew if it does not suit the next request."""
        pool, wanted = self._pool, min(most, 2 * goal)
        counts = range(self.sequences, 1, -1)
        fitting = (
            n for n in counts if 2 * pool.slot_bytes(n) <= self._limit and self.most_tokens(n) >= wanted
        )
        capacity = next(fitting, 1)
        is_crowded = pool.capacity < min(capacity, crowd)
        is_all_pages = self._most_checkpoints() < 1
        if is_crowded or is_all_pages:
            pool.clear()
        if not pool.capacity or self.most_tokens(pool.capacity) < goal:
            try:
                pool.open(capacity)
            except OutOfMemoryError:
                pool.clear()
                if capacity > 1:
                    self._limit = pool.slot_bytes(capacity)
                    self._shape(goal, most, crowd)

    def _resumable(self, line: Line, shared: int) -> int:
        """The most of a line's first `shared` tokens that a new one can start after."""
        kept = max([0, *(at for at in line.checkpoints if at <= shared)])
        return kept if self._pool.checkpoint_bytes else max(kept, min(shared, line.sound))

    def _fits(self, line: Line) -> bool:
        """Whether it and the running lines could reach their goals."""
        pool, lines = self._pool, [*self._pool.running, line]
        if len(lines) > pool.capacity or not pool.page_bytes:
            return len(lines) <= pool.capacity
        whole = np.unique(numbers(*(each.pages[: each.length // PAGE * 4] for each in lines))).size
        more = sum(page_count(max(each.goal, each.length + 1)) - each.length // PAGE for each in lines)
        return (whole + more) * PAGE <= self.most_tokens(pool.capacity)

    def admit(self, tokens: array[int], prompt: int, most: int, crowd: int) -> Line | tuple[Line, int] | None:
        pool, goal = self._pool, min(most, len(tokens) + PAGE // 2)
        if not pool.running:
            self._shape(goal, most, crowd)
        if len(pool.running) == pool.capacity:
            return None
        known = np.frombuffer(tokens[:-1], np.int32)  # the last one must run, for its logits
        shared = {line: count for line in reversed(pool.lines) if (count := _shared(line.tokens, known))}
        starts = {line: self._resumable(line, count) for line, count in shared.items()}
        source = max(starts, key=starts.__getitem__, default=Line(tokens))
        start = starts.get(source, 0)
        ahead = [line for line, n in shared.items() if line.slot and line.length <= n >= start + _WORTH]
        if ahead and self._most_checkpoints() > 0:
            leader = max(ahead, key=shared.__getitem__)
            return leader, self._branch(leader, shared[leader])

        line = Line(tokens, start, start, prompt, goal, start, start, source.pages[: 4 * page_count(start)])
        if not self._fits(line):
            return None
        line.checkpoints = {at: each for at, each in source.checkpoints.items() if at <= start}
        for at, checkpoint in line.checkpoints.items():
            checkpoint.used = next(self._clock) if at >= start - _IN_ANSWER else checkpoint.used
        pool.start(line, line.checkpoints[start].buffer if start in line.checkpoints else None)
        if start and source.slot is None:
            pool.drop(source)
            if source.length > start:  # else the new line has all of it
                pool.lines[source] = None
        if not self._make_room({line: 1}):
            pool.drop(line)
            return None
        pool.separate(line)
        self._plan_stops(line, max(shared.values(), default=0))
        return line

    def _most_checkpoints(self) -> int:
        """That fit beside the slots and the pages."""
        pool = self._pool
        room = self._limit - pool.slot_bytes(pool.capacity) - pool.pages * pool.page_bytes
        return min(
            2 * self._most_kept, room // pool.checkpoint_bytes if pool.checkpoint_bytes else MAX_LENGTH
        )

    def _branch(self, line: Line, at: int) -> int:
        """Asks for a checkpoint where another prompt parts from this one. Returns its length."""
        at = max((stop for stop in line.stops if at - _WORTH < stop <= at), default=at)
        line.stops[at] = True
        return at

    def _plan_stops(self, line: Line, shared: int) -> None:
        if not self._pool.checkpoint_bytes or self._most_checkpoints() < 1:
            return
        if shared >= line.start + _WORTH:
            self._branch(line, shared)
        if shared >= line.start + 2 * _IN_ANSWER:
            # Two prompts may by chance agree for a few tokens after what all others share with them.
            line.stops[shared - _WORTH] = True
        # A template may write the end of a prompt otherwise in the next turn.
        near = line.prompt - _IN_ANSWER
        if near > line.start and not any(near <= at <= line.prompt - _WORTH for at in line.stops):
            line.stops[near] = True

    def _evict_checkpoint(self) -> bool:
        pool, now = self._pool, next(self._clock)
        own = {x for line in pool.running for at, x in line.checkpoints.items() if at >= line.start}

        def age(checkpoint: _Checkpoint) -> tuple[bool, int]:
            rate = 1 if checkpoint.is_major else _MINOR_AGEING
            return not (checkpoint.is_major and checkpoint in own), rate * (now - checkpoint.used)

        oldest = max(self._checkpoints(), key=age, default=None)
        for line in pool.lines:
            if oldest in line.checkpoints.values():
                line.checkpoints = {at: x for at, x in line.checkpoints.items() if x is not oldest}
        return oldest is not None

    def _checkpoint(self, line: Line, is_major: bool) -> None:
        pool, line.marked = self._pool, line.length
        if present := line.checkpoints.get(line.length):
            present.is_major |= is_major
        if present or not line.length or self._most_checkpoints() < 1:
            return
        for _ in range(len(self._checkpoints()) + 1 - self._most_checkpoints()):
            self._evict_checkpoint()
        with contextlib.suppress(OutOfMemoryError):
            checkpoint = _Checkpoint(pool.save(line), is_major, next(self._clock))
            line.checkpoints[line.length] = checkpoint

    def keep(self) -> None:
        for line in self._pool.running:
            if line.length in line.stops:
                self._checkpoint(line, line.stops.pop(line.length))

    def _make_room(self, counts: dict[Line, int]) -> bool:
        """Pages come in few, large steps, since each one means recording every pass anew."""
        pool = self._pool
        while (lacking := pool.lacking(counts)) > 0:
            idle, room = self._idle(), (self._limit - self._allocated()) // pool.page_bytes
            share = room // 2 if 2 * room > pool.pages and pool.checkpoint_bytes else room
            step = max(lacking, min(max(_FIRST_PAGES, 2 * pool.pages), share))
            if step <= room and (not idle or (4 * step >= pool.pages and 2 * len(idle) <= self._most_kept)):
                try:
                    pool.grow(step)
                except OutOfMemoryError:  # the device has less than the limit
                    self._limit = self._allocated() + step // 2 * pool.page_bytes
            elif idle:
                pool.drop(idle[0])
            elif not self._evict_checkpoint():
                return False
        return True

    def prepare(self, counts: dict[Line, int], may_keep: bool = True) -> bool:
        for line, count in counts.items() if may_keep and self._pool.checkpoint_bytes else ():
            interval = _IN_ANSWER if line.length >= line.prompt else _IN_PROMPT
            if line.length + count - line.marked > interval:
                self._checkpoint(line, is_major=False)
        return self._make_room(counts)

    def run(self, parts: dict[Line, Part]) -> list[list[Drawn]]:
        return self._pool.run(parts)

    def can_rewind(self, line: Line) -> bool:
        """A rewind finds the convolution's inputs in the journal, which a checkpoint does not have."""
        return line.length - line.start >= self._pool.lookback

    def rewind(self, counts: dict[Line, int]) -> None:
        self._pool.rewind(counts)

    def release(self, line: Line, is_sound: bool = True) -> None:
        pool, line.stops = self._pool, {}
        if is_sound:
            self._checkpoint(line, is_major=True)
            if before := [at for at in line.checkpoints if at <= line.prompt - _WORTH]:
                line.checkpoints[max(before)].used = next(self._clock)
        pool.drop(line)
        if is_sound:
            pool.lines[line] = None
        for old in self._idle()[: -self._most_kept]:
            pool.drop(old)

    def clear(self) -> None:
        for line in self._pool.lines:
            line.stops = {}
        self._pool.clear()
