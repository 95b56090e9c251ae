"""Times a whole model from Python, sampling included, and checks the very tokens that were timed."""

from __future__ import annotations

import re
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from linattn.api.model_state import ModelState
from linattn.api.sequence_table import SequenceTable
from linattn.bench import noise
from linattn.bench.limits import Limits
from linattn.bench.profile import by_kernel
from linattn.bench.routes import Planted, Routed
from linattn.bench.timing import repeat
from linattn.bench.workloads import Attention, DeltaLayer, Mamba2, ShortConv, Workload
from linattn.engine.model import Model
from linattn.engine.sampler import Draw, Record, Sampler, Sampling
from linattn.errors import Error, InputError
from linattn.integers import ceil_div
from linattn.models.decoder import Decoder, PassInput, PassOutput
from linattn.models.forward import Instruction, Precision

# A timed token's float32 logit may lie this far below those that could be drawn, as a share of the largest.
TOLERANCE = 0.05
_NAME = re.compile(r"decode|sampled|(?:prompt|batch|context)-[1-9]\d{0,8}|hits-\d\d?", re.ASCII)
_ON_A_GPU = ("decode", "sampled", "context-16384", "prompt-512", "prompt-4096", "batch-32")
_ELSEWHERE = ("decode", "prompt-512")
_MOST_SEQUENCES = 256
_TOP_K = 40
_WARM_UP_SECONDS = 0.5  # an idle GPU lowers its clock, and a few short passes do not raise it again


class ModelWork(NamedTuple):
    description: str
    prompt: int  # timed tokens in the first pass of each sequence
    passes: int = 1
    past: int = 0  # tokens of each sequence before that
    sequences: int = 1
    samples: bool = False
    hits: float | None = None  # for `Planted` routes


def work_of(name: str, device_kind: str) -> ModelWork:
    kind, _, number = name.partition("-")
    size, passes = int(number or 0), 128 if device_kind == "gpu" else 32
    return {
        "decode": ModelWork(f"{passes} tokens from an empty context", 1, passes),
        "sampled": ModelWork(f"the same with top_k={_TOP_K} and top_p=0.9", 1, passes, samples=True),
        "hits": ModelWork(
            f"{passes} tokens with " + (f"routes planted to hit {size}%" if size else "evenly random routes"),
            1,
            passes,
            hits=size / 100,
        ),
        "context": ModelWork(f"{passes} tokens after {size}", 1, passes, size),
        "prompt": ModelWork(f"a prompt of {size} tokens, and the token that follows", size),
        "batch": ModelWork(
            f"{size} sequences, {passes // 2} tokens each after 128", 1, passes // 2, 128, size
        ),
    }[kind]


def select(names: Sequence[str], device_kind: str) -> Sequence[str]:
    for name in names:
        if not _NAME.fullmatch(name) or work_of(name, device_kind).sequences > _MOST_SEQUENCES:
            raise InputError(
                f"--workload is {name!r}; with --model, expected decode, sampled, context-N, prompt-N, "
                f"hits-N, or batch-N up to {_MOST_SEQUENCES}"
            )
    return names or (_ON_A_GPU if device_kind == "gpu" else _ELSEWHERE)


def _table(decoder: Decoder, state: ModelState) -> SequenceTable:
    return decoder.table([each.layer for each in state.values()])


