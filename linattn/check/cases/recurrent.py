"""Cases of the delta rule, the convolutions and their stages."""

from __future__ import annotations

from typing import Any

import numpy as np

from linattn.check.case import Arrays, Case, EngineCase, LateNanCase, Maker, StatefulCase
from linattn.check.drafted import DraftedCase
from linattn.dtypes import BFLOAT16, FLOAT16, FLOAT32
from linattn.operators.base import OPS
from linattn.operators.delta.reference import l2_norm

_TAPS = 4


def normal(rng: np.random.Generator, dtype: np.dtype = FLOAT32, **shapes: tuple[int, ...]) -> Arrays:
    return {name: rng.standard_normal(shape, np.float32).astype(dtype) for name, shape in shapes.items()}


def _gates(rng: np.random.Generator, batch: int, tokens: int, heads: int) -> Arrays:
    """Even heads remember for hundreds of tokens. Odd ones now and then forget everything."""
    g = -0.02 * rng.random((batch, tokens, heads), np.float32)
    g[:, :, 1::2] = -20 * rng.random(g[:, :, 1::2].shape, np.float32) ** 8
    return {"g": g, "beta": rng.random(g.shape, np.float32)}


def _by_row(rng: np.random.Generator, inputs: Arrays, width: int) -> Arrays:
    """Gives each row of S its own gate. One row never decays, and one is now and then wiped."""
    g = inputs["g"][..., None] * rng.random((*inputs["g"].shape, width), np.float32)
    g[..., 0], g[:, 5::11, :, -1] = 0, -np.inf
    return inputs | {"g": g}


def rule(
    tokens: int,
    dtype: np.dtype = FLOAT32,
    *,
    batch: int = 1,
    heads: tuple[int, int] = (1, 2),
    widths: tuple[int, int] = (32, 32),
    without: str = "",
    channel_gates: bool = False,
) -> Maker:
    def make(rng: np.random.Generator) -> Arrays:
        keys = (batch, tokens, heads[0], widths[0])
        inputs = normal(rng, dtype, q=keys, k=keys, v=(batch, tokens, heads[1], widths[1]))
        inputs["k"] = l2_norm(inputs["k"])["out"].astype(dtype)
        inputs |= _gates(rng, batch, tokens, heads[1]) | normal(rng, initial_state=(batch, heads[1], *widths))
        if channel_gates:
            inputs = _by_row(rng, inputs, widths[0])
        return {name: x for name, x in inputs.items() if name not in without.split()}

    return make


def repeated_key(rng: np.random.Generator) -> Arrays:
    """The worst case for inverting a chunk's matrix."""
    inputs = rule(128)(rng)
    inputs["k"][:], inputs["beta"][:], inputs["g"][:] = inputs["k"][:, :1], 0.99, 0
    return inputs


def closed_gates(rng: np.random.Generator) -> Arrays:
    inputs = rule(70)(rng)
    inputs["g"][:, :, 0], inputs["g"][:, 5::31, 1] = -27.6, -np.inf
    return inputs


def _faint_gates(rng: np.random.Generator) -> Arrays:
    """Each token's decay is about one last place of the state."""
    inputs = rule(65536, heads=(1, 1), widths=(16, 16), without="initial_state")(rng)
    inputs["g"][:], inputs["beta"][:] = -1e-7, 1e-5 * (0.5 + inputs["beta"])
    return inputs


def _layer(
    name: str,
    tokens: int,
    dtype: np.dtype = FLOAT32,
    *,
    heads: tuple[int, int] = (1, 2),
    widths: tuple[int, int] = (32, 32),
    taps: int = _TAPS,
    batch: int = 1,
    offsets: tuple[int, ...] = (),
    params: dict[str, Any] | None = None,
    kind: type[Case] | None = None,
    size: float = 1,
    channel_gates: bool = False,
    **more: Any,
) -> Case:
    """A case of `linear_attention`. Unless it goes through a state, it is given the state's arrays."""
    channels, rows = 2 * heads[0] * widths[0] + heads[1] * widths[1], len(offsets[1:]) or batch
    params = {"num_k_heads": heads[0], "head_k_dim": widths[0], **(params or {})}

    def make(rng: np.random.Generator) -> Arrays:
        qkv = (batch, channels, tokens) if params.get("channels_first") else (batch, tokens, channels)
        inputs = normal(rng, dtype, qkv=qkv, conv_weight=(channels, taps), conv_bias=(channels,))
        inputs["qkv"] *= dtype.type(size)
        if not more.keys() & {"steps", "rounds"}:
            inputs |= normal(
                rng, conv_state=(rows, channels, taps - 1), initial_state=(rows, heads[1], *widths)
            )
        packed = {"cu_seqlens": np.array(offsets, np.int32)} if offsets else {}
        inputs |= _gates(rng, batch, tokens, heads[1]) | packed
        if not params.get("delta", True):
            inputs |= {"dt": inputs.pop("beta")} | normal(rng, skip=(heads[1],))
        return _by_row(rng, inputs, widths[0]) if channel_gates else inputs

    return (kind or (StatefulCase if "steps" in more else Case))(
        "linear_attention", name, make, params, **more
    )


