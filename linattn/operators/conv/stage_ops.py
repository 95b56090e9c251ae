"""The checks of a convolution's arguments, and the stages `conv_silu` and `conv_state_update` as ops."""

from __future__ import annotations

from dataclasses import replace

from linattn import dtypes
from linattn.errors import InputError
from linattn.operators.base import CU_SEQLENS, Input, Op, Param, Signature, Spec
from linattn.operators.call import OUTPUT, Call, Exact, StepPlan, Tensors
from linattn.operators.conv import reference
from linattn.operators.conv.launches import Conv, convolving, state_updating, tails
from linattn.operators.slabs import add_slabs, whole_sequences
from linattn.runtime.graph import Graph

MAX_WIDTH = 16


def conv_inputs(channels: str, rows: str = "S") -> dict[str, Input]:
    return {
        "conv_weight": Input(f"{channels},W or {channels},1,W", "taps, oldest first"),
        "conv_bias": Input(channels, "added after the convolution", optional=True),
        "conv_state": Input(
            f"{rows},{channels},W-1", "the inputs before this call, oldest first", optional=True
        ),
    }


CHANNELS_FIRST = Param(bool, False, "whether the first input has its channels before its tokens")


def match_tokens(signature: Signature, name: str, channels: str) -> tuple[int, ...]:
    """Checks the first input, in either layout, and the offsets. The number of sequences is S."""
    signature.match(name, f"B,{channels},T" if signature.params.get("channels_first") else f"B,T,{channels}")
    signature.within(channels, name, 1)
    return signature.sequences(name)


def match_conv(signature: Signature, channels: str, gated: bool = False) -> Conv:
    """Checks the weights and the state, once `match_tokens` has run."""
    signature.match("conv_weight")
    width = signature.within("W", "conv_weight", 1, MAX_WIDTH)
    signature.dims["W-1"] = width - 1
    signature.match("conv_bias")
    signature.match("conv_state")
    tokens = signature.dims["T"]
    row_tokens = tokens if signature.params.get("channels_first") and tokens > 1 else 0
    return Conv(signature.dims[channels], width, gated, row_tokens)


def with_inputs(conv: Conv, x: str, tensors: Tensors) -> Conv:
    weight, bias, state = map(tensors.get, ("conv_weight", "conv_bias", "conv_state"))
    return replace(conv, x=tensors[x], weight=weight, bias=bias, state=state)


def _conv_silu(signature: Signature) -> Call:
    parts = whole_sequences(match_tokens(signature, "x", "D"))
    conv = match_conv(signature, "D")

    def launch(graph: Graph, tensors: Tensors) -> None:
        operands = replace(with_inputs(conv, "x", tensors), result=tensors[OUTPUT + "out"])
        add_slabs(graph, convolving(graph.device, conv), parts, operands, conv.state_elements)

    return Call(signature, {"out": signature.specs["x"]._replace(view=None)}, StepPlan(Exact(launch)))


def _conv_state_update(signature: Signature) -> Call:
    parts = whole_sequences(match_tokens(signature, "x", "D"))
    if signature.params["width"] is not None:
        signature.dims["W-1"] = signature.params["width"] - 1
    elif "conv_state" not in signature.specs:
        raise InputError("conv_state_update needs the parameter width or the input conv_state")
    signature.match("conv_state")
    width = (
        signature.within("W-1", "width" if signature.params["width"] else "conv_state", 0, MAX_WIDTH - 1) + 1
    )
    conv = Conv(signature.dims["D"], width)

    def launch(graph: Graph, tensors: Tensors) -> None:
        operands = replace(with_inputs(conv, "x", tensors), next_state=tensors[OUTPUT + "conv_state"])
        if width > 1:
            add_slabs(graph, state_updating(graph.device, conv), tails(parts), operands, conv.state_elements)

    return Call(
        signature, {"conv_state": Spec(signature.shape("B,D,W-1"), dtypes.FLOAT32)}, StepPlan(Exact(launch))
    )


Op(
    "conv_silu",
    "A causal depthwise convolution over the state and the input, then SiLU.",
    {"x": Input("B,T,D", "the input"), **conv_inputs("D"), "cu_seqlens": CU_SEQLENS},
    {"out": "B,T,D"},
    {},
    _conv_silu,
    reference.conv_silu,
)
Op(
    "conv_state_update",
    "The last W-1 inputs, also when T < W-1.",
    {"x": Input("B,T,D", "the input"), "conv_state": conv_inputs("D", rows="B")["conv_state"]},
    {"conv_state": "B,D,W-1"},
    {"width": Param(int, None, "W; needed only without conv_state")},
    _conv_state_update,
    reference.conv_state_update,
)
