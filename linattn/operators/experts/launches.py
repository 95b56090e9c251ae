"""The launches of `experts`, and the NumPy forms of its own kernels."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.integers import ceil_div
from linattn.operators.activation.launches import add_elementwise
from linattn.operators.experts import reference
from linattn.operators.experts.cache import CachedExperts
from linattn.operators.experts.routing import Routing, add_routing
from linattn.operators.linear.launches import MOST_ROWS, Ending, Routes, add_routed
from linattn.operators.linear.matrix import Matrix
from linattn.operators.linear.operand import PADDING, Operand
from linattn.operators.linear.tiling import Tiling, choose
from linattn.operators.teams import row_runs, rows_of, whole_team
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor

# From so many rows for each expert, a prompt needs nearly all, and they are fetched before it is routed.
_ROWS_FOR_ALL = 16


def _group(a: Any) -> None:
    chosen = a.chosen[: 2 * a.rows : 2]
    if a.routes is None:
        a.counts[: a.groups] = np.bincount(chosen, minlength=a.groups)
        return
    routes, tile = a.routes[: a.tiles * (1 + a.tile)].reshape(a.tiles, -1), 0
    for expert in range(a.groups):
        rows = np.flatnonzero(chosen == expert).tolist()
        for first in range(0, len(rows), a.tile):
            routes[tile] = [expert, *rows[first : first + a.tile], *[-1] * (first + a.tile - len(rows))]
            tile += 1
    routes[tile:, 0] = -1


def _combine(a: Any) -> None:
    tokens = a.items // ceil_div(a.width, 4)

    def rows(buffer: Any, *shape: int) -> Any:
        return None if buffer is None else buffer[: tokens * int(np.prod(shape))].reshape(tokens, *shape)

    out = (rows(a.shares, a.TOP, 1).astype(np.float64) * rows(a.y, a.TOP, a.width)).sum(axis=1)
    extras = rows(a.shared_out, a.width), rows(a.shared_gate, 1), rows(a.residual, a.width)
    rows(a.result, a.width)[:] = reference.with_extras(out, *extras)


GROUP = Kernel(
    "experts_group",
    reads="chosen",
    writes="routes",
    updates="counts",
    ints="rows tile tiles",
    constants="ALIGNED",
    shared={"found": ("int", "GROUP")},
    host=_group,
)
COMBINE = Kernel(
    "experts_combine",
    reads="y shares shared_out shared_gate residual",
    writes="result",
    ints="items width",
    constants="ALIGNED TOP",
    host=_combine,
)


def _grouped(graph: Graph, chosen: Tensor, experts: int, tile: int) -> Tensor:
    """The routes with tiles of this many rows, sorted by expert."""
    rows = chosen.shape[0]
    tiles = min(rows, (rows + min(rows, experts) * (tile - 1)) // tile)
    counts, routes = graph.scratch(dtypes.INT32, experts), graph.scratch(dtypes.INT32, tiles, 1 + tile)
    given: dict[str, Any] = {"chosen": chosen, "counts": counts, "rows": rows, "tile": tile, "tiles": tiles}
    for target in (None, routes):
        graph.launch(GROUP, experts, whole_team(graph.device, 128), routes=target, ALIGNED=0, **given)
    return routes


class _Product(NamedTuple):
    """With one of the experts' matrices."""

    weights: Matrix
    columns: int
    tiling: Tiling
    waves: Iterable[Routes]

    def of(self, graph: Graph, x: Tensor, rows: int, pairs: bool = False) -> Tensor:
        result = graph.scratch(dtypes.FLOAT32, rows, self.columns >> pairs)
        add_routed(graph, Operand(x), self.weights, Ending(result, pairs), self.waves, self.tiling)
        return result


def _add_run(
    graph: Graph,
    tensors: Mapping[str, Any],
    weights: Mapping[str, Matrix],
    caches: Mapping[str, CachedExperts],
    params: Mapping[str, Any],
) -> None:
    device, x, top = graph.device, tensors["x"], params["top_k"]
    (tokens, width), experts = x.shape, tensors["router_logits"].size // x.shape[0]
    rows, inner = tokens * top, weights["down_weight"].depth
    chosen, shares = graph.scratch(dtypes.INT32, rows, 2), graph.scratch(dtypes.FLOAT32, rows)
    add_routing(graph, Routing.of(params), tensors["router_logits"], tensors["router_bias"], chosen, shares)

    may_round, usual = params["round_x"] or x.dtype != dtypes.FLOAT32, max(1, rows // experts)
    usual += usual // 2  # so that most experts need one tile
    grouped: dict[int, Tensor] = {}
    products = {}
    for name, matrix in weights.items():
        columns, cache = matrix.rows // experts, caches.get(name)
        tiling = choose(device, usual, columns * min(rows, experts), matrix, may_round)
        # Sorted rows need each expert in one wave after another, so that it is fetched once.
        if tiling.rows not in grouped and (tiling.rows > 1 or (cache and cache.takes_waves(rows))):
            grouped[tiling.rows] = _grouped(graph, chosen, experts, tiling.rows)
        routes = Routes(grouped.get(tiling.rows, chosen), share=1 if name == "down_weight" else top)
        if cache:
            products[name] = _Product(cache.matrix, columns, tiling, cache.waves(routes))
        else:
            products[name] = _Product(matrix, columns, tiling, [routes])

    if params["activation"] == "squared_relu":
        hidden = graph.scratch(dtypes.FLOAT32, rows, inner)
        up = products["up_weight"].of(graph, x, rows)
        add_elementwise(graph, up, None, hidden, function="squared_relu")
    elif "up_weight" in weights:
        hidden = graph.scratch(dtypes.FLOAT32, rows, inner)
        gate, up = (products[name].of(graph, x, rows) for name in ("gate_weight", "up_weight"))
        add_elementwise(graph, gate, up, hidden, function="silu")
    else:
        hidden = products["gate_weight"].of(graph, x, rows, pairs=True)
    given = {name: tensors[name] for name in ("shared_gate", "residual", "result")}
    given |= {
        "y": products["down_weight"].of(graph, hidden, rows),
        "shares": shares,
        "shared_out": tensors["shared"],
    }
    graph.launch_items(
        COMBINE, tokens * ceil_div(width, 4), TOP=top, width=width, ALIGNED=width % 4 == 0, **given
    )


def add_experts(
    graph: Graph, tensors: Mapping[str, Tensor], weights: Mapping[str, Matrix], params: Mapping[str, Any]
) -> None:
    """`tensors` are the op's inputs and `result`."""
    width, experts, top = tensors["x"].shape[-1], tensors["router_logits"].shape[-1], params["top_k"]
    inner, widths = weights["down_weight"].depth, {"router_logits": experts, "shared_gate": 1}
    most = min(MOST_ROWS, int(graph.caps.max_work / (4.0 * top * width * inner)))
    widest = max(experts, top * (max(width, 2 * inner) + PADDING))
    tokens, caches = tensors["x"].size // width, {}
    for name, matrix in weights.items():
        if shape := matrix.cache:
            caches[name] = CachedExperts(graph, matrix, shape, scans=tokens * top > experts)
            if shape.fetches_early and tokens * top >= _ROWS_FOR_ALL * experts:
                caches[name].fetch_all()
    for run in row_runs(graph.device, tokens, widest, most):
        names = ("x", "router_logits", "shared", "shared_gate", "residual", "result")
        own = {name: rows_of(tensors.get(name), run, widths.get(name, width)) for name in names}
        own["router_bias"] = tensors.get("router_bias")
        _add_run(graph, own | {"x": own["x"].reshape(-1, width)}, weights, caches, params)
