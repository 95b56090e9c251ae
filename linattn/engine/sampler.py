"""Draws tokens from a pass's logits, in a program of its own.

Each sequence's counts and biases stay on the device, and so do the tokens drawn, from where the next pass
takes them. That pass can therefore be queued before the host has seen them.
"""

from __future__ import annotations

import functools
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from linattn import dtypes
from linattn.api import step
from linattn.api.arrays import Array
from linattn.api.capture import Capture
from linattn.integers import ceil_div, power_of_two
from linattn.models.decoder import MOST_DRAWS, Decoder
from linattn.models.tracer import Choices, Controls, empty_array
from linattn.operators.choices import MOST_DRAFTS, Choice, Doubt
from linattn.operators.sample.logprobs import MOST_TOP
from linattn.recent import Recent
from linattn.runtime.device import Device

_UPDATES = MOST_DRAFTS + 1  # of counts, that a program has room for in each of its rows
_TRACES = 64


class Sampling(NamedTuple):
    """How a sequence's tokens are chosen."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0


class Penalties:
    """What changes one sequence's logits. It reads `tokens`, a prompt of `prompt` and its growing answer."""

    def __init__(
        self,
        tokens: array[int],
        prompt: int,
        presence: float,
        frequency: float,
        repetition: float,
        biases: Mapping[int, float],
    ) -> None:
        self.strengths = (presence, frequency, repetition)
        self.needs_counts = self.strengths != (0, 0, 1)
        self.biases = biases
        self._tokens = tokens
        self._prompt = prompt
        self._counted = 0
        self._words: Counter[int] = Counter()  # as in the op `penalize`

    def count(self) -> dict[int, int]:
        """Counts the tokens that have come since the last call, and returns their new words."""
        if not self._counted:
            self._words.update(set(self._tokens[: self._prompt]))
            self._counted = self._prompt
        new, self._counted = self._tokens[self._counted :], len(self._tokens)
        for token in new:
            self._words[token] += 2
        return {token: self._words[token] for token in new}

    def all_words(self) -> Mapping[int, int]:
        self.count()
        return self._words


class Draw(NamedTuple):
    """One token to draw."""

    row: int  # of the logits
    sampling: Sampling
    number: int  # the tokens of the answer before it, which with the seed gives its random numbers
    penalties: Penalties | None = None
    drafts: Sequence[int] = ()  # those of its earlier tokens that `penalties` has not seen
    banned: np.ndarray | None = None  # as in the op `penalize`; it must never change
    logprobs: int | None = None  # how many of the likeliest tokens to list
    guess: int | None = None  # the draft that it verifies; one that is negative cannot be accepted
    doubt: Doubt | None = None  # if `number` and `drafts` hold only when all those drafts are accepted


class Record:
    """What was drawn, by row of the logits. The device may still be working it out, and reading waits.

    On the device the tokens are in `Decoder.last_tokens`, from `first_place` on.
    """

    def __init__(
        self,
        tokens: Callable[[], np.ndarray],
        scores: Callable[[], np.ndarray] | None,
        rows: int,
        top: int,
        first_place: int,
    ) -> None:
        self.first_place = first_place
        self._read_tokens = tokens  # and the counts of accepted drafts, if any were verified
        self._read_scores = scores
        self._rows = rows
        self._top = top

    @functools.cached_property
    def tokens(self) -> list[int]:
        """A token is -1 if its logits were not finite."""
        return self._words[: self._rows].tolist()

    def accepted(self, row: int) -> int:
        """The drafts in a run, from this row's on, that were the tokens drawn."""
        return int(self._words[MOST_DRAWS + row])

    @functools.cached_property
    def _words(self) -> np.ndarray:
        return self._read_tokens().view(np.int32)

    @functools.cached_property
    def _scores(self) -> list[np.ndarray]:
        assert self._read_scores is not None
        return np.split(self._read_scores().view(np.float32), _score_offsets(self._rows, self._top)[1:3])

    def logprobs(self, row: int, count: int) -> tuple[float, dict[int, float]]:
        """Of a row's token, and of the `count` likeliest."""
        own, ids, values = self._scores
        listed = slice(row * self._top, row * self._top + count)
        return float(own[row]), dict(
            zip(ids[listed].view(np.int32).tolist(), values[listed].tolist(), strict=False)
        )


def _score_offsets(rows: int, top: int) -> tuple[int, int, int, int]:
    """Where the outputs of the op `logprobs` start in their buffer, and where they end, in words."""
    rows = ceil_div(rows, 64) * 64  # so that no two bindings overlap
    return 0, rows, rows * (1 + top), rows * (1 + 2 * top)