class _Passes:
    """The passes of a work, in the order in which the scheduler submits and reads them."""

    def __init__(self, work: ModelWork, state: ModelState, decoder: Decoder, sampler: Sampler) -> None:
        self._work, self._decoder, self._sampler = work, decoder, sampler
        self._table = _table(decoder, state)
        sampling = Sampling(temperature=1, top_k=_TOP_K, top_p=0.9) if work.samples else Sampling()
        self._samplings = [sampling._replace(seed=seed) for seed in range(work.sequences)]
        self._number = 0

    def _sample(self, output: PassOutput) -> None:
        assert output.logits is not None
        self._rows = output.first_logit_rows
        draws = [Draw(*each, self._number) for each in zip(self._rows, self._samplings, strict=True)]
        self._record: Record = self._sampler.draw(output.logits, draws)
        self._number += 1

    def first(self, ids: list[int]) -> None:
        length = self._work.prompt
        early = (length - 1) // self._decoder.most_rows * self._decoder.most_rows
        self._decoder.feed(self._table, ids[:early])
        starts = range(0, len(ids), length)
        inputs = [PassInput(id, ids[at + early : at + length], 1) for id, at in enumerate(starts)]
        self._sample(self._decoder.forward(self._table, inputs))

    def last_token(self) -> int:
        """Waits for the token that the last sequence drew in the last pass."""
        return self._record.tokens[self._rows[-1]]

    def next(self) -> int:
        """Submits a pass, and returns the `last_token` before it."""
        inputs = [PassInput(id, (), 1, pending=[row]) for id, row in enumerate(self._rows)]
        output = self._decoder.forward(self._table, inputs)
        token = self.last_token()
        self._sample(output)
        return token


