"""One pass through a model, as its blocks see it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from linattn.api.arrays import Array
from linattn.operators import matrix
from linattn.runtime.device import Device


class Precision(NamedTuple):
    """The residual stream, norms and gates are always float32."""

    mixer: str  # the type of q, k and v, and of the cache
    unbounded: str  # of other values between two products; never float16, whose range they can leave
    rounds: bool  # whether products may round x, for matrix units and integer dot products

    @classmethod
    def of(cls, dtype: str | None, device: Device) -> Precision:
        has_matrix_units = bool(matrix.layout(device))
        dtype = dtype or ("bfloat16" if device.kind == "gpu" or has_matrix_units else "float32")
        rounds = dtype != "float32"
        return cls(dtype, "bfloat16" if rounds and has_matrix_units else "float32", rounds)


class Forward(ABC):
    """Blocks call ops through this, so the same code is traced into a program, or run and checked op by op.

    Activations are [rows, width], with the sequences' tokens end to end.
    """

    def __init__(self, precision: Precision, positions: Array) -> None:
        self.precision = precision
        self.positions = positions.reshape(1, -1)
        self.layer: int | None = None  # that is being run

    @abstractmethod
    def run(
        self, op: str, inputs: dict[str, Any], has_state: bool = False, **params: Any
    ) -> dict[str, Array]:
        """As `linattn.run`; with `has_state`, on the state of the present layer."""

    def __call__(self, op: str, inputs: dict[str, Any], **params: Any) -> Array:
        return self.run(op, inputs, **params)["out"]
