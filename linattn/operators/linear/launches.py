"""The launches of a product with a matrix of weights."""

from __future__ import annotations

from typing import Any, NamedTuple

from linattn import dtypes
from linattn.integers import ceil_div, round_up
from linattn.operators.copy import add_view_copy
from linattn.operators.linear import host
from linattn.operators.linear.layout import Layout
from linattn.operators.linear.matrix import Matrix
from linattn.operators.linear.tiling import CPU, FINISH, MATRIX, ROWS, TILE_GROUPS, Tiling, choose
from linattn.operators.norm.op import add_rms_norm
from linattn.operators.teams import TEAM_VALUES, launch_teams, row_runs, rows_of
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor

PREPARE = Kernel(
    "linear_prepare",
    reads="x",
    writes="result",
    ints="rows depth result_stride",
    constants="ALIGNED TEAM",
    shared=TEAM_VALUES,
    host=host.linear_prepare,
)

MOST_ROWS = 2048  # of x at a time, which bounds the scratch
_PREPARED_WEIGHTS = 2**24  # likewise, of a plain matrix that has to become float16
_STRETCH = 256  # a depth is split at multiples of this
_MATRIX_SPEEDUP = 8  # by which matrix units shorten a submission's work


class Routes(NamedTuple):
    """`routes` of linear.h."""

    tensor: Tensor
    tiles: int
    experts: int
    share: int  # rows of the result for each row of x


class Product(NamedTuple):
    """All are dense.

    `x` is [rows, depth], and `result` and `residual` are [rows, columns or half of them].
    """

    x: Tensor
    weights: Matrix
    result: Tensor
    pairs: bool = False
    bias: Tensor | None = None
    residual: Tensor | None = None
    norm_weight: Tensor | None = None
    eps: float = 0.0
    routes: Routes | None = None


def _prepared(graph: Graph, x: Tensor, rows: int, depth: int) -> Tensor:
    result = graph.scratch(dtypes.FLOAT16, rows, round_up(depth + 2, 64))
    given = {"depth": depth, "result_stride": result.shape[1], "ALIGNED": depth % 4 == 0}
    launch_teams(graph, PREPARE, rows, depth, x=x, result=result, **given)
    return result


def _operand(graph: Graph, product: Product, tiling: Tiling) -> Product:
    """The product with an x that the kernel can read."""
    x, (rows, depth) = product.x, product.x.shape
    if product.norm_weight and not (tiling.kernel in (ROWS, CPU) and tiling.rows <= 8):
        x = graph.scratch(dtypes.FLOAT32, rows, depth)
        add_rms_norm(graph, depth, product.eps, x=product.x, weight=product.norm_weight, result=x)
        product = product._replace(norm_weight=None)
    if tiling.kernel is MATRIX and (x.dtype != dtypes.FLOAT16 or depth % 8):
        x = _prepared(graph, x, rows, depth)
    elif tiling.kernel is CPU and tiling.rows > 8 and x.dtype != dtypes.FLOAT32:
        x, narrow = graph.scratch(dtypes.FLOAT32, rows, depth), x
        add_view_copy(graph, x, narrow)
    return product._replace(x=x)


