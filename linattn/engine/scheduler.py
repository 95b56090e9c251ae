"""The loop of generation. Each step is one pass, which gives every running sequence a token.

    forward   picks the tokens of a pass, and submits it
    sample    submits the draws from its logits
    receive   waits for those, and gives them to their sequences

The next pass is submitted before the last one's tokens are received, so the device does not wait for Python.
With a model's own predictor that also holds for drafts: the device counts those that it accepts, and the next
pass, which was planned as if all were, goes on from there.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict, abc, deque
from dataclasses import dataclass

import numpy as np

from linattn.api.arrays import Array
from linattn.engine.cache import Admission, SequenceCache
from linattn.engine.drafts import Drafter, DrawnDrafts
from linattn.engine.receiver import Receiver
from linattn.engine.request import Request
from linattn.engine.sampler import Record, Sampler
from linattn.engine.sequence import Sequence, Share
from linattn.errors import OutOfMemoryError
from linattn.models.decoder import Decoder, PassInput

_BESIDE_DECODES = 4  # by this, a pass is shorter than the longest while sequences wait for its tokens


@dataclass
class _Pass:
    shares: dict[Sequence, Share]
    logits: Array | None
    scores: abc.Callable[[], np.ndarray] | None  # the log probability of each row's next token in its prompt
    record: Record | None = None
    drafting: abc.Sequence[Sequence] = ()  # those that are to have drafts in the next pass


def _share_out(wanted: dict[Sequence, int], rows: int) -> dict[Sequence, int]:
    """Rows for prompts. The oldest gets at least half, and short ones need not wait for its end."""
    counts, for_short = {}, rows // 2
    for sequence, count in itertools.islice(wanted.items(), 1, None):
        if count <= for_short:
            counts[sequence] = count
            for_short -= count
            rows -= count
    for sequence, count in wanted.items():
        if rows and sequence not in counts:
            counts[sequence] = min(count, rows)
            rows -= counts[sequence]
    return counts


class Scheduler:
    """With `keeps_all`, a sequence's row also takes the last token of its answer."""

    def __init__(
        self,
        decoder: Decoder,
        sampler: Sampler,
        cache: SequenceCache,
        drafter: Drafter | None = None,
        keeps_all: bool = False,
    ) -> None:
        self.drafter = drafter
        self._decoder = decoder
        self._sampler = sampler
        self._cache = cache
        self._keeps_all = keeps_all
        # Other threads, and interrupts, may come between steps only by way of these four.
        self._arrived: deque[Sequence] = deque()
        self._cancelled: deque[Request] = deque()
        self.unfinished: set[Request] = set()
        self.changed: dict[Request, None] = {}
        self.waiting: OrderedDict[Request, Sequence] = OrderedDict()
        self._running: dict[Sequence, None] = {}  # the oldest first
        self._in_flight: _Pass | None = None
        self._receiver = Receiver(decoder.device.name, self.changed)

    def add(self, sequence: Sequence) -> None:
        """Any thread may call it."""
        request = sequence.request
        request.on_cancel = self._cancelled.append
        request.on_finish = self.unfinished.discard
        self._arrived.append(sequence)
        self.unfinished.add(request)
        if sequence.is_finished:  # another thread's step has been that quick
            self.unfinished.discard(request)

    def step(self) -> None:
        """Receives one pass's tokens, and leaves the next pass running."""
        with self._decoder.device.runtime.lock:
            try:
                current = self._in_flight or self._sample(self._forward({}))
                if current is None:
                    return
                if following := self._next_round(current):
                    self._receive(current, following)
                elif self._can_run_ahead(current):
                    following = self._forward(self._awaited(current))
                    self._receive(current)
                else:
                    self._receive(current)
                    following = self._forward({})
                self._in_flight = self._sample(following)
                if following and all(sequence.is_finished for sequence in following.shares):
                    self._drop_drafts(following)
                    self._in_flight = None
                if self._in_flight is None:
                    self._retire()
            except BaseException:
                self._start_over()
                raise

    def cancel_all(self) -> None:
        """Ends every request, and gives the sequences' rows back."""
        for request in list(self.unfinished):
            request.cancel()
        self.step()
        while self._running:
            self.step()

    # Who runs

    def _start_over(self) -> None:
        """After a failure, every sequence is computed again from its tokens."""
        for sequence in reversed(self._running):
            self._wait_again(sequence)
        self._running = {}
        self._in_flight = None
        self._cache.clear()
        if self.drafter:
            self.drafter.clear()

    def _wait_again(self, sequence: Sequence) -> None:
        self.waiting[sequence.request] = sequence
        self.waiting.move_to_end(sequence.request, last=False)

    def _release(self, sequence: Sequence) -> None:
        self._cache.release(sequence, keeps=not sequence.is_spoilt)
        del self._running[sequence]
        if self.drafter:
            self.drafter.forget(sequence)

    def _is_done(self, sequence: Sequence) -> bool:
        if not sequence.is_finished:
            return False
        lacks_tokens = self._keeps_all and self._cache.length(sequence) < len(sequence.tokens)
        return not lacks_tokens or sequence.is_spoilt

    def _retire(self) -> None:
        while self._arrived:
            sequence = self._arrived.popleft()
            if not sequence.is_finished:
                self.waiting[sequence.request] = sequence
        while self._cancelled:
            request = self._cancelled.popleft()
            request.finish("cancelled")
            self.changed[request] = None
            self.waiting.pop(request, None)
        for sequence in list(filter(self._is_done, self._running)):
            self._release(sequence)

    def _admit(self) -> None:
        """In order of arrival. A sequence that waits for a prefix keeps its place."""
        places = self._cache.max_sequences - len(self._running)
        crowd = len(self.waiting)
        for sequence in list(itertools.islice(self.waiting.values(), places)):
            request = sequence.request
            if sequence.is_finished:
                del self.waiting[request]
                continue
            admission = self._cache.admit(sequence, crowd)
            if admission is Admission.RUNS:
                self._running[self.waiting.pop(request)] = None
                if not sequence.has_run:
                    request.reused = self._cache.length(sequence)
                sequence.has_run = True
            elif admission is Admission.NO_ROOM and self._running:
                break
            elif admission is Admission.NO_ROOM:
                message = f"{self._decoder.device.name} has no room for {len(sequence.tokens)} tokens"
                self._receiver.finish(sequence, "error", OutOfMemoryError(message))

    def _preempt(self) -> Sequence:
        """Sets the youngest sequence aside, to be resumed later."""
        youngest = next(reversed(self._running))
        self._release(youngest)
        self._wait_again(youngest)
        return youngest

    # What a pass takes

    def _is_decoding(self, sequence: Sequence) -> bool:
        return sequence.generated > 0 and self._cache.length(sequence) == len(sequence.tokens) - 1

    def _counts(self, awaited: dict[Sequence, int]) -> dict[Sequence, int]:
        """The tokens of each sequence in the next pass, without drafts."""
        decodes, prefills = {}, {}
        for sequence in self._running:
            if sequence in awaited:
                if sequence.generated + 1 < sequence.limit or self._keeps_all:
                    decodes[sequence] = 1
            elif self._is_decoding(sequence):
                decodes[sequence] = 1
            elif count := self._cache.next_count(sequence):
                prefills[sequence] = count
        rows = self._decoder.most_rows // (_BESIDE_DECODES if decodes else 1)
        return decodes | _share_out(prefills, max(rows - len(decodes), rows // 2))

    def _wants_drafts(self, sequence: Sequence) -> bool:
        may_draft = sequence.may_draft and not sequence.is_finished and self._cache.can_rewind(sequence)
        return may_draft and self.drafter is not None and self.drafter.wants(sequence)

    def _draft_counts(self, decoding: dict[Sequence, int], sequences: int) -> dict[Sequence, int]:
        """In a pass of so many sequences. `decoding` has the tokens that each of those may still generate."""
        if self.drafter is None or not (rows := self.drafter.spare_rows(sequences)):
            return {}
        ready = list(filter(self._wants_drafts, decoding))[:rows]
        wanted = {x: min(self.drafter.most(x), rows // len(ready), decoding[x] - 1) for x in ready}
        return {sequence: count for sequence, count in wanted.items() if count > 0}

    def _drafting(self, current: _Pass) -> list[Sequence]:
        """The sequences that could have drafts after the tokens that a pass is drawing."""
        if self.drafter is None or not self.drafter.spare_rows(len(current.shares)):
            return []
        drawing = [x for x, own in current.shares.items() if own.draws and x.generated + 2 < x.limit]
        return list(filter(self._wants_drafts, drawing))

    def _awaited(self, current: _Pass) -> dict[Sequence, int]:
        """The tokens that a pass is drawing, by their places on the device."""
        return {x: own.logit_row for x, own in current.shares.items() if own.logit_row is not None}

    def _can_run_ahead(self, current: _Pass) -> bool:
        """Whether the next pass can do without this one's tokens on the host."""
        if current.record is not None and not self._sampler.holds(current.record):
            return False
        if self.drafter is None:
            return True
        return not current.drafting and not any(own.drafts for own in current.shares.values())

    def _is_steady(self, current: _Pass) -> bool:
        """Whether the next pass is sure to have the sequences of this one, all decoding, and no others."""
        has_places = len(self._running) < self._cache.max_sequences
        if self._arrived or self._cancelled or (self.waiting and has_places):
            return False
        return current.shares.keys() == self._running.keys() and all(
            own.draws and not x.is_finished and x.generated + own.draws < x.limit
            for x, own in current.shares.items()
        )

    # A pass

    def _next_round(self, current: _Pass) -> _Pass | None:
        """Submits the next drafts and the pass that verifies them, if that needs nothing of this one's."""
        drafter, shares = self.drafter, current.shares
        if not (drafter and current.drafting and current.record and self._sampler.holds(current.record)):
            return None
        if not (drafter.runs_ahead(shares) and self._is_steady(current) and self._cache.table.takes_doubts):
            return None
        left = {x: x.limit - x.generated - shares[x].draws for x in current.drafting}
        wanted = self._draft_counts(left, len(shares))
        if not wanted or not self._cache.make_room_ahead({x: 1 + wanted.get(x, 0) for x in shares}):
            return None
        drafts, inputs = drafter.propose(wanted), {}
        for sequence, own in shares.items():
            guessed = drafts.get(sequence, DrawnDrafts(()))
            assert own.logit_row is not None and isinstance(guessed, DrawnDrafts)
            pending = [own.logit_row + len(own.drafts), *guessed.places]
            inputs[sequence] = PassInput(self._cache.id(sequence), (), len(pending), pending, own.doubt)
        return self._submit(inputs, drafts)

    def _forward(self, awaited: dict[Sequence, int]) -> _Pass | None:
        self._retire()
        self._cache.take_checkpoints()
        self._admit()
        self._cache.take_checkpoints()
        counts = self._counts(awaited)
        left = {x: x.limit - x.generated for x in counts if self.drafter and self._is_decoding(x)}
        wanted = self._draft_counts(left, len(counts))
        while counts and not self._cache.make_room({x: n + wanted.get(x, 0) for x, n in counts.items()}):
            if not wanted:
                counts.pop(self._preempt(), None)
            wanted = {}
        if not counts:
            return None
        drafts = self.drafter.propose(wanted) if self.drafter and wanted else {}
        inputs = {x: self._input(x, count, awaited.get(x), drafts.get(x, ())) for x, count in counts.items()}
        return self._submit(inputs, drafts)

    def _submit(self, inputs: dict[Sequence, PassInput], drafts: dict[Sequence, abc.Sequence[int]]) -> _Pass:
        # Sequences of one token come first, where attention gives them the kernel for decodes.
        order = sorted(inputs, key=lambda sequence: inputs[sequence].size > 1)
        starts = [self._cache.length(sequence) for sequence in order]
        is_scoring = any(
            sequence.request.prompt_logprobs is not None and start < sequence.prompt_length - 1
            for sequence, start in zip(order, starts, strict=True)
        )
        keeps_hidden = is_scoring or (self.drafter is not None and self.drafter.needs_hidden)
        ordered = [inputs[sequence] for sequence in order]
        output = self._decoder.forward(self._cache.table, ordered, keeps_hidden, verifies=bool(drafts))

        shares, first_row = {}, 0
        for sequence, start, logit_row in zip(order, starts, output.first_logit_rows, strict=True):
            own, guessed = inputs[sequence], drafts.get(sequence, ())
            shares[sequence] = Share(
                start, own.size - len(guessed), guessed, first_row, logit_row if own.logit_rows else None
            )
            first_row += own.size
        scores = None
        if is_scoring and output.hidden is not None:
            scores = self._decoder.score(output.hidden, _next_ids(shares, first_row))
        return _Pass(shares, output.logits, scores)

    def _input(
        self, sequence: Sequence, count: int, awaited: int | None, drafts: abc.Sequence[int]
    ) -> PassInput:
        start = self._cache.length(sequence)
        ahead = 0 if awaited is None else 1
        is_level = start + count == len(sequence.tokens) + ahead
        draws = is_level and not sequence.is_finished and sequence.generated + ahead < sequence.limit
        id, logit_rows = self._cache.id(sequence), 1 + len(drafts) if draws else 0
        if awaited is not None:
            return PassInput(id, (), logit_rows, pending=[awaited])
        tokens = sequence.tokens[start : start + count]
        if isinstance(drafts, DrawnDrafts):
            return PassInput(id, tokens, logit_rows, pending=drafts.places)
        return PassInput(id, [*tokens, *drafts], logit_rows)

    def _sample(self, current: _Pass | None) -> _Pass | None:
        if current is None:
            return None
        draws = []
        for sequence, own in current.shares.items():
            if own.logit_row is not None and sequence.is_finished:
                current.shares[sequence] = own._replace(logit_row=None)
            elif own.logit_row is not None:
                draws += sequence.draws(own.logit_row, own.drafts)
        if draws:
            assert current.logits is not None
            current.record = self._sampler.draw(current.logits, draws)
        if self.drafter:
            current.drafting = self._drafting(current)
            self.drafter.follow(current.shares, current.record, current.drafting)
        return current

    def _receive(self, current: _Pass, following: _Pass | None = None) -> None:
        """Gives the sequences their tokens, and takes back the drafts that were wrong.

        `following` is the next round, if the device has gone on to that by itself.
        """
        scores, record = current.scores() if current.scores else None, current.record
        rejected = {}
        for sequence, own in current.shares.items():
            if scores is not None:
                self._receiver.add_scores(sequence, own, scores)
            if record is None or own.logit_row is None:
                if not (sequence.limit or sequence.is_finished) and own.start + own.size == len(
                    sequence.tokens
                ):
                    self._receiver.finish(sequence, "length")
                continue
            accepted = record.accepted(own.logit_row) if own.drafts else 0
            rows, before = range(own.logit_row, own.logit_row + 1 + accepted), len(sequence.tokens)
            self._receiver.add_tokens(sequence, record, rows)
            if own.drafts and self.drafter:
                self.drafter.note(sequence, len(own.drafts), accepted)
                sequence.may_draft &= min(own.drafts) >= 0  # else the drafter's logits were not finite
            if following:
                # The states have taken them all, even if the answer has ended at an earlier one.
                sequence.tokens.extend(record.tokens[row] for row in rows[len(sequence.tokens) - before :])
                rejected[self._cache.id(sequence)] = count = len(own.drafts) - accepted
                share = following.shares[sequence]
                following.shares[sequence] = share._replace(start=share.start - count)
        if following:
            self._cache.table.resolve_doubts(rejected)
        else:
            self._drop_drafts(current)

    def _drop_drafts(self, current: _Pass) -> None:
        """Rewinds those of a pass that have not become tokens."""
        counts = {
            self._cache.id(sequence): self._cache.length(sequence) - (len(sequence.tokens) - 1)
            for sequence, own in current.shares.items()
            if own.drafts
        }
        if counts:
            self._cache.table.rewind(counts)


def _next_ids(shares: dict[Sequence, Share], rows: int) -> list[int]:
    """For each row of a pass, the token that follows it in its prompt, or else 0."""
    ids = [0] * rows
    for sequence, own in shares.items():
        following = sequence.tokens[own.start + 1 : min(own.start + own.size + 1, sequence.prompt_length)]
        ids[own.first_row : own.first_row + len(following)] = following
    return ids