class ModelBench:
    def __init__(self, model: Model) -> None:
        self._model, self._rng = model, np.random.default_rng(0)
        device = model.device
        plain = device.variant(features=device.caps.features & {"cpu"})
        network = model.decoder.network
        self._reference = Routed(network, plain, Precision.of("float32", plain))
        self._reference.follows, self.noting = True, None
        self._planted: Planted | None = None
        if network.has_experts:
            self.noting = Routed(network, device, model.decoder.precision)

    def ids(self, count: int) -> list[int]:
        return self._rng.integers(self._model.vocabulary, size=count).tolist()

    def _start(self, work: ModelWork) -> ModelState:
        """Sequences with pasts of their own."""
        model, states = self._model, []
        for _ in range(work.sequences):
            states.append(model.new_state())
            if work.past:
                model.decoder.feed(_table(model.decoder, states[-1]), self.ids(work.past))
            if len(states) > 1:
                states[0].extend(states.pop())
        return states[0]

    def _passes(self, work: ModelWork, state: ModelState, decoder: Decoder | None = None) -> _Passes:
        if self._planted and work.hits is not None:
            self._planted.routes = {}
            return _Passes(work, state, self._planted, self._planted_sampler)
        if decoder is None:
            return _Passes(work, state, self._model.decoder, self._model.sampler)
        return _Passes(work, state, decoder, Sampler(decoder))

    def _run(
        self,
        work: ModelWork,
        start: ModelState,
        ids: list[int],
        drawn: list[int],
        decoder: Decoder | None = None,
    ) -> float:
        """The seconds until the last tokens are on the host. `drawn` gets those of the last sequence."""
        passes = self._passes(work, start.fork(), decoder)
        self._model.device.synchronize()
        drawn.clear()
        begun = time.perf_counter()
        passes.first(ids)
        for _ in range(work.passes - 1):
            drawn.append(passes.next())
        drawn.append(passes.last_token())
        return time.perf_counter() - begun

    def rehearse(self, work: ModelWork) -> None:
        """Launches each kernel of a work, untimed."""
        self._run(work._replace(passes=1), self._start(work), self.ids(work.sequences * work.prompt), [])

    def error(self, work: ModelWork, start: ModelState, ids: list[int], drawn: list[int]) -> float:
        """Gives the same tokens to the portable float32 kernels, which round nothing."""
        if min(drawn) < 0:
            return float("inf")
        if self._planted and work.hits is not None:
            self._reference.routes = self._planted.routes
        elif self.noting:
            self._reference.routes = self.noting.routes = {}
            self._run(work, start, ids, [], self.noting)
        table = _table(self._reference, start.fork([work.sequences - 1] if work.past else None))
        self._reference.feed(table, ids[-work.prompt : -1])
        logits = self._reference.logits(table, ids[-1:] + drawn[:-1])
        rank = -min(_TOP_K, logits.shape[1])
        least = np.partition(logits, rank)[:, rank] if work.samples else logits.max(axis=1)
        return float(np.max((least - logits[np.arange(len(drawn)), drawn]) / np.abs(logits).max(), initial=0))

    def _mixers(self, work: ModelWork) -> list[Workload]:
        """What each layer's mixer does in the pass that is profiled."""
        sizes: dict[str, Any] = {
            "dtype": np.dtype(self._model.dtype),
            "tokens": work.prompt,
            "batch": work.sequences,
        }
        sizes["past"] = work.past + (work.passes > 1)

        def workload(mixer: Instruction) -> Workload:
            node, weights = mixer.node, mixer.weights
            if node.op == "attention":
                *_, query, width = node.shapes["q"]
                return Attention(**sizes, q_heads=query, kv_heads=node.shapes["k"][2], head=width)
            channels = weights["conv_weight"].shape[0]
            if node.op == "short_conv":
                return ShortConv(**sizes, channels=channels)
            key_heads, key_width = node.params["num_k_heads"], node.params["head_k_dim"]
            values = channels - 2 * key_heads * key_width
            if "skip" in weights:
                heads = weights["skip"].shape[0]
                return Mamba2(**sizes, groups=key_heads, v_heads=heads, head=values // heads, state=key_width)
            # The workload's heads are square, so it gets as many as have the same state and channels.
            return DeltaLayer(**sizes, k_heads=key_heads, v_heads=ceil_div(values, key_width), head=key_width)

        return [workload(mixer) for mixer in self._model.decoder.network.mixers]

    def _plant(self, hits: float) -> None:
        decoder = self._model.decoder
        if not decoder.network.has_experts:
            raise InputError("routes cannot be planted, since the model has no experts")
        self._planted = Planted(decoder.network, decoder.device, decoder.precision, hits)
        self._planted_sampler = Sampler(self._planted)

    def _cache_counts(self) -> np.ndarray:
        """The bytes of experts that products have needed so far, and of those that were fetched."""
        caches = self._model.decoder.network.caches
        return sum((np.array(x.counts(), float) * x.expert_bytes for x in caches), np.zeros(2))

    def measure(
        self, name: str, seconds: float, limits: Limits | None, checks: bool = True
    ) -> dict[str, Any]:
        """A wrong result has a `failure` and no times. With `limits`, the first pass is also profiled."""
        model, work = self._model, work_of(name, self._model.device.kind)
        longest = work.prompt + work.passes
        if name.startswith("context"):
            work = work_of(f"context-{max(1, min(work.past, model.context - longest))}", model.device.kind)
        elif name.startswith("prompt"):
            work = work_of(f"prompt-{min(work.prompt, model.context)}", model.device.kind)
        result: dict[str, Any] = {"workload": name, "device": model.device.spec, "work": work.description}
        result |= {"ok": False, "tolerance": TOLERANCE}
        try:
            if work.hits is not None:
                self._plant(work.hits)
            start, ids, drawn = self._start(work), self.ids(work.sequences * work.prompt), list[int]()
            self._run(work, start, ids, drawn)  # compiles
            if model.device.kind == "gpu":
                repeat(lambda: self._run(work, start, ids, drawn), _WARM_UP_SECONDS, least=1)
            before = self._cache_counts()
            samples = repeat(lambda: self._run(work, start, ids, drawn), seconds)
            needed, fetched = self._cache_counts() - before
            if needed:
                result["hit_rate"] = 1 - fetched / needed
            error = self.error(work, start, ids, drawn) if checks else 0.0
            if limits:
                passes = self._passes(work, start.fork())
                if work.passes > 1:
                    passes.first(ids)
                with model.device.runtime.profile() as profile:
                    if work.passes > 1:
                        passes.next()
                    else:
                        passes.first(ids)
                result["kernels"] = by_kernel(profile, limits, self._mixers(work))
        except Error as failure:
            return result | {"failure": str(failure)}
        result["error"] = error if np.isfinite(error) else None
        if not error <= TOLERANCE:
            result.pop("kernels", None)
            return result | {"failure": f"wrong tokens: the error is {error:.1e}; run linattn-check --model"}
        tokens, taken = work.sequences * work.prompt * work.passes, statistics.median(samples)
        shares = {each["kernel"]: each["of_limit"] for each in result.get("kernels", ())}
        result["noise"] = noise.of_samples({"tokens/s": samples}) + noise.of_shares(shares)
        return result | {"ok": True, "tokens_per_s": tokens / taken, "pass_ms": 1e3 * taken / work.passes}
