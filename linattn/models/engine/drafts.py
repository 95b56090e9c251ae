"""Guesses a request's next tokens, for the model to verify in one pass.

The model draws after each draft just as it would have without one, with the same random numbers, and a
draft is accepted only if it is the token drawn. So drafts change the speed and never the output.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from linattn.models.decoder import Draw, Drawn, Part
from linattn.models.engine.memory import Line
from linattn.models.engine.prefixes import Prefixes
from linattn.models.engine.request import Job

MOST_DRAFTS = 7
_PAUSES = (0, 0, 8, 64, 256)  # in tokens, by the misses in a row
_SHORT_MATCH, _LONG_MATCH = 3, 8


@dataclass
class _Pace:
    drafts: int = 4
    misses: int = 0
    resumes: int = 0  # at this length


class Drafter:
    """A request drafts more while its drafts are accepted, and pauses ever longer while few are."""

    def __init__(self) -> None:
        self._paces: dict[Job, _Pace] = {}

    def _pace(self, job: Job) -> _Pace:
        return self._paces.setdefault(job, _Pace())

    def wants(self, job: Job) -> bool:
        """Whether it expects to draft after the job's next token."""
        return len(job.tokens) >= self._pace(job).resumes

    def most(self, job: Job) -> int:
        return self._pace(job).drafts

    def propose(self, counts: dict[Job, int]) -> dict[Job, Sequence[int]]:
        """At most so many tokens to follow each job's."""
        raise NotImplementedError

    def note(self, job: Job, proposed: int, accepted: int) -> None:
        pace = self._pace(job)
        pace.drafts = min(MOST_DRAFTS, pace.drafts + 2) if accepted == proposed else max(2, accepted + 2)
        # A pass that verifies takes longer, so a few accepted drafts among many do not pay for it.
        pace.misses = 0 if 3 * accepted >= proposed else min(pace.misses + 1, len(_PAUSES) - 1)
        pace.resumes = len(job.tokens) + _PAUSES[pace.misses]

    def forget(self, job: Job) -> None:
        self._paces.pop(job, None)

    def clear(self) -> None:
        self._paces.clear()


def _after_match(tokens: array[int], size: int) -> int:
    """Where the tokens go on after the latest earlier run of their last `size`, or 0."""
    text = tokens.tobytes()
    end = len(text) - 4
    while (at := text.rfind(text[-4 * size :], 0, end)) > 0 and at % 4:
        end = at + 4 * size - 1
    return 0 if at < 0 else at // 4 + size


class Lookup(Drafter):
    """Drafts what followed the last few tokens when they were last seen."""

    def _source(self, job: Job) -> int:
        """A long match shows that the text repeats now, so it also ends a pause."""
        short = super().wants(job) and _after_match(job.tokens, _SHORT_MATCH)
        is_paused = not super().wants(job)
        return ((short or is_paused) and _after_match(job.tokens, _LONG_MATCH)) or short

    def wants(self, job: Job) -> bool:
        return self._source(job) > 0

    def propose(self, counts: dict[Job, int]) -> dict[Job, Sequence[int]]:
        # A repeat that is shorter than the draft goes round again.
        found = {job: job.tokens[at : at + n] for job, n in counts.items() if (at := self._source(job))}
        return {job: (tokens * counts[job])[: counts[job]] for job, tokens in found.items()}


class DraftModel(Drafter):
    """Drafts with a smaller model, which has lines and prefixes of its own. They catch up when needed."""

    def __init__(self, memory: Prefixes) -> None:
        super().__init__()
        self._memory, self._context = memory, memory.decoder.network.context
        self._lines: dict[Job, Line] = {}
        self._guessed: dict[Line, Sequence[int]] = {}  # the drafts at the end of a line

    def _can_follow(self, job: Job) -> bool:
        return len(job.tokens) + MOST_DRAFTS < min(self._context, self._memory.most_tokens())

    def wants(self, job: Job) -> bool:
        return super().wants(job) and self._can_follow(job)

    def _correct(self) -> None:
        """Takes back the drafts that the jobs did not keep, and always leaves a token to draw after."""
        counts = {}
        for line, guessed in self._guessed.items():
            kept = zip(line.tokens[line.length - len(guessed) : -1], guessed, strict=False)
            matches = [token == guess for token, guess in kept]
            counts[line] = len(guessed) - [*matches, False].index(False)
        self._guessed = {}
        if any(counts.values()):
            self._memory.rewind(counts)
        for line in counts:
            line.sound = line.length

    def _catch_up(self, jobs: Sequence[Job]) -> dict[Job, Drawn]:
        """One pass, which draws the first draft of each job that it brings level."""
        memory, spare, parts = self._memory, self._memory.decoder.most_rows - len(jobs), dict[Job, Part]()
        memory.keep()
        for job in jobs:
            if job not in self._lines:
                line = memory.admit(job.tokens, job.prompt, job.prompt + job.limit, len(jobs))
                self._lines |= {job: line} if isinstance(line, Line) else {}
            if line := self._lines.get(job):
                tokens = job.tokens[line.length : line.length + min(line.wanted(), 1 + spare)]
                is_level, spare = line.length + len(tokens) == len(job.tokens), spare + 1 - len(tokens)
                parts[job] = Part(tokens, [_draw(job, 0)] * is_level)
        return self._run(parts, may_keep=True)

    def _run(self, parts: dict[Job, Part], may_keep: bool) -> dict[Job, Drawn]:
        parts = dict(sorted(parts.items(), key=lambda item: item[1].size > 1))
        lines = {self._lines[job]: part for job, part in parts.items()}
        if not parts or not self._memory.prepare({line: x.size for line, x in lines.items()}, may_keep):
            return {}
        return {job: own[0] for job, own in zip(parts, self._memory.run(lines), strict=True) if own}

    def propose(self, counts: dict[Job, int]) -> dict[Job, Sequence[int]]:
        with self._memory.decoder.device.runtime.lock:
            self._correct()
            last = self._catch_up(list(filter(self.wants, counts)))
            drawn = {job: [token] for job, token in last.items()}
            last = {job: x for job, x in last.items() if self._memory.can_rewind(self._lines[job])}
            for done in range(1, MOST_DRAFTS):
                parts = {job: Part(x, [_draw(job, done)]) for job, x in last.items() if done < counts[job]}
                last = self._run(parts, may_keep=False)
                for job, token in last.items():
                    drawn[job].append(token)
            found = {job: [token.read() for token in own] for job, own in drawn.items()}
            self._guessed = {self._lines[job]: own[:-1] for job, own in found.items()}
        for job in [job for job, own in found.items() if min(own) < 0]:
            job.may_draft = False
            del found[job]
        return dict(found)

    def forget(self, job: Job) -> None:
        super().forget(job)
        if line := self._lines.pop(job, None):
            with self._memory.decoder.device.runtime.lock:
                self._correct()
                self._memory.release(line, job.may_draft)

    def clear(self) -> None:
        super().clear()
        self._lines, self._guessed = {}, {}
        self._memory.clear()


def _draw(job: Job, ahead: int) -> Draw:
    """With the model's own random numbers, two models that agree also draw alike."""
    return Draw(job.options.settings, job.options.seed, job.generated + ahead)
