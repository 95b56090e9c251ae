"""The ops `gated_delta_rule_backward` and `conv_silu_backward`: their arguments and checks."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from linattn import dtypes
from linattn.operators.backward import reference
from linattn.operators.backward.conv import add_conv_backward
from linattn.operators.backward.delta import add_delta_backward
from linattn.operators.backward.delta_variant import Backward
from linattn.operators.base import CU_SEQLENS, OPS, Input, Op, Signature, Spec
from linattn.operators.call import OUTPUT, Call, Exact, StepPlan, Tensors
from linattn.operators.conv.stage_ops import match_conv, match_tokens
from linattn.operators.recurrent.ops import match_heads
from linattn.runtime.graph import Graph

_RULE, _CONV = OPS["gated_delta_rule"], OPS["conv_silu"]
_RULE_INPUTS = {name: _RULE.inputs[name] for name in ("q", "k", "v", "g")} | {
    "beta": Input("B,T,Hv", "write strength, already activated"),
    "initial_state": _RULE.inputs["initial_state"],
}
_CONV_INPUTS = {name: _CONV.inputs[name] for name in ("x", "conv_weight", "conv_bias", "conv_state")}


def _call(signature: Signature, inputs: Mapping[str, Input], add: Callable[[Graph, Tensors], None]) -> Call:
    """Its outputs are the gradients of those `inputs` that are given."""
    outputs = {}
    for name in filter(signature.specs.__contains__, inputs):
        spec, has_tokens = signature.specs[name], inputs[name].shape.startswith("B,T")
        outputs[f"d_{name}"] = Spec(spec.shape, spec.dtype if has_tokens else dtypes.FLOAT32)

    def launch(graph: Graph, tensors: Tensors) -> None:
        add(graph, {name.removeprefix(OUTPUT): tensor for name, tensor in tensors.items()})

    return Call(signature, outputs, StepPlan(Exact(launch)))


def _gated_delta_rule_backward(signature: Signature) -> Call:
    match_heads(signature)
    offsets = signature.sequences("q")
    for name in ("g", "beta", "d_out", "initial_state", "d_final_state"):
        signature.match(name)
    dims, params, g = signature.dims, signature.params, signature.specs.get("g")
    backward = Backward(
        dims["Hk"],
        dims["Hv"] // dims["Hk"],
        dims["K"],
        dims["V"],
        by_row=g is not None and len(g.shape) == 4,
        norm=params["use_qk_l2norm"],
        scale=dims["K"] ** -0.5 if params["scale"] is None else params["scale"],
        offsets=offsets,
    )
    return _call(signature, _RULE_INPUTS, lambda graph, tensors: add_delta_backward(graph, backward, tensors))


def _conv_silu_backward(signature: Signature) -> Call:
    offsets = match_tokens(signature, "x", "D")
    conv = match_conv(signature, "D")
    signature.match("d_out")
    return _call(
        signature, _CONV_INPUTS, lambda graph, tensors: add_conv_backward(graph, conv, offsets, tensors)
    )


Op(
    "gated_delta_rule_backward",
    "The gradients of gated_delta_rule's inputs, from those of its outputs.",
    _RULE_INPUTS
    | {
        "cu_seqlens": CU_SEQLENS,
        "d_out": Input("B,T,Hv,V", "the gradient of out"),
        "d_final_state": Input("S,Hv,K,V", "the gradient of final_state", optional=True),
    },
    {f"d_{name}": given.shape for name, given in _RULE_INPUTS.items()},
    {name: _RULE.params[name] for name in ("use_qk_l2norm", "scale")},
    _gated_delta_rule_backward,
    reference.gated_delta_rule_backward,
)
Op(
    "conv_silu_backward",
    "The gradients of conv_silu's inputs, from that of its output.",
    _CONV_INPUTS | {"cu_seqlens": CU_SEQLENS, "d_out": Input("B,T,D", "the gradient of out")},
    {f"d_{name}": given.shape for name, given in _CONV_INPUTS.items()},
    {},
    _conv_silu_backward,
    reference.conv_silu_backward,
)
