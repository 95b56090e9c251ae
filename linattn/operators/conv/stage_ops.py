"""The checks of a convolution's arguments, and the stages `conv_silu` and `conv_state_update` as ops."""

from __future__ import annotations

from dataclasses import replace

from linattn import dtypes
from linattn.errors import InputError
from linattn.operators.base import Input, Op, Param, Request, Spec
from linattn.operators.call import OUTPUT, Batch, Call, Exact, Tensors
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


def match_tokens(request: Request, name: str, channels: str) -> tuple[int, ...]:
    """Checks the first input, in either layout, and the offsets. The number of sequences is S."""
    request.match(name, f"B,{channels},T" if request.params.get("channels_first") else f"B,T,{channels}")
    request.within(channels, name, 1)
    return request.sequences(name)


def match_conv(request: Request, channels: str, gated: bool = False) -> Conv:
    """Checks the weights and the state, once `match_tokens` has run."""
    request.match("conv_weight")
    width = request.within("W", "conv_weight", 1, MAX_WIDTH)
    request.dims["W-1"] = width - 1
    request.match("conv_bias")
    request.match("conv_state")
    tokens = request.dims["T"]
    row_tokens = tokens if request.params.get("channels_first") and tokens > 1 else 0
    return Conv(request.dims[channels], width, gated, row_tokens)


def with_inputs(conv: Conv, x: str, tensors: Tensors) -> Conv:
    weight, bias, state = map(tensors.get, ("conv_weight", "conv_bias", "conv_state"))
    return replace(conv, x=tensors[x], weight=weight, bias=bias, state=state)


def _conv_silu(request: Request) -> Call:
    parts = whole_sequences(match_tokens(request, "x", "D"))
    conv = match_conv(request, "D")

    def launch(graph: Graph, tensors: Tensors) -> None:
        operands = replace(with_inputs(conv, "x", tensors), result=tensors[OUTPUT + "out"])
        add_slabs(graph, convolving(graph.device, conv), parts, operands, conv.state_elements)

    return Call(request, {"out": request.specs["x"]._replace(view=None)}, Batch(Exact(launch)))


def _conv_state_update(request: Request) -> Call:
    parts = whole_sequences(match_tokens(request, "x", "D"))
    if request.params["width"] is not None:
        request.dims["W-1"] = request.params["width"] - 1
    elif "conv_state" not in request.specs:
        raise InputError("conv_state_update needs the parameter width or the input conv_state")
    request.match("conv_state")
    width = request.within("W-1", "width" if request.params["width"] else "conv_state", 0, MAX_WIDTH - 1) + 1
    conv = Conv(request.dims["D"], width)

    def launch(graph: Graph, tensors: Tensors) -> None:
        operands = replace(with_inputs(conv, "x", tensors), next_state=tensors[OUTPUT + "conv_state"])
        if width > 1:
            add_slabs(graph, state_updating(graph.device, conv), tails(parts), operands, conv.state_elements)

    return Call(request, {"conv_state": Spec(request.shape("B,D,W-1"), dtypes.FLOAT32)}, Batch(Exact(launch)))


Op(
    "conv_silu",
    "A causal depthwise convolution over the state and the input, then SiLU.",
    {"x": Input("B,T,D", "the input"), **conv_inputs("D", rows="B")},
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
