"""The ops `gated_activation` and `delta_gates`."""

from __future__ import annotations

import math
from typing import Any

from linattn import dtypes
from linattn.integers import ceil_div
from linattn.operators.activation import reference
from linattn.operators.base import DTYPE, Input, Op, Param, Request, Spec
from linattn.operators.call import OUTPUT, Batch, Call, Exact, Tensors
from linattn.operators.teams import row_runs, rows_of
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor


def _host_activation(a: Any) -> None:
    activation = "sigmoid" if a.SIGMOID else "silu"
    a.result[: a.size] = reference.gated_activation(a.gate[: a.size], a.up[: a.size], activation)["out"]


def _host_gates(a: Any) -> None:
    found = reference.delta_gates(
        a.ab[: 2 * a.items].reshape(-1, 2 * a.heads), a.rate[: a.heads], a.bias[: a.heads]
    )
    a.g[: a.items], a.beta[: a.items] = found["g"].ravel(), found["beta"].ravel()


GATED_ACTIVATION = Kernel(
    "gated_activation",
    reads="gate up",
    writes="result",
    ints="items size",
    constants="SIGMOID ALIGNED",
    host=_host_activation,
)
DELTA_GATES = Kernel(
    "delta_gates", reads="ab rate bias", writes="g beta", ints="items heads", host=_host_gates
)


def add_gated_activation(
    graph: Graph, gate: Tensor, up: Tensor, result: Tensor, sigmoid: bool = False
) -> None:
    quad = 4 if gate.size % 4 == 0 else 1
    for run in row_runs(graph.device, gate.size // quad, quad):
        own = {name: rows_of(x, run, quad) for name, x in (("gate", gate), ("up", up), ("result", result))}
        size = own["gate"].size
        graph.launch_items(
            GATED_ACTIVATION, ceil_div(size, 4), size=size, SIGMOID=sigmoid, ALIGNED=quad == 4, **own
        )


def _gated_activation(request: Request) -> Call:
    shape = (*request.match_rows("gate", "D"), request.dims["D"])
    request.match("up", ",".join(map(str, shape)))

    def launch(graph: Graph, tensors: Tensors) -> None:
        sigmoid = request.params["activation"] == "sigmoid"
        add_gated_activation(graph, tensors["gate"], tensors["up"], tensors[OUTPUT + "out"], sigmoid)

    return Call(request, {"out": Spec(shape, request.dtype("gate"))}, Batch(Exact(launch)))


def _delta_gates(request: Request) -> Call:
    request.match("rate")
    request.match("bias")
    heads = request.within("H", "rate", 1)
    request.dims["2H"] = 2 * heads
    leading = request.match_rows("ab", "2H")

    def launch(graph: Graph, tensors: Tensors) -> None:
        for run in row_runs(graph.device, math.prod(leading), 2 * heads):
            given = {name: rows_of(tensors[OUTPUT + name], run, heads) for name in ("g", "beta")}
            given |= {
                "ab": rows_of(tensors["ab"], run, 2 * heads),
                "rate": tensors["rate"],
                "bias": tensors["bias"],
            }
            graph.launch_items(DELTA_GATES, given["g"].size, heads=heads, **given)

    outputs = dict.fromkeys(("g", "beta"), Spec((*leading, heads), dtypes.FLOAT32))
    return Call(request, outputs, Batch(Exact(launch)))


Op(
    "gated_activation",
    "out = activation(gate) * up.",
    {"gate": Input("...,D", "goes through the activation"), "up": Input("...,D", "is multiplied by that")},
    {"out": "...,D"},
    {"activation": Param(("silu", "sigmoid"), "silu", "the function of the gate"), "dtype": DTYPE},
    _gated_activation,
    reference.gated_activation,
)
Op(
    "delta_gates",
    "The gates of Gated DeltaNet, in float32: g = rate * softplus(a + bias); beta = sigmoid(b).",
    {
        "ab": Input("...,2H", "a and then b"),
        "rate": Input("H", "-exp(A_log)"),
        "bias": Input("H", "dt_bias"),
    },
    {"g": "...,H", "beta": "...,H"},
    {},
    _delta_gates,
    reference.delta_gates,
)
