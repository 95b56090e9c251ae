"""The workload of a product with weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import linattn
from linattn.accuracy import relative_error
from linattn.bench.workloads.base import CHECKED_ROWS, Inputs, Workload
from linattn.operators.linear.formats import FORMATS, random_blocks

# Rows of weights repeat with this prime period, so that every column of a product can be checked.
_CHECKED_COLUMNS = 251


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
        expected = self._exact({"x": inputs["x"][-CHECKED_ROWS:], "weight": weight})
        return relative_error(out[-CHECKED_ROWS:], expected[:, np.arange(self.columns) % len(weight)])