def convolution(
    name: str, parts: int, tokens: int, dtype: np.dtype = FLOAT32, batch: int = 2, **inputs: bool
) -> Maker:
    """`name` has `parts` of 40 channels each. Other inputs are there unless set to False."""
    shapes = {
        name: (batch, tokens, 40 * parts),
        "conv_weight": (40, _TAPS),
        "conv_bias": (40,),
        "conv_state": (batch, 40, _TAPS - 1),
    }
    return lambda rng: normal(rng, dtype, **{key: shapes[key] for key in shapes if inputs.get(key, True)})


_CHUNK_STAGES = ("chunk_g_cumsum", "chunk_neumann", "chunk_correct_v", "chunk_qk")
_SCAN_STAGES = ("chunk_vnew", "chunk_output", "chunk_state_update")  # these take one chunk


def _stage(op: str) -> Case:
    """A stage, given what the reference makes of the stages before it."""

    def make(rng: np.random.Generator) -> Arrays:
        known = rule(70 if op in _CHUNK_STAGES else 61, batch=2)(rng)
        known["S"] = known["initial_state"]
        for stage in _CHUNK_STAGES + _SCAN_STAGES:
            inputs = {name: known[name] for name in OPS[stage].inputs}
            if stage == op:
                break
            known |= {name: x.astype(np.float32) for name, x in OPS[stage].reference(**inputs).items()}
        return inputs

    return Case(op, "f32", make)


_RULE = "gated_delta_rule"
_TYPES = {"f32": FLOAT32, "f16": FLOAT16, "bf16": BFLOAT16}
_RECURRENT, _CHUNKED, _STAGED = ({"mode": mode} for mode in ("recurrent", "chunked", "staged"))
_MODES = {"recurrent": _RECURRENT, "chunked": _CHUNKED, "staged": _STAGED}
_MAMBA = {"delta": False, "use_qk_l2norm": False}
# A prompt that fits the history, a rewind into one of its chunks, more tokens and a decode step.
_REWOUND: dict[str, Any] = {"steps": (40, -19, 18, 1), "settings": {"history": 48}}
_DRAFTED: dict[str, Any] = {
    "kind": DraftedCase,
    "prompt": 2,
    "rounds": ((0, 1), (7, 0), (1, 2), (0, 7), (2, 1)),
}
_WIDE: dict[str, Any] = {"heads": (2, 4), "widths": (128, 128), "full": True}

