"""What every workload has: its inputs, its cost and the check of its result."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

import linattn
from linattn import dtypes
from linattn.operators.base import OPS
from linattn.runtime.device import Device

Inputs = dict[str, np.ndarray]

# Random values repeat with this prime period, so large inputs are cheap and no two rows are equal.
PERIOD = 1_048_583
# The float64 references are slow, so they see only this many queries, or rows of a product.
CHECKED_ROWS = 192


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

    def run(self, inputs: Mapping[str, Any], device: Device, state: Any) -> Any:
        """Makes the call, and returns the output that `error` takes."""
        return linattn.run(self.op, inputs, device, state=state, **self._params)["out"]

    @functools.cached_property
    def _params(self) -> dict[str, Any]:
        return self.params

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

    def _exact(self, inputs: Inputs, output: str = "out", **params: Any) -> np.ndarray:
        """The reference's output for the part of this workload that is checked."""
        memo = _memo(self) if self.reference_is_fixed else {}
        if not memo:
            memo[output] = reference(self.op, inputs, **params)[output]
        return memo[output]

    def _normal(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        values = rng.standard_normal(min(math.prod(shape), PERIOD), np.float32)
        return np.resize(values.astype(self.dtype), shape)
