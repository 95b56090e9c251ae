"""What the families' layers are made of.

Each block adds its result to the residual stream that it is given.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from linattn.api.arrays import Array
from linattn.models.forward import Forward
from linattn.models.weights import Rows, Weights, alternating, joined
from linattn.operators.experts.launches import MAX_TOP

_FLOAT32_ROWS = 64  # up to which values between two products take too little memory to be worth rounding
_FEW_ROWS = 3
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Norm(NamedTuple):
    weight: Array
    eps: float

    def __call__(self, f: Forward, x: Array, inputs: dict[str, Any] | None = None, **params: Any) -> Array:
        """In a launch of its own. `inputs` and `params` are those of `rms_norm`."""
        return f("rms_norm", {"x": x, "weight": self.weight} | (inputs or {}), eps=self.eps, **params)


class Feed(NamedTuple):
    """The input of products, and the norm that they apply to it."""

    x: Array
    norm: Norm | None = None

    def times(self, f: Forward, inputs: dict[str, Any], **params: Any) -> dict[str, Array]:
        """`inputs` and `params` are those of `linear`."""
        if self.norm:
            inputs, params["eps"] = inputs | {"norm_weight": self.norm.weight}, self.norm.eps
        params.setdefault("dtype", "float32")
        params.setdefault("round_x", f.precision.rounds)
        return f.run("linear", {"x": self.x} | inputs, **params)

    def dtype(self, f: Forward) -> str:
        """Of a product's result that is not the residual stream."""
        return f.precision.unbounded if self.x.shape[0] > _FLOAT32_ROWS else "float32"


class Dense(NamedTuple):
    """A linear layer that is still in its files."""

    rows: Rows
    bias: np.ndarray | None = None

    @classmethod
    def read(cls, weights: Weights, module: str, outputs: int, inputs: int, has_bias: bool = False) -> Dense:
        return cls(weights.rows(f"{module}.weight", outputs, inputs), weights.bias(module, outputs, has_bias))

    def chosen(self, indices: Any) -> Dense:
        return Dense(self.rows.chosen(indices), None if self.bias is None else self.bias[indices].ravel())


def stacked(*parts: Dense) -> Dense:
    """Linear layers of one input as one, whatever their formats."""
    rows, biases = [part.rows for part in parts], _biases(parts)
    rows = rows if all(map(rows[0].joins, rows)) else [each.as_floats() for each in rows]
    return Dense(joined(rows), None if biases is None else np.concatenate(biases))


def _biases(parts: Sequence[Dense]) -> list[np.ndarray] | None:
    if all(part.bias is None for part in parts):
        return None
    return [np.zeros(part.rows.size) if part.bias is None else part.bias for part in parts]


class Output:
    """A block's last product, which also adds the residual. With `post_norm`, that comes between the two."""

    def __init__(self, weights: Weights, dense: Dense, post_norm: Norm | None = None) -> None:
        self._post_norm = post_norm
        self._inputs = dict(zip(("weight", "bias"), map(weights.put, dense), strict=True))

    def __call__(
        self, f: Forward, feed: Feed, residual: Array | None, gate: Array | None = None, **params: Any
    ) -> Array:
        feed = feed._replace(x=feed.x.reshape(-1, self._inputs["weight"].shape[1]))
        if self._post_norm:
            out = feed.times(f, self._inputs | {"gate": gate}, **params)["out"]
            return self._post_norm(f, out, {"residual": residual}, residual_last=True)
        return feed.times(f, self._inputs | {"residual": residual, "gate": gate}, **params)["out"]


