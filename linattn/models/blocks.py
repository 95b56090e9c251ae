"""What the families' layers are made of.

Each block adds its result to the residual stream that it is given.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from linattn.api.arrays import Array
from linattn.models.forward import Forward
from linattn.models.weights import Rows, Weights, alternating, joined

_FEW_ROWS = 3  # whose products take a norm in their stride


class Norm:
    def __init__(self, weights: Weights, values: np.ndarray, eps: float) -> None:
        self.weight, self.eps = weights.put(values), eps
        # A normalised row is at most this large.
        self._fits_float16 = 2**-3 < math.sqrt(values.size) * float(np.abs(values).max()) < 2**15

    def __call__(self, f: Forward, x: Array, dtype: str = "float32") -> Array:
        return f("rms_norm", {"x": x, "weight": self.weight}, eps=self.eps, dtype=dtype)

    def feeding(self, f: Forward, x: Array) -> Feed:
        if x.shape[0] <= _FEW_ROWS:
            return Feed(x, self)
        return Feed(self(f, x, "float16" if f.precision.rounds and self._fits_float16 else "float32"))


class Feed(NamedTuple):
    """The input of products, and the norm that they still have to apply."""

    x: Array
    norm: Norm | None = None

    def times(
        self, f: Forward, weight: Array, bias: Any = None, residual: Any = None, **params: Any
    ) -> Array:
        inputs = {"x": self.x, "weight": weight, "bias": bias, "residual": residual}
        if self.norm:
            inputs["norm_weight"], params["eps"] = self.norm.weight, self.norm.eps
        return f("linear", inputs, **{"dtype": "float32", "round_x": f.precision.rounds} | params)


class Dense(NamedTuple):
    """A linear layer that is still in its files."""

    rows: Rows
    bias: np.ndarray | None = None

    @classmethod
    def read(cls, weights: Weights, module: str, outputs: int, inputs: int, has_bias: bool = False) -> Dense:
        return cls(weights.rows(f"{module}.weight", outputs, inputs), weights.bias(module, outputs, has_bias))

    def chosen(self, indices: Any) -> Dense:
        return Dense(self.rows.chosen(indices), None if self.bias is None else self.bias[indices].ravel())


def _biases(parts: Sequence[Dense]) -> list[np.ndarray] | None:
    if all(part.bias is None for part in parts):
        return None
    return [np.zeros(part.rows.size) if part.bias is None else part.bias for part in parts]


class Output:
    """A block's last product, which also adds the residual."""

    def __init__(self, weights: Weights, dense: Dense) -> None:
        self._weight, self._bias = map(weights.put, dense)

    def __call__(self, f: Forward, x: Array, residual: Array | None) -> Array:
        return Feed(x.reshape(-1, self._weight.shape[1])).times(f, self._weight, self._bias, residual)


class Projections:
    """Linear layers of one input.

    Those of one format are one matrix, which a single row goes through at once.
    """

    def __init__(self, weights: Weights, *parts: Dense) -> None:
        groups: dict[Any, list[Dense]] = {}
        self._places = []  # each part's group and rows
        for part in parts:
            group = groups.setdefault(part.rows[:2], [])
            first = sum(other.rows.size for other in group)
            self._places.append((part.rows[:2], slice(first, first + part.rows.size)))
            group.append(part)
        self._matrices = {}
        for key, group in groups.items():
            biases = _biases(group)
            bias = None if biases is None else np.concatenate(biases)
            self._matrices[key] = weights.put(joined([part.rows for part in group])), weights.put(bias)

    def __call__(self, f: Forward, feed: Feed, dtypes: Sequence[str], **params: Any) -> list[Array]:
        """Each result has its type among `dtypes`, or float32."""
        if feed.x.shape[0] == 1:
            whole = {key: feed.times(f, *matrix, **params) for key, matrix in self._matrices.items()}
            return [whole[key][:, rows] for key, rows in self._places]
        return [
            feed.times(f, *(x and x[rows] for x in self._matrices[key]), dtype=dtype, **params)
            for (key, rows), dtype in zip(self._places, dtypes, strict=True)
        ]


