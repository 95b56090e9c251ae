"""Cases of the ops around the mixers: products, norms, rotary embedding, experts and sampling."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from linattn.api.arrays import asarray, matrix_array
from linattn.api.expert_cache import ExpertCache
from linattn.api.run import run
from linattn.api.weights import DeviceMatrix
from linattn.check.case import Arrays, Case, Maker
from linattn.dtypes import BFLOAT16, FLOAT16, FLOAT32, TOLERANCES
from linattn.operators.linear.formats import FORMATS, random_blocks
from linattn.operators.linear.storage import CacheShape
from linattn.runtime.device import Device


@dataclass(frozen=True, eq=False)
class WeightCase(Case):
    """The inputs in `formats` are drawn as a file's bytes."""

    formats: Mapping[str, str] = field(default_factory=dict)

    def _loaded(self, inputs: Arrays, device: Any) -> dict[str, Any]:
        return {name: asarray(x, device, format=self.formats.get(name)) for name, x in inputs.items()}

    def run(self, inputs: Arrays, device: Device) -> Arrays:
        return {
            name: x.numpy()
            for name, x in run(self.op, self._loaded(inputs, device), device, **self.params).items()
        }

    def expected(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        return super().expected(
            {name: x.numpy() for name, x in self._loaded(inputs, "numpy").items()}, outputs
        )

    def tolerances(self) -> dict[str, float]:
        if self.op != "embedding" and not self.params.get("round_x"):
            return {}
        return dict.fromkeys(("out", "g", "beta"), TOLERANCES[FLOAT32 if self.op == "embedding" else FLOAT16])


def normal(dtype: np.dtype = FLOAT32, scale: float = 1, **shapes: tuple[int, ...]) -> Maker:
    """Draws normally distributed inputs of these names and shapes."""
    return lambda rng: {
        name: (scale * rng.standard_normal(shape)).astype(dtype) for name, shape in shapes.items()
    }


def _linear(
    name: str,
    rows: int,
    format: str | None,
    dtype: np.dtype = FLOAT32,
    *,
    columns: int = 70,
    depth: int = 512,
    extras: bool = False,
    mixes: bool = False,
    full: bool = False,
    **params: Any,
) -> Case:
    """`extras` are what an MLP fuses with a product, and `mixes` what stands around a mixer."""
    width = columns // 2 if "activation" in params else columns
    shapes: dict[str, Any] = {"x": (rows, depth)} | ({} if format else {"weight": (columns, depth)})
    if extras:
        shapes |= {"bias": (columns,), "residual": (rows, width), "norm_weight": (depth,)}
    if mixes:
        shapes |= {"bias": (columns,), "norm_weight": (depth // 8,), "gate": (rows, depth), "rates": (3,)}
        params |= {"interleave": 2, "sections": (8, 16, columns - 30)}

    def make(rng: np.random.Generator) -> Arrays:
        weight = {"weight": random_blocks(rng, format, columns, depth)} if format else {}
        return normal(dtype, **shapes)(rng) | weight

    return WeightCase("linear", name, make, params, full, {"weight": format} if format else {})


def _embedding(format: str, full: bool) -> Case:
    def make(rng: np.random.Generator) -> Arrays:
        return {
            "weight": random_blocks(rng, format, 50, 256),
            "ids": rng.integers(50, size=(2, 9), dtype=np.int32),
        }

    return WeightCase("embedding", format, make, {"scale": 12.0}, full, {"weight": format})


def _rope(name: str, width: int, pairs: int, **params: Any) -> Case:
    def make(rng: np.random.Generator) -> Arrays:
        inputs = normal(q=(1, 7, 3, width), k=(1, 7, 2, width), q_weight=(width,), k_weight=(width,))(rng)
        inputs["positions"] = np.array([[0, 1, 2, -5, 1000, 262143, 2**24 + 1]], np.int32)
        return inputs | {"frequencies": (1e7 ** -(np.arange(pairs) / pairs)).astype(np.float32)}

    return Case("rope", name, make, params)


@dataclass(frozen=True, eq=False)
class _CachedCase(WeightCase):
    """The experts lie in the host's memory, behind caches of `slots` that other routes have filled."""

    slots: int = 0

    def run(self, inputs: Arrays, device: Device) -> Arrays:
        given, experts = self._loaded(inputs, device), inputs["router_logits"].shape[1]
        shape = CacheShape(self.slots, 2, experts, fetches_early=self.slots >= experts)
        others: dict[str, Any] = {"router_logits": np.roll(inputs["router_logits"], 1, axis=1)}
        for name, format in self.formats.items():
            matrix = DeviceMatrix.empty(device, format, given[name].shape, on_host=True)
            matrix.fill(inputs[name].__getitem__)
            cache = ExpertCache(device, shape, matrix.buffer.nbytes // experts)
            others[name], given[name] = (cache.serving(index, matrix_array(matrix)) for index in range(2))
        for earlier in (given | others, given | {"router_logits": others["router_logits"]}):
            run(self.op, earlier, device, **self.params)
        return {"out": run(self.op, given, device, **self.params)["out"].numpy()}


def experts_case(
    name: str,
    tokens: int,
    apart: bool = False,
    width: int = 256,
    format: str = "q4_k",
    slots: int = 0,
    **params: Any,
) -> Case:
    """`format` is that of the gate and up weights, whose rows are `width` long. `slots` are a cache's."""
    count, inner = 6, 32
    shapes = {"gate_weight": (count * inner * (2 - apart), width), "down_weight": (count * width, inner)}
    shapes |= {"up_weight": (count * inner, width)} if apart else {}
    if params.get("activation") == "squared_relu":
        del shapes["gate_weight"]
    formats = {name: "q8_0" if name == "down_weight" else format for name in shapes}
    rows = dict.fromkeys(("x", "shared", "residual"), (tokens, width))

    def make(rng: np.random.Generator) -> Arrays:
        inputs = normal(FLOAT32, 1, **rows, router_logits=(tokens, count), shared_gate=(tokens, 1))(rng)
        inputs["router_logits"][:, 1] = -100  # an expert that gets no row
        if params.get("scoring") == "sigmoid":
            inputs |= normal(scale=0.3, router_bias=(count,))(rng)
        inputs |= {name: 0.02 * inputs[name] for name in ("shared", "residual")}
        return inputs | {name: random_blocks(rng, formats[name], *shape) for name, shape in shapes.items()}

    if slots:
        return _CachedCase("experts", name, make, {"top_k": 2} | params, formats=formats, slots=slots)
    return WeightCase("experts", name, make, {"top_k": 2} | params, formats=formats)


def _head_linear(name: str, rows: int, format: str | None, columns: int, depth: int, **params: Any) -> Case:
    def make(rng: np.random.Generator) -> Arrays:
        if format is None:
            return normal(x=(rows, 3, depth), weight=(3 * columns, depth))(rng)
        return normal(x=(rows, 3, depth))(rng) | {"weight": random_blocks(rng, format, 3 * columns, depth)}

    return WeightCase("head_linear", name, make, params, formats={"weight": format} if format else {})


def _logits(tokens: int) -> Maker:
    def make(rng: np.random.Generator) -> Arrays:
        settings = [
            (0, 0, 1, 0),
            (1, 0, 1, 0),
            (2, 7, 1, 0),
            (1, 0, 0.7, 0),
            (1.5, 40, 0.9, 0.05),
            (3, 0, 1, 0.5),
        ] * 3
        logits = 2 * rng.standard_normal((len(settings), tokens), np.float32)
        logits[:, ::7] = -np.inf
        return {
            "logits": logits,
            "seen": rng.integers(3, size=logits.shape, dtype=np.int8),
            "settings": np.array([(*row, 0.5, 1.25) for row in settings], np.float32),
            "seeds": rng.integers(-(2**31), 2**31, (len(settings), 3), dtype=np.int32),
        }

    return make


@dataclass(frozen=True, eq=False)
class _ExactCase(Case):
    def tolerances(self) -> dict[str, float]:
        return {"out": 1e-12}


def _penalties(tokens: int) -> Maker:
    def make(rng: np.random.Generator) -> Arrays:
        return {
            "logits": 2 * rng.standard_normal((4, tokens), np.float32),
            "owners": np.array([(2, 0), (-1, 1), (0, -1), (-1, -1)], np.int32),
            "counts": rng.integers(8, size=(3, tokens), dtype=np.int32),
            "biases": rng.standard_normal((2, tokens), np.float32),
            "penalties": rng.uniform(0.5, 2, (4, 3)).astype(np.float32),
            "drafts": np.array([(5, 5, tokens - 1), (1, 2, 3), (0, -1, -1), (-1, -1, -1)], np.int32),
            "banned": rng.integers(-(2**31), 2**31, (4, -(-tokens // 32)), dtype=np.int32),
        }

    return make


class _BanningCase(Case):
    """An error cannot be measured against -inf, so banned tokens count as a large number."""

    def run(self, inputs: Arrays, device: Device) -> Arrays:
        return {"out": np.maximum(super().run(inputs, device)["out"], -100)}

    def expected(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        return {"out": np.maximum(super().expected(inputs, outputs)["out"], -100)}


def _drafts(rng: np.random.Generator) -> Arrays:
    tokens = rng.integers(-1, 9, 200, dtype=np.int32)
    return {"tokens": tokens, "drafts": tokens + (rng.random(200) < 0.2).astype(np.int32)}


def _scored(tokens: int) -> Maker:
    def make(rng: np.random.Generator) -> Arrays:
        logits = 3 * rng.standard_normal((4, tokens), np.float32)
        logits[1] = np.round(logits[1] / 4)  # many are equal
        logits[2, :4] += 20  # the likeliest lie in one block
        logits[3, 1::2] = -np.inf
        return {"logits": logits, "ids": np.array([0, tokens - 1, 2, 4], np.int32)}

    return make


class _ListingCase(Case):
    def tolerances(self) -> dict[str, float]:
        return {"top_ids": 1e-12}


_COMMON = ("f16", "q4_k", "q6_k", "iq3_s")
_MANY: dict[str, Any] = {"columns": 136, "depth": 256}
_GROUPED: dict[str, Any] = {"scoring": "sigmoid", "groups": 3, "top_groups": 2, "top_k": 3, "eps": 0.1}

CASES = [
    Case("rms_norm", "gated", normal(x=(3, 4, 24), weight=(24,), gate=(3, 4, 24)), {"interleave": 2}),
    Case("rms_norm", "huge-sum", normal(scale=1e25, x=(2, 601), residual=(2, 601))),
    Case(
        "rms_norm",
        "other-order",
        normal(weight=(3, 24), x=(2, 3, 24), gate=(2, 3, 24), residual=(2, 3, 24)),
        {"gate_first": True, "residual_last": True},
    ),
    Case("gated_activation", "silu", normal(scale=8, gate=(3, 50), up=(3, 50))),
    _rope("partial", 32, 8, scale=1.1),
    _rope("interleaved-odd", 14, 5, interleaved=True),
    *(_embedding(format, format != "q6_k") for format in FORMATS),
    *(_linear(f"one-{format}", 1, format, depth=768) for format in FORMATS),
    *(
        _linear(f"rounded-{format}", 1, format, round_x=True, full=format not in ("q4_k", "q6_k", "iq2_s"))
        for format in FORMATS
    ),
    _linear("one-mixing", 1, "f16", mixes=True),
    _linear("few-mixing", 2, "q8_0", mixes=True, beta_activation="softplus", round_x=True, depth=2**14),
    _linear("many-mixing", 20, "q6_k", mixes=True, beta_activation="double_sigmoid", round_x=True, full=True),
    _linear("few-fused", 3, "q4_k", extras=True, activation="silu"),
    *(
        _linear(f"eight-{format}", 8, format, depth=768, round_x=True, full=format not in _COMMON)
        for format in FORMATS
    ),
    _linear("two-mixing", 2, "q4_k", mixes=True, round_x=True),
    _linear("seven-mixing", 7, "q5_k", mixes=True, full=True),
    _linear(
        "five-wide",
        5,
        "q4_k",
        columns=25002,
        depth=256,
        extras=True,
        activation="silu",
        round_x=True,
        full=True,
    ),
    _linear("three-ragged", 3, "q5_0", depth=2848, extras=True, activation="silu", round_x=True),
    _linear("five-deep", 5, "f16", depth=1000, extras=True, full=True),
    _linear("few-odd", 2, None, BFLOAT16, columns=9, depth=77, extras=True),
    *(_linear(f"many-{format}", 70, format, full=format != "q4_k", **_MANY) for format in FORMATS),
    *(
        _linear(f"half-{format}", 70, format, FLOAT16, full=format not in _COMMON, **_MANY)
        for format in FORMATS
    ),
    _linear("split-fused", 20, "q4_k", extras=True, activation="silu", round_x=True),
    _linear("many-odd", 33, None, BFLOAT16, columns=37, depth=77, extras=True, full=True),
    _linear("many-plain", 130, None, FLOAT16, columns=20, depth=77, full=True),
    _linear("deep", 40, "q8_0", depth=2**14, full=True),
    _linear("large-tiles", 128, "q4_k", FLOAT16, columns=4090, depth=256),
    _linear("three-tiles", 40, "q4_k", FLOAT16, columns=4090, depth=4096, full=True),
    _linear("wide", 300, "q4_k", FLOAT16, columns=4100, depth=256, full=True),
    experts_case("one", 1, normalize=False, apart=True),
    experts_case("few", 8, round_x=True),
    experts_case("many", 70, round_x=True),
    experts_case("many-exact", 48),
    experts_case("one-cached", 1, slots=3, normalize=False, apart=True),
    experts_case("waves", 8, slots=2, round_x=True),
    experts_case("all-cached", 70, slots=7, round_x=True),
    experts_case("sigmoid", 1, scoring="sigmoid", normalize=False, scale=2.5),
    experts_case("groups-without-gate", 20, **_GROUPED, apart=True, activation="squared_relu"),
    _head_linear("one", 1, "q5_0", columns=72, depth=128, round_x=True),
    _head_linear("few-odd", 3, None, columns=9, depth=21),
    _head_linear("many", 70, "q4_k", columns=32, depth=256, round_x=True),
    _ExactCase("sample", "filters", _logits(1001)),
    _ExactCase("sample", "248320-tokens", _logits(248320), full=True),
    _BanningCase("penalize", "every-input", _penalties(1001)),
    _BanningCase("penalize", "248320-tokens", _penalties(248320), full=True),
    _ExactCase("accept_drafts", "runs", _drafts),
    _ListingCase("logprobs", "top-20", _scored(1001), {"top": 20}),
    _ListingCase("logprobs", "248320-tokens", _scored(248320), {"top": 5}, full=True),
]
