"""The op `experts`: its arguments and their checks."""

from __future__ import annotations

from linattn.errors import InputError
from linattn.operators.base import DTYPE, REQUIRED, Input, Op, Param, Signature, Spec
from linattn.operators.call import OUTPUT, Call, Exact, StepPlan, Tensors
from linattn.operators.experts import reference
from linattn.operators.experts.cache import MAX_EXPERTS
from linattn.operators.experts.launches import add_experts
from linattn.operators.experts.routing import Routing
from linattn.operators.linear.matrix import MAX_DEPTH, Matrix
from linattn.operators.linear.ops import ROUND_X
from linattn.runtime.graph import Graph


def _check_routing(signature: Signature, count: int) -> None:
    routing = Routing.of(signature.params)
    signature.match("router_bias")
    if routing.scoring != "sigmoid" and ("router_bias" in signature.specs or routing.groups > 1):
        raise InputError("router_bias and groups need scoring='sigmoid'")
    if fault := routing.fault(count):
        raise InputError(fault)


def _check_activation(signature: Signature) -> None:
    specs = signature.specs
    if signature.params["activation"] == "silu":
        if "gate_weight" not in specs:
            raise InputError("experts needs the input gate_weight, unless activation='squared_relu'")
    elif "gate_weight" in specs or "up_weight" not in specs:
        raise InputError("activation='squared_relu' has no gate; expected up_weight without gate_weight")


def _experts(signature: Signature) -> Call:
    specs, dims, params = signature.specs, signature.dims, signature.params
    leading = signature.match_rows("x", "D")
    for name, last in (("router_logits", "E"), ("shared", "D"), ("shared_gate", "1"), ("residual", "D")):
        signature.match(name, ",".join([*map(str, leading), last]))
    width, count = (
        signature.within("D", "x", 1, MAX_DEPTH),
        signature.within("E", "router_logits", 1, MAX_EXPERTS),
    )
    _check_routing(signature, count)
    _check_activation(signature)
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
    "Sends each row through its top_k experts, each an MLP, and adds those up by their shares.",
    {
        "x": Input("...,D", "rows"),
        "router_logits": Input("...,E", "the largest choose a row's experts, and their scores the shares"),
        "router_bias": Input(
            "E", "added to the sigmoids for the choice, but not for the shares", optional=True
        ),
        "gate_weight": Input(
            "E*I,D or E*2I,D",
            "each expert's rows in turn; without up_weight, gate and up rows alternate",
            optional=True,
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
        "normalize": Param(bool, True, "whether the scores are divided by their sum over the chosen experts"),
        "scoring": Param(("softmax", "sigmoid"), "softmax", "what makes scores of the logits"),
        "scale": Param(float, 1.0, "multiplies the shares"),
        "groups": Param(int, 1, "equal groups of neighbouring experts"),
        "top_groups": Param(
            int, 1, "only so many groups take part: those whose two best have the largest sum"
        ),
        "eps": Param(float, 1e-20, "is added to the sum of the chosen sigmoids", low=0),
        "activation": Param(
            ("silu", "squared_relu"),
            "silu",
            "an expert is down(silu(gate x) * up x), or down(max(up x, 0)^2)",
        ),
        "dtype": DTYPE,
        "round_x": ROUND_X,
    },
    _experts,
    reference.experts,
)
