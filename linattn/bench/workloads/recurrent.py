"""The workloads of the recurrent layers."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import linattn
from linattn.accuracy import relative_error
from linattn.bench.workloads.base import PERIOD, Inputs, Workload
from linattn.runtime.device import Device

# The float64 recurrence is slow, so it sees at most this many tokens.
_CHECKED_TOKENS = 8192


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


class _Convolution(NamedTuple):
    """The causal depthwise convolution of a layer."""

    layer: Workload
    channels: int
    width: int

    @property
    def flops(self) -> float:
        return 2.0 * self.layer.batch * self.layer.tokens * self.channels * self.width

    @property
    def nbytes(self) -> int:
        """Of its taps and its state."""
        state = _state_traffic(self.layer, self.channels * (self.width - 1))
        return self.channels * self.width * self.layer.dtype.itemsize + state

    def taps(self) -> np.ndarray:
        rng = np.random.default_rng([self.layer.seed, 2])
        return rng.normal(0, 0.5, (self.channels, self.width)).astype(self.layer.dtype)


def _state_traffic(layer: Workload, floats: int) -> int:
    """Each sequence's state is written, and with a past also read."""
    return 4 * floats * (layer.packed or layer.batch) * (2 if layer.past else 1)


def _last_key_head(k_heads: int, key_width: int, channels: int) -> np.ndarray:
    """Of the channels of q, k and v, those of the last key head and its value heads."""
    keys = k_heads * key_width
    values = (channels - 2 * keys) // k_heads
    return np.r_[keys - key_width : keys, 2 * keys - key_width : 2 * keys, channels - values : channels]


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
    def nbytes(self) -> int:
        token = (self.channels + self.v_heads * (self.head + 1)) * self.dtype.itemsize
        token += 4 * self.v_heads * (self.head if self.row_gates else 1)
        return self.batch * self.tokens * token + _state_traffic(self, self.v_heads * self.head**2)

    def _gates(self, rng: np.random.Generator, tokens: int) -> Inputs:
        """Decays slow enough that an error in the state lasts for several chunks."""
        shape = (self.batch, tokens, self.v_heads)
        of_gates = (*shape, self.head) if self.row_gates else shape
        g = -np.exp(rng.uniform(math.log(1e-4), math.log(0.1), min(math.prod(of_gates), PERIOD)))
        return {
            "g": np.resize(g.astype(np.float32), of_gates),
            "beta": rng.uniform(0, 1, shape).astype(self.dtype),
        }

    def _draw(self, rng: np.random.Generator, tokens: int) -> Inputs:
        heads = {"q": self.k_heads, "k": self.k_heads, "v": self.v_heads}
        drawn = {name: self._normal(rng, self.batch, tokens, n, self.head) for name, n in heads.items()}
        return drawn | self._gates(rng, tokens)

    def _last_heads(self, inputs: Inputs) -> Inputs:
        """The inputs of the last key head and its value heads."""
        group = self.v_heads // self.k_heads
        return {name: value[:, :, -1 if name in ("q", "k") else -group :] for name, value in inputs.items()}

    def _expected(self, inputs: Inputs, out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        exact = self._exact(self._last_heads(inputs), **self.params)
        return out[:, :, -exact.shape[2] :], exact


@dataclass(frozen=True)
class DeltaTraining(DeltaRule):
    """The forward and the backward pass. The keys' gradient is checked, which depends on all the rest."""

    op = "gated_delta_rule_backward"

    @property
    def heads(self) -> str:
        return f"{super().heads} forward and backward"

    @property
    def flops(self) -> float:
        return 3 * super().flops

    @property
    def nbytes(self) -> int:
        return 3 * super().nbytes

    def _draw(self, rng: np.random.Generator, tokens: int) -> Inputs:
        inputs = super()._draw(rng, tokens)
        return inputs | {"d_out": self._normal(rng, *inputs["v"].shape)}

    def run(self, inputs: Mapping[str, Any], device: Device, state: Any) -> Any:
        results = linattn.run("gated_delta_rule", {**inputs, "d_out": None}, device, **self.params)
        results |= linattn.run(self.op, inputs, device, **self.params)
        return results["d_k"]

    def _expected(self, inputs: Inputs, out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return out[:, :, -1:], self._exact(self._last_heads(inputs), "d_k", **self.params)


@dataclass(frozen=True)
class DeltaLayer(DeltaRule):
    op = "linear_attention"

    width: int = 4

    @property
    def params(self) -> dict[str, Any]:
        return {"num_k_heads": self.k_heads, "head_k_dim": self.head}

    @property
    def flops(self) -> float:
        return super().flops + _Convolution(self, self.channels, self.width).flops

    @property
    def nbytes(self) -> int:
        return super().nbytes + _Convolution(self, self.channels, self.width).nbytes

    def _draw(self, rng: np.random.Generator, tokens: int) -> Inputs:
        return {
            "qkv": self._normal(rng, self.batch, tokens, self.channels),
            **self._gates(rng, tokens),
            "conv_weight": _Convolution(self, self.channels, self.width).taps(),
        }

    def last_key_head(self, inputs: Inputs) -> Inputs:
        """The inputs of a layer that has only the last key head and its value heads."""
        group = self.v_heads // self.k_heads
        channels = _last_key_head(self.k_heads, self.head, self.channels)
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
    """The convolution and the state space of a Granite 4.0-H layer. The heads of a group share q and k."""

    op = "linear_attention"

    groups: int = 1
    v_heads: int = 64
    head: int = 64
    state: int = 128
    width: int = 4

    @property
    def heads(self) -> str:
        return f"Hk={self.groups} Hv={self.v_heads} K={self.state} V={self.head} Mamba-2"

    @property
    def channels(self) -> int:
        return 2 * self.groups * self.state + self.v_heads * self.head

    @property
    def params(self) -> dict[str, Any]:
        return {
            "num_k_heads": self.groups,
            "head_k_dim": self.state,
            "delta": False,
            "use_qk_l2norm": False,
            "scale": 1.0,
        }

    @property
    def flops(self) -> float:
        rule = 5.0 * self.batch * self.tokens * self.v_heads * self.state * self.head
        return rule + _Convolution(self, self.channels, self.width).flops

    @property
    def nbytes(self) -> int:
        token = (self.channels + self.v_heads * self.head) * self.dtype.itemsize + 8 * self.v_heads
        state = _state_traffic(self, self.v_heads * self.state * self.head)
        return self.batch * self.tokens * token + state + _Convolution(self, self.channels, self.width).nbytes

    def _draw(self, rng: np.random.Generator, tokens: int) -> Inputs:
        dt = np.exp(rng.uniform(math.log(1e-3), math.log(0.1), (self.batch, tokens, self.v_heads)))
        rates = np.linspace(2, 0.1, self.v_heads)
        return {
            "qkv": self._normal(rng, self.batch, tokens, self.channels),
            "g": (-rates * dt).astype(np.float32),
            "dt": dt.astype(np.float32),
            "skip": rates.astype(np.float32) + 1,
            "conv_weight": _Convolution(self, self.channels, self.width).taps(),
        }

    def _expected(self, inputs: Inputs, out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        channels = _last_key_head(self.groups, self.state, self.channels)
        channels = np.r_[channels[: 2 * self.state], channels[-self.head :]]  # one value head is enough
        last = {name: inputs[name][..., -1:] for name in ("g", "dt", "skip")}
        last |= {"qkv": inputs["qkv"][..., channels], "conv_weight": inputs["conv_weight"][channels]}
        return out[:, :, -1:], self._exact(last, "out", **self.params | {"num_k_heads": 1})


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
        gates = 2.0 * self.batch * self.tokens * self.channels
        return gates + _Convolution(self, self.channels, self.width).flops

    @property
    def nbytes(self) -> int:
        tokens = 4 * self.batch * self.tokens * self.channels * self.dtype.itemsize
        return tokens + _Convolution(self, self.channels, self.width).nbytes

    def _draw(self, rng: np.random.Generator, tokens: int) -> Inputs:
        return {
            "bcx": self._normal(rng, self.batch, tokens, 3 * self.channels),
            "conv_weight": _Convolution(self, self.channels, self.width).taps(),
        }

    def _expected(self, inputs: Inputs, out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return out, self._exact(inputs)
