"""The op `gated_activation`."""

from __future__ import annotations

from typing import Any

from linattn.integers import ceil_div
from linattn.operators.activation import reference
from linattn.operators.base import DTYPE, Input, Op, Param, Request, Spec
from linattn.operators.call import OUTPUT, Batch, Call, Exact, Tensors
from linattn.operators.teams import row_runs, rows_of
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor

GATE_FUNCTION = Param(("silu", "sigmoid"), "silu", "the function of the gate")


def _host_activation(a: Any) -> None:
    activation = "sigmoid" if a.SIGMOID else "silu"
    a.result[: a.size] = reference.gated_activation(a.gate[: a.size], a.up[: a.size], activation)["out"]


GATED_ACTIVATION = Kernel(
    "gated_activation",
    reads="gate up",
    writes="result",
    ints="items size",
    constants="SIGMOID ALIGNED",
    host=_host_activation,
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


Op(
    "gated_activation",
    "out = activation(gate) * up.",
    {"gate": Input("...,D", "goes through the activation"), "up": Input("...,D", "is multiplied by that")},
    {"out": "...,D"},
    {"activation": GATE_FUNCTION, "dtype": DTYPE},
    _gated_activation,
    reference.gated_activation,
)
