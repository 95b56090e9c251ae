"""The op `head_linear`. Each head's matrix is like an expert whose rows are known beforehand."""

from __future__ import annotations

import math

import numpy as np

from linattn import dtypes
from linattn.errors import InputError
from linattn.integers import round_up
from linattn.operators.base import DTYPE, Input, Op, Signature, Spec
from linattn.operators.call import OUTPUT, Call, Exact, StepPlan, Tensors
from linattn.operators.experts import reference
from linattn.operators.linear.launches import MOST_ROWS, Ending, Routes, add_routed
from linattn.operators.linear.matrix import MAX_DEPTH, Matrix
from linattn.operators.linear.operand import PADDING, Operand
from linattn.operators.linear.ops import ROUND_X
from linattn.operators.linear.tiling import choose
from linattn.operators.teams import row_runs, rows_of
from linattn.runtime.graph import Graph
from linattn.runtime.tensor import Tensor


def _routes(graph: Graph, tokens: int, heads: int, tile: int) -> Routes:
    """Each head's rows, in tiles of this many. Row r belongs to head r % heads."""
    rows = np.full((heads, round_up(tokens, tile)), -1)
    rows[:, :tokens] = np.arange(tokens * heads).reshape(tokens, heads).T
    tiles = rows.reshape(-1, tile)
    owners = np.arange(heads).repeat(len(tiles) // heads)
    return Routes(graph.constant(np.column_stack([owners, tiles])).reshape(len(tiles), 1 + tile), share=1)


def _add_products(graph: Graph, x: Tensor, weights: Matrix, result: Tensor, may_round: bool) -> None:
    """`x` is [tokens, heads, K], and `result` is dense."""
    tokens, heads, depth = x.shape
    columns = weights.rows // heads
    most = min(MOST_ROWS, int(graph.caps.max_work / (2.0 * weights.rows * depth)))
    for run in row_runs(graph.device, tokens, heads * (max(depth, columns) + PADDING), most):
        count = run.stop - run.start
        tiling = choose(graph.device, count, weights.rows, weights, may_round)
        operand = Operand(rows_of(x, run, heads * depth).reshape(-1, depth))
        ending = Ending(rows_of(result, run, weights.rows).reshape(-1, columns))
        add_routed(graph, operand, weights, ending, [_routes(graph, count, heads, tiling.rows)], tiling)


def _head_linear(signature: Signature) -> Call:
    x, weight = signature.specs["x"], signature.specs["weight"]
    leading = x.shape[:-2]
    signature.match("x", ",".join([*map(str, leading), "H", "K"]))
    signature.match("weight")
    heads = signature.within("H", "x", 1)
    depth = signature.within("K", "x", 1, MAX_DEPTH)
    columns, left = divmod(signature.within("H*N", "weight", 1), heads)
    if left:
        raise InputError(f"weight has {weight.shape[0]} rows; expected a multiple of x's H={heads} heads")
    if weight.storage and any(rows % columns for rows in weight.storage[:2]):
        raise InputError(
            f"weight is larger than an allocation of {signature.device.name}, and is cut within a head"
        )
    may_round = signature.params["round_x"] or x.dtype != dtypes.FLOAT32

    def launch(graph: Graph, tensors: Tensors) -> None:
        rows = tensors["x"].reshape(math.prod(leading), heads, depth)
        _add_products(graph, rows, Matrix.of(weight, tensors["weight"]), tensors[OUTPUT + "out"], may_round)

    out = Spec((*leading, heads, columns), signature.dtype("x"))
    return Call(signature, {"out": out}, StepPlan(Exact(launch)))


Op(
    "head_linear",
    "Multiplies each head of x by the transpose of a matrix of its own.",
    {
        "x": Input("...,H,K", "rows of heads"),
        "weight": Input("H*N,K", "each head's rows in turn", takes_formats=True),
    },
    {"out": "...,H,N"},
    {"dtype": DTYPE, "round_x": ROUND_X},
    _head_linear,
    reference.head_linear,
)
