"""The blocks that mix tokens, and so have a state. Each adds its result to the residual stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from linattn.api.arrays import Array
from linattn.api.kv_cache import KVCache
from linattn.api.recurrent_state import RecurrentState
from linattn.memory.page_format import MAX_WIDTH
from linattn.models.blocks import Dense, Feed, Norm, Output, Projections
from linattn.models.files.checkpoint import Settings
from linattn.models.forward import Forward
from linattn.models.rotary import Rotary
from linattn.models.weights import Weights


class Heads(NamedTuple):
    query: int
    kv: int
    width: int

    @classmethod
    def read(cls, config: Settings, default_width: int | None = None) -> Heads:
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
    """Softmax attention on queries and keys that may be normalised and rotated.

    `qk_norms` are as wide as a head, or as all of them together. A fourth projection gates the result.
    """

    norm: Norm | None
    projections: Projections
    output: Output
    heads: Heads
    rotary: Rotary | None
    qk_norms: Sequence[Norm] = ()
    window: int | None = None
    scale: float | None = None

    @staticmethod
    def read_qkv(
        weights: Weights, module: str, heads: Heads, has_bias: bool, is_gated: bool = False
    ) -> list[Dense]:
        width, counts = (
            weights.config.count("hidden_size"),
            (heads.query * (1 + is_gated), heads.kv, heads.kv),
        )
        q, k, v = (
            Dense.read(weights, f"{module}.{name}_proj", count * heads.width, width, has_bias)
            for name, count in zip("qkv", counts, strict=True)
        )
        if not is_gated:
            return [q, k, v]
        rows = np.arange(q.rows.size).reshape(heads.query, 2, heads.width)  # each head's query, then its gate
        return [q.chosen(rows[:, 0]), k, v, q.chosen(rows[:, 1])]

    def new_state(self, history: int, options: dict[str, Any]) -> KVCache:
        return KVCache(**options, window=self.window, history=history if self.window else 0)

    def _by_head(self, x: Array) -> Array:
        return x.reshape(1, x.shape[0], -1, self.heads.width)

    def _prepared(self, f: Forward, q: Array, k: Array) -> dict[str, Array]:
        """The queries and keys as attention takes them."""
        rotary, inputs, params = self.rotary, {"q": q, "k": k}, dict[str, Any]()
        for name, norm in zip("qk", self.qk_norms, strict=False):
            if rotary and norm.weight.shape[0] == self.heads.width:
                inputs[f"{name}_weight"], params["eps"] = norm.weight, norm.eps
            else:
                rows = inputs[name].reshape(q.shape[0], -1, norm.weight.shape[0])
                inputs[name] = norm(f, rows, dtype="float32" if rotary else f.precision.mixer)
        inputs |= {name: self._by_head(inputs[name]) for name in "qk"}
        if not rotary:
            return inputs
        inputs |= {"positions": f.positions, "frequencies": rotary.frequencies}
        params |= {"interleaved": rotary.interleaved, "scale": rotary.scale}
        return f.run("rope", inputs, dtype=f.precision.mixer, **params)

    def __call__(self, f: Forward, x: Array) -> Array:
        typed = {} if self.rotary or self.qk_norms else {"dtype": f.precision.mixer}
        q, k, v, *gate = self.projections(f, Feed(x, self.norm), **typed)
        inputs = self._prepared(f, q, k) | {"v": self._by_head(v)}
        out = f("attention", inputs, has_state=True, causal=True, window=self.window, scale=self.scale)
        return self.output(f, Feed(out), x, *gate, gate_activation="sigmoid")


@dataclass
class GatedDeltaNet:
    """`projections` gives q, k and v together, the output gate z, g and beta."""

    norm: Norm
    projections: Projections
    output: Output
    conv_weight: Array
    out_norm: Norm
    key_heads: int
    value_heads: int
    key_width: int
    interleave: int = 1  # of the value heads, as `output` takes them

    def new_state(self, history: int, options: dict[str, Any]) -> RecurrentState:
        return RecurrentState(history)

    def __call__(self, f: Forward, x: Array) -> Array:
        qkv, z, g, beta = self.projections(f, Feed(x, self.norm))
        inputs = {name: y.reshape(1, *y.shape) for name, y in {"qkv": qkv, "g": g, "beta": beta}.items()}
        sizes: dict[str, Any] = {"num_k_heads": self.key_heads, "head_k_dim": self.key_width}
        out = f("linear_attention", inputs | {"conv_weight": self.conv_weight}, has_state=True, **sizes)
        return self.output(f, Feed(out, self.out_norm), x, z, interleave=self.interleave)


@dataclass
class Mamba2:
    """S = exp(A dt) S + B (x) dt x;  y = S^T C + D x

    That is linear attention with C, B and x as q, k and v. `projections` gives those together, the output
    gate z, A dt and dt. The heads of a group share B and C, and are normalised together.
    """

    norm: Norm
    projections: Projections
    output: Output
    conv_weight: Array
    conv_bias: Array | None
    skip: Array  # D
    out_norm: Norm  # [groups, channels of each]
    state_size: int

    def new_state(self, history: int, options: dict[str, Any]) -> RecurrentState:
        return RecurrentState(history)

    def __call__(self, f: Forward, x: Array) -> Array:
        qkv, z, g, dt = self.projections(f, Feed(x, self.norm))
        by_group = (x.shape[0], *self.out_norm.weight.shape)
        inputs: dict[str, Any] = {
            name: y.reshape(1, *y.shape) for name, y in {"qkv": qkv, "g": g, "dt": dt}.items()
        }
        inputs |= {"conv_weight": self.conv_weight, "conv_bias": self.conv_bias, "skip": self.skip}
        params: dict[str, Any] = {"num_k_heads": by_group[1], "head_k_dim": self.state_size, "scale": 1.0}
        y = f("linear_attention", inputs, has_state=True, delta=False, use_qk_l2norm=False, **params)
        y = self.out_norm(
            f, y.reshape(*by_group), {"gate": z.reshape(*by_group)}, gate_first=True, dtype="float32"
        )
        return self.output(f, Feed(y), x)


@dataclass
class ShortConvolution:
    """c * conv(b * x)"""

    norm: Norm
    projections: Projections
    output: Output
    conv_weight: Array
    conv_bias: Array | None

    def new_state(self, history: int, options: dict[str, Any]) -> RecurrentState:
        return RecurrentState(history)

    def __call__(self, f: Forward, x: Array) -> Array:
        (bcx,) = self.projections(f, Feed(x, self.norm))
        inputs = {
            "bcx": bcx.reshape(1, x.shape[0], -1),
            "conv_weight": self.conv_weight,
            "conv_bias": self.conv_bias,
        }
        return self.output(f, Feed(f("short_conv", inputs, has_state=True)), x)
