"""The ops `linear` and `embedding`: their arguments and checks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from linattn import dtypes
from linattn.errors import InputError
from linattn.integers import ceil_div
from linattn.operators.base import DTYPE, EPS, Input, Op, Param, Request, Spec
from linattn.operators.call import OUTPUT, Batch, Call, Exact, Tensors
from linattn.operators.linear import host, reference
from linattn.operators.linear.launches import Product, add_linear
from linattn.operators.linear.layout import ITEM
from linattn.operators.linear.matrix import MAX_DEPTH, WEIGHT_CONSTANTS, WEIGHT_INTS, Matrix
from linattn.operators.teams import row_runs, rows_of
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel

EMBEDDING = Kernel(
    "embedding",
    reads="ids weight",
    writes="result",
    ints=f"items {WEIGHT_INTS} first count total",
    constants=WEIGHT_CONSTANTS,
    host=host.embedding,
)

ROUND_X = Param(bool, False, "whether a float32 x may be rounded to 11 significant bits, for matrix units")


def _linear(request: Request) -> Call:
    specs, params, dims = request.specs, request.params, request.dims
    leading = request.match_rows("x", "K")
    for name in ("weight", "bias", "norm_weight"):
        request.match(name)
    depth, pairs = request.within("K", "x", 1, MAX_DEPTH), params["activation"] is not None
    if request.within("N", "weight", 1) % 2 and pairs:
        raise InputError(
            f"weight has N={dims['N']} rows; with an activation, expected pairs of a gate and a value"
        )
    rows, width = math.prod(leading), dims["N"] >> pairs
    request.match("residual", ",".join(map(str, (*leading, width))))

    def launch(graph: Graph, tensors: Tensors) -> None:
        x, result = tensors["x"].reshape(rows, depth), tensors[OUTPUT + "out"].reshape(rows, width)
        optional = map(tensors.get, ("bias", "residual", "norm_weight"))
        bias, residual, norm_weight = optional
        weights = Matrix.of(specs["weight"], tensors["weight"])
        product = Product(x, weights, result, pairs, bias, residual, norm_weight, params["eps"])
        add_linear(graph, product, params["round_x"])

    return Call(request, {"out": Spec((*leading, width), request.dtype("x"))}, Batch(Exact(launch)))


class _Embedding(Call):
    def screen(self, values: Mapping[str, Any]) -> None:
        ids, count = values["ids"], self.inputs["weight"].shape[0]
        if type(ids) is np.ndarray and (outside := ids[(ids < 0) | (ids >= np.int64(count))]).size:
            raise InputError(f"ids has {outside[0]}; weight has {count} rows, so expected 0 to {count - 1}")


def _embedding(request: Request) -> Call:
    request.match("weight")
    total, depth = request.within("N", "weight", 1), request.within("K", "weight", 1)
    ids = request.specs["ids"]

    def launch(graph: Graph, tensors: Tensors) -> None:
        weights = Matrix.of(request.specs["weight"], tensors["weight"])
        items = ceil_div(depth, ITEM if weights.layout.low else 8)
        for run in row_runs(graph.device, ids.size, depth):
            own = {
                "ids": rows_of(tensors["ids"], run, 1),
                "result": rows_of(tensors[OUTPUT + "out"], run, depth),
            }
            for first, part in weights.parts(graph.device):
                given = (
                    own | part.arguments(graph.device) | {"first": first, "count": part.rows, "total": total}
                )
                graph.launch_items(EMBEDDING, (run.stop - run.start) * items, **given)

    return _Embedding(
        request, {"out": Spec((*ids.shape, depth), request.dtype("weight"))}, Batch(Exact(launch))
    )


Op(
    "linear",
    "out = x weight^T + bias + residual, with the weights decoded exactly.",
    {
        "x": Input("...,K", "rows to multiply"),
        "weight": Input("N,K", "an array, or one from asarray(..., format=)", takes_formats=True),
        "bias": Input("N", "added to the product", optional=True),
        "residual": Input("...,N", "added last; of out's shape", optional=True),
        "norm_weight": Input("K", "if given, x first goes through rms_norm with this weight", optional=True),
    },
    {"out": "...,N"},
    {
        "activation": Param(("silu",), None, "'silu' makes each two columns a, b into one: silu(a) * b"),
        "eps": EPS,
        "dtype": DTYPE,
        "round_x": ROUND_X,
    },
    _linear,
    reference.linear,
)
Op(
    "embedding",
    "out = weight[ids], decoded exactly. An id outside the table is refused, or on a device gives NaN.",
    {
        "weight": Input("N,K", "an array, or one from asarray(..., format=)", takes_formats=True),
        "ids": Input("...", "rows of weight", types=(dtypes.INT32, dtypes.INT8, dtypes.UINT8)),
    },
    {"out": "...,K"},
    {"dtype": DTYPE},
    _embedding,
    reference.embedding,
)
