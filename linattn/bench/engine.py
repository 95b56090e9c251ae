"""Times an `Engine` from Python: a crowd of requests, a long conversation, drafts and options."""

from __future__ import annotations

import contextlib
import functools
import statistics
import tempfile
import time
from collections import abc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from linattn.bench import noise
from linattn.bench.model import TOLERANCE, ModelBench, ModelWork
from linattn.bench.timing import resident_bytes
from linattn.engine.draft_predictor import PredictorDrafts
from linattn.engine.drafts import PacedDrafter
from linattn.engine.engine import Engine
from linattn.engine.model import Model
from linattn.engine.request import Request
from linattn.engine.sequence import Sequence
from linattn.errors import Error
from linattn.runtime.free_memory import device_free

Figures = dict[str, float]

_GREEDY: dict[str, Any] = {
    "temperature": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "ignore_eos": True,
}
_PENALISED = {"temperature": 1, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5}
_RECORDS = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 60}, "count": {"enum": [1, 2, 3]}},
        "required": ["name", "count"],
        "additionalProperties": False,
    },
}
_AT_ONCE = 32
_WAITED = 1e-4  # seconds; a read that takes longer found the device still at work
_PASSAGE = (
    "The ferry leaves the north pier at seven, and calls at three islands before noon. At the first it takes "
    "on milk and post, at the second a few children for the school, and at the third whoever has waved from "
    "the slipway. In winter the last call is often missed, because the channel is too rough to cross. The "
    "islanders then walk over the hill to the lighthouse, where the keeper lets them use his radio."
)


class _ThreeDrafts(PredictorDrafts):
    """Drafts three tokens at every step, whatever becomes of them."""

    def most(self, sequence: Sequence) -> int:
        return 3

    def note(self, sequence: Sequence, proposed: int, accepted: int) -> None:
        """It never pauses."""


class _ThreeCommonDrafts(_ThreeDrafts):
    """The same among the commonest tokens, as for English or code, though the text is random."""

    def _draft_vocabulary(self, sequences: abc.Iterable[Sequence]) -> int:
        return super()._draft_vocabulary(())


class _Wrong(PacedDrafter):
    """Drafts four tokens at random. Unless it `backs_off`, it does so at every step."""

    def __init__(self, bench: ModelBench, backs_off: bool) -> None:
        super().__init__()
        self._bench, self._backs_off = bench, backs_off

    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, abc.Sequence[int]]:
        return {sequence: self._bench.ids(count) for sequence, count in counts.items()}

    def note(self, sequence: Sequence, proposed: int, accepted: int) -> None:
        if self._backs_off:
            super().note(sequence, proposed, accepted)


