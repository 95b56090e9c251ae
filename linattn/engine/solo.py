"""One sequence by itself, in a `ModelState`: what `Model.generate` and `Model.stream` run."""

from __future__ import annotations

from array import array
from collections import abc

from linattn.api.model_state import ModelState
from linattn.api.origin import Origin
from linattn.api.state import replace_contents
from linattn.engine.cache import SingleSequence
from linattn.engine.draft_predictor import PredictorDrafts
from linattn.engine.sampler import Sampler
from linattn.engine.scheduler import Scheduler
from linattn.engine.sequence import Sequence
from linattn.errors import StateError
from linattn.memory.layer import Layer
from linattn.models.decoder import Decoder
from linattn.models.predictor import Predictor

_FALLBACK_TOKENS = 64  # the most that a stream has to compute again after an error


class Solo:
    """Advances a state's `layers`. With `keeps_all`, they also take the answer's last token.

    With a `predictor` it drafts. The layers must then be able to verify, and end with that one's.
    """

    def __init__(
        self,
        decoder: Decoder,
        sampler: Sampler,
        layers: abc.Sequence[Layer],
        sequence: Sequence,
        keeps_all: bool,
        predictor: Predictor | None = None,
    ) -> None:
        with decoder.device.runtime.lock:
            self.table = decoder.table(layers)
        cache = SingleSequence(self.table, verifies=predictor is not None)
        drafter = (
            PredictorDrafts(predictor, sampler, cache, decoder.network.vocabulary) if predictor else None
        )
        self._scheduler = Scheduler(decoder, sampler, cache, drafter, keeps_all)
        self._scheduler.add(sequence)
        self._request = sequence.request
        self._given = 0  # characters

    def step(self) -> None:
        """Takes a step, and raises the request's error if it gets one."""
        self._scheduler.step()
        if self._request.error:
            raise self._request.error

    def next_text(self) -> str:
        """Steps until the answer has more text, or has ended."""
        while self._request.finish_reason is None and len(self._request.text) == self._given:
            self.step()
        piece = self._request.text[self._given :]
        self._given += len(piece)
        return piece


class StateStream:
    """Streams an answer into a caller's state, which holds just what was yielded whenever the caller looks.

    The state advances in place. If something is raised between two yields, the state goes back to a recent
    fork, and takes the tokens that were yielded since then once more.

    names: those of its layers, in the model's order.
    origin: the model, and the tokens that the state holds before the prompt.
    """

    def __init__(
        self, decoder: Decoder, sampler: Sampler, state: ModelState, names: abc.Sequence[str], origin: Origin
    ) -> None:
        self._decoder = decoder
        self._sampler = sampler
        self._state = state
        self._names = names
        self._origin = origin
        self._past = origin.tokens[0]

    def _layers(self, state: ModelState) -> list[Layer]:
        return [state[name].layer for name in self._names]

    def _holds(self, count: int) -> bool:
        """Whether the state has just so many of the sequence's tokens."""
        return (self._state.lengths or (0,)) == (len(self._past) + count,)

    def _note(self, state: ModelState, tokens: array[int]) -> None:
        state.origin = self._origin._replace(tokens=(self._past + tokens,))

    def _fall_back(self, fork: ModelState, forked: int, yielded: array[int]) -> None:
        replace_contents(self._state, fork)
        if forked < len(yielded):
            working = self._state.fork()
            with self._decoder.device.runtime.lock:
                self._decoder.feed(self._decoder.table(self._layers(working)), yielded[forked:])
            self._note(working, yielded)
            replace_contents(self._state, working)

    def pieces(self, sequence: Sequence) -> abc.Iterator[str]:
        state, solo = self._state, None
        fork, forked, yielded = state.fork(), 0, 0  # the last two count the sequence's tokens
        while not sequence.is_finished:
            if not self._holds(yielded) or (solo is not None and not solo.table.is_current):
                raise StateError("state was changed while a stream was continuing it")
            try:
                if yielded - forked >= _FALLBACK_TOKENS:
                    fork, forked = state.fork(), yielded
                solo = solo or Solo(
                    self._decoder, self._sampler, self._layers(state), sequence, keeps_all=True
                )
                piece = solo.next_text()
                self._note(state, sequence.tokens)
            except BaseException:
                self._fall_back(fork, forked, sequence.tokens[:yielded])
                raise
            yielded = len(sequence.tokens)
            if piece:
                yield piece
