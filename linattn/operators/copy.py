"""Copies and fills on the device: of dense tensors, of rows that a table names, and of views."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from linattn import dtypes
from linattn.integers import ceil_div, power_of_two
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor

_AXES = 4


def _copy_words(a: Any) -> None:
    count = a.items // ceil_div(a.words, a.RUN)
    for source, target in [(0, 0)] if a.rows is None else a.rows[: 2 * count].reshape(-1, 2).tolist():
        if target >= 0:
            values = 0 if a.source is None else a.source[source * a.words :][: a.words]
            a.target[target * a.words :][: a.words] = values


def _copy_view(a: Any) -> None:
    sizes = [getattr(a, f"size{axis}") for axis in range(1, _AXES)]
    index = np.unravel_index(np.arange(a.items), (a.items // math.prod(sizes), *sizes))
    source, target = (
        getattr(a, f"{name}_first") + sum(i * getattr(a, f"{name}{axis}") for axis, i in enumerate(index))
        for name in ("from", "to")
    )
    a.target[target] = a.source[source]


COPY_WORDS = Kernel(
    "copy_words", reads="source rows", writes="target", ints="items words", constants="RUN", host=_copy_words
)
COPY_VIEW = Kernel(
    "copy_view",
    reads="source",
    writes="target",
    ints="items size1 size2 size3 from_first from0 from1 from2 from3 to_first to0 to1 to2 to3",
    host=_copy_view,
)


def _add_words(graph: Graph, words: int, count: int, **buffers: Tensor | None) -> None:
    run = 1024 if "cpu" in graph.caps.features else 4
    given: dict[str, Any] = buffers
    graph.launch_items(COPY_WORDS, count * ceil_div(words, run), words=words, RUN=run, **given)


def add_copy(graph: Graph, target: Tensor, source: Tensor | None) -> None:
    """Copies `source` to `target`, or zeroes that. Both are dense, and whole 32-bit words."""
    target = target.view(dtypes.INT32)
    source = source and source.view(dtypes.INT32)
    step = graph.device.capacity(dtypes.INT32)
    for start in range(0, target.size, step):
        part = target[start : start + step]
        _add_words(graph, part.size, 1, source=source and source[start : start + step], target=part)


def add_row_copies(graph: Graph, target: Tensor, source: Tensor | None, rows: Tensor, words: int) -> None:
    """Copies or zeroes rows of `words` words. `rows` has pairs (source, target); a target of -1 is idle."""
    source = source and source.view(dtypes.INT32)
    _add_words(graph, words, rows.size // 2, source=source, target=target.view(dtypes.INT32), rows=rows)


def row_table(pairs: Sequence[tuple[int, int]]) -> bytes:
    """The `rows` for these pairs, with idle ones up to a power of two."""
    idle = power_of_two(max(2, len(pairs))) - len(pairs)
    return np.array([*pairs, *[(0, -1)] * idle], np.int32).tobytes()


def _joined_axes(target: Tensor, source: Tensor) -> list[tuple[int, int, int]]:
    """The size and both strides of each axis, with those joined that adjoin in both tensors."""
    axes: list[tuple[int, int, int]] = []
    for size, to, origin in zip(target.shape, target.strides, source.strides, strict=True):
        if axes and size != 1 and axes[-1][1:] == (size * to, size * origin):
            axes[-1] = (axes[-1][0] * size, to, origin)
        elif size != 1:
            axes.append((size, to, origin))
    return axes


def _as_words(tensor: Tensor) -> Tensor | None:
    """The same bytes as 32-bit elements, if each row is whole words."""
    per_word = 4 // tensor.dtype.itemsize
    counts = (tensor.start, *tensor.shape[-1:], *tensor.strides[:-1])
    if per_word > 1 and (tensor.strides[-1:] != (1,) or any(count % per_word for count in counts)):
        return None
    shape = (*tensor.shape[:-1], tensor.shape[-1] // per_word)
    strides = (*(stride // per_word for stride in tensor.strides[:-1]), tensor.strides[-1])
    return Tensor(tensor.buffer, dtypes.INT32, shape, strides, tensor.start // per_word)


def _add_strided(graph: Graph, target: Tensor, source: Tensor) -> None:
    shape, *strides = zip(*(_joined_axes(target, source) or [(1, 1, 1)]), strict=True)
    both = [
        dataclasses.replace(x, shape=shape, strides=s) for x, s in zip((target, source), strides, strict=True)
    ]
    words = [word for x in both if (word := _as_words(x))]
    target, source = both = words if target.dtype == source.dtype and len(words) == 2 else both
    extents = [x.extent() for x in both]
    fits = all(
        end - low <= graph.device.capacity(x.dtype) for x, (low, end) in zip(both, extents, strict=True)
    )
    if len(shape) > _AXES or not fits:
        sizes = [
            n if fits else (n - 1) * max(abs(a), abs(b))
            for n, a, b in zip(target.shape, target.strides, source.strides, strict=True)
        ]
        axis = sizes.index(min(sizes) if fits else max(sizes))
        half = target.shape[axis] // 2
        for part in (slice(half), slice(half, None)):
            index = (*[slice(None)] * axis, part)
            _add_strided(graph, target[index], source[index])
        return
    padding = _AXES - len(shape)
    given: dict[str, Any] = {f"size{axis}": n for axis, n in enumerate((1,) * padding + target.shape) if axis}
    for name, buffer, x, (low, end) in zip(("to", "from"), ("target", "source"), both, extents, strict=True):
        given |= {f"{name}{axis}": stride for axis, stride in enumerate((0,) * padding + x.strides)}
        given |= {f"{name}_first": x.start - low, buffer: x.window(low - x.start, end - low)}
    graph.launch_items(COPY_VIEW, target.size, **given)


def add_view_copy(graph: Graph, target: Tensor, source: Tensor) -> None:
    """Copies between views of one shape that do not overlap. Floats are converted to the target's type."""
    if not target.size:
        return
    if source.base is not None:
        source = dataclasses.replace(source, base=None).over(densified(graph, source.base))
    if target.base is None:
        return _add_strided(graph, target, source)
    whole = densified(graph, target.base)
    _add_strided(graph, dataclasses.replace(target, base=None).over(whole), source)
    add_view_copy(graph, target.base, whole)


def densified(graph: Graph, view: Tensor) -> Tensor:
    """A copy of a view in scratch memory."""
    dense = graph.scratch(view.dtype, *view.shape)
    add_view_copy(graph, dense, view)
    return dense
