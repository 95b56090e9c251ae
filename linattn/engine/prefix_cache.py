"""Which sequences an engine runs, where each starts, and which of their prefixes are kept for later ones.

A new sequence shares the pages of one that starts alike. A recurrent state cannot be cut back, and a sliding
window has dropped its older pages, so a model with either starts from a checkpoint (`checkpoints.py`).
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping

import numpy as np

from linattn.api.sequence_pool import SequencePool
from linattn.engine.budget import Budget
from linattn.engine.cache import Admission
from linattn.engine.checkpoints import Checkpoint, Checkpoints, Reason, latest_turns
from linattn.engine.prefix_memory import WORTH, PrefixMemory, Running, common_start
from linattn.engine.saved_prefixes import SavedPrefixes
from linattn.engine.sequence import Sequence
from linattn.errors import OutOfMemoryError
from linattn.memory.page_format import PAGE, page_count
from linattn.memory.pages import numbers

_IN_ANSWER, _IN_PROMPT = 64, 2048  # the most tokens from one checkpoint to the next
_WINDOWS_APART = 8  # and the fewest, in windows, where each keeps a window's pages


class PrefixCache:
    """A `SequenceCache` that stays within a budget. `most_rows` is the most tokens of a pass.

    `saved` takes the checkpoints that it evicts, and gives them back.
    """

    def __init__(
        self, budget: Budget, max_sequences: int, most_rows: int, saved: SavedPrefixes | None = None
    ) -> None:
        self._saved = saved
        self._looked_up: weakref.WeakSet[Sequence] = weakref.WeakSet()  # among the saved ones
        self.budget = budget
        self.max_sequences = max_sequences
        self._most_rows = most_rows
        self._footprint = budget.footprint
        self._leaders: weakref.WeakKeyDictionary[Sequence, tuple[Running, int]] = weakref.WeakKeyDictionary()
        self._running: dict[Sequence, Running] = {}
        self.clear()

    def clear(self) -> None:
        self._leaders.clear()
        self._running = {}
        self.memory: PrefixMemory | None = None
        self._is_cramped = False  # whether a sequence that ran alone found no room
        self._is_tight = False  # whether the pages were shared out for that sequence alone

    @property
    def _memory(self) -> PrefixMemory:
        assert self.memory is not None
        return self.memory

    @property
    def pool(self) -> SequencePool | None:
        return self.memory.pool if self.memory else None

    @property
    def table(self) -> SequencePool:
        return self._memory.pool

    @property
    def checkpoints(self) -> Checkpoints:
        return self._memory.checkpoints

    def id(self, sequence: Sequence) -> int:
        return self._running[sequence].id

    def length(self, sequence: Sequence) -> int:
        return self.table.lengths[self._running[sequence].id]

    def next_count(self, sequence: Sequence) -> int:
        own, length = self._running[sequence], self.length(sequence)
        return min(len(own.tokens), length + own.piece, *(at for at in own.planned if at > length)) - length

    def can_rewind(self, sequence: Sequence) -> bool:
        own = self._running[sequence]
        return not own.planned and self.length(sequence) - own.start >= self._footprint.lookback

    def close(self) -> None:
        """Saves the checkpoints, and frees all memory. No sequence may be running."""
        try:
            if self.memory:
                self.memory.save_all()
        finally:
            self.clear()
            if self._saved:
                self._saved.close()

    # Admitting

    def _prepare_pool(self, goal: int, longest: int, waiting: int) -> None:
        """While nothing runs, shares the memory out anew if it does not suit the next sequence."""
        tokens = min(longest, 2 * goal)
        slots, pool, is_cramped = self.budget.slots(tokens), self.pool, self._is_cramped
        if pool is not None:
            is_crowded = pool.slots < min(slots, waiting)
            is_all_pages = not self.checkpoints.kept and self.budget.checkpoint_room(pool) < 1
            if not (is_cramped or is_crowded or is_all_pages) and self.budget.holds(pool.slots, goal):
                return
            self._memory.save_all()
        del pool
        self.clear()
        if pool := self.budget.open(slots):
            self.memory = PrefixMemory(
                pool, self.budget, self._running.values(), self.max_sequences, self._saved
            )
        if is_cramped and self.pool is not None:  # so that no kind of page takes the room of another
            try:
                for kind in self.pool.paged:
                    kind.grow(self._footprint.pages(kind.settings, tokens, PAGE))
            except OutOfMemoryError:
                self.clear()
        self._is_tight = is_cramped

    def _matches(self, sequence: Sequence) -> dict[Checkpoint | Running, int]:
        """The tokens that it shares with each checkpoint's text and each running sequence, if any."""
        known = np.frombuffer(sequence.tokens[: sequence.reusable], np.int32)
        by_text: dict[int, int] = {}
        matches = {}
        others: list[Checkpoint | Running] = [*self.checkpoints.kept, *self._running.values()]
        for other in others:
            if id(other.tokens) not in by_text:
                by_text[id(other.tokens)] = common_start(other.tokens, known)
            if count := by_text[id(other.tokens)]:
                matches[other] = count
        return matches

    def _usable(self, source: Checkpoint | Running, shared: int) -> int:
        """The most of a source's first `shared` tokens that a new sequence can start after."""
        length = self.table.lengths[source.id]
        if self._footprint.can_cut:
            return min(shared, length)
        return length if isinstance(source, Checkpoint) and length <= shared else 0

    def _fits(self, source: int, start: int, goal: int) -> bool:
        """Whether the running sequences and one with `start` tokens of `source` could reach their goals."""
        pool = self.table
        rows = [(own.id, pool.lengths[own.id], own.goal) for own in self._running.values()]
        rows.append((source, start, goal))
        needed = 0
        for kind in pool.paged:
            if kind.settings.window:
                pages = sum(
                    self._footprint.pages(kind.settings, max(goal, length + 1), PAGE)
                    for _, length, goal in rows
                )
            else:
                lists = [kind.ledger.between(id, 0, length // PAGE) for id, length, _ in rows if length]
                pages = np.unique(numbers(*lists)).size
                pages += sum(page_count(max(goal, length + 1)) - length // PAGE for _, length, goal in rows)
            needed += pages * kind.page_bytes
        return self._footprint.slot_bytes(pool.slots) + needed <= self.budget.limit

    def _piece(self, longest: int) -> int:
        """A pass holds all its new pages at once, even those that leave a window within it."""
        piece = self._most_rows
        while piece > PAGE and (self._is_tight or not self.budget.holds(self.table.slots, longest, piece)):
            piece //= 2
        return max(piece, PAGE) if self._footprint.window else self._most_rows

    def admit(self, sequence: Sequence, waiting: int) -> Admission:
        if sequence in self._leaders:
            leader, length = self._leaders[sequence]
            if length in leader.planned:
                return Admission.FOLLOWS
            del self._leaders[sequence]
        longest = sequence.prompt_length + sequence.limit
        goal = min(longest, len(sequence.tokens) + PAGE // 2)
        if not self._running:
            self._prepare_pool(goal, longest, waiting)
        if self.pool is None or len(self._running) == self.pool.slots:
            return Admission.NO_ROOM

        matches = self._matches(sequence)
        if self._saved and sequence not in self._looked_up and self._fits(0, 0, goal):
            self._looked_up.add(sequence)
            known = np.frombuffer(sequence.tokens[: sequence.reusable], np.int32)
            at_hand = max(itertools.starmap(self._usable, matches.items()), default=0)
            self._memory.restore(self._saved, known, at_hand)
            matches = self._matches(sequence)
        usable = {other: self._usable(other, count) for other, count in reversed(matches.items())}
        source = max((other for other in usable if usable[other]), key=usable.__getitem__, default=None)
        start = usable[source] if source else 0
        if self._follows(sequence, matches, start):
            return Admission.FOLLOWS
        source_id = source.id if source else None
        if not self._fits(source_id or 0, start, goal):
            return Admission.NO_ROOM

        own = Running(
            id=self.pool.start(source_id, start),
            tokens=sequence.tokens,
            prompt_length=sequence.prompt_length,
            start=start,
            goal=goal,
            piece=self._piece(longest),
            last=source if isinstance(source, Checkpoint) else None,
            marked=start,
        )
        self._running[sequence] = own
        self._refresh(own)
        self._plan_checkpoints(own, self._turn(sequence, matches), max(matches.values(), default=0))
        if not self._memory.find_pages({own.id: 1}):
            self.release(sequence, keeps=False)
            return Admission.NO_ROOM
        for kind in self.pool.paged:
            kind.unshare(own.id)
        return Admission.RUNS

    def _follows(self, sequence: Sequence, matches: dict[Checkpoint | Running, int], start: int) -> bool:
        """Makes it wait, if a running sequence is about to compute much more of its start."""
        leaders = [
            other
            for other, count in matches.items()
            if isinstance(other, Running) and self.table.lengths[other.id] <= count and count >= start + WORTH
        ]
        if not leaders or not self._memory.can_keep():
            return False
        leader = max(leaders, key=matches.__getitem__)
        self._leaders[sequence] = leader, self._plan_branch(leader, matches[leader])
        return True

    # Checkpoints

    def _refresh(self, own: Running) -> None:
        """Marks the checkpoints as used from which this text's next turn is likely to start."""
        for each in own.last.lineage() if own.last else ():
            if each is not own.last and each.length < own.start - _IN_ANSWER:
                break
            self.checkpoints.use(each)
        for each in latest_turns(own.last):
            self.checkpoints.use(each)

    @staticmethod
    def _turn(sequence: Sequence, matches: dict[Checkpoint | Running, int]) -> Reason:
        """Tells a user's turn from a tool round, which only adds to an earlier prompt and its answer."""
        if sequence.last_role is not None:
            return Reason.USER_TURN if sequence.last_role == "user" else Reason.BOUNDARY
        earlier = max(reversed(matches), key=matches.__getitem__, default=None)
        if earlier is None or matches[earlier] < earlier.prompt_length:
            return Reason.USER_TURN
        return Reason.REWRITTEN_TURN if matches[earlier] < len(earlier.tokens) - 1 else Reason.BOUNDARY

    @staticmethod
    def _plan_branch(own: Running, length: int) -> int:
        """Asks for a checkpoint at about the length where another prompt parts. Returns its length."""
        length = max((at for at in own.planned if length - WORTH < at <= length), default=length)
        own.planned.setdefault(length, Reason.BOUNDARY)
        return length

    def _plan_checkpoints(self, own: Running, turn: Reason, shared: int) -> None:
        if self._footprint.can_cut or not self._memory.can_keep():
            return
        if shared >= own.start + WORTH:
            self._plan_branch(own, shared)
        if shared >= own.start + 2 * _IN_ANSWER:
            # Two prompts may by chance agree for a few tokens after what all others share with them.
            own.planned[shared - WORTH] = Reason.BOUNDARY
        # A template may write the end of a prompt otherwise in a later turn.
        near = own.prompt_length - _IN_ANSWER
        if near > own.start:
            length = max((at for at in own.planned if near <= at <= own.prompt_length - WORTH), default=near)
            own.planned[length] = turn
        elif own.last is not None and own.start <= own.prompt_length:
            own.last.reason = max(own.last.reason, turn)

    def _checkpoint(self, own: Running, reason: Reason, keeps_running: bool = True) -> bool:
        """Returns whether it took one. Unless the sequence `keeps_running`, its own row becomes that."""
        pool = self.table
        length = own.marked = pool.lengths[own.id]
        own.is_due = False
        if own.last is not None and own.last.length == length:
            own.last.reason = max(own.last.reason, reason)
            return False
        if not length or not self._memory.can_keep():
            return False
        if self._footprint.can_cut and own.last is not None and own.start >= own.last.length - 1:
            self._memory.remove(own.last)  # the new one has all of it
        self._memory.make_checkpoint_room()
        try:
            id = pool.park(own.id, keeps_running)
        except OutOfMemoryError:
            return False
        parent = None if self._footprint.can_cut else own.last
        checkpoint = own.last = Checkpoint(id, own.tokens, own.prompt_length, length, parent, reason)
        self.checkpoints.add(checkpoint)
        if keeps_running and length % PAGE:
            # The sequence goes on in the same page, which a pass would have to copy in a program of its own.
            if not self._memory.find_pages({id: 1}, evicts_in_use=False):
                self._memory.remove(checkpoint)
                return False
            for kind in pool.paged:
                kind.unshare(id)
        return True

    def take_checkpoints(self) -> None:
        for own in self._running.values():
            reason = own.planned.pop(self.table.lengths[own.id], None) if own.planned else None
            if reason is not None and not self._footprint.can_cut:
                self._checkpoint(own, reason)

    def release(self, sequence: Sequence, keeps: bool) -> None:
        own = self._running[sequence]
        own.planned = {}
        if not (keeps and self._checkpoint(own, Reason.BOUNDARY, keeps_running=False)):
            self.table.remove(own.id)
        del self._running[sequence]
        if not keeps:
            for checkpoint in [each for each in self.checkpoints.kept if each.tokens is own.tokens]:
                self._memory.remove(checkpoint)
            if self._saved and sequence.is_spoilt:
                self._saved.forget(own.tokens)
            return
        lineage = own.last.lineage() if own.last else ()
        if before_end := next((x for x in lineage if x.length <= own.prompt_length - WORTH), None):
            self.checkpoints.use(before_end)
        for each in latest_turns(own.last):
            self.checkpoints.use(each)

    # Pages

    def _interval(self, own: Running, length: int) -> int:
        if self._footprint.window:
            return max(_IN_PROMPT, _WINDOWS_APART * self._footprint.window)
        return _IN_ANSWER if length >= own.prompt_length else _IN_PROMPT

    def _is_due(self, own: Running, count: int) -> bool:
        """Whether it needs a checkpoint before so many tokens. That holds until it has had its chance."""
        length = self.table.lengths[own.id]
        own.is_due |= not self._footprint.can_cut and length + count - own.marked > self._interval(
            own, length
        )
        return own.is_due

    def make_room_ahead(self, counts: Mapping[Sequence, int]) -> bool:
        running = {self._running[sequence]: count for sequence, count in counts.items()}
        if any(own.planned or self._is_due(own, count) for own, count in running.items()):
            return False
        return self._memory.find_pages({own.id: count for own, count in running.items()})

    def make_room(self, counts: Mapping[Sequence, int], has_drafts: bool = False) -> bool:
        """With `has_drafts` the sequences end in tokens that may be taken back, and must not be kept."""
        for sequence, count in counts.items():
            if not has_drafts and self._is_due(self._running[sequence], count):
                self._checkpoint(self._running[sequence], Reason.INTERVAL)
        has_room = self._memory.find_pages(
            {self._running[sequence].id: count for sequence, count in counts.items()}
        )
        self._is_cramped = not has_room and len(self._running) == 1
        return has_room