def _stretch(graph: Graph, tiling: Tiling, depth: int, groups: int) -> int:
    """How much of the depth a work-group takes."""
    if not tiling.loops:
        return depth
    wanted = min(graph.device.knob(TILE_GROUPS) * max(1, 64 // tiling.rows) // groups, depth // _STRETCH)
    longest = max(_STRETCH, graph.caps.max_loop // tiling.loops // _STRETCH * _STRETCH)
    return min(round_up(ceil_div(depth, max(1, wanted)), _STRETCH), longest)


def _multiply(graph: Graph, tiling: Tiling, product: Product, first: int, columns: int) -> None:
    """The columns from `first` on.

    `product.weights` has just their rows, for each expert if it has routes.
    """
    x, weights, result, pairs, bias, residual, norm_weight, eps, routes = product
    (rows, stride), skipped = result.shape, first >> pairs
    tiles = routes.tiles if routes else ceil_div(rows, tiling.rows)
    groups = tiles * ceil_div(columns, tiling.columns)
    stretch = _stretch(graph, tiling, weights.depth, groups)
    splits = ceil_div(weights.depth, stretch)
    ending: dict[str, Any] = {
        "result": result.window(skipped, result.size - skipped),
        "residual": residual and residual.window(skipped, result.size - skipped),
        "bias": bias and bias.window(first, columns),
        "result_stride": stride,
        "PAIRS": pairs,
    }
    given: dict[str, Any] = {
        "rows": rows,
        "columns": columns,
        "tiles": tiles,
        "splits": splits,
        "stretch": stretch,
    }
    given |= {
        "eps": eps,
        "share": routes.share if routes else 1,
        "ROWS": tiling.rows,
        "COLUMNS": tiling.columns,
    }
    partial = graph.scratch(dtypes.FLOAT32, splits * rows, round_up(columns, 4)) if splits > 1 else None
    own = {"result": partial, "result_stride": partial.shape[1], "PAIRS": 0} if partial else ending
    own = own | tiling.constants | {"x": x, "x_stride": x.shape[1], "norm_weight": norm_weight}
    work = 2.0 * rows * columns * weights.depth / (_MATRIX_SPEEDUP if tiling.kernel is MATRIX else 1)
    for start, part in _bindable(graph, tiling, weights, columns):
        arguments = given | own | part.arguments(graph.device)
        arguments |= {
            "routes": routes and routes.tensor,
            "first_expert": start // columns,
            "experts": part.rows // columns,
        }
        if tiling.kernel is MATRIX:
            arguments |= {"X_UNITS": x.shape[1] > weights.depth, "WEIGHT_UNITS": part.has_units, "ALIGNED": 1}
        graph.launch(
            tiling.kernel, groups * splits, tiling.group, work * part.rows / weights.rows, **arguments
        )
    if partial:
        unused = dict.fromkeys(FINISH.ints + FINISH.constants, 0) | {"eps": 0.0, "ROWS": 1, "COLUMNS": 1}
        sizes = {"rows": rows, "columns": columns, "splits": splits, "x_stride": partial.shape[1]}
        group = graph.device.group_size(128)
        graph.launch(
            FINISH, ceil_div(partial.size // (4 * splits), group), group, x=partial, **unused | sizes | ending
        )


def _needs_preparing(tiling: Tiling, weights: Matrix) -> bool:
    is_ready = weights.has_units or (weights.tensor.dtype == dtypes.FLOAT16 and weights.stride % 8 == 0)
    return tiling.kernel is MATRIX and not is_ready


def _bindable(graph: Graph, tiling: Tiling, weights: Matrix, unit: int) -> Any:
    """The weights as the kernel can read them, in runs of whole experts."""
    if not _needs_preparing(tiling, weights):
        yield from weights.parts(graph.device, unit=unit)
        return
    for start, part in weights.parts(graph.device, _most_prepared(graph, weights), unit):
        halves = _prepared(graph, part.tensor, part.rows, part.depth)
        yield (
            start,
            Matrix(halves, Layout(dtype=dtypes.FLOAT16), part.rows, part.depth, halves.shape[1], True),
        )


def _most_prepared(graph: Graph, weights: Matrix) -> int:
    return min(_PREPARED_WEIGHTS, graph.device.capacity(dtypes.FLOAT16)) // (weights.depth + 66)


def add_routed(graph: Graph, product: Product, tiling: Tiling) -> None:
    """Each row of the result takes the weights of its expert. The tiling is that of the routes."""
    assert product.routes is not None
    _multiply(
        graph, tiling, _operand(graph, product, tiling), 0, product.weights.rows // product.routes.experts
    )


def add_linear(graph: Graph, product: Product, may_round: bool) -> None:
    """With `may_round`, a float32 x may be rounded to float16's precision."""
    device, weights, (rows, depth), width = (
        graph.device,
        product.weights,
        product.x.shape,
        product.result.shape[1],
    )
    for run in row_runs(device, rows, max(depth + 66, width), MOST_ROWS):
        count = run.stop - run.start
        tiling = choose(device, count, weights.rows, weights, may_round or product.x.dtype != dtypes.FLOAT32)
        part = product._replace(
            x=product.x[run], result=product.result[run], residual=rows_of(product.residual, run, width)
        )
        part = _operand(graph, part, tiling)
        speed = _MATRIX_SPEEDUP if tiling.kernel is MATRIX else 1
        most = min(int(device.caps.max_work * speed / (2.0 * count * depth)), dtypes.MAX_ELEMENTS)
        if _needs_preparing(tiling, weights):
            most = min(most, _most_prepared(graph, weights))
        if splits := tiling.loops * depth // device.caps.max_loop:  # their sums must fit a binding too
            most = min(most, device.capacity(dtypes.FLOAT32) // ((splits + 2) * count))
        for first, some in weights.parts(device, most, unit=max(8, tiling.columns) if most >= 1024 else 8):
            _multiply(graph, tiling, part._replace(weights=some), first, some.rows)
