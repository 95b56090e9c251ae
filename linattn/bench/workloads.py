"""A benchmark workload for each layer: its inputs, its cost and the check of its result."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

import linattn
from linattn import dtypes
from linattn.accuracy import relative_error
from linattn.operators.base import OPS
from linattn.operators.linear.formats import FORMATS, random_blocks

Inputs = dict[str, np.ndarray]

# Random values repeat with this prime period, so large inputs are cheap and no two rows are equal.
_PERIOD = 1_048_583
# The float64 references are slow, so they see at most this many tokens, and this many queries.
_CHECKED_TOKENS = 8192
_CHECKED_QUERIES = 192
# Rows of weights repeat with this prime period, so that every column of a product can be checked.
_CHECKED_COLUMNS = 251


def reference(op: str, inputs: Inputs, **params: Any) -> dict[str, np.ndarray]:
    """An op's outputs in float64."""
    defaults = {name: param.default for name, param in OPS[op].params.items() if name != "mode"}
    exact = {name: value.astype(np.float64) for name, value in inputs.items()}
    return OPS[op].reference(**exact, **(defaults | params))


@functools.lru_cache(maxsize=8)
def _memo(workload: Workload) -> dict[str, np.ndarray]:
    """Keeps a workload's reference, which the tuner needs for every candidate."""
    return {}