CASES = [
    Case("conv_silu", "f32", convolution("x", 1, 37)),
    Case("conv_state_update", "short-prompt", convolution("x", 1, 2, conv_weight=False, conv_bias=False)),
    Case("l2_norm", "f32", lambda rng: {"x": rule(37)(rng)["q"] * np.array([[1e-5], [1]], np.float32)}),
    *map(_stage, _CHUNK_STAGES + _SCAN_STAGES),
    Case("short_conv", "f16", convolution("bcx", 3, 37, FLOAT16)),
    StatefulCase("short_conv", "generate", convolution("bcx", 3, 4, conv_state=False), steps=(2, 1, 1)),
    DraftedCase(
        "short_conv",
        "drafts",
        convolution("bcx", 3, 8, batch=1, conv_state=False),
        prompt=1,
        rounds=((0, 2), (3, 1), (0, 1)),
    ),
    Case(_RULE, "recurrent", rule(37, batch=2), _RECURRENT),
    Case(_RULE, "chunked", rule(150, batch=2), _CHUNKED),
    Case(_RULE, "staged", rule(70), _STAGED),
    Case(_RULE, "repeated-key", repeated_key, _CHUNKED),
    Case(_RULE, "closed-gates", closed_gates, _CHUNKED),
    Case(_RULE, "channel-gates", rule(70, channel_gates=True), _RECURRENT),
    *(_layer(f"chunked-{name}", 150, dtype, params=_CHUNKED) for name, dtype in _TYPES.items()),
    _layer("unshared-f16", 40, FLOAT16, heads=(2, 2), params=_CHUNKED),
    _layer("late-nan", 60, params=_CHUNKED, kind=LateNanCase, spoilt="qkv"),
    _layer("late-nan-f16", 60, FLOAT16, params=_CHUNKED, kind=LateNanCase, spoilt="qkv"),
    _layer("huge", 12, size=1e20, steps=(9, 1, 1, -4, 5), settings={"history": 8}),
    _layer("huge-chunks", 70, BFLOAT16, size=1e20, params=_CHUNKED),
    _layer("packed", 68, offsets=(0, 1, 1, 3, 68), params=_CHUNKED),
    _layer("generate", 22, FLOAT16, batch=2, steps=(20, 1, 1)),
    _layer("rewind", 12, steps=(9, 1, 1, -4, 5), settings={"history": 8}),
    *(
        _layer(f"channel-gates-{name}", 40, _TYPES[name], params=_CHUNKED, channel_gates=True, **_REWOUND)
        for name in ("f32", "f16")
    ),
    _layer("mamba", 40, FLOAT16, heads=(1, 3), params=_MAMBA, **_REWOUND),
    _layer("drafts", 19, **_DRAFTED),
    _layer("huge-drafts", 19, size=1e20, channel_gates=True, full=True, **_DRAFTED),
    _layer("odd-drafts", 19, BFLOAT16, heads=(2, 6), widths=(21, 35), taps=16, full=True, **_DRAFTED),
    _layer("mamba-drafts", 19, FLOAT16, heads=(1, 3), params=_MAMBA, full=True, **_DRAFTED),
    _layer("wide-drafts", 19, BFLOAT16, heads=(2, 4), widths=(128, 128), full=True, **_DRAFTED),
    _layer("engine", 38, FLOAT16, batch=2, kind=EngineCase, steps=(30, 7, -4, 4, 1), settings={"history": 8}),
    *(
        _layer(f"wide-{name}", 332, dtype, steps=(330, 1, 1), params=_CHUNKED, **_WIDE)
        for name, dtype in _TYPES.items()
    ),
    _layer("wide-channel-gates", 332, BFLOAT16, params=_CHUNKED, channel_gates=True, **_WIDE),
    _layer("wide-mamba", 332, BFLOAT16, heads=(1, 6), widths=(128, 64), params=_MAMBA, full=True),
    _layer(
        "wide-rewind", 332, FLOAT16, steps=(330, -70, 72), settings={"history": 100}, params=_CHUNKED, **_WIDE
    ),
    *(_layer(f"{n}-heads", 70, FLOAT16, heads=(2, n), widths=(32, 128), full=True) for n in (10, 20)),
    _layer("wide-recurrent", 67, params=_RECURRENT, **_WIDE),
    _layer("staged", 81, FLOAT16, params=_STAGED, full=True),
    _layer("channels-first", 67, batch=3, taps=1, params={"channels_first": True}, full=True),
    _layer("odd-widths", 68, BFLOAT16, heads=(2, 6), widths=(21, 35), taps=16, steps=(66, 1, 1), full=True),
    *(
        Case(_RULE, f"odd-{mode}", rule(129, FLOAT16, batch=3, heads=(2, 6), widths=(20, 36)), params, True)
        for mode, params in _MODES.items()
    ),
    Case(_RULE, "widest", rule(65, widths=(256, 256)), _CHUNKED, True),
    Case(_RULE, "no-gate", rule(130, without="g"), _CHUNKED | {"use_qk_l2norm": True}, True),
    Case(_RULE, "no-delta", rule(130, without="beta"), _CHUNKED | {"delta": False}, True),
    Case(_RULE, "faint-gates", _faint_gates, _RECURRENT, True),
    Case(_RULE, "4096-recurrent", rule(4096), _RECURRENT, True),
    Case(_RULE, "65537-tokens", rule(65537, heads=(1, 1), widths=(16, 16)), full=True),
    Case("short_conv", "long", convolution("bcx", 3, 4099, BFLOAT16), full=True),
]
