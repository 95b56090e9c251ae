"""The launches of a product with a matrix of weights."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from linattn import dtypes
from linattn.integers import ceil_div, round_up
from linattn.operators.copy import add_copy
from linattn.operators.linear.kernels import DIRECT, FINISH, MATRIX, PACKED
from linattn.operators.linear.layout import Layout
from linattn.operators.linear.matrix import Matrix
from linattn.operators.linear.operand import PADDING, Operand
from linattn.operators.linear.tiling import STRETCH, Tiling, choose
from linattn.operators.teams import row_runs, rows_of
from linattn.runtime.graph import Graph
from linattn.runtime.tensor import Tensor

MOST_ROWS = 2048  # of x at a time, which bounds the scratch
_STAGED_BYTES = 2**26  # likewise, of weights in the host's memory
_PREPARED_WEIGHTS = 2**24  # likewise, of a plain matrix that has to become float16
BYTE_WORK = 8  # the operations that reading a byte of weights counts as
_MATRIX_SPEEDUP = 8  # by which matrix units shorten a submission's work


class Routes(NamedTuple):
    """`routes` of linear.h."""

    tensor: Tensor
    share: int  # rows of the result for each row of x
    slots: Tensor | None = None

    @property
    def tiles(self) -> int:
        return self.tensor.shape[0]


class Ending(NamedTuple):
    """What becomes of a product's sums, as linear.h says. `result` is [rows, width]; all are dense."""

    result: Tensor
    pairs: bool = False
    bias: Tensor | None = None
    residual: Tensor | None = None
    cuts: tuple[int, ...] = ()
    rates: Tensor | None = None
    g: Tensor | None = None
    beta: Tensor | None = None
    strength: int = 0  # the place of beta's function in `STRENGTHS`

    @property
    def heads(self) -> int:
        return self.rates.size if self.rates else 0

    def rows(self, run: slice) -> Ending:
        gates = {"g": rows_of(self.g, run, self.heads), "beta": rows_of(self.beta, run, self.heads)}
        residual = rows_of(self.residual, run, self.result.shape[1])
        return self._replace(result=self.result[run], residual=residual, **gates)

    def arguments(self, columns: range) -> dict[str, Any]:
        width, together = self.result.shape[1], 4 >> self.pairs
        given = {name: getattr(self, name) for name in ("bias", "residual", "rates", "g", "beta", "heads")}
        given |= {"result": self.result if width else None, "width": width, "first": columns.start}
        given |= dict(zip(("cut1", "cut2", "cut3"), (*self.cuts, width, width, width), strict=False))
        starts = (width, self.result.start, self.residual.start if self.residual else 0)
        ends = () if self.heads else (columns.start, columns.stop)
        is_whole = not any(start % together for start in starts) and not any(end % 4 for end in ends)
        given |= {"PAIRS": self.pairs, "SECTIONS": bool(self.cuts), "STRENGTH": self.strength}
        return given | {"WHOLE_QUADS": is_whole}

    def apart(self) -> Iterator[tuple[int, int, Ending]]:
        """Each section and the gates as an ending of its own, with its first column and their number."""
        rows, width = self.result.shape
        ends = (0, *self.cuts, width, width + 2 * self.heads)
        for first, end in itertools.pairwise(ends):
            bias, count = self.bias and self.bias.window(first, end - first), end - first
            if first < width:
                yield (
                    first,
                    count,
                    Ending(self.result.window(rows * first, rows * count).reshape(rows, count), bias=bias),
                )
            elif count:
                yield first, count, self._replace(result=self.result[:, :0], bias=bias, cuts=())