class Projections:
    """Linear layers of one input. Those of one format are one matrix, and so one launch.

    With `rates`, the last has the rows a and b of Gated DeltaNet, and gives two results: g and beta, which
    `strength` makes of b.
    """

    def __init__(
        self, weights: Weights, *parts: Dense, rates: np.ndarray | None = None, strength: str = "sigmoid"
    ) -> None:
        self._products, self._strength = [], strength
        for format in dict.fromkeys(part.rows[:2] for part in parts):
            group = {index: part for index, part in enumerate(parts) if part.rows[:2] == format}
            biases = _biases(list(group.values()))
            inputs = {"weight": weights.put(joined([part.rows for part in group.values()]))}
            inputs["bias"] = weights.put(None if biases is None else np.concatenate(biases))
            if rates is not None and len(parts) - 1 in group:
                del group[len(parts) - 1]
                inputs["rates"] = weights.put(rates)
            self._products.append((inputs, {index: part.rows.size for index, part in group.items()}))

    def __call__(self, f: Forward, feed: Feed, **params: Any) -> list[Array]:
        rows, results, gates = feed.x.shape[0], {}, list[Array]()
        for inputs, widths in self._products:
            own = {"sections": tuple(widths.values()) or None, "dtype": feed.dtype(f)}
            own |= {"beta_activation": self._strength} if "rates" in inputs else {}
            out, *more = feed.times(f, inputs, **own | params).values()
            gates, start = gates + more, 0
            for index, width in widths.items():
                results[index], start = (
                    out[start : start + rows * width].reshape(rows, width),
                    start + rows * width,
                )
        return [results[index] for index in sorted(results)] + gates


class GatedMLP:
    """down(silu(gate x) * up x)"""

    def __init__(
        self, weights: Weights, parts: Sequence[Dense], norm: Norm | None, post_norm: Norm | None = None
    ) -> None:
        gate, up, down = parts
        self._norm, self._apart = norm, None
        if gate.rows.joins(up.rows):
            biases = _biases([gate, up])
            bias = None if biases is None else np.stack(biases, axis=1).ravel()
            self._paired = {"weight": weights.put(alternating(gate.rows, up.rows)), "bias": weights.put(bias)}
        else:
            self._apart = Projections(weights, gate, up)
        self._down = Output(weights, down, post_norm)

    @staticmethod
    def read(
        weights: Weights, module: str, inner: int, has_bias: bool = False, names: Sequence[str] = _PROJECTIONS
    ) -> list[Dense]:
        """The gate, up and down layers."""
        width = weights.config.count("hidden_size")
        shapes = ((inner, width), (inner, width), (width, inner))
        return [
            Dense.read(weights, f"{module}.{name}", *shape, has_bias)
            for name, shape in zip(names, shapes, strict=True)
        ]

    def __call__(self, f: Forward, x: Array) -> Array:
        return self.of(f, Feed(x, self._norm), x)

    def of(self, f: Forward, feed: Feed, residual: Array | None = None) -> Array:
        if self._apart:
            gate, up = self._apart(f, feed)
            return self._down(f, Feed(up), residual, gate)
        hidden = feed.times(f, self._paired, activation="silu", dtype=feed.dtype(f))["out"]
        return self._down(f, Feed(hidden), residual)


class Experts:
    """Routed experts beside a shared one. A second router, of one row, gates that."""

    def __init__(
        self,
        weights: Weights,
        module: str,
        inner: int,
        norm: Norm,
        routers: Sequence[Rows],
        shared: Sequence[Dense],
        normalize: bool = True,
    ) -> None:
        config, self._norm = weights.config, norm
        count, width = routers[0].size, routers[0].depth
        self._params = {
            "top_k": config.count("num_experts_per_tok", most=min(count, MAX_TOP)),
            "normalize": normalize,
        }
        self._routers = Projections(weights, *map(Dense, routers))
        self._shared = GatedMLP(weights, shared, None)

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
        # The products of a few rows normalise x on their way, and so need not wait for h.
        feed = Feed(x, self._norm) if x.shape[0] <= _FEW_ROWS else Feed(h)
        logits, *gate = self._routers(f, feed, dtype="float32", round_x=False)
        inputs = {
            "x": h,
            "router_logits": logits,
            "shared": self._shared.of(f, feed),
            "shared_gate": gate[0] if gate else None,
            "residual": x,
        }
        return f("experts", inputs | self._weights, round_x=f.precision.rounds, **self._params)
