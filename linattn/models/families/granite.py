"""Granite 4.0-H: nine layers of Mamba-2 to one of attention without positions, and MLPs or experts.

Granite scales each block's result by r before adding it. Here the residual stream is 1 / r times
Granite's instead, which only the embedding and the norms' epsilon notice.
"""

from __future__ import annotations

import math

import numpy as np

from linattn.models.blocks import Dense, Experts, GatedMLP, Norm, Output, Projections, stacked
from linattn.models.files.checkpoint import Settings
from linattn.models.mixers import Attention, Heads, Mamba2
from linattn.models.network import Layer, Network, layer_types
from linattn.models.rotary import read_context, read_rotary
from linattn.models.weights import Weights
from linattn.operators.delta.stage_ops import MAX_HEAD
from linattn.operators.experts.launches import MAX_EXPERTS

_NO_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])  # as transformers has spelled it


def _mamba_sizes(config: Settings) -> tuple[int, int, int]:
    """The heads, their groups, and the channels of all heads."""
    heads, groups = config.count("mamba_n_heads", 128, most=4096), config.count("mamba_n_groups", 1)
    if config.values.get("mamba_d_head") in (None, "auto"):
        inner = config.count("mamba_expand", 2) * config.count("hidden_size")
    else:
        inner = heads * config.count("mamba_d_head")
    if heads % groups or inner % heads or inner > heads * MAX_HEAD:
        config.refuse(
            f"it has {inner} Mamba channels in {heads} heads and {groups} groups; expected equal groups of "
            f"equal heads of at most {MAX_HEAD}"
        )
    return heads, groups, inner


def _mamba(weights: Weights, at: str, norm: Norm) -> Mamba2:
    config = weights.config
    config.get("time_step_limit", None, _NO_LIMIT.__contains__, "no limit, [0, Infinity]")
    (heads, groups, inner), width = _mamba_sizes(config), config.count("hidden_size")
    size, has_bias = config.count("mamba_d_state", 256, most=MAX_HEAD), config.flag("mamba_proj_bias")
    channels = inner + 2 * groups * size
    whole = Dense.read(weights, f"{at}.in_proj", inner + channels + heads, width, has_bias)  # z, x, B, C, dt
    x, B, C = np.split(np.arange(channels), [inner, inner + groups * size])
    order, dt = np.concatenate([C, B, x]), whole.chosen(slice(-heads, None))
    dt = dt._replace(bias=weights.values(f"{at}.dt_bias", heads) + (0 if dt.bias is None else dt.bias))
    parts = whole.chosen(inner + order), whole.chosen(slice(inner)), stacked(dt, dt)

    if weights.is_gguf:
        A, D = (weights.values(f"{at}.{name}", heads, 1)[:, 0] for name in ("A_log", "D"))
        scales = weights.values(f"{at}.norm.weight", groups, inner // groups)
    else:
        A, D = -np.exp(weights.values(f"{at}.A_log", heads)), weights.values(f"{at}.D", heads)
        scales = weights.values(f"{at}.norm.weight", inner).reshape(groups, -1)
    taps = weights.values(f"{at}.conv1d.weight", channels, config.count("mamba_d_conv", 4, most=16))
    shifts = weights.bias(f"{at}.conv1d", channels, config.flag("mamba_conv_bias", True))
    return Mamba2(
        norm,
        Projections(weights, *parts, rates=A, strength="softplus"),
        Output(weights, Dense.read(weights, f"{at}.out_proj", width, inner, has_bias)),
        weights.put(taps[order]),
        weights.put(None if shifts is None else shifts[order]),
        weights.put(D),
        Norm(weights.put(scales), config.number("rms_norm_eps", 1e-6)),
        size,
    )


def _mlp(weights: Weights, at: str, norm: Norm) -> GatedMLP | Experts:
    config = weights.config
    width = config.count("hidden_size")
    count = config.count("num_local_experts", 0 if weights.is_gguf else 8, least=0, most=MAX_EXPERTS)
    if weights.is_gguf:
        inner = config.count("shared_intermediate_size", None) or config.count("intermediate_size")
        shared = GatedMLP.read(weights, f"{at}.mlp.shared_expert" if count else f"{at}.mlp", inner)
    else:
        inner = config.count("shared_intermediate_size", 1024)
        both = Dense.read(weights, f"{at}.shared_mlp.input_linear", 2 * inner, width)
        down = Dense.read(weights, f"{at}.shared_mlp.output_linear", width, inner)
        shared = [both.chosen(slice(inner)), both.chosen(slice(inner, None)), down]
    if not count:
        return GatedMLP(weights, shared, norm)
    at = f"{at}.block_sparse_moe"
    router = weights.rows(f"{at}.router.weight", count, width, may_quantize=False)
    return Experts(weights, at, config.count("intermediate_size"), norm, [router], shared)


def build(weights: Weights) -> Network:
    config = weights.config
    width, heads, has_bias = config.count("hidden_size"), Heads.read(config), config.flag("attention_bias")
    positions = config.get("position_embedding_type", "nope", ("nope", "rope").__contains__, "nope or rope")
    # GGUF has the rows of q and k reordered, so that neighbouring channels turn together.
    rotary = read_rotary(weights, heads.width, interleaved=weights.is_gguf) if positions == "rope" else None
    embedding, r, divisor = (
        config.get(name, 1, lambda x: type(x) in (int, float) and 1e-6 <= x <= 1e6, "1e-6 to 1e6")
        for name in ("embedding_multiplier", "residual_multiplier", "logits_scaling")
    )

    def norm(module: str, divisor: float = 1) -> Norm:
        values = weights.values(f"{module}.weight", width) / divisor
        return Norm(weights.put(values), config.number("rms_norm_eps", 1e-6) / r**2)

    def attention(at: str, first: Norm) -> Attention:
        return Attention(
            first,
            Projections(weights, *Attention.read_qkv(weights, at, heads, has_bias)),
            Output(weights, Dense.read(weights, f"{at}.o_proj", width, heads.query * heads.width, has_bias)),
            heads,
            rotary,
            scale=config.number("attention_multiplier", None if weights.is_gguf else 1),
        )

    def layer(at: str, kind: str) -> Layer:
        first, second = norm(f"{at}.input_layernorm"), norm(f"{at}.post_attention_layernorm")
        if kind in ("mamba", "linear_attention"):
            return _mamba(weights, f"{at}.mamba", first), _mlp(weights, at, second)
        return attention(f"{at}.self_attn", first), _mlp(weights, at, second)

    kinds = layer_types(
        config, ("mamba", "attention", "linear_attention", "full_attention"), lambda _: "mamba"
    )
    layers = [layer(f"layers.{index}", kind) for index, kind in enumerate(kinds)]
    context = rotary.context if rotary else read_context(config)
    return Network(weights, layers, norm("norm", divisor), context, embedding_scale=embedding / r)
