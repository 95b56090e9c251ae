"""The op `experts`: its arguments and their checks."""

from __future__ import annotations

from linattn.errors import InputError
from linattn.operators.base import DTYPE, REQUIRED, Input, Op, Param, Signature, Spec
from linattn.operators.call import OUTPUT, Call, Exact, StepPlan, Tensors
from linattn.operators.experts import reference
from linattn.operators.experts.cache import MAX_EXPERTS
from linattn.operators.experts.launches import MAX_TOP, add_experts
from linattn.operators.linear.matrix import MAX_DEPTH, Matrix
from linattn.operators.linear.ops import ROUND_X
from linattn.runtime.graph import Graph


def _experts(signature: Signature) -> Call:
    specs, dims, params = signature.specs, signature.dims, signature.params
    leading = signature.match_rows("x", "D")
    for name, last in (("router_logits", "E"), ("shared", "D"), ("shared_gate", "1"), ("residual", "D")):
        signature.match(name, ",".join([*map(str, leading), last]))
    width, count = (
        signature.within("D", "x", 1, MAX_DEPTH),
        signature.within("E", "router_logits", 1, MAX_EXPERTS),
    )
    if params["top_k"] > min(count, MAX_TOP):
        raise InputError(f"top_k is {params['top_k']}; expected at most {min(count, MAX_TOP)}")
    if "shared_gate" in specs and "shared" not in specs:
        raise InputError("shared_gate is given without shared")
    dims["E*D"] = count * width
    signature.match("down_weight")
    dims["E*I"] = count * signature.within("I", "down_weight", 1, MAX_DEPTH)
    dims["E*2I"] = 2 * dims["E*I"]
    signature.match("up_weight")
    signature.match("gate_weight", "E*I,D" if "up_weight" in specs else "E*2I,D")
    for name, spec in specs.items():
        if spec.storage and any(rows % (spec.shape[0] // count) for rows in spec.storage[:2]):
            raise InputError(
                f"{name} is larger than an allocation of {signature.device.name}, "
                "and is cut within an expert: expected a number of experts that a larger power of two divides"
            )

    def launch(graph: Graph, tensors: Tensors) -> None:
        weights = {
            name: Matrix.of(spec, tensors[name]) for name, spec in specs.items() if name.endswith("_weight")
        }
        add_experts(graph, {**tensors, "result": tensors[OUTPUT + "out"]}, weights, params)

    return Call(signature, {"out": Spec((*leading, width), signature.dtype("x"))}, StepPlan(Exact(launch)))


Op(
    "experts",
    "Sends each row through its top_k experts, down(silu(gate x) * up x), and adds those up by their shares.",
    {
        "x": Input("...,D", "rows"),
        "router_logits": Input("...,E", "the largest choose a row's experts, and their softmax the shares"),
        "gate_weight": Input(
            "E*I,D or E*2I,D",
            "each expert's rows in turn; without up_weight, gate and up rows alternate",
            takes_formats=True,
        ),
        "up_weight": Input("E*I,D", "each expert's rows in turn", optional=True, takes_formats=True),
        "down_weight": Input("E*D,I", "each expert's rows in turn", takes_formats=True),
        "shared": Input("...,D", "a shared expert's output, which is added", optional=True),
        "shared_gate": Input("...,1", "its sigmoid multiplies shared", optional=True),
        "residual": Input("...,D", "added last", optional=True),
    },
    {"out": "...,D"},
    {
        "top_k": Param(int, REQUIRED, "experts for each row"),
        "normalize": Param(bool, True, "whether the softmax is over the chosen experts, and not over all"),
        "dtype": DTYPE,
        "round_x": ROUND_X,
    },
    _experts,
    reference.experts,
)
