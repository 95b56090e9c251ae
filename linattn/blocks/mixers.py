"""The blocks that mix tokens. Each keeps one layer of a model's state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from linattn.blocks.basic import Linear, RMSNorm, check_width, concatenate, sigmoid, silu
from linattn.blocks.rotary import Rotary
from linattn.memory.page_format import MAX_WIDTH
from linattn.models.graph import Node, Shape, Value
from linattn.models.weights import Weights
from linattn.operators.delta.stage_ops import MAX_HEAD

_MAX_TAPS = 16
MAX_HEADS = 4096


def recurrent(
    op: str,
    values: dict[str, Value],
    weights: dict[str, Any],
    width: int,
    gated_heads: int = 0,
    **params: Any,
) -> Value:
    """The result of a recurrent op, `width` wide, on these `values` and `weights`.

    gated_heads: the number of heads, if `g` has a decay for each of their channels.
    """
    shapes: dict[str, Shape] = {name: (1, -1, x.width) for name, x in values.items()}
    if gated_heads:
        shapes["g"] = (1, -1, gated_heads, values["g"].width // gated_heads)
    return Value(Node(op, values | weights, params, shapes, has_state=True), width)


class Heads(NamedTuple):
    """Attention's numbers of `query` heads and of `kv` heads, and the `width` of each."""

    query: int
    kv: int
    width: int

    @classmethod
    def read(cls, weights: Weights, default_width: int | None = None) -> Heads:
        """From the config of `weights`. Without `head_dim` or `default_width`, they fill `hidden_size`."""
        config = weights.config
        query = config.count("num_attention_heads")
        kv = config.count("num_key_value_heads", query)
        width = config.count("head_dim", default_width or config.count("hidden_size") // query)
        if query % kv or not 2 <= width <= MAX_WIDTH:
            config.refuse(
                f"it has {query} query heads for {kv} KV heads of {width}; expected a multiple, of at "
                f"most {MAX_WIDTH}"
            )
        return cls(query, kv, width)


@dataclass
class Attention:
    """Causal softmax attention of these `heads`, between the projections `q`, `k`, `v` and `out`.

    rotary: turns the queries and keys.
    q_norm, k_norm: normalise them first, by head or as a whole.
    gate: a projection whose sigmoid multiplies the result.
    window: the most keys that a query sees.
    scale: multiplies the scores; by default it is 1 / sqrt(heads.width).
    """

    heads: Heads
    q: Linear
    k: Linear
    v: Linear
    out: Linear
    rotary: Rotary | None = None
    q_norm: RMSNorm | None = None
    k_norm: RMSNorm | None = None
    gate: Linear | None = None
    window: int | None = None
    scale: float | None = None

    @classmethod
    def read(
        cls, weights: Weights, module: str, heads: Heads, has_bias: bool = False, out: str = "o_proj"
    ) -> Attention:
        """The projections of `module` in `weights`, for these `heads`, with biases if `has_bias`.

        They are `q_proj`, `k_proj`, `v_proj` and `out`. Set the other members afterwards.
        """
        width = weights.config.count("hidden_size")
        queries, keys = heads.query * heads.width, heads.kv * heads.width
        return cls(
            heads,
            q=Linear.read(weights, f"{module}.q_proj", queries, width, has_bias),
            k=Linear.read(weights, f"{module}.k_proj", keys, width, has_bias),
            v=Linear.read(weights, f"{module}.v_proj", keys, width, has_bias),
            out=Linear.read(weights, f"{module}.{out}", width, queries, has_bias),
        )

    def _attend(self, q: Value, k: Value, v: Value) -> Value:
        query, kv, width = self.heads
        check_width("Attention's q", q, query * width)
        check_width("Attention's k", k, kv * width)
        shapes = {"q": (1, -1, query, width), "k": (1, -1, kv, width), "v": (1, -1, kv, v.width // kv)}
        params = {"causal": True, "window": self.window, "scale": self.scale}
        node = Node("attention", {"q": q, "k": k, "v": v}, params, shapes, has_state=True)
        return Value(node, query * v.width // kv)

    def __call__(self, x: Value) -> Value:
        q, k, v = self.q(x), self.k(x), self.v(x)
        if self.q_norm:
            q = self.q_norm(q)
        if self.k_norm:
            k = self.k_norm(k)
        if self.rotary:
            q, k = self.rotary(q, k)
        y = self._attend(q, k, v)
        if self.gate:
            y = y * sigmoid(self.gate(x))
        return self.out(y)


class Convolution(NamedTuple):
    """A causal depthwise convolution: a NumPy `weight` [channels, taps], oldest first, and a `bias`."""

    weight: np.ndarray
    bias: np.ndarray | None = None

    @classmethod
    def read(
        cls, weights: Weights, module: str, channels: int, taps: int, has_bias: bool = False
    ) -> Convolution:
        """The convolution `module` of `weights`: `taps` on each of `channels`, and a bias if `has_bias`."""
        if taps > _MAX_TAPS:
            weights.config.refuse(f"its convolution has {taps} taps; expected at most {_MAX_TAPS}")
        return cls(
            weights.values(f"{module}.weight", channels, taps), weights.bias(module, channels, has_bias)
        )

    def select(self, indices: np.ndarray) -> Convolution:
        """The convolution of the channels `indices`, in that order."""
        return Convolution(self.weight[indices], None if self.bias is None else self.bias[indices])


def convolution_inputs(convolution: Convolution) -> dict[str, np.ndarray | None]:
    return {"conv_weight": convolution.weight, "conv_bias": convolution.bias}


@dataclass
class DecayGates:
    """Each head's log decay g = rates * softplus(a(x)), and its write strength beta = strength(b(x)).

    rates: a NumPy vector, which is -exp(A_log).
    strength: "sigmoid", "double_sigmoid" for 2 * sigmoid, or "softplus".
    """

    a: Linear
    b: Linear
    rates: np.ndarray
    strength: str = "sigmoid"

    def __call__(self, x: Value) -> tuple[Value, Value]:
        node = Linear.stack(self.a, self.b)(x).node
        node.inputs["rates"] = self.rates
        node.params["beta_activation"] = self.strength
        return Value(node, self.rates.size, "g"), Value(node, self.rates.size, "beta")


@dataclass
class GatedDeltaNet:
    """The gated delta rule on `key_heads` of `key_width`, after a `convolution`, SiLU and an L2 norm.

    qkv: projects to the queries, the keys and the values, side by side.
    gates: give g and beta.
    norm, z: the result is normalised by head, and multiplied by the SiLU of this projection.
    out: the last projection.
    """

    qkv: Linear
    z: Linear
    gates: DecayGates
    convolution: Convolution
    norm: RMSNorm
    out: Linear
    key_heads: int
    key_width: int

    @staticmethod
    def check_heads(weights: Weights, key_heads: int, key_width: int, heads: int, width: int) -> None:
        """Refuses `weights` unless `key_heads` of `key_width` can serve value `heads` of this `width`."""
        if (
            heads % key_heads
            or heads > MAX_HEADS
            or not 0 < min(key_width, width) <= max(key_width, width) <= MAX_HEAD
        ):
            weights.config.refuse(
                f"it has {heads} value heads of {width} for {key_heads} key heads of {key_width}; expected a "
                f"multiple, up to {MAX_HEADS}, of at most {MAX_HEAD} channels"
            )

    def __call__(self, x: Value) -> Value:
        qkv, z = self.qkv(x), self.z(x)
        g, beta = self.gates(x)
        y = recurrent(
            "linear_attention",
            {"qkv": qkv, "g": g, "beta": beta},
            convolution_inputs(self.convolution),
            width=qkv.width - 2 * self.key_heads * self.key_width,
            num_k_heads=self.key_heads,
            head_k_dim=self.key_width,
        )
        return self.out(self.norm(y) * silu(z))


@dataclass
class KimiDeltaAttention:
    """KDA: the gated delta rule with a decay for each channel of a key, on square `heads`.

    q, k, v: their results go through the `convolution` side by side, and then through SiLU.
    decay_in, decay_out, rates: the log decay is rates * softplus(decay_out(decay_in(x))). `rates` is a NumPy
        vector with one for each head.
    strength: a projection whose sigmoid is beta.
    norm, gate_in, gate_out: the result is normalised by head, and multiplied by
        sigmoid(gate_out(gate_in(x))).
    out: the last projection.
    """

    heads: int
    q: Linear
    k: Linear
    v: Linear
    convolution: Convolution
    decay_in: Linear
    decay_out: Linear
    rates: np.ndarray
    strength: Linear
    gate_in: Linear
    gate_out: Linear
    norm: RMSNorm
    out: Linear

    def _qkv(self, x: Value) -> Value:
        """Matrices of different formats stay apart, since as one they would be float32."""
        if not self.q.rows.joins(self.k.rows):
            return concatenate(concatenate(self.q(x), self.k(x)), self.v(x))
        if not self.q.rows.joins(self.v.rows):
            return concatenate(Linear.stack(self.q, self.k)(x), self.v(x))
        return Linear.stack(self.q, self.k, self.v)(x)

    def __call__(self, x: Value) -> Value:
        width = self.k.outputs // self.heads
        qkv = self._qkv(x)
        beta = sigmoid(self.strength(x))
        gate = self.gate_out(self.gate_in(x))
        # The product gives g in its own launch, and in float32. Its second output has no use here.
        g, _ = DecayGates(self.decay_out, self.decay_out, self.rates.repeat(width))(self.decay_in(x))
        y = recurrent(
            "linear_attention",
            {"qkv": qkv, "g": g, "beta": beta},
            convolution_inputs(self.convolution),
            width=self.v.outputs,
            gated_heads=self.heads,
            num_k_heads=self.heads,
            head_k_dim=width,
        )
        return self.out(self.norm(y) * sigmoid(gate))


@dataclass
class ShortConvolution:
    """out(c * convolution(b * x)), where `bcx` projects to b, c and x side by side."""

    bcx: Linear
    convolution: Convolution
    out: Linear

    def __call__(self, x: Value) -> Value:
        bcx = self.bcx(x)
        return self.out(
            recurrent("short_conv", {"bcx": bcx}, convolution_inputs(self.convolution), bcx.width // 3)
        )