@dataclass(frozen=True)
class Workload(ABC):
    """One call. With `past`, it continues a state that has consumed that many tokens."""

    op: ClassVar[str]

    dtype: np.dtype = dtypes.FLOAT32
    tokens: int = 1
    batch: int = 1
    past: int = 0
    packed: int = 0  # sequences of mixed lengths that share the tokens
    seed: int = 0
    steps: int = 1  # the fewest calls that a sample of the time from Python is the mean of

    @property
    @abstractmethod
    def heads(self) -> str:
        """The sizes other than B and T, in words."""

    @property
    @abstractmethod
    def flops(self) -> float:
        """The floating-point operations of the plain formula, whatever the kernels do."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The least traffic: each input read once and each output written once."""

    @abstractmethod
    def new_state(self) -> Any: ...

    @abstractmethod
    def _draw(self, rng: np.random.Generator, tokens: int) -> Inputs: ...

    @abstractmethod
    def error(self, inputs: Inputs, out: np.ndarray, state: Any) -> float:
        """The error of the first call's result against the float64 reference, on a part of it."""

    @property
    def params(self) -> dict[str, Any]:
        return {}

    @property
    def formats(self) -> dict[str, str]:
        """Those of the inputs that are a file's bytes."""
        return {}

    @property
    def reference_is_fixed(self) -> bool:
        """Whether the reference follows from the fields alone, whatever the device did."""
        return True

    @property
    def tolerance(self) -> float:
        return dtypes.TOLERANCES[self.dtype]

    def __str__(self) -> str:
        packed = f" in {self.packed} sequences" if self.packed else ""
        return f"{self.dtype} B={self.batch} T={self.tokens}{packed} {self.heads}"

    def inputs(self) -> Inputs:
        """The call's inputs, the same in every process."""
        inputs = self._draw(np.random.default_rng([self.seed, 0]), self.tokens)
        return inputs | {"cu_seqlens": self.offsets()} if self.packed else inputs

    def past_inputs(self) -> Inputs:
        """The inputs of the call that fills the state."""
        return self._draw(np.random.default_rng([self.seed, 1]), self.past)

    def offsets(self) -> np.ndarray:
        if not self.packed:
            return np.array([0, self.tokens], np.int32)
        cuts = np.random.default_rng(0).choice(np.arange(1, self.tokens), self.packed - 1, replace=False)
        return np.array([0, *sorted(cuts), self.tokens], np.int32)

    def _longest(self) -> slice:
        """The tokens of the longest sequence."""
        offsets = self.offsets()
        at = int(np.diff(offsets).argmax())
        return slice(int(offsets[at]), int(offsets[at + 1]))

    def _exact(self, inputs: Inputs, **params: Any) -> np.ndarray:
        """The reference's `out` for the part of this workload that is checked."""
        memo = _memo(self) if self.reference_is_fixed else {}
        if not memo:
            memo["out"] = reference(self.op, inputs, **params)["out"]
        return memo["out"]

    def _normal(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        values = rng.standard_normal(min(math.prod(shape), _PERIOD), np.float32)
        return np.resize(values.astype(self.dtype), shape)

    def _taps(self, channels: int, width: int) -> np.ndarray:
        return np.random.default_rng([self.seed, 2]).normal(0, 0.5, (channels, width)).astype(self.dtype)


@dataclass(frozen=True)
class Recurrent(Workload):
    history: int = 0

    def new_state(self) -> Any:
        return linattn.RecurrentState(self.history)

    @abstractmethod
    def _expected(self, inputs: Inputs, out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A part of `out` and its reference, which covers the past tokens too."""

    def error(self, inputs: Inputs, out: np.ndarray, state: Any) -> float:
        span = self._longest()
        span = slice(span.start, min(span.stop, span.start + _CHECKED_TOKENS))
        last = {name: value[-1:, span] for name, value in inputs.items() if value.ndim > 2}
        if self.past:
            past = self.past_inputs()
            last = {name: np.concatenate([past[name][-1:], value], 1) for name, value in last.items()}
        weights = {name: value for name, value in inputs.items() if value.ndim <= 2 and name != "cu_seqlens"}
        part, expected = self._expected(last | weights, out[-1:, span])
        return relative_error(part, expected[:, self.past :])


@dataclass(frozen=True)
class DeltaRule(Recurrent):
    op = "gated_delta_rule"

    k_heads: int = 16
    v_heads: int = 32
    head: int = 128
    row_gates: bool = False  # a gate for each row of S, as in KDA

    @property
    def heads(self) -> str:
        return f"Hk={self.k_heads} Hv={self.v_heads} K=V={self.head}" + " gates by row" * self.row_gates

    @property
    def channels(self) -> int:
        return (2 * self.k_heads + self.v_heads) * self.head

    @property
    def params(self) -> dict[str, Any]:
        return {"use_qk_l2norm": True}

    @property
    def flops(self) -> float:
        return 7.0 * self.batch * self.tokens * self.v_heads * self.head**2

    @property
    def state_bytes(self) -> int:
        return 4 * (self.packed or self.batch) * self.v_heads * self.head**2

    @property
    def nbytes(self) -> int:
        token = (self.channels + self.v_heads * (self.head + 1)) * self.dtype.itemsize
        token += 4 * self.v_heads * (self.head if self.row_gates else 1)
        return self.batch * self.tokens * token + self.state_bytes * (2 if self.past else 1)

    def _gates(self, rng: np.random.Generator, tokens: int) -> Inputs:
        """Decays slow enough that an error in the state lasts for several chunks."""
        shape = (self.batch, tokens, self.v_heads)
        of_gates = (*shape, self.head) if self.row_gates else shape
        g = -np.exp(rng.uniform(math.log(1e-4), math.log(0.1), min(math.prod(of_gates), _PERIOD)))
        return {
            "g": np.resize(g.astype(np.float32), of_gates),
            "beta": rng.uniform(0, 1, shape).astype(self.dtype),
        }

    def _draw(self, rng: np.random.Generator, tokens: int) -> Inputs:
        heads = {"q": self.k_heads, "k": self.k_heads, "v": self.v_heads}
        drawn = {name: self._normal(rng, self.batch, tokens, n, self.head) for name, n in heads.items()}
        return drawn | self._gates(rng, tokens)

    def _expected(self, inputs: Inputs, out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        group = self.v_heads // self.k_heads
        last = {name: value[:, :, -1 if name in ("q", "k") else -group :] for name, value in inputs.items()}
        return out[:, :, -group:], self._exact(last, **self.params)


@dataclass(frozen=True)
class DeltaLayer(DeltaRule):
    op = "linear_attention"

    width: int = 4

    @property
    def params(self) -> dict[str, Any]:
        return {"num_k_heads": self.k_heads, "head_k_dim": self.head}

    @property
    def flops(self) -> float:
        return super().flops + 2.0 * self.batch * self.tokens * self.channels * self.width

    @property
    def state_bytes(self) -> int:
        return super().state_bytes + 4 * (self.packed or self.batch) * self.channels * (self.width - 1)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.channels * self.width * self.dtype.itemsize

    def _draw(self, rng: np.random.Generator, tokens: int) -> Inputs:
        return {
            "qkv": self._normal(rng, self.batch, tokens, self.channels),
            **self._gates(rng, tokens),
            "conv_weight": self._taps(self.channels, self.width),
        }

    def last_key_head(self, inputs: Inputs) -> Inputs:
        """The inputs of a layer that has only the last key head and its value heads."""
        group, keys = self.v_heads // self.k_heads, self.k_heads * self.head
        spans = ((keys, self.head), (2 * keys, self.head), (self.channels, group * self.head))
        channels = np.concatenate([np.arange(end - size, end) for end, size in spans])
        return {
            "qkv": inputs["qkv"][:, :, channels],
            "g": inputs["g"][:, :, -group:],
            "beta": inputs["beta"][:, :, -group:],
            "conv_weight": inputs["conv_weight"][channels],
        }

    def _expected(self, inputs: Inputs, out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        exact = self._exact(self.last_key_head(inputs), num_k_heads=1, head_k_dim=self.head)
        return out[:, :, -exact.shape[2] :], exact


@dataclass(frozen=True)
class Mamba2(Recurrent):
    """The convolution and the state space of a Granite 4.0-H layer. All heads share one q and k."""

    op = "linear_attention"

    v_heads: int = 64
    head: int = 64
    state: int = 128
    width: int = 4

    @property
    def heads(self) -> str:
        return f"Hk=1 Hv={self.v_heads} K={self.state} V={self.head} Mamba-2"

    @property
    def channels(self) -> int:
        return 2 * self.state + self.v_heads * self.head

    @property
    def params(self) -> dict[str, Any]:
        return {
            "num_k_heads": 1,
            "head_k_dim": self.state,
            "delta": False,
            "use_qk_l2norm": False,
            "scale": 1.0,
        }

    @property
    def flops(self) -> float:
        token = 5.0 * self.v_heads * self.state * self.head + 2.0 * self.channels * self.width
        return self.batch * self.tokens * token

    @property
    def nbytes(self) -> int:
        token = (self.channels + self.v_heads * self.head) * self.dtype.itemsize + 8 * self.v_heads
        state = 4 * (self.v_heads * self.state * self.head + self.channels * (self.width - 1))
        return self.batch * (self.tokens * token + state * (2 if self.past else 1))

    def _draw(self, rng: np.random.Generator, tokens: int) -> Inputs:
        dt = np.exp(rng.uniform(math.log(1e-3), math.log(0.1), (self.batch, tokens, self.v_heads)))
        rates = np.linspace(2, 0.1, self.v_heads)
        return {
            "qkv": self._normal(rng, self.batch, tokens, self.channels),
            "g": (-rates * dt).astype(np.float32),
            "dt": dt.astype(np.float32),
            "skip": rates.astype(np.float32) + 1,
            "conv_weight": self._taps(self.channels, self.width),
        }

    def _expected(self, inputs: Inputs, out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        channels = np.r_[: 2 * self.state, self.channels - self.head : self.channels]
        last = {name: inputs[name][..., -1:] for name in ("g", "dt", "skip")}
        last |= {"qkv": inputs["qkv"][..., channels], "conv_weight": inputs["conv_weight"][channels]}
        return out[:, :, -1:], self._exact(last, **self.params)


@dataclass(frozen=True)
class ShortConv(Recurrent):
    op = "short_conv"

    channels: int = 2048
    width: int = 3

    @property
    def heads(self) -> str:
        return f"H={self.channels} W={self.width}"

    @property
    def flops(self) -> float:
        return (2.0 * self.width + 2) * self.batch * self.tokens * self.channels

    @property
    def nbytes(self) -> int:
        state = 4 * self.batch * (self.width - 1) * (2 if self.past else 1)
        return self.channels * ((4 * self.batch * self.tokens + self.width) * self.dtype.itemsize + state)

    def _draw(self, rng: np.random.Generator, tokens: int) -> Inputs:
        return {
            "bcx": self._normal(rng, self.batch, tokens, 3 * self.channels),
            "conv_weight": self._taps(self.channels, self.width),
        }

    def _expected(self, inputs: Inputs, out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return out, self._exact(inputs)


@dataclass(frozen=True)
class Attention(Workload):
    op = "attention"

    q_heads: int = 32
    kv_heads: int = 8
    head: int = 128
    cache_format: str | None = None
    q_format: str | None = None
    earlier: int = 0  # keys that come with the call, before those of its queries

    @property
    def heads(self) -> str:
        cache = f" {self.cache_format} cache" if self.cache_format else ""
        cache += " and queries" * bool(self.q_format) + " no cache" * bool(self.earlier)
        keys = f"N={self._before + self.tokens} " if self._before else ""
        return f"{keys}Hq={self.q_heads} Hkv={self.kv_heads} D={self.head}{cache}"

    @property
    def _before(self) -> int:
        return self.past + self.earlier

    @property
    def params(self) -> dict[str, Any]:
        return {"causal": True} | ({"q_format": self.q_format} if self.q_format else {})

    @property
    def reference_is_fixed(self) -> bool:
        return not self.cache_format

    @property
    def flops(self) -> float:
        pairs = sum(n * self._before + n * (n + 1) / 2 for n in np.diff(self.offsets()).tolist())
        return 4.0 * self.batch * self.q_heads * self.head * pairs

    @property
    def nbytes(self) -> int:
        cached = {None: self.dtype.itemsize, "float16": 2}.get(self.cache_format, 1)
        new = self.tokens * (self.q_heads + self.kv_heads) * self.dtype.itemsize
        return 2 * self.batch * self.head * (new + self._before * self.kv_heads * cached)

    def new_state(self) -> Any:
        return linattn.KVCache(self.cache_format, self.cache_format)

    def _draw(self, rng: np.random.Generator, tokens: int) -> Inputs:
        shape = (self.batch, self.earlier + tokens, self.kv_heads, self.head)
        k, v = self._normal(rng, *shape), self._normal(rng, *shape)
        queries = min(tokens, self.tokens)  # filling a cache takes no more queries than the call has
        return {"q": self._normal(rng, self.batch, queries, self.q_heads, self.head), "k": k, "v": v}

    def error(self, inputs: Inputs, out: np.ndarray, state: Any) -> float:
        span, group = self._longest(), self.q_heads // self.kv_heads
        if self.cache_format:  # what is lost in storing is the format's error, not the kernel's
            held = state.arrays()
            last = {name: held[name][-1:, :, -1:] for name in "kv"}
        else:
            sources = [(self.past_inputs(), slice(None))] * bool(self.past) + [
                (inputs, slice(span.start, span.stop + self.earlier))
            ]
            last = {name: np.concatenate([x[name][-1:, at, -1:] for x, at in sources], 1) for name in "kv"}
        queries = slice(max(span.start, span.stop - _CHECKED_QUERIES), span.stop)
        q = inputs["q"][-1:, queries, -group:].astype(np.float32)
        if self.q_format:
            step = np.abs(q).max(axis=-1, keepdims=True) / 127
            q = np.rint(q / step) * step
        expected = self._exact(last | {"q": q}, **self.params)
        return relative_error(out[-1:, queries, -group:], expected)


@dataclass(frozen=True)
class Linear(Workload):
    op = "linear"

    columns: int = 4096
    depth: int = 4096
    format: str = "f16"

    @property
    def heads(self) -> str:
        return f"N={self.columns} K={self.depth} {self.format}"

    @property
    def formats(self) -> dict[str, str]:
        return {"weight": self.format}

    @property
    def flops(self) -> float:
        return 2.0 * self.tokens * self.columns * self.depth

    @property
    def nbytes(self) -> int:
        block, nbytes, *_ = FORMATS[self.format]
        rows = self.tokens * (self.depth + self.columns) * self.dtype.itemsize
        return rows + self.columns * self.depth // block * nbytes

    def new_state(self) -> Any:
        return None

    def _draw(self, rng: np.random.Generator, tokens: int) -> Inputs:
        rows = random_blocks(rng, self.format, min(self.columns, _CHECKED_COLUMNS), self.depth)
        weight = np.resize(rows, (self.columns, rows.shape[1]))
        return {"x": self._normal(rng, tokens, self.depth), "weight": weight}

    def error(self, inputs: Inputs, out: np.ndarray, state: Any) -> float:
        weight = linattn.asarray(inputs["weight"][:_CHECKED_COLUMNS], "numpy", format=self.format).numpy()
        expected = self._exact({"x": inputs["x"][-_CHECKED_QUERIES:], "weight": weight})
        return relative_error(out[-_CHECKED_QUERIES:], expected[:, np.arange(self.columns) % len(weight)])
