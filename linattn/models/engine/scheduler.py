"""The loop of generation. Each step is one pass, which takes a token of every running request."""

from __future__ import annotations

import itertools
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from linattn.errors import BackendError, OutOfMemoryError
from linattn.models.decoder import Drawn, Part
from linattn.models.engine.memory import Line, Memory
from linattn.models.engine.request import Job, Request

if TYPE_CHECKING:
    from linattn.models.engine.drafts import Drafter

_VERIFIED_ROWS = 64  # of a pass's decodes and drafts, up to which a row costs little
_BESIDE_DECODES = 4  # by this, a pass is shorter than the longest while requests wait for its tokens


class _Sent(NamedTuple):
    """A job's share of the pass that is on the device."""

    line: Line
    drafts: Sequence[int]
    drawn: list[Drawn]


class Scheduler:
    """With `keeps_all`, a job's line also takes the last token of its answer."""

    def __init__(self, memory: Memory, drafter: Drafter | None = None, keeps_all: bool = False) -> None:
        self._memory, self.drafter, self._keeps_all = memory, drafter, keeps_all
        self._decoder = memory.decoder
        # Other threads, and interrupts, may come between steps only by way of these three.
        self.arrived: deque[Job] = deque()
        self.cancelled: deque[Request] = deque()
        self.changed: dict[Request, None] = {}
        self._waiting: OrderedDict[Request, Job] = OrderedDict()
        self._leaders: dict[Request, tuple[Line, int]] = {}  # the stops that waiting requests will start from
        self._running: dict[Job, Line] = {}  # the oldest first
        self._sent: dict[Job, _Sent] = {}

    @property
    def is_busy(self) -> bool:
        jobs = itertools.chain(list(self.arrived), list(self._running), list(self._waiting.values()))
        return not all(job.has_ended for job in jobs)

    def step(self) -> None:
        """Reads one pass's tokens. The next pass is queued first, unless it depends on them."""
        with self._decoder.device.runtime.lock:
            try:
                sent = self._sent or self._send()
                if self._can_run_ahead(sent):
                    self._sent = self._send()
                    self._receive(sent)
                else:
                    self._receive(sent)
                    self._sent = self._send()
                if all(job.has_ended and not own.drafts for job, own in self._sent.items()):
                    self._sent = {}
                    self._retire()
            except BaseException:
                self._start_over()
                raise

    def run_alone(self, job: Job) -> Iterator[Request]:
        """Yields the job's request after each step. Its error, if any, is raised."""
        self.arrived.append(job)
        while not job.has_ended:
            self.step()
            if job.request.error:
                raise job.request.error
            yield job.request

    def _start_over(self) -> None:
        """After a failure, every request is computed again from its tokens."""
        for job in reversed(self._running):
            self._wait_again(job)
        for job in self._waiting.values():
            job.awaited = None
        self._running, self._sent = {}, {}
        self._memory.clear()
        if self.drafter:
            self.drafter.clear()

    def _wait_again(self, job: Job) -> None:
        self._waiting[job.request] = job
        self._waiting.move_to_end(job.request, last=False)

    def _release(self, job: Job) -> None:
        self._memory.release(self._running.pop(job), job.request.error is None)
        if self.drafter:
            self.drafter.forget(job)

    def _is_done(self, job: Job, line: Line) -> bool:
        lacks = self._keeps_all and line.length < len(job.tokens) and not job.request.error
        return job.has_ended and not lacks

    def _retire(self) -> None:
        while self.arrived:
            job = self.arrived.popleft()
            self._waiting.update({} if job.has_ended else {job.request: job})
        while self.cancelled:
            request = self.cancelled.popleft()
            self.changed[request] = None
            self._waiting.pop(request, None)
            self._leaders.pop(request, None)
        for job in [job for job, line in self._running.items() if self._is_done(job, line)]:
            self._release(job)

    def _admit(self) -> None:
        """In order of arrival. A request that waits for a prefix keeps its place."""
        places, crowd = self._memory.sequences - len(self._running), len(self._waiting)
        for job in list(itertools.islice(self._waiting.values(), places)):
            leader = self._leaders.pop(job.request, None)
            if leader and leader[1] in leader[0].stops:
                self._leaders[job.request] = leader
                continue
            if job.has_ended:
                del self._waiting[job.request]
                continue
            found = self._memory.admit(job.tokens, job.prompt, job.prompt + job.limit, crowd)
            if isinstance(found, tuple):
                self._leaders[job.request] = found
            elif found:
                self._running[self._waiting.pop(job.request)] = found
                job.request.reused = job.request.reused if job.has_run else found.start
                job.has_run = True
            elif self._running:
                break
            else:
                name = self._decoder.device.name
                self._end(job, "error", OutOfMemoryError(f"{name} has no room for {len(job.tokens)} tokens"))
        self._memory.keep()

    def _end(self, job: Job, reason: str, error: BackendError | None = None) -> None:
        job.end(reason, error)
        self.changed[job.request] = None

    def _is_decoding(self, job: Job, line: Line) -> bool:
        return job.generated > 0 and line.length == len(job.tokens) - 1

    def _may_draft(self, job: Job, line: Line) -> bool:
        return job.may_draft and not job.has_ended and self._memory.can_rewind(line)

    def _can_run_ahead(self, sent: dict[Job, _Sent]) -> bool:
        for job, (line, drafts, drawn) in sent.items():
            if drafts or (drawn and job.options.is_penalised):
                return False
            can_draft = self.drafter and drawn and len(sent) < _VERIFIED_ROWS and self._may_draft(job, line)
            if can_draft and self.drafter and job.generated + 2 < job.limit and self.drafter.wants(job):
                return False
        return True

    def _pieces(self, wanted: dict[Job, int], spare: int) -> dict[Job, int]:
        """The oldest prompt gets at least half of the rows, and short ones need not wait for its end."""
        counts, half = dict[Job, int](), spare // 2
        for job, count in itertools.islice(wanted.items(), 1, None):
            if count <= half:
                counts[job], half, spare = count, half - count, spare - count
        for job, count in wanted.items():
            if spare and job not in counts:
                counts[job], spare = min(count, spare), spare - min(count, spare)
        return counts

    def _counts(self) -> dict[Job, int]:
        """The tokens of each job in the next pass, without drafts."""
        singles, prompts = dict[Job, int](), dict[Job, int]()
        for job, line in self._running.items():
            if job.awaited is not None:
                singles.update({job: 1} if job.generated + 1 < job.limit or self._keeps_all else {})
            elif count := line.wanted():
                (singles if self._is_decoding(job, line) else prompts)[job] = count
        rows = self._decoder.most_rows // (_BESIDE_DECODES if singles else 1)
        return singles | self._pieces(prompts, max(rows - len(singles), rows // 2))

    def _drafts(self, counts: dict[Job, int]) -> dict[Job, Sequence[int]]:
        if not self.drafter:
            return {}
        lines, most = self._running, max(0, _VERIFIED_ROWS - len(counts))
        ready = [job for job in counts if not job.awaited and self._is_decoding(job, lines[job])]
        ready = [job for job in ready if self._may_draft(job, lines[job]) and not lines[job].stops]
        ready = list(filter(self.drafter.wants, ready))[:most]
        wanted = {
            job: min(self.drafter.most(job), most // len(ready), job.limit - job.generated - 1)
            for job in ready
        }
        wanted = {job: count for job, count in wanted.items() if count > 0}
        return self.drafter.propose(wanted) if wanted else {}

    def _send(self) -> dict[Job, _Sent]:
        """Submits the next pass."""
        self._retire()
        self._memory.keep()
        self._admit()
        lines, counts = self._running, self._counts()
        drafts = self._drafts(counts)
        while True:
            # Sequences of one token come first, where attention gives them the kernel for decodes.
            sizes = {job: count + len(drafts.get(job, ())) for job, count in counts.items()}
            sizes = dict(sorted(sizes.items(), key=lambda item: item[1] > 1))
            if not sizes:
                return {}
            if self._memory.prepare({lines[job]: size for job, size in sizes.items()}):
                break
            if not drafts:
                youngest = next(reversed(lines))
                self._release(youngest)
                self._wait_again(youngest)
                counts.pop(youngest, None)
            drafts = {}
        parts = {lines[job]: self._part(job, counts[job], drafts.get(job, ())) for job in sizes}
        sent = {}
        for job, drawn in zip(sizes, self._memory.run(parts), strict=True):
            job.awaited = drawn[0] if drawn else None
            sent[job] = _Sent(lines[job], drafts.get(job, ()), drawn)
        return sent

    def _part(self, job: Job, count: int, drafts: Sequence[int]) -> Part:
        at, is_ahead = self._running[job].length, job.awaited is not None
        tokens = job.awaited or [*job.tokens[at : at + count], *drafts]
        is_level = at + count == len(job.tokens) + is_ahead
        if is_level and not job.has_ended and job.generated + is_ahead < job.limit:
            return Part(tokens, job.draws(drafts, self._decoder.network.vocabulary))
        return Part(tokens)

    def _receive(self, sent: dict[Job, _Sent]) -> None:
        """Waits for a pass, gives the jobs their tokens, and takes back the drafts that were wrong."""
        wrong = {}
        for job, (line, drafts, drawn) in sent.items():
            before = len(job.tokens)
            if drawn:
                job.awaited = None if job.awaited is drawn[0] else job.awaited
                self._take(job, [token.read() for token in drawn], drafts)
                line.sound = max(line.sound, len(job.tokens) - 1) if len(job.tokens) > before else line.sound
            elif not job.limit and not job.has_ended and line.length == job.prompt:
                self._end(job, "length")
            if drafts and self.drafter:
                wrong[line] = line.length - (len(job.tokens) - 1)
                self.drafter.note(job, len(drafts), max(0, len(job.tokens) - before - 1))
        if any(wrong.values()):
            self._memory.rewind(wrong)

    def _take(self, job: Job, tokens: list[int], drafts: Sequence[int]) -> None:
        if drafts and min(tokens) < 0:  # a draft may be the cause
            job.may_draft = False
            return
        for token, draft in itertools.zip_longest(tokens, drafts):
            if job.has_ended:
                return
            if token < 0:
                message = (
                    f"the logits of token {job.generated + 1} are not finite on {self._decoder.device.name}: "
                    "the weights or the driver are at fault, and `linattn-check --model` tells which"
                )
                return self._end(job, "error", BackendError(message))
            job.add(token)
            self.changed[job.request] = None
            if token != draft:
                return