class GatedMLP:
    """down(silu(gate x) * up x)"""

    def __init__(
        self,
        weights: Weights,
        modules: Sequence[str],
        width: int,
        inner: int,
        norm: Norm | None,
        has_bias: bool = False,
    ) -> None:
        gate, up = (Dense.read(weights, module, inner, width, has_bias) for module in modules[:2])
        self._norm, self._apart = norm, None
        if gate.rows.joins(up.rows):
            biases = _biases([gate, up])
            bias = None if biases is None else np.stack(biases, axis=1).ravel()
            self._paired = weights.put(alternating(gate.rows, up.rows)), weights.put(bias)
        else:
            self._apart = Projections(weights, gate, up)
        self._down = Output(weights, Dense.read(weights, modules[2], width, inner, has_bias))

    def __call__(self, f: Forward, x: Array) -> Array:
        """Without a norm it is part of another block, and adds no residual."""
        feed = self._norm.feeding(f, x) if self._norm else Feed(x)
        dtype = f.precision.unbounded if x.shape[0] > _FEW_ROWS else "float32"
        if self._apart:
            hidden = f(
                "gated_activation", dict(zip(("gate", "up"), self._apart(f, feed, [dtype] * 2), strict=True))
            )
        else:
            hidden = feed.times(f, *self._paired, activation="silu", dtype=dtype)
        return self._down(f, hidden, x if self._norm else None)


def projections(module: str) -> list[str]:
    return [f"{module}.{name}_proj" for name in ("gate", "up", "down")]


class Experts:
    """Routed experts beside a shared one, which has a gate of its own."""

    def __init__(self, weights: Weights, module: str, width: int, norm: Norm, normalize: bool) -> None:
        config, self._norm = weights.config, norm
        count, inner = config.count("num_experts", most=1024), config.count("moe_intermediate_size")
        self._params = {
            "top_k": config.count("num_experts_per_tok", most=min(count, 64)),
            "normalize": normalize,
        }
        routers = ((f"{module}.gate.weight", count), (f"{module}.shared_expert_gate.weight", 1))
        self._routers = Projections(
            weights, *(Dense(weights.rows(*x, width, may_quantize=False)) for x in routers)
        )
        shared = config.count("shared_expert_intermediate_size")
        self._shared = GatedMLP(weights, projections(f"{module}.shared_expert"), width, shared, None)

        def stack(name: str, *shape: int) -> Rows:
            if f"{module}.experts.{name}_proj" in weights or weights.is_gguf:
                return weights.rows(f"{module}.experts.{name}_proj", count, *shape)
            each = [weights.rows(f"{module}.experts.{n}.{name}_proj.weight", *shape) for n in range(count)]
            if not all(map(each[0].joins, each)):
                config.refuse(f"the experts of {module} have different types")
            return joined(each)

        if f"{module}.experts.gate_up_proj" in weights:
            both = stack("gate_up", 2 * inner, width)
            rows = {"gate_weight": both.chosen(np.arange(both.size).reshape(count, 2, inner).swapaxes(1, 2))}
        else:
            gate, up = stack("gate", inner, width), stack("up", inner, width)
            rows = (
                {"gate_weight": alternating(gate, up)}
                if gate.joins(up)
                else {"gate_weight": gate, "up_weight": up}
            )
        rows["down_weight"] = stack("down", width, inner)
        self._weights = {name: weights.put(own) for name, own in rows.items()}

    def __call__(self, f: Forward, x: Array) -> Array:
        h = self._norm(f, x)
        logits, gate = self._routers(f, Feed(h), ["float32"] * 2, round_x=False)
        inputs = {
            "x": h,
            "router_logits": logits,
            "shared": self._shared(f, h),
            "shared_gate": gate,
            "residual": x,
        }
        return f("experts", inputs | self._weights, round_x=f.precision.rounds, **self._params)