class _SequenceRows:
    """A device array with a row of the vocabulary's length for each live sequence that needs one."""

    def __init__(self, device: Device, vocabulary: int, dtype: np.dtype) -> None:
        self._device = device
        self._vocabulary = vocabulary
        self._dtype = dtype
        self.array: Array | None = None
        self.rows: weakref.WeakKeyDictionary[Penalties, int] = weakref.WeakKeyDictionary()

    def make_room(self, owners: Sequence[Penalties]) -> bool:
        """Returns whether it took a larger array, whose rows are all free."""
        needed = len(self.rows) + sum(owner not in self.rows for owner in owners)
        if needed <= (self.array.shape[0] if self.array else 0):
            return False
        self.rows.clear()
        self.array = empty_array(self._device, (power_of_two(needed), self._vocabulary), self._dtype)
        return True

    def add(self, owner: Penalties, values: Mapping[int, float]) -> None:
        assert self.array is not None
        row = min(set(range(self.array.shape[0])) - set(self.rows.values()))
        dense = np.zeros(self._vocabulary, self._dtype)
        dense[list(values)] = list(values.values())
        self._device.runtime.write(self.array.buffer, dense, row * dense.nbytes)
        self.rows[owner] = row


class _Needs(NamedTuple):
    """What a program has to do beyond drawing."""

    counts: bool
    biases: bool
    drafts: bool
    bans: bool
    verifies: bool
    top: int | None  # if it gives logprobs, how many of the likeliest


class _Trace(NamedTuple):
    capture: Capture
    controls: Controls
    banned: Array | None
    written_bans: dict[int, np.ndarray | None]  # what each row of `banned` holds, if that is known