def _stretch(graph: Graph, tiling: Tiling, depth: int) -> int:
    """How much of the depth a work-group takes."""
    if not tiling.loops:
        return depth
    longest = max(STRETCH, graph.caps.max_loop // tiling.loops // STRETCH * STRETCH)
    return min(round_up(ceil_div(depth, max(1, tiling.splits)), STRETCH), longest)


def _speed(tiling: Tiling) -> int:
    return _MATRIX_SPEEDUP if tiling.kernel in (MATRIX, DIRECT) else 1


def _multiply(
    graph: Graph,
    tiling: Tiling,
    x: Operand,
    weights: Matrix,
    ending: Ending,
    columns: range,
    waves: Iterable[Routes | None] = (None,),
) -> None:
    """`weights` has just the rows of these `columns`, for each expert if there are routes.

    Each of the `waves` has the routes of some of the result's rows.
    """
    kernel, rows, count = tiling.kernel, ending.result.shape[0], len(columns)
    stretch = _stretch(graph, tiling, weights.depth)
    splits = ceil_div(weights.depth, stretch)
    partial = graph.scratch(dtypes.FLOAT32, splits * rows, round_up(count, 4)) if splits > 1 else None
    sizes = {"rows": rows, "columns": count, "splits": splits}
    given = sizes | tiling.constants | x.arguments(kernel)
    given |= Ending(partial).arguments(range(round_up(count, 4))) if partial else ending.arguments(columns)
    given |= {
        "x_stride": x.x.shape[1],
        "stretch": stretch,
        "ROWS": tiling.rows,
        "COLUMNS": tiling.columns,
        "SHARED_WORDS": tiling.shared_words,
    }
    arithmetic = 2.0 * rows * count * weights.depth / _speed(tiling)
    reading = BYTE_WORK * weights.tensor.nbytes * min(1, rows * count / weights.rows)
    for routes in waves:
        tiles = routes.tiles if routes else ceil_div(rows, tiling.rows)
        given |= {"tiles": tiles, "share": routes.share if routes else 1}
        given |= {"routes": routes and routes.tensor, "slots": routes and routes.slots}
        work = max(arithmetic, reading) * min(1, tiles * tiling.rows / rows)
        for start, part in _bindable(graph, tiling, weights, count):
            own = part.arguments(graph) | {"first_expert": start // count, "experts": part.rows // count}
            if "X_UNITS" in kernel.constants:
                own |= {"X_UNITS": x.x.shape[1] > weights.depth, "WEIGHT_UNITS": part.has_units, "ALIGNED": 1}
            groups = tiles * splits * ceil_div(count, tiling.columns)
            graph.launch(kernel, groups, tiling.group, work * part.rows / weights.rows, **given | own)
    if partial:
        unused = dict.fromkeys(FINISH.ints + FINISH.constants, 0) | {"eps": 0.0, "ROWS": 1, "COLUMNS": 1}
        given = unused | sizes | ending.arguments(columns) | {"x": partial, "x_stride": partial.shape[1]}
        group = graph.device.group_size(128)
        graph.launch(FINISH, ceil_div(partial.size // (4 * splits), group), group, **given)


def _needs_preparing(tiling: Tiling, weights: Matrix) -> bool:
    if tiling.kernel is MATRIX and weights.is_plain_halves:
        return False
    return tiling.kernel in (MATRIX, PACKED) and not weights.has_units


def _bindable(graph: Graph, tiling: Tiling, weights: Matrix, unit: int) -> Iterator[tuple[int, Matrix]]:
    """The weights as the kernel can read them, in runs of whole experts."""
    if not _needs_preparing(tiling, weights):
        yield from weights.parts(graph.device, unit=unit)
        return
    for start, part in weights.parts(graph.device, _most_prepared(graph, weights), unit):
        halves = Operand(part.tensor.reshape(part.rows, part.depth)).in_halves(graph)
        yield (
            start,
            Matrix(halves, Layout(dtype=dtypes.FLOAT16), part.rows, part.depth, halves.shape[1], True),
        )


def _most_prepared(graph: Graph, weights: Matrix) -> int:
    return min(_PREPARED_WEIGHTS, graph.device.capacity(dtypes.FLOAT16)) // (weights.depth + PADDING)


def add_routed(
    graph: Graph, x: Operand, weights: Matrix, ending: Ending, waves: Iterable[Routes], tiling: Tiling
) -> None:
    """Each row of the result takes the weights of its expert. The tiling is that of the routes."""
    columns = range(ending.result.shape[1] << ending.pairs)
    _multiply(graph, tiling, x.ready_for(graph, tiling, weights.item), weights, ending, columns, waves)


def _staged(graph: Graph, weights: Matrix) -> Matrix:
    """A copy on the device, so that weights which several tiles read cross the bus once."""
    copy = graph.scratch(weights.tensor.dtype, weights.tensor.size)
    add_copy(graph, copy, weights.tensor)
    return weights._replace(tensor=copy)


def add_linear(graph: Graph, x: Operand, weights: Matrix, ending: Ending, may_round: bool) -> None:
    """With `may_round`, a float32 x may be rounded to float16's precision."""
    device, (rows, depth), width = graph.device, x.x.shape, ending.result.shape[1]
    runs = list(row_runs(device, rows, max(depth + PADDING, width), MOST_ROWS))
    splits_quads = any(cut % 4 for cut in (*ending.cuts, width * bool(ending.heads)))
    if splits_quads or len(ending.cuts) > 3 or (ending.cuts and len(runs) > 1):
        for first, count, own in ending.apart():
            add_linear(graph, x, weights.part(first, count), own, may_round)
        return
    for run in runs:
        count = run.stop - run.start
        tiling = choose(device, count, weights.rows, weights, may_round or x.x.dtype != dtypes.FLOAT32)
        ready = x.rows(run).ready_for(graph, tiling, weights.item)
        most = min(int(device.caps.max_work * _speed(tiling) / (2.0 * count * depth)), dtypes.MAX_ELEMENTS)
        if _needs_preparing(tiling, weights):
            most = min(most, _most_prepared(graph, weights))
        if (
            splits := ceil_div(depth, _stretch(graph, tiling, depth))
        ) > 1:  # their sums must fit a binding too
            most = min(most, device.capacity(dtypes.FLOAT32) // ((splits + 1) * count))
        stages = weights.on_host and count > tiling.rows
        if stages:
            most = min(most, _STAGED_BYTES * weights.rows // weights.tensor.nbytes)
        for first, some in weights.parts(device, most, unit=max(8, tiling.columns) if most >= 1024 else 8):
            source = _staged(graph, some) if stages else some
            _multiply(graph, tiling, ready, source, ending.rows(run), range(first, first + some.rows))
