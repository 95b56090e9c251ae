"""How a call's mask is checked, and where each query's row of it lies."""

from __future__ import annotations

from typing import NamedTuple

from linattn import dtypes
from linattn.errors import InputError
from linattn.integers import round_up
from linattn.operators.base import Spec
from linattn.operators.copy import add_copy
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.tensor import Tensor


class Mask(NamedTuple):
    """Strides are in elements, and 0 along an axis that is broadcast."""

    spec: Spec
    heads: int
    head_stride: int
    query_stride: int
    starts: tuple[int, ...]  # of each sequence's first query
    new_only: bool  # whether its columns are the call's keys rather than all of them

    @classmethod
    def of(cls, spec: Spec, leading: tuple[int, int, int], keys: int, offsets: tuple[int, ...]) -> Mask:
        """`leading` is (B, Hq, Tq), `keys` is Tk, and `offsets` are those of the sequences' queries."""
        shape = (1,) * (4 - len(spec.shape)) + spec.shape
        if not 1 <= len(spec.shape) <= 4 or any(
            n not in (1, m) for n, m in zip(shape, leading, strict=False)
        ):
            raise InputError(
                f"mask has shape {list(spec.shape)}; expected axes that broadcast to "
                "[B={}, Hq={}, Tq={}] and then one of keys".format(*leading)
            )
        batch, heads, queries, columns = shape
        query_stride = columns * (queries > 1)
        if len(offsets) - 1 > leading[0]:
            if columns != keys:
                raise InputError(f"mask has {columns} columns; with cu_seqlens, expected Tk={keys}")
            starts = tuple(token * (query_stride + 1) for token in offsets[:-1])
        else:
            starts = tuple(row * heads * queries * columns * (batch > 1) for row in range(leading[0]))
        return cls(
            spec._replace(view=None),
            heads,
            queries * columns * (heads > 1),
            query_stride,
            starts,
            columns == keys,
        )

    def check(self, total: int, added: int) -> None:
        """Holds the columns to the `total` keys that the longest sequence will have."""
        if not self.new_only and self.spec.shape[-1] != total:
            expected = f"Tk={added}" if total == added else f"N={total}, for every key, or Tk={added}"
            raise InputError(f"mask has {self.spec.shape[-1]} columns; expected {expected}")

    def most_queries(self, device: Device) -> int | None:
        """None if the mask fits one binding, else how many queries of one sequence do."""
        capacity = device.capacity(self.spec.dtype)
        if self.spec.size <= capacity:
            return None
        return max(1, (capacity // self.heads - 16) // self.spec.shape[-1] - 1)

    def first_element(self, queries: tuple[int, ...] | None) -> int:
        """The element at which the result of `bind` starts."""
        if queries is None:
            return 0
        start = self.starts[queries[0]] + queries[1] * self.query_stride
        return start if self.heads == 1 else start - start % (4 // self.spec.dtype.itemsize)

    def bind(self, graph: Graph, mask: Tensor, queries: tuple[int, ...] | None) -> tuple[Tensor, int]:
        """A binding with all rows, or those of (sequence, first query, end query), and its head stride."""
        whole = mask.reshape(-1)
        if queries is None:
            return whole, self.head_stride
        sequence, first, end = queries
        start = self.starts[sequence] + first * self.query_stride
        span = (end - first - 1) * self.query_stride + self.spec.shape[-1]
        if self.heads == 1:
            return whole[start : start + span], 0
        # The heads' rows are gathered by whole words, so each keeps its place within a word.
        run = dtypes.INT32.itemsize // whole.dtype.itemsize
        stride = span + 2 * run + (self.head_stride - span) % run
        gathered = graph.scratch(whole.dtype, self.heads * stride + run)
        for head in range(self.heads):
            source = start + head * self.head_stride
            skipped = source % run
            size = round_up(min(skipped + span, whole.size - source + skipped), run)
            target = start % run + head * stride - skipped
            add_copy(graph, gathered[target : target + size], whole.window(source - skipped, size))
        return gathered, stride
