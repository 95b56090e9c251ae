"""The ops `short_conv`, `gated_delta_rule` and `linear_attention`: their arguments and checks."""

from __future__ import annotations

import math

from linattn.errors import InputError
from linattn.operators.base import CU_SEQLENS, REQUIRED, Input, Op, Param, Signature, Spec
from linattn.operators.call import Call
from linattn.operators.conv import reference as conv_reference
from linattn.operators.conv.launches import Conv
from linattn.operators.conv.stage_ops import CHANNELS_FIRST, conv_inputs, match_conv, match_tokens
from linattn.operators.delta import reference
from linattn.operators.delta.choice import MODES
from linattn.operators.delta.rule import Rule
from linattn.operators.delta.stage_ops import MAX_HEAD, SCALE, TOKEN_INPUTS
from linattn.operators.recurrent.call import RecurrentCall

_GATES = {
    "g": Input("B,T,Hv or B,T,Hv,K", "log decay, of a head or of each row of S", optional=True),
    "beta": Input("B,T,Hv", "write strength, already activated; needed unless delta=False", optional=True),
}
_STATES = {
    "initial_state": Input("S,Hv,K,V", "S before the first token", optional=True),
    "cu_seqlens": CU_SEQLENS,
}
_STATE_SPACE = {
    "dt": Input("B,T,Hv", "step size, already activated; only with delta=False", optional=True),
    "skip": Input("Hv", "out gains skip v", optional=True),
}
_PARAMS = {
    "scale": SCALE,
    "delta": Param(bool, True, "if False, each token adds k (x) dt v and there is no beta"),
    "mode": Param(MODES, "auto", "which kernels run; the result is the same within the tolerance"),
}
_NORM = "whether q and k are divided by sqrt(sum(x^2) + 1e-6)"


def _match_beta(signature: Signature) -> None:
    if signature.params["delta"] and "beta" not in signature.specs:
        raise InputError(f"{signature.op.name} needs the input beta [B,T,Hv], unless delta=False")
    if not signature.params["delta"] and "beta" in signature.specs:
        raise InputError("beta is given with delta=False, which takes none")
    if signature.params["delta"] and "dt" in signature.specs:
        raise InputError("dt is given with delta=True, whose write strength is beta; dt needs delta=False")
    for name in ("beta", "g", "dt"):
        signature.match(name)


def _call(signature: Signature, first: str, offsets: tuple[int, ...], front: Conv) -> Call:
    signature.match("initial_state")
    signature.match("skip")
    dims, specs, scale = signature.dims, signature.specs, signature.params["scale"]
    rule = Rule(
        dims["Hk"],
        dims["Hv"],
        dims["K"],
        dims["V"],
        specs[first].dtype,
        front,
        convolves="conv_weight" in specs,
        gates=math.prod(specs["g"].shape[3:]) if "g" in specs else 1,
        norm=signature.params["use_qk_l2norm"],
        scale=dims["K"] ** -0.5 if scale is None else scale,
        delta=signature.params["delta"],
    )
    return RecurrentCall(
        signature, first, Spec(signature.shape("B,T,Hv,V"), rule.dtype), offsets, front, rule
    )


def _short_conv(signature: Signature) -> Call:
    offsets = match_tokens(signature, "bcx", "3H")
    if signature.dims["3H"] % 3:
        raise InputError(f"bcx has {signature.dims['3H']} channels; expected 3H, for b, c and x")
    signature.dims["H"] = signature.dims["3H"] // 3
    out = Spec(signature.shape("B,T,H"), signature.specs["bcx"].dtype)
    return RecurrentCall(signature, "bcx", out, offsets, match_conv(signature, "H", gated=True), None)


def match_heads(signature: Signature) -> None:
    """Checks q, k and v."""
    for name in TOKEN_INPUTS:
        signature.match(name)
    signature.within("Hk", "q", 1)
    signature.within("K", "q", 1, MAX_HEAD)
    signature.within("Hv", "v", 1)
    signature.within("V", "v", 1, MAX_HEAD)
    signature.multiple("Hv", "v", "Hk")


def _gated_delta_rule(signature: Signature) -> Call:
    match_heads(signature)
    _match_beta(signature)
    keys = signature.dims["Hk"] * signature.dims["K"]
    return _call(signature, "q", signature.sequences("q"), Conv(keys))


def _linear_attention(signature: Signature) -> Call:
    offsets = match_tokens(signature, "qkv", "D")
    dims, params = signature.dims, signature.params
    dims |= {"Hk": params["num_k_heads"], "K": params["head_k_dim"]}
    keys = dims["Hk"] * signature.within("K", "head_k_dim", 1, MAX_HEAD)
    if params["num_v_heads"]:
        dims["Hv"] = params["num_v_heads"]
    _match_beta(signature)
    if "Hv" not in dims:
        raise InputError("linear_attention needs the parameter num_v_heads when it has no g, beta or dt")
    source = next(
        name for name in ("num_v_heads", "beta", "g", "dt") if params.get(name) or name in signature.specs
    )
    heads = signature.within("Hv", source, 1)
    signature.multiple("Hv", source, "Hk")
    dims["V"], left = divmod(dims["D"] - 2 * keys, heads)
    if left or not 1 <= dims["V"] <= MAX_HEAD:
        raise InputError(
            f"qkv has D={dims['D']} channels; expected 2*Hk*K + Hv*V = {2 * keys} + {heads}*V "
            f"with V from 1 to {MAX_HEAD}"
        )
    return _call(signature, "qkv", offsets, match_conv(signature, "D"))


Op(
    "short_conv",
    "LFM2's gated convolution: out = c * conv(b * x).",
    {"bcx": Input("B,T,3H", "b, c and x side by side"), **conv_inputs("H"), "cu_seqlens": CU_SEQLENS},
    {"out": "B,T,H", "conv_state": "S,H,W-1"},
    {"channels_first": CHANNELS_FIRST},
    _short_conv,
    conv_reference.short_conv,
    "RecurrentState",
)
Op(
    "gated_delta_rule",
    "For each head and token: S = exp(g) S; S += k (x) beta (v - S^T k); out = scale S^T q.",
    TOKEN_INPUTS | _GATES | _STATES | _STATE_SPACE,
    {"out": "B,T,Hv,V", "final_state": "S,Hv,K,V"},
    {"use_qk_l2norm": Param(bool, False, _NORM), **_PARAMS},
    _gated_delta_rule,
    reference.gated_delta_rule,
    "RecurrentState",
)
Op(
    "linear_attention",
    "The Gated DeltaNet mixer: causal convolution, SiLU, split into q, k and v, L2 norm, delta rule.",
    {
        "qkv": Input("B,T,D", "q, k and v side by side, D = 2*Hk*K + Hv*V"),
        **_GATES,
        **conv_inputs("D"),
        **_STATES,
        **_STATE_SPACE,
    },
    {"out": "B,T,Hv,V", "conv_state": "S,D,W-1", "final_state": "S,Hv,K,V"},
    {
        "num_k_heads": Param(int, REQUIRED, "Hk"),
        "head_k_dim": Param(int, REQUIRED, "K"),
        "num_v_heads": Param(int, None, "Hv; needed only without g, beta and dt"),
        "use_qk_l2norm": Param(bool, True, _NORM),
        **_PARAMS,
        "channels_first": CHANNELS_FIRST,
    },
    _linear_attention,
    reference.linear_attention,
    "RecurrentState",
)