class Sampler:
    """One for each model. Hold the runtime's lock."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._device = decoder.device
        self._vocabulary = decoder.network.vocabulary
        self._counts = _SequenceRows(self._device, self._vocabulary, dtypes.INT32)
        self._biases = _SequenceRows(self._device, self._vocabulary, dtypes.FLOAT32)
        self._traces: Recent[_Trace] = Recent(_TRACES)
        self._last: Callable[[], Record | None] = lambda: None

    @functools.cached_property
    def _scores(self) -> Array:
        return empty_array(self._device, (_score_offsets(MOST_DRAWS, MOST_TOP)[-1],), dtypes.FLOAT32)

    def holds(self, record: Record) -> bool:
        """Whether a record's tokens are still on the device, for the next pass."""
        return self._last() is record

    def _new_trace(self, logits: Array, needs: _Needs, first_place: int) -> _Trace:
        (rows, vocabulary), tracer = logits.shape, self._decoder.tracer()
        idle = {
            "settings": np.tile(np.array([0, 0, 1, 0, 0, 1], np.float32), (rows, 1)),
            "seeds": np.zeros((rows, 3), np.int32),
        }
        if needs.counts or needs.biases:
            idle["owners"] = np.full((rows, 2), -1, np.int32)
        if needs.counts:
            idle["penalties"] = np.ones((rows, 3), np.float32)
            idle["words"] = np.zeros(rows * _UPDATES, np.int32)
            idle["moves"] = np.full((rows * _UPDATES, 2), -1, np.int32)
        if needs.drafts:
            idle["drafts"] = np.full((rows, MOST_DRAFTS), -1, np.int32)
        if needs.verifies:
            idle["guesses"] = np.full(rows, -1, np.int32)
        controls = Controls(self._device, choices=rows * (1 + MOST_DRAFTS) if first_place else 0, **idle)
        given = controls.arrays
        if first_place:
            tracer.choose(controls, self._decoder.accepted)
        banned = empty_array(self._device, (rows, ceil_div(self._vocabulary, 32))) if needs.bans else None

        scores = logits
        if needs.counts or needs.biases or needs.bans:
            counts = self._counts.array if needs.counts else None
            if counts is not None:
                tracer.scatter(given["words"], given["moves"], counts)
            inputs = {name: given.get(name) for name in ("owners", "penalties", "drafts")}
            tables = {"counts": counts, "biases": self._biases.array if needs.biases else None}
            inputs |= {name: x[:, :vocabulary] for name, x in tables.items() if x is not None}
            scores = tracer.run("penalize", {"logits": logits, "banned": banned, **inputs})["out"]
        tokens = tracer.run(
            "sample", {"logits": scores, "settings": given["settings"], "seeds": given["seeds"]}
        )["out"]
        tracer.keep(tokens, self._decoder.last_tokens[first_place:])
        if needs.verifies:
            accepted = tracer.run("accept_drafts", {"tokens": tokens, "drafts": given["guesses"]})["out"]
            tracer.keep(accepted, self._decoder.accepted)
        if needs.top is not None:
            outputs = tracer.run("logprobs", {"logits": logits, "ids": tokens}, top=needs.top)
            for output, start in zip(outputs.values(), _score_offsets(rows, needs.top), strict=False):
                tracer.keep(output, self._scores[start:])
        return _Trace(tracer.capture(), controls, banned, {})

    def _update_rows(self, counting: Sequence[Penalties], biased: Sequence[Penalties]) -> dict[int, int]:
        """Gives new sequences their rows. Returns the words that the others' counts still lack, by place."""
        if self._counts.make_room(counting) | self._biases.make_room(biased):
            self._traces.remove()
        for owner in biased:
            if owner not in self._biases.rows:
                self._biases.add(owner, owner.biases)
        updates = {}
        for owner in counting:
            if owner in self._counts.rows:
                start = self._counts.rows[owner] * self._vocabulary
                updates.update({start + token: word for token, word in owner.count().items()})
            else:
                self._counts.add(owner, owner.all_words())
        return updates

    def _write_bans(self, trace: _Trace, draws: Sequence[Draw]) -> None:
        assert trace.banned is not None
        words = trace.banned.shape[1]
        for draw in draws:
            if draw.row not in trace.written_bans or trace.written_bans[draw.row] is not draw.banned:
                trace.written_bans.pop(draw.row, None)
                mask = np.zeros(words, np.int32) if draw.banned is None else draw.banned
                self._device.runtime.write(trace.banned.buffer, mask, 4 * words * draw.row)
                trace.written_bans[draw.row] = draw.banned

    def _controls(self, rows: int, draws: Sequence[Draw], needs: _Needs) -> dict[str, list[float]]:
        settings: list[float] = [0, 0, 1, 0, 0, 1] * rows
        seeds: list[float] = [0] * (3 * rows)
        for row, (temperature, top_k, top_p, min_p, seed), number, *_ in draws:
            settings[6 * row : 6 * row + 4] = temperature, top_k, top_p, min_p
            seeds[3 * row : 3 * row + 3] = _signed(seed & 0xFFFFFFFF), _signed(seed >> 32), number
        controls = {"settings": settings, "seeds": seeds}
        if needs.verifies:
            guesses = {draw.row: draw.guess for draw in draws if draw.guess is not None}
            controls["guesses"] = [guesses.get(row, -1) for row in range(rows)]
        if not (needs.counts or needs.biases):
            return controls
        owners: list[float] = [-1] * (2 * rows)
        strengths: list[float] = [1] * (3 * rows)
        drafts: list[float] = [-1] * (MOST_DRAFTS * rows)
        for draw in draws:
            if (own := draw.penalties) is not None:
                row = draw.row
                owners[2 * row : 2 * row + 2] = self._counts.rows.get(own, -1), self._biases.rows.get(own, -1)
                strengths[3 * row : 3 * row + 3] = own.strengths
                drafts[MOST_DRAFTS * row : MOST_DRAFTS * row + len(draw.drafts)] = draw.drafts
        controls["owners"] = owners
        if needs.counts:
            controls["penalties"] = strengths
        if needs.drafts:
            controls["drafts"] = drafts
        return controls

    def draw(self, logits: Array, draws: Sequence[Draw], first_place: int = 0) -> Record:
        """Submits the draws from a pass's logits, and does not wait for them.

        A predictor's drafts go to a later `first_place`, and leave the last pass's tokens on the device.
        Their logits may be those of only the first ids.
        """
        penalised = list(dict.fromkeys(draw.penalties for draw in draws if draw.penalties))
        counting = [own for own in penalised if own.needs_counts]
        biased = [own for own in penalised if own.biases]
        tops = [draw.logprobs for draw in draws if draw.logprobs is not None]
        needs = _Needs(
            counts=bool(counting),
            biases=bool(biased),
            drafts=bool(counting) and any(draw.drafts for draw in draws),
            bans=any(draw.banned is not None for draw in draws),
            verifies=any(draw.guess is not None for draw in draws),
            top=min(max(tops), self._vocabulary) if tops else None,
        )
        rows, runtime = logits.shape[0], self._device.runtime
        if not first_place:
            self._last = lambda: None
        try:
            updates = self._update_rows(counting, biased) if penalised else {}
            trace = self._traces.fetch(
                (logits.shape, needs, first_place), lambda: self._new_trace(logits, needs, first_place)
            )
            controls = self._controls(rows, draws, needs)
            if updates:
                controls["words"] = list(updates.values())
                controls["moves"] = [index for pair in enumerate(updates) for index in pair]
            trace.controls.write(_choices(draws, needs) if first_place else None, **controls)
            if needs.bans:
                self._write_bans(trace, draws)
            step.commit(runtime, trace.capture.bind(), ())
        except BaseException:
            self._counts.rows.clear()  # they may lack these updates, so they are written again
            raise
        scores = None
        if needs.top is not None:
            scores = runtime.read_later(self._scores.buffer, 4 * _score_offsets(rows, needs.top)[-1])
        words = MOST_DRAWS + rows if needs.verifies else rows
        tokens = runtime.read_later(self._decoder.last_tokens.buffer.after(4 * first_place), 4 * words)
        record = Record(tokens, scores, rows, needs.top or 0, first_place)
        if not first_place:
            self._last = weakref.ref(record)
        return record


def _choices(draws: Sequence[Draw], needs: _Needs) -> Choices:
    """What changes in the controls of draws that have a doubt, if not all its drafts are accepted."""
    numbers, drafts = [], []
    for draw in draws:
        if draw.doubt is None:
            continue
        numbers.append(draw.doubt.choice(3 * draw.row + 2, draw.number))
        for index, token in enumerate(draw.drafts if needs.drafts else ()):
            values = [-1] * (index + 1) + [token]
            drafts.append(Choice(MOST_DRAFTS * draw.row + index, draw.doubt.place, values))
    return {"seeds": numbers, "drafts": drafts}


def _signed(word: int) -> int:
    return word - 2**32 if word >= 2**31 else word
