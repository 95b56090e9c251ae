"""Runs the nodes of a fused graph, as calls of ops on arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from linattn.api.arrays import Array
from linattn.models.graph import Node, Value
from linattn.operators import matrix
from linattn.runtime.device import Device

_FLOAT32_ROWS = 64  # up to which values between two products take too little memory to be worth rounding
_FEW_ROWS = 3  # up to which a product normalises its input itself, rather than wait for another launch

# Which of a `Precision`'s types a result has. None is the type that its op gives it.
Role = Literal["float32", "mixer", "unbounded"] | None


class Precision(NamedTuple):
    """The residual stream, norms and gates are always float32."""

    mixer: str  # the type of q, k and v, and of the cache
    unbounded: str  # of other values between two products; never float16, whose range they can leave
    rounds: bool  # whether products may round x, for matrix units and integer dot products

    @classmethod
    def of(cls, dtype: str | None, device: Device) -> Precision:
        has_matrix_units = bool(matrix.layout(device))
        if dtype is None and "cpu" in device.caps.features:
            return cls("float32", "float32", rounds=True)  # there, only to 16-bit integers
        dtype = dtype or ("bfloat16" if device.kind == "gpu" or has_matrix_units else "float32")
        rounds = dtype != "float32"
        return cls(dtype, "bfloat16" if rounds and has_matrix_units else "float32", rounds)

    def dtype(self, role: Role, rows: int) -> str:
        if role == "mixer":
            return self.mixer
        return self.unbounded if role == "unbounded" and rows > _FLOAT32_ROWS else "float32"


class Instruction(NamedTuple):
    """A node of a fused graph, with its weights on the device."""

    node: Node
    weights: dict[str, Array]
    role: Role
    layer: int | None  # the decoder layer that it belongs to
    state: int | None  # the number of its layer in a model's state, if it has one


class Forward(ABC):
    """Calls ops for one pass, so that the same graph is traced into a program, or run and checked op by op.

    Activations are [rows, width], with the sequences' tokens end to end.
    """

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.layer: int | None = None  # the decoder layer that is being run

    @abstractmethod
    def run(
        self, op: str, inputs: Mapping[str, Array | None], state: int | None = None, **params: Any
    ) -> dict[str, Array]:
        """As `linattn.run`. `state` is the number of a layer of the model's state."""

    def evaluate(self, instructions: Sequence[Instruction], **given: Array) -> Array:
        """The result of the last instruction, for the graph's inputs by name."""
        rows = next(iter(given.values())).shape[0]
        results: dict[Node, dict[str, Array]] = {}
        for instruction in instructions:
            node, self.layer = instruction.node, instruction.layer
            values = {
                name: results[x.node][x.output] for name, x in node.inputs.items() if isinstance(x, Value)
            }
            if node.op == "input":
                results[node] = {"out": given[node.params["name"]]}
            elif node.op == "forward":
                results[node] = values
            elif node.op == "section":
                start, width = node.params["start"], node.params["width"]
                results[node] = {
                    "out": values["x"][rows * start : rows * (start + width)].reshape(rows, width)
                }
            else:
                results[node] = self._call(instruction, values, rows)
        self.layer = None
        return results[instructions[-1].node]["out"]

    def _call(self, instruction: Instruction, values: dict[str, Array], rows: int) -> dict[str, Array]:
        node = instruction.node
        inputs, params = values | instruction.weights, dict(node.params)
        normed = inputs.pop("normed", None)
        if normed is not None and rows > _FEW_ROWS:
            inputs["x"] = normed
            del inputs["norm_weight"]
        for name, shape in node.shapes.items():
            inputs[name] = inputs[name].reshape(shape)
        if instruction.role is not None:
            params["dtype"] = self.precision.dtype(instruction.role, rows)
        if node.op in ("linear", "head_linear", "experts"):
            params.setdefault("round_x", self.precision.rounds)
        outputs = self.run(node.op, inputs, instruction.state, **params)
        return {name: x.reshape(rows, -1) if len(x.shape) > 2 else x for name, x in outputs.items()}
