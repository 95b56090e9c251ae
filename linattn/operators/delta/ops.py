"""The ops `gated_delta_rule` and `linear_attention`."""

from __future__ import annotations

import math

from linattn.api.recurrent_state import RecurrentState
from linattn.errors import InputError
from linattn.operators.base import CU_SEQLENS, REQUIRED, Call, Input, Op, Param, Request, Spec, refs
from linattn.operators.conv.launches import Conv
from linattn.operators.conv.ops import CHANNELS_FIRST, conv_inputs, match_conv, match_tokens
from linattn.operators.delta import reference
from linattn.operators.delta.choice import MODES
from linattn.operators.delta.rule import Rule
from linattn.operators.recurrent import RecurrentCall
from linattn.operators.slabs import Sequences

MAX_HEAD = 256

TOKEN_INPUTS = {
    "q": Input("B,T,Hk,K", "queries"),
    "k": Input("B,T,Hk,K", "keys"),
    "v": Input("B,T,Hv,V", "values"),
}
_GATES = {
    "g": Input("B,T,Hv or B,T,Hv,K", "log decay, of a head or of each row of S", optional=True),
    "beta": Input("B,T,Hv", "write strength, already activated; needed unless delta=False", optional=True),
}
_STATES = {
    "initial_state": Input("S,Hv,K,V", "S before the first token", optional=True),
    "cu_seqlens": CU_SEQLENS,
}
SCALE = Param(float, None, "multiplies the output; K^-0.5 if None")
_PARAMS = {
    "scale": SCALE,
    "delta": Param(bool, True, "if False, each token adds k (x) v and there is no beta"),
    "mode": Param(MODES, "auto", "which kernels run; the result is the same within the tolerance"),
}
_NORM = "whether q and k are divided by sqrt(sum(x^2) + 1e-6)"


def _match_beta(request: Request) -> None:
    if request.params["delta"] and "beta" not in request.specs:
        raise InputError(f"{request.op.name} needs the input beta [B,T,Hv], unless delta=False")
    if not request.params["delta"] and "beta" in request.specs:
        raise InputError("beta is given with delta=False, which takes none")
    request.match("beta")
    request.match("g")


def _call(request: Request, first: str, sequences: Sequences, front: Conv) -> Call:
    request.match("initial_state")
    dims, given, scale = request.dims, refs(request.specs), request.params["scale"]
    rule = Rule(
        dims["Hk"],
        dims["Hv"],
        dims["K"],
        dims["V"],
        front,
        k=given.get("k"),
        v=given.get("v"),
        g=given.get("g"),
        beta=given.get("beta"),
        gates=math.prod(request.specs["g"].shape[3:]) if "g" in given else 1,
        norm=request.params["use_qk_l2norm"],
        scale=dims["K"] ** -0.5 if scale is None else scale,
        initial=given.get("initial_state"),
    )
    out = Spec(request.shape("B,T,Hv,V"), request.specs[first].dtype)
    return RecurrentCall(request, out, sequences, front if rule.convolves else None, rule)


def _gated_delta_rule(request: Request) -> Call:
    for name in TOKEN_INPUTS:
        request.match(name)
    keys = request.within("Hk", "q", 1) * request.within("K", "q", 1, MAX_HEAD)
    request.within("Hv", "v", 1)
    request.within("V", "v", 1, MAX_HEAD)
    request.multiple("Hv", "v", "Hk")
    _match_beta(request)
    return _call(request, "q", request.sequences("q"), Conv(refs(request.specs)["q"], keys))


def _linear_attention(request: Request) -> Call:
    sequences = match_tokens(request, "qkv", "D")
    dims, params = request.dims, request.params
    dims |= {"Hk": params["num_k_heads"], "K": params["head_k_dim"]}
    keys = dims["Hk"] * request.within("K", "head_k_dim", 1, MAX_HEAD)
    if params["num_v_heads"]:
        dims["Hv"] = params["num_v_heads"]
    _match_beta(request)
    if "Hv" not in dims:
        raise InputError("linear_attention needs the parameter num_v_heads when it has neither g nor beta")
    source = "num_v_heads" if params["num_v_heads"] else "beta" if params["delta"] else "g"
    heads = request.within("Hv", source, 1)
    request.multiple("Hv", source, "Hk")
    dims["V"], left = divmod(dims["D"] - 2 * keys, heads)
    if left or not 1 <= dims["V"] <= MAX_HEAD:
        raise InputError(
            f"qkv has D={dims['D']} channels; expected 2*Hk*K + Hv*V = {2 * keys} + {heads}*V "
            f"with V from 1 to {MAX_HEAD}"
        )
    return _call(request, "qkv", sequences, match_conv(request, "qkv", "D"))


Op(
    "gated_delta_rule",
    "For each head and token: S = exp(g) S; S += k (x) beta (v - S^T k); out = scale S^T q.",
    TOKEN_INPUTS | _GATES | _STATES,
    {"out": "B,T,Hv,V", "final_state": "S,Hv,K,V"},
    {"use_qk_l2norm": Param(bool, False, _NORM), **_PARAMS},
    _gated_delta_rule,
    reference.gated_delta_rule,
    RecurrentState,
)
Op(
    "linear_attention",
    "The Gated DeltaNet mixer: causal convolution, SiLU, split into q, k and v, L2 norm, delta rule.",
    {
        "qkv": Input("B,T,D", "q, k and v side by side, D = 2*Hk*K + Hv*V"),
        **_GATES,
        **conv_inputs("D"),
        **_STATES,
    },
    {"out": "B,T,Hv,V", "conv_state": "S,D,W-1", "final_state": "S,Hv,K,V"},
    {
        "num_k_heads": Param(int, REQUIRED, "Hk"),
        "head_k_dim": Param(int, REQUIRED, "K"),
        "num_v_heads": Param(int, None, "Hv; needed only with neither g nor beta"),
        "use_qk_l2norm": Param(bool, True, _NORM),
        **_PARAMS,
        "channels_first": CHANNELS_FIRST,
    },
    _linear_attention,
    reference.linear_attention,
    RecurrentState,
)
