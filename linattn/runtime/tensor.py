"""A shape, strides and an element type over one of a graph's buffers."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from linattn.errors import InputError, SliceError

UNBOUND = -1


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, slots=True)
class Tensor:
    """Element i is `start + sum(i * strides)` elements into the buffer. Slices and reshapes are views.

    Strides cannot describe every reshape of a slice. Such a view has a `base`, and its `start` and
    `strides` count that tensor's elements in row-major order.
    """

    buffer: int  # its number in the graph
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int = 0
    base: Tensor | None = None

    @classmethod
    def dense(cls, buffer: int, dtype: np.dtype, shape: Sequence[int], start: int = 0) -> Tensor:
        return cls(buffer, dtype, tuple(shape), _dense_strides(shape), start)

    @classmethod
    def unbound(cls, dtype: np.dtype) -> Tensor:
        """For a buffer that a kernel is compiled to have, but that this launch does not touch."""
        return cls(UNBOUND, dtype, (0,), (1,))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether the elements lie one after another in the buffer."""
        runs = self.runs()
        return self.base is None and (not self.size or not runs or runs == [(self.size, 1)])

    def runs(self) -> list[tuple[int, int]]:
        """The size and stride of each axis, without axes of size 1 and with adjoining ones joined."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if runs and size != 1 and runs[-1][1] == size * stride:
                runs[-1] = (runs[-1][0] * size, stride)
            elif size != 1:
                runs.append((size, stride))
        return runs

    def extent(self) -> tuple[int, int]:
        """The first element of the buffer that the tensor touches, and the one after the last."""
        if not self.size:
            return self.start, self.start
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0)
        return self.start + below, self.start + above + 1

    def window(self, first: int, count: int) -> Tensor:
        """`count` elements of the buffer from this tensor's element `first` on, also past its end.

        A program serves calls of several lengths, so it binds the room that any of them may need.
        """
        return Tensor(self.buffer, self.dtype, (count,), (1,), self.start + first)

    def over(self, buffer: Tensor) -> Tensor:
        """The same view of the elements of another, dense tensor."""
        if self.base is not None:
            return replace(self, buffer=buffer.buffer, base=self.base.over(buffer))
        return replace(self, buffer=buffer.buffer, start=buffer.start + self.start)

    def view(self, dtype: np.dtype) -> Tensor:
        """The bytes of a dense tensor as a row of another type."""
        old, new = self.dtype.itemsize, dtype.itemsize
        return Tensor(self.buffer, dtype, (self.size * old // new,), (1,), self.start * old // new)

    def transposed(self, *axes: int) -> Tensor:
        shape, strides = (tuple(values[axis] for axis in axes) for values in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def __getitem__(self, index: Any) -> Tensor:
        """NumPy's basic slicing: integers, slices, `...` and `None`."""
        items = list(index) if type(index) is tuple else [index]
        gaps = [at for at, item in enumerate(items) if item is Ellipsis]
        named = sum(item is not None for item in items) - len(gaps)
        if named > len(self.shape) or len(gaps) > 1:
            raise SliceError(f"index is {index!r}; expected at most {len(self.shape)} axes and one '...'")
        gap = gaps[0] if gaps else len(items)
        items[gap : gap + 1] = [slice(None)] * (len(self.shape) - named)
        axes, start, kept = zip(self.shape, self.strides, strict=True), self.start, []
        for item in items:
            size, stride = (1, 0) if item is None else next(axes)
            chosen = _chosen(slice(None) if item is None else item, size)
            if isinstance(chosen, int):
                start += chosen * stride
            else:
                start += chosen.start * stride * bool(chosen)
                kept.append((len(chosen), chosen.step * stride))
        return replace(self, shape=tuple(n for n, _ in kept), strides=tuple(s for _, s in kept), start=start)

    def reshape(self, *shape: int) -> Tensor:
        """One size may be -1, which stands for the rest."""
        known = math.prod(size for size in shape if size != -1)
        sizes = tuple(self.size // max(1, known) if size == -1 else size for size in shape)
        is_ambiguous = shape.count(-1) > (known > 0)
        if is_ambiguous or min(sizes, default=0) < 0 or math.prod(sizes) != self.size:
            raise InputError(f"shape is {list(shape)}; expected one with {self.size} elements")
        if not self.size:
            return Tensor.dense(self.buffer, self.dtype, sizes)
        runs, strides = self.runs(), []
        left, stride = 1, 1
        for size in reversed(sizes):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return Tensor(self.buffer, self.dtype, sizes, _dense_strides(sizes), 0, self)
            strides.append(stride)
            left, stride = left // size, stride * size
        return replace(self, shape=sizes, strides=tuple(reversed(strides)))


def _chosen(item: Any, size: int) -> int | range:
    try:
        if isinstance(item, bool | np.bool_):
            raise TypeError
        return range(size)[item if isinstance(item, slice) else operator.index(item)]
    except IndexError:
        raise SliceError(f"index {item} is outside an axis of size {size}") from None
    except (TypeError, ValueError):
        raise SliceError(
            f"index has {item!r}; expected an integer, a slice of integers with a step other than 0, "
            "'...' or None"
        ) from None
