"""Linear layers, norms and activations."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from linattn.errors import InputError
from linattn.models.graph import Inputs, Node, Value
from linattn.models.weights import Rows, Weights, joined


def check_width(block: str, x: Value, width: int) -> None:
    if not isinstance(x, Value) or x.width != width:
        given = f"a width of {x.width}" if isinstance(x, Value) else f"a {type(x).__name__}"
        raise InputError(f"{block} is given {given}; expected a Value of width {width}")


@dataclass(frozen=True, eq=False)
class Linear:
    """(x rows^T + bias) scale. Make one with `read`; its matrix stays in the file until the model is placed.

    rows: the matrix.
    bias: a NumPy vector, or None.
    is_exact: whether x and the result are never rounded, as a router needs.
    interleave: the matrix takes the heads of a normalised x in this many turns, as some GGUF files have it.
    scale: a positive number.
    """

    rows: Rows
    bias: np.ndarray | None = None
    is_exact: bool = False
    interleave: int = 1
    scale: float = 1.0

    @classmethod
    def read(cls, weights: Weights, module: str, outputs: int, inputs: int, has_bias: bool = False) -> Linear:
        """The layer `module` of `weights`, from `inputs` to `outputs` channels, with a bias if `has_bias`."""
        return cls(weights.rows(f"{module}.weight", outputs, inputs), weights.bias(module, outputs, has_bias))

    @classmethod
    def read_router(cls, weights: Weights, module: str, outputs: int, inputs: int) -> Linear:
        """As `read` with `weights`, `module`, `outputs` and `inputs`, but never quantised or rounded."""
        return cls(weights.rows(f"{module}.weight", outputs, inputs, may_quantize=False), is_exact=True)

    @classmethod
    def stack(cls, *parts: Linear) -> Linear:
        """One layer with the outputs of all `parts` in turn. If their formats differ, it is float32."""
        parts = tuple(map(_with_scale_in_weights, parts))
        rows = [part.rows for part in parts]
        if not all(map(rows[0].joins, rows)):
            rows = [each.as_floats() for each in rows]
        if all(part.bias is None for part in parts):
            return cls(joined(rows))
        biases = [np.zeros(part.outputs) if part.bias is None else part.bias for part in parts]
        return cls(joined(rows), np.concatenate(biases))

    @property
    def outputs(self) -> int:
        """The width of its result."""
        return self.rows.size

    def select(self, indices: Any) -> Linear:
        """The layer with only these outputs, in this order. `indices` is a slice, or an array."""
        bias = None if self.bias is None else self.bias[indices].ravel()
        return replace(self, rows=self.rows.chosen(indices), bias=bias)

    def shifted(self, shift: np.ndarray) -> Linear:
        """The layer with the vector `shift` added to its result."""
        shift = shift / self.scale
        return replace(self, bias=shift if self.bias is None else self.bias + shift)

    def scaled(self, factor: float) -> Linear:
        """The layer with its result multiplied by the positive number `factor`."""
        return replace(self, scale=self.scale * factor)

    def __call__(self, x: Value) -> Value:
        check_width("a Linear", x, self.rows.depth)
        params: dict[str, Any] = {}
        if self.is_exact:
            params["round_x"] = False
        if self.interleave > 1:
            params["interleave"] = self.interleave
        y = Value(Node("linear", {"x": x, "weight": self.rows, "bias": self.bias}, params), self.outputs)
        return y if self.scale == 1 else y * self.scale


def _with_scale_in_weights(linear: Linear) -> Linear:
    if linear.scale == 1:
        return linear
    bias = None if linear.bias is None else linear.bias * linear.scale
    return replace(linear, rows=linear.rows.scaled(linear.scale), bias=bias, scale=1.0)


@dataclass(frozen=True, eq=False)
class HeadLinear:
    """Multiplies each of the `heads` of x by a matrix of its own. `rows` has each head's rows in turn."""

    rows: Rows
    heads: int

    @classmethod
    def read(cls, weights: Weights, module: str, heads: int, outputs: int, inputs: int) -> HeadLinear:
        """The stack `module` of `weights`, from `inputs` to `outputs` channels for each of `heads`."""
        return cls(weights.rows(f"{module}.weight", heads, outputs, inputs), heads)

    def transposed(self) -> HeadLinear:
        """The layer with each head's matrix transposed."""
        return replace(self, rows=self.rows.transposed(self.heads))

    def __call__(self, x: Value) -> Value:
        check_width("a HeadLinear", x, self.heads * self.rows.depth)
        shapes = {"x": (-1, self.heads, self.rows.depth)}
        return Value(Node("head_linear", {"x": x, "weight": self.rows}, shapes=shapes), self.rows.size)


@dataclass(frozen=True, eq=False)
class RMSNorm:
    """x / sqrt(mean(x^2) + eps) * weight, over every D channels of x.

    weight: a NumPy array [D], which all heads of D channels share, or [heads, D].
    """

    weight: np.ndarray
    eps: float

    @classmethod
    def read(cls, weights: Weights, module: str, width: int, eps: float) -> RMSNorm:
        """The norm `module` of `weights`, over `width` channels, with this `eps`."""
        return cls(weights.values(f"{module}.weight", width), eps)

    def __call__(self, x: Value) -> Value:
        channels = self.weight.shape[-1]
        heads = x.width // channels if self.weight.ndim == 1 else len(self.weight)
        check_width("an RMSNorm", x, max(1, heads) * channels)
        shapes = {"x": (-1, heads, channels)}
        return Value(Node("rms_norm", {"x": x, "weight": self.weight}, {"eps": self.eps}, shapes), x.width)


@dataclass(frozen=True, eq=False)
class LayerNorm:
    """(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias. Both are NumPy vectors; `bias` may be None."""

    weight: np.ndarray
    bias: np.ndarray | None
    eps: float

    @classmethod
    def read(cls, weights: Weights, module: str, width: int, eps: float, has_bias: bool = True) -> LayerNorm:
        """The norm `module` of `weights`, over `width` channels, with `eps`, and a bias if `has_bias`."""
        return cls(weights.values(f"{module}.weight", width), weights.bias(module, width, has_bias), eps)

    def __call__(self, x: Value) -> Value:
        check_width("a LayerNorm", x, self.weight.size)
        inputs: Inputs = {"x": x, "weight": self.weight, "bias": self.bias}
        return Value(Node("layer_norm", inputs, {"eps": self.eps}), x.width)


def concatenate(x: Value, y: Value, heads: int = 1) -> Value:
    """Each of the `heads` of `x`, followed by that of `y`."""
    if x.width % heads or y.width % heads:
        raise InputError(f"cannot concatenate values of widths {x.width} and {y.width} in {heads} heads")
    shapes = {"x": (-1, heads, x.width // heads), "y": (-1, heads, y.width // heads)}
    return Value(Node("concatenate", {"x": x, "y": y}, shapes=shapes), x.width + y.width)


def silu(x: Value) -> Value:
    """x * sigmoid(x)"""
    return Value(Node("silu", {"x": x}), x.width)


def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x))"""
    return Value(Node("sigmoid", {"x": x}), x.width)


def gelu(x: Value, approximate: str = "none") -> Value:
    """The GELU of x. `approximate` is "none" for the exact form, or "tanh"."""
    return Value(Node("gelu", {"x": x}, {"approximate": approximate}), x.width)


def squared_relu(x: Value) -> Value:
    """max(x, 0)^2"""
    return Value(Node("squared_relu", {"x": x}), x.width)
