"""The ops `short_conv`, `conv_silu` and `conv_state_update`."""

from __future__ import annotations

from dataclasses import replace

from linattn import dtypes
from linattn.api.recurrent_state import RecurrentState
from linattn.errors import InputError
from linattn.operators.base import CU_SEQLENS, OUTPUT, Call, Input, Op, Param, Request, Spec, refs
from linattn.operators.conv import reference
from linattn.operators.conv.launches import Conv, add_conv, add_conv_state_update
from linattn.operators.recurrent import RecurrentCall
from linattn.operators.slabs import Sequences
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


def match_tokens(request: Request, name: str, channels: str) -> Sequences:
    """Checks the first input, in either layout, and the offsets. The number of sequences is S."""
    request.match(name, f"B,{channels},T" if request.params.get("channels_first") else f"B,T,{channels}")
    request.within(channels, name, 1)
    return request.sequences(name)


def match_conv(request: Request, name: str, channels: str, gated: bool = False) -> Conv:
    """Checks the weights and the state, once `match_tokens` has run."""
    request.match("conv_weight")
    width = request.within("W", "conv_weight", 1, MAX_WIDTH)
    request.dims["W-1"] = width - 1
    request.match("conv_bias")
    request.match("conv_state")
    given, tokens = refs(request.specs), request.dims["T"]
    return Conv(
        given[name],
        request.dims[channels],
        width,
        given["conv_weight"],
        given.get("conv_bias"),
        given.get("conv_state"),
        gated=gated,
        row_tokens=tokens if request.params.get("channels_first") and tokens > 1 else 0,
    )


def _short_conv(request: Request) -> Call:
    sequences = match_tokens(request, "bcx", "3H")
    if request.dims["3H"] % 3:
        raise InputError(f"bcx has {request.dims['3H']} channels; expected 3H, for b, c and x")
    request.dims["H"] = request.dims["3H"] // 3
    conv = match_conv(request, "bcx", "H", gated=True)
    return RecurrentCall(
        request, Spec(request.shape("B,T,H"), request.specs["bcx"].dtype), sequences, conv, None
    )


def _conv_silu(request: Request) -> Call:
    sequences = match_tokens(request, "x", "D")
    conv = match_conv(request, "x", "D")
    graph, outputs = Graph(request.device), {"out": request.specs["x"]}
    add_conv(graph, conv, sequences, refs(outputs, OUTPUT)["out"])
    return Call(request.device, outputs, graph)


def _conv_state_update(request: Request) -> Call:
    sequences = match_tokens(request, "x", "D")
    if request.params["width"] is not None:
        request.dims["W-1"] = request.params["width"] - 1
    elif "conv_state" not in request.specs:
        raise InputError("conv_state_update needs the parameter width or the input conv_state")
    request.match("conv_state")
    width = request.within("W-1", "width" if request.params["width"] else "conv_state", 0, MAX_WIDTH - 1) + 1
    given = refs(request.specs)
    conv = Conv(given["x"], request.dims["D"], width, state=given.get("conv_state"))
    graph, outputs = Graph(request.device), {"conv_state": Spec(request.shape("B,D,W-1"), dtypes.FLOAT32)}
    add_conv_state_update(graph, replace(conv, next_state=refs(outputs, OUTPUT)["conv_state"]), sequences)
    return Call(request.device, outputs, graph)


Op(
    "short_conv",
    "LFM2's gated convolution: out = c * conv(b * x).",
    {"bcx": Input("B,T,3H", "b, c and x side by side"), **conv_inputs("H"), "cu_seqlens": CU_SEQLENS},
    {"out": "B,T,H", "conv_state": "S,H,W-1"},
    {"channels_first": CHANNELS_FIRST},
    _short_conv,
    reference.short_conv,
    RecurrentState,
)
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
