"""Cases of softmax attention, its cache and its stages."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from linattn.check.case import Arrays, Case, EngineCase, LateNanCase, Maker, StatefulCase
from linattn.check.drafted import DraftedCase
from linattn.dtypes import BFLOAT16, FLOAT16, FLOAT32
from linattn.operators.attention import reference
from linattn.runtime.device import Device

# What each format of the cache may lose of normally distributed values.
_FORMAT_TOLERANCES = {"float16": 1e-3, "int8": 1e-2, "fp8": 4e-2}


@dataclass(frozen=True, eq=False)
class _RoundingCase(StatefulCase):
    """The cache is held to its format's tolerance, and the output to what the cache then holds.

    The keys' error is measured against what is left of them without their channels' means.
    """

    def run(self, inputs: Arrays, device: Device) -> Arrays:
        out, cache = self._advance(inputs, device)
        held = cache.arrays()
        return {"out": out, "k": held["k"] - self._means(inputs), "v": held["v"]}

    @staticmethod
    def _means(inputs: Arrays) -> np.ndarray:
        return inputs["k"].astype(np.float64).mean(axis=1, keepdims=True)

    def expected(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        held = {"k": outputs["k"] + self._means(inputs), "v": outputs["v"]}
        given = {"k": inputs["k"] - self._means(inputs), "v": inputs["v"]}
        return super().expected(inputs | held, outputs) | given

    def tolerances(self) -> dict[str, float]:
        return {name: _FORMAT_TOLERANCES[self.settings[f"{name}_format"]] for name in "kv"}


def _qkv(
    queries: int,
    keys: int = 0,
    dtype: np.dtype = FLOAT32,
    *,
    batch: int = 1,
    heads: tuple[int, int] = (4, 2),
    widths: tuple[int, int] = (32, 32),
    **more: Any,
) -> Maker:
    """`more` gives other inputs, each as an array or as a function of the generator."""
    keys = keys or queries
    shapes = {
        "q": (batch, queries, heads[0], widths[0]),
        "k": (batch, keys, heads[1], widths[0]),
        "v": (batch, keys, heads[1], widths[1]),
    }

    def make(rng: np.random.Generator) -> Arrays:
        drawn = {name: rng.standard_normal(shape, np.float32).astype(dtype) for name, shape in shapes.items()}
        return drawn | {name: value(rng) if callable(value) else value for name, value in more.items()}

    return make


def _padded(rng: np.random.Generator) -> Arrays:
    """A batch whose second sequence starts with padding, where the keys and values are NaN."""
    inputs = _qkv(70, batch=2, sinks=np.array([-200, 0, 1, 3], np.float32))(rng)
    inputs["mask"] = np.arange(70) >= np.array([0, 66]).reshape(2, 1, 1, 1)
    inputs["k"][1, :66] = inputs["v"][1, :66] = np.nan
    return inputs


def _whole_queries(dtype: np.dtype) -> Maker:
    """Queries that int8 holds exactly, so that integer scores lose nothing; and keys with a bias."""

    def make(rng: np.random.Generator) -> Arrays:
        inputs = _qkv(70, dtype=dtype)(rng)
        inputs["k"][..., 3::8] += np.array([12, -30, 20, 9], dtype)
        q = inputs["q"].astype(np.float32)
        codes = np.rint(127 * q / np.abs(q).max(axis=-1, keepdims=True))
        return inputs | {"q": (codes / 64).astype(dtype)}

    return make


def _update(rng: np.random.Generator) -> Arrays:
    new, past = _qkv(9, batch=2)(rng), _qkv(60, batch=2)(rng)
    return {"k": new["k"], "v": new["v"], "past_k": past["k"], "past_v": past["v"]}


def _second_block(rng: np.random.Generator) -> Arrays:
    first, second = _qkv(5, 20)(rng), _qkv(5, 70)(rng)
    running = reference.kblock_softmax(second["q"], first["k"], first["v"])
    return second | {name: value.astype(np.float32) for name, value in running.items()}


def _bias(*shape: int) -> Any:
    return lambda rng: np.where(rng.random(shape) < 0.2, -np.inf, rng.normal(size=shape)).astype(np.float32)


_CAUSAL = {"causal": True}
_TYPES = {"f32": FLOAT32, "f16": FLOAT16, "bf16": BFLOAT16}
_WIDE: dict[str, Any] = {"heads": (8, 2), "widths": (128, 128)}
_INT8 = {"k_format": "int8", "v_format": "int8"}
_INT8_SCORES: dict[str, Any] = {
    "params": _CAUSAL | {"q_format": "int8"},
    "settings": {"k_format": "int8", "v_format": "fp8"},
}


def _generation(name: str, make: Maker, prompt: int, **more: Any) -> Case:
    """A prompt and then two single tokens, through a cache."""
    kind = _RoundingCase if "settings" in more else StatefulCase
    return kind("attention", name, make, more.pop("params", _CAUSAL), steps=(prompt, 1, 1), **more)


CASES = [
    Case("kv_cache_update", "append", _update),
    Case("kblock_softmax", "second-block", _second_block),
    Case("attention", "staged", _qkv(9, 270), _CAUSAL | {"mode": "staged"}),
    *(_generation(f"generate-{name}", _qkv(72, dtype=_TYPES[name]), 70) for name in ("f32", "f16")),
    _generation("generate-bf16", _qkv(72, dtype=BFLOAT16, widths=(64, 64)), 70),  # wide enough for warpgroups
    Case("attention", "long-decode", _qkv(1, 600), _CAUSAL),
    LateNanCase("attention", "late-nan-f32", _qkv(70), _CAUSAL),
    LateNanCase("attention", "late-nan-f16", _qkv(70, dtype=FLOAT16, widths=(64, 64)), _CAUSAL),
    Case("attention", "padded-sinks", _padded, _CAUSAL),
    Case(
        "attention", "packed-window", _qkv(72, cu_seqlens=np.array([0, 1, 1, 72], np.int32)), {"window": 20}
    ),
    _generation("int8-scores", _whole_queries(FLOAT32), 68, **_INT8_SCORES),
    StatefulCase("attention", "rewind", _qkv(67), _CAUSAL, steps=(66, -4, 5)),
    DraftedCase("attention", "drafts", _qkv(68), _CAUSAL, prompt=58, rounds=((1, 6), (0, 0), (1, 3), (2, 1))),
    EngineCase(
        "attention", "engine", _qkv(132, batch=2), {"window": 20}, steps=(130, 1, 1), settings={"window": 20}
    ),
    *(
        _generation(f"wide-{name}", _qkv(332, dtype=dtype, **_WIDE), 330, full=True)
        for name, dtype in _TYPES.items()
    ),
    _generation("half-int8-scores", _whole_queries(FLOAT16), 68, **_INT8_SCORES, full=True),
    _generation("wide-int8", _qkv(332, dtype=FLOAT16, **_WIDE), 330, settings=_INT8, full=True),
    _generation(
        "half-cache", _qkv(132), 130, settings={"k_format": "float16", "v_format": "float16"}, full=True
    ),
    _generation(
        "odd-widths", _qkv(131, dtype=FLOAT16, batch=3, heads=(3, 1), widths=(21, 35)), 129, full=True
    ),
    _generation("latent", _qkv(67, heads=(4, 1), widths=(576, 512)), 65, full=True),
    _generation("widest", _qkv(67, heads=(2, 2), widths=(768, 256)), 65, full=True),
    LateNanCase("attention", "wide-late-nan", _qkv(330, dtype=BFLOAT16, **_WIDE), _CAUSAL, full=True),
    Case("attention", "bias-softcap", _qkv(33, 200, FLOAT16, mask=_bias(4, 33, 200)), {"softcap": 5.0}, True),
    Case("attention", "70000-keys", _qkv(2, 70000, heads=(2, 1)), _CAUSAL, full=True),
    Case("attention", "2049-tokens", _qkv(2049, dtype=FLOAT16), _CAUSAL, full=True),
]
