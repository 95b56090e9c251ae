"""The ops `linear` and `embedding`: their arguments and checks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from linattn import dtypes
from linattn.errors import InputError
from linattn.integers import ceil_div
from linattn.operators.base import DTYPE, EPS, Input, Op, Param, Signature, Spec
from linattn.operators.call import OUTPUT, Call, Exact, StepPlan, Tensors
from linattn.operators.linear import host, reference
from linattn.operators.linear.launches import Ending, add_linear
from linattn.operators.linear.matrix import MAX_DEPTH, WEIGHT_CONSTANTS, WEIGHT_INTS, WEIGHT_SHARED, Matrix
from linattn.operators.linear.operand import Operand
from linattn.operators.teams import row_runs, rows_of
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel

EMBEDDING = Kernel(
    "embedding",
    reads="ids weight codebook",
    writes="result",
    ints=f"items {WEIGHT_INTS} first count total",
    floats="scale",
    constants=WEIGHT_CONSTANTS,
    shared=WEIGHT_SHARED,
    host=host.embedding,
)

ROUND_X = Param(bool, False, "whether a float32 x may be rounded to about 11 significant bits, for speed")


def _check_operand(signature: Signature, shape: tuple[int, ...]) -> None:
    specs, params = signature.specs, signature.params
    signature.match("gate", ",".join(map(str, shape)))
    signature.match("norm_weight")
    width, interleave = signature.dims.get("D", shape[-1]), params["interleave"]
    if not width or shape[-1] % (width * interleave):
        raise InputError(
            f"norm_weight has D={width} and interleave is {interleave}; expected their product to divide "
            f"K={shape[-1]}"
        )
    if interleave > 1 and "gate" in specs and params["gate_activation"] != "silu":
        raise InputError("interleave is given with a sigmoid gate; expected silu")


def _result_width(signature: Signature) -> int:
    """The columns of `out`."""
    specs, params, columns = signature.specs, signature.params, signature.within("N", "weight", 1)
    signature.match("rates")
    gates = 2 * signature.within("H", "rates", 1, columns // 2) if "rates" in specs else 0
    if (gates or params["sections"]) and (params["activation"] or "residual" in specs):
        raise InputError("rates and sections cannot be given with an activation or a residual")
    if params["activation"] and columns % 2:
        raise InputError(
            f"weight has N={columns} rows; with an activation, expected pairs of a gate and a value"
        )
    width = columns // 2 if params["activation"] else columns - gates
    if params["sections"] and sum(params["sections"]) != width:
        raise InputError(f"sections add up to {sum(params['sections'])}; expected the {width} columns of out")
    return width


def _linear(signature: Signature) -> Call:
    specs, params = signature.specs, signature.params
    leading = signature.match_rows("x", "K")
    signature.match("weight")
    signature.match("bias")
    rows, depth, width = (
        math.prod(leading),
        signature.within("K", "x", 1, MAX_DEPTH),
        _result_width(signature),
    )
    _check_operand(signature, (*leading, depth))
    signature.match("residual", ",".join(map(str, (*leading, width))))
    strength = list(reference.STRENGTHS).index(params["beta_activation"])
    if strength and "rates" not in specs:
        raise InputError("beta_activation is given without rates")

    def launch(graph: Graph, tensors: Tensors) -> None:
        get, sigmoid = tensors.get, params["gate_activation"] == "sigmoid"
        x = tensors["x"].reshape(rows, depth)
        operand = Operand(x, get("norm_weight"), params["eps"], get("gate"), sigmoid, params["interleave"])
        result, cuts = (
            tensors[OUTPUT + "out"].reshape(rows, width),
            tuple(itertools.accumulate(params["sections"] or ()))[:-1],
        )
        gates = get("rates"), get(OUTPUT + "g"), get(OUTPUT + "beta"), strength
        ending = Ending(result, bool(params["activation"]), get("bias"), get("residual"), cuts, *gates)
        add_linear(graph, operand, Matrix.of(specs["weight"], tensors["weight"]), ending, params["round_x"])

    outputs = {
        "out": Spec((rows * width,) if params["sections"] else (*leading, width), signature.dtype("x"))
    }
    if "rates" in specs:
        outputs |= dict.fromkeys(("g", "beta"), Spec((*leading, signature.dims["H"]), dtypes.FLOAT32))
    return Call(signature, outputs, StepPlan(Exact(launch)))


class _Embedding(Call):
    def screen(self, values: Mapping[str, Any]) -> None:
        ids, count = values["ids"], self.inputs["weight"].shape[0]
        if type(ids) is np.ndarray and (outside := ids[(ids < 0) | (ids >= np.int64(count))]).size:
            raise InputError(f"ids has {outside[0]}; weight has {count} rows, so expected 0 to {count - 1}")


def _embedding(signature: Signature) -> Call:
    signature.match("weight")
    total, depth = signature.within("N", "weight", 1), signature.within("K", "weight", 1)
    ids = signature.specs["ids"]

    def launch(graph: Graph, tensors: Tensors) -> None:
        weights = Matrix.of(signature.specs["weight"], tensors["weight"])
        items = ceil_div(depth, weights.item)
        for run in row_runs(graph.device, ids.size, depth):
            own = {
                "ids": rows_of(tensors["ids"], run, 1),
                "result": rows_of(tensors[OUTPUT + "out"], run, depth),
                "scale": signature.params["scale"],
            }
            for first, part in weights.parts(graph.device):
                given = (
                    own
                    | part.arguments(graph)
                    | {"SHARED_WORDS": 0, "first": first, "count": part.rows, "total": total}
                )
                graph.launch_items(EMBEDDING, (run.stop - run.start) * items, **given)

    return _Embedding(
        signature, {"out": Spec((*ids.shape, depth), signature.dtype("weight"))}, StepPlan(Exact(launch))
    )


Op(
    "linear",
    "out = x weight^T + bias + residual, with the weights decoded exactly.",
    {
        "x": Input("...,K", "rows to multiply"),
        "weight": Input("N,K", "an array, or one from asarray(..., format=)", takes_formats=True),
        "bias": Input("N", "added to the product", optional=True),
        "residual": Input("...,N", "added last; of out's shape", optional=True),
        "norm_weight": Input(
            "D", "if given, every D elements of x first go through rms_norm with it", optional=True
        ),
        "gate": Input("...,K", "if given, its gate_activation then multiplies x", optional=True),
        "rates": Input(
            "H",
            "the last 2H columns a, b leave out, as g = rates * softplus(a) and beta = beta_activation(b)",
            optional=True,
        ),
    },
    {"out": "...,N", "g": "...,H", "beta": "...,H"},
    {
        "gate_activation": Param(("silu", "sigmoid"), "silu", "the function of the gate"),
        "beta_activation": Param(tuple(reference.STRENGTHS), "sigmoid", "makes beta, if there are rates"),
        "interleave": Param(int, 1, "reorders the K / D heads of x, as in rms_norm"),
        "sections": Param(
            list, None, "widths that cut out's columns; it is then flat, with each [..., n] in turn"
        ),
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
    "out = scale * weight[ids], decoded exactly. An unknown id is refused, or on a device gives NaN.",
    {
        "weight": Input("N,K", "an array, or one from asarray(..., format=)", takes_formats=True),
        "ids": Input("...", "rows of weight", types=(dtypes.INT32, dtypes.INT8, dtypes.UINT8)),
    },
    {"out": "...,K"},
    {"scale": Param(float, 1.0, "multiplies the rows"), "dtype": DTYPE},
    _embedding,
    reference.embedding,
)