class EngineBench:
    """Sizes are those for a GPU, over `shrink`."""

    def __init__(self, model: Model, shrink: int) -> None:
        self._model, self._bench, self._shrink = model, ModelBench(model), shrink
        self._rng = np.random.default_rng(0)
        self._checked: list[tuple[list[int], Request]] = []
        self._samples: dict[str, list[float]] = {}  # behind the figures of the work in hand

    def _sized(self, count: int) -> int:
        return max(2, count // self._shrink)

    def _crowd(
        self, engine: Engine, count: int, prompts: tuple[int, int], answers: tuple[int, int]
    ) -> Iterator[int]:
        """Submits a request whenever one ends. Yields the tokens of those that ended, after each step."""
        running: dict[Request, list[int]] = {}
        while count or running:
            while count and len(running) < _AT_ONCE:
                length, answer = (
                    int(self._rng.integers(*ends, endpoint=True)) for ends in (prompts, answers)
                )
                ids, count = self._bench.ids(min(length, self._model.context - answer)), count - 1
                running[engine.submit(ids, max_tokens=answer, **_GREEDY)] = ids
            ended = [(running.pop(request), request) for request in engine.step() if request.finish_reason]
            self._checked = ended[:1] or self._checked
            yield sum(len(ids) + len(request.tokens) for ids, request in ended)

    @contextlib.contextmanager
    def _waits(self) -> Iterator[list[float]]:
        """How long each read of drawn tokens took."""
        runtime: Any = self._model.device.runtime
        waits, read_later = list[float](), runtime.read_later

        def timed(*arguments: Any) -> Callable[[], np.ndarray]:
            read = read_later(*arguments)

            def wait() -> np.ndarray:
                begun, tokens = time.perf_counter(), read()
                waits.append(time.perf_counter() - begun)
                return tokens

            return wait

        runtime.read_later = timed
        try:
            yield waits
        finally:
            del runtime.read_later

    def serve(self) -> Figures:
        """256 requests, 32 at a time: prompts of 50 to 2,000 tokens, answers of 20 to 300"""
        engine, pipelines = Engine(self._model, max_sequences=_AT_ONCE), self._model.device.runtime.pipelines
        sizes = (self._sized(50), self._sized(2000)), (self._sized(20), self._sized(300))
        list(self._crowd(engine, self._sized(96), *sizes))
        # One long run has no spread of its own, so a short decode on each side of it gauges the noise.
        gauge = functools.partial(self._decode, "decodes before and after", engine, [0], self._sized(32))
        gauge()
        compiled, tokens, busy, begun = len(pipelines), 0, 0.0, time.perf_counter()
        with self._waits() as waits:
            last = begun
            for count in self._crowd(engine, self._sized(256), *sizes):
                # If the last pass was still running once the next was queued, the device never paused.
                now = time.perf_counter()
                tokens, busy, last = tokens + count, busy + (now - last) * (sum(waits) > _WAITED), now
                waits.clear()
        seconds = last - begun
        figures = {"seconds": seconds, "tokens_per_s": tokens / seconds, "busy_at_least": busy / seconds}
        figures["kernels_compiled"], served = len(pipelines) - compiled, list(self._checked)
        gauge()
        self._checked = served
        return figures

    def turn(self) -> Figures:
        """the first token of a turn of 50, after a conversation of 16,000"""
        engine, times = Engine(self._model), dict[str, list[float]]()
        text = self._bench.ids(min(self._sized(16000), self._model.context // 2))
        for name in ["first_token_ms"] * 8 + ["with_answer_rewritten_ms"] * 7:
            self._model.device.synchronize()
            begun, request = time.perf_counter(), engine.submit(text, max_tokens=self._sized(16), **_GREEDY)
            while not request.tokens and engine.busy:
                engine.step()
            times.setdefault(name, []).append(1e3 * (time.perf_counter() - begun))
            while engine.busy:
                engine.step()
            self._checked = [(text, request)]
            kept = text + request.tokens if len(times["first_token_ms"]) < 8 else text[:-2]
            text = kept + self._bench.ids(50)
        self._samples = {name: own[2:] for name, own in times.items()}
        return {name: statistics.median(own) for name, own in self._samples.items()}

    def _decode(self, name: str, engine: Engine, prompt: list[int], count: int) -> tuple[float, int]:
        """The seconds for each token after the first, and the steps. The median of three, after a warm-up."""
        seconds = []
        for _ in range(4):
            request, steps = engine.submit(prompt, max_tokens=count, **_GREEDY), 0
            while not request.tokens and engine.busy:
                engine.step()
            begun = time.perf_counter()
            while request.finish_reason is None:
                engine.step()
                steps += 1
            seconds.append((time.perf_counter() - begun) / max(1, len(request.tokens) - 1))
        self._checked.append((prompt, request))
        self._samples.setdefault(name, []).extend(seconds[1:])
        return statistics.median(seconds[1:]), steps

    def drafts(self) -> Figures:
        """256 tokens: with no drafts; with 4 wrong ones at every step; and with wrong ones and pauses"""
        prompt, count = self._bench.ids(self._sized(128)), self._sized(256)
        plain, _ = self._decode("decode_ms", Engine(self._model, draft=None), prompt, count)
        figures = {"decode_ms": 1e3 * plain}
        for name, backs_off in (("verify_over_decode", False), ("backing_off_over_decode", True)):
            engine = Engine(self._model, draft="lookup")
            engine.scheduler.drafter = _Wrong(self._bench, backs_off)
            figures[name] = self._decode(name, engine, prompt, count)[0] / plain
        return figures

    def mtp(self) -> Figures:
        """with multi-token prediction, over without: a round of 3 drafts, a decode, a batch and a prompt"""
        prompt, count = self._bench.ids(self._sized(128)), self._sized(256)
        limit = device_free(self._model.device) // 4  # by default each would count on most of the memory
        model = self._model
        plain, auto, forced = (Engine(model, draft=x, memory_limit=limit) for x in (None, "mtp", "mtp"))
        assert model.predictor is not None
        decode, _ = self._decode("decode_ms", plain, prompt, count)
        figures = {"decode_ms": 1e3 * decode}
        drafters = {"common_round_over_decode": _ThreeCommonDrafts, "round_over_decode": _ThreeDrafts}
        for name, drafter in drafters.items():
            forced.scheduler.drafter = drafter(model.predictor, model.sampler, forced.cache, model.vocabulary)
            token, rounds = self._decode(name, forced, prompt, count)
            figures[name] = token * (count - 1) / rounds / decode
        figures["tokens_per_round"] = (count - 1) / rounds
        figures["token_over_plain"] = self._decode("token_over_plain", auto, prompt, count)[0] / decode
        rates: dict[str, Callable[[Engine], float]] = {
            "batch_over_plain": lambda engine: self._rate(engine, _AT_ONCE, {}),
            "prompt_over_plain": lambda engine: self._prompt_rate(engine, {}),
        }
        for name, rate in rates.items():
            self._samples[name] = [rate(plain) / rate(auto) for _ in range(5)][2:]  # two warm up
            figures[name] = statistics.median(self._samples[name])
        return figures

    def _rate(self, engine: Engine, sequences: int, options: dict[str, Any]) -> float:
        """Tokens a second, from when every sequence has its first."""
        length = self._sized(128)
        requests = [
            engine.submit(self._bench.ids(length), max_tokens=length, **_GREEDY | options)
            for _ in range(sequences)
        ]
        while engine.busy and not all(request.tokens for request in requests):
            engine.step()
        begun, before = time.perf_counter(), sum(len(request.tokens) for request in requests)
        while engine.busy:
            engine.step()
        return (sum(len(request.tokens) for request in requests) - before) / (time.perf_counter() - begun)

    def _prompt_rate(self, engine: Engine, options: dict[str, Any]) -> float:
        ids = self._bench.ids(min(self._sized(4096), self._model.context - 1))
        self._model.device.synchronize()
        begun = time.perf_counter()
        (request,) = engine.generate([ids], max_tokens=1, **_GREEDY | options)
        self._checked = [(ids, request)]
        return len(ids) / (time.perf_counter() - begun)

    def options(self) -> Figures:
        """rates with penalties and filters, with logprobs, and with prompt_logprobs, over those without"""
        engine = Engine(self._model, draft=None)
        rates: dict[str, tuple[Callable[[dict[str, Any]], float], dict[str, Any]]] = {
            "penalised_batch_over_greedy": (functools.partial(self._rate, engine, _AT_ONCE), _PENALISED),
            "penalised_over_greedy": (functools.partial(self._rate, engine, 1), _PENALISED),
            "logprobs_over_none": (functools.partial(self._rate, engine, 1), {"logprobs": 5}),
            "scored_prompt_over_plain": (
                functools.partial(self._prompt_rate, engine),
                {"prompt_logprobs": True},
            ),
        }
        for name, (rate, options) in rates.items():
            self._samples[name] = [rate(options) / rate({}) for _ in range(5)][2:]  # two warm up
        return {name: statistics.median(own) for name, own in self._samples.items()}

    def schema(self) -> Figures:
        """the time of a token under a JSON schema, over that without: for one sequence, and for 32"""
        engine = Engine(self._model, draft=None)
        for name, sequences in (("one_over_plain", 1), ("batch_over_plain", _AT_ONCE)):
            rate = functools.partial(self._rate, engine, sequences)
            self._samples[name] = [rate({}) / rate({"schema": _RECORDS}) for _ in range(5)][2:]  # two warm up
        return {name: statistics.median(own) for name, own in self._samples.items()}

    def restart(self) -> Figures:
        """the first token after 16,000: computed, and then read from a cache_dir by a new engine"""
        for _ in range(3):
            text = self._bench.ids(min(self._sized(16000), self._model.context // 2))
            with tempfile.TemporaryDirectory() as folder:
                for name in ("computed_ms", "from_disk_ms"):
                    with Engine(self._model, cache_dir=folder) as engine:
                        begun = time.perf_counter()
                        (request,) = engine.generate([text], max_tokens=1, **_GREEDY)
                        self._samples.setdefault(name, []).append(1e3 * (time.perf_counter() - begun))
                    self._checked = [(text, request)]
                    text = text + request.tokens + self._bench.ids(50)
        self._samples = {name: own[1:] for name, own in self._samples.items()}  # one warms up
        return {name: statistics.median(own) for name, own in self._samples.items()}

    def copy(self) -> Figures:
        """copying a passage, without lookup and with it; it needs real weights"""
        prompt = self._model.tokenize(f"Original:\n{_PASSAGE}\n\nExact copy:\n{_PASSAGE[:30]}")
        count = len(self._model.tokenize(_PASSAGE[30:]))
        plain, _ = self._decode("tokens_per_s", Engine(self._model, draft=None), prompt, count)
        drafted, steps = self._decode("with_lookup", Engine(self._model, draft="lookup"), prompt, count)
        return {"tokens_per_s": 1 / plain, "with_lookup": 1 / drafted, "tokens_per_pass": (count - 1) / steps}

    def growth(self) -> Figures:
        """the memory that 10,000 short requests add, after 2,000"""
        engine, used = Engine(self._model), []
        for count in (2000, 10000):
            for _ in self._crowd(engine, self._sized(count), (2, 100), (2, 8)):
                pass
            used.append(np.array([self._model.device.memory_bytes(), resident_bytes()]) / 2**20)
        return dict(zip(("device_mib", "host_mib"), (used[1] - used[0]).tolist(), strict=True))

    def _error(self, prompt: list[int], request: Request) -> float:
        return self._bench.error(ModelWork("", len(prompt)), self._model.new_state(), prompt, request.tokens)

    def measure(self, name: str) -> dict[str, Any]:
        """A wrong result has a `failure` and no `figures`."""
        work, self._checked, self._samples = WORKS[name], [], {}
        is_checked = not self._bench.noting  # the reference would need the routes that the engine took
        result = {"workload": name, "device": self._model.device.spec, "work": work.__doc__, "ok": False}
        try:
            figures = work(self)
            for prompt, request in self._checked:
                if request.error:
                    raise request.error
                if is_checked and not (error := self._error(prompt, request)) <= TOLERANCE:
                    raise Error(f"wrong tokens: the error is {error:.1e}; run linattn-check --model")
        except Error as failure:
            return result | {"failure": str(failure)}
        doubts = noise.of_samples(self._samples)
        return result | {"ok": True, "checked": is_checked, "figures": figures, "noise": doubts}


WORKS: dict[str, Callable[[EngineBench], Figures]] = {
    name: getattr(EngineBench, name)
    for name in ("serve", "turn", "drafts", "mtp", "options", "schema", "restart", "copy", "growth")
}
