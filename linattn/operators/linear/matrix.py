"""A matrix of weights in a graph: a plain array, or one in a format."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.operators.base import Spec
from linattn.operators.linear.formats import FORMATS
from linattn.operators.linear.layout import ITEM, Layout
from linattn.operators.linear.storage import CacheShape, Storage
from linattn.operators.linear.tables import codebook_words
from linattn.runtime.buffers import PART_BYTES
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.tensor import Tensor

MAX_DEPTH = 2**17
WEIGHT_INTS = "depth weight_stride"
WEIGHT_CONSTANTS = "LOW HIGH SCALES ZERO TABLE ALIGNED MANTISSAS SHARED_WORDS"
WEIGHT_SHARED = {"shared_codebook": ("uint", "SHARED_WORDS")}


class Matrix(NamedTuple):
    tensor: Tensor
    layout: Layout
    rows: int
    depth: int
    stride: int
    has_units: bool
    storage: Storage | None = None  # with it, `tensor` is only where the buffer starts

    @classmethod
    def of(cls, spec: Spec, tensor: Tensor) -> Matrix:
        rows, depth = spec.shape
        if spec.format is None:
            return cls(tensor, Layout(dtype=spec.dtype), rows, depth, depth, False)
        layout = FORMATS[spec.format].layout
        return cls(tensor, layout, rows, depth, layout.stride(depth), layout.has_units, spec.storage)

    @property
    def bits(self) -> int:
        """Of a weight, scales aside."""
        return self.layout.low + self.layout.high or 8 * self.layout.dtype.itemsize

    @property
    def item(self) -> int:
        """The weights that a kernel loads together."""
        return ITEM if self.layout.low else 8

    @property
    def is_plain_halves(self) -> bool:
        """Whether matrix units can take it as it is."""
        return self.tensor.dtype == dtypes.FLOAT16 and self.stride % 8 == 0

    @property
    def on_host(self) -> bool:
        return self.storage is not None and self.storage.on_host

    @property
    def cache(self) -> CacheShape | None:
        return self.storage.cache if self.storage else None

    def stored(self, part: int, dtype: np.dtype, count: int, first: int = 0) -> Tensor:
        """Elements of one `Part` of its buffer."""
        return Tensor.dense(self.tensor.buffer, dtype, (count,), part * PART_BYTES // dtype.itemsize + first)

    def part(self, first: int, count: int) -> Matrix:
        if self.storage:
            storage = self.storage._replace(first_row=self.storage.first_row + first)
            return self._replace(
                tensor=self.tensor.window(0, count * self.stride), rows=count, storage=storage
            )
        return self._replace(tensor=self.tensor.window(first * self.stride, count * self.stride), rows=count)

    def _pieces(self) -> Iterator[tuple[int, Matrix]]:
        """The runs of rows that lie in one allocation each, with their first rows."""
        if self.storage is None:
            yield 0, self
            return
        for run, part, row in self.storage.pieces(range(self.rows)):
            tensor = self.stored(part, self.tensor.dtype, len(run) * self.stride, row * self.stride)
            yield run.start, self._replace(tensor=tensor, rows=len(run), storage=None)

    def parts(
        self, device: Device, most: int = dtypes.MAX_ELEMENTS, unit: int = 1
    ) -> Iterator[tuple[int, Matrix]]:
        """Runs of at most `most` rows that a binding holds, with their first rows.

        They are cut where allocations end, and within those at `unit`s.
        """
        step = max(unit, min(most, device.capacity(self.tensor.dtype) // self.stride) // unit * unit)
        for start, piece in self._pieces():
            for first in range(0, piece.rows, step):
                yield start + first, piece.part(first, min(step, piece.rows - first))

    @property
    def codebook(self) -> np.ndarray:
        """Its words, of which there may be none."""
        layout = self.layout
        return codebook_words(layout.table, layout.zero) if layout.has_codebook else np.empty(0, np.int32)

    def arguments(self, graph: Graph) -> dict[str, Any]:
        """What weights.h needs of a launch, but for SHARED_WORDS."""
        given = {"weight": self.tensor, "depth": self.depth, "weight_stride": self.stride}
        given["codebook"] = graph.constant(self.codebook) if self.layout.has_codebook else None
        converts_slowly = graph.caps.vendor == "nvidia" and self.layout.low > 0
        return (
            given | self.layout.constants() | {"ALIGNED": self.depth % 8 == 0, "MANTISSAS": converts_slowly}
        )
