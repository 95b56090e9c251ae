"""Kimi Linear: three layers of KDA to one of latent attention without positions, and experts."""

from __future__ import annotations

import numpy as np

from linattn.blocks import (
    Convolution,
    Experts,
    GatedDeltaNet,
    GatedMLP,
    KimiDeltaAttention,
    LatentAttention,
    Layer,
    Linear,
    MixtureOfExperts,
    PreNormLayer,
    RMSNorm,
    SigmoidRouting,
    Transformer,
    Weights,
    layer_types,
)


def _norm(weights: Weights, module: str, width: int) -> RMSNorm:
    return RMSNorm.read(weights, module, width, weights.config.number("rms_norm_eps", 1e-5))


def _convolution(weights: Weights, at: str, channels: int, taps: int) -> Convolution:
    """Published files have one for each of q, k and v."""
    if f"{at}.conv1d.weight" in weights:
        return Convolution.read(weights, f"{at}.conv1d", 3 * channels, taps)
    parts = [Convolution.read(weights, f"{at}.{name}_conv1d", channels, taps) for name in "qkv"]
    return Convolution(np.concatenate([part.weight for part in parts]))


def _delta_attention(weights: Weights, at: str) -> KimiDeltaAttention:
    config = weights.config
    own = config.section("linear_attn_config")
    own.require("gate_lower_bound", None)
    heads = own.count("num_heads", config.count("linear_num_heads", 32))
    head = own.count("head_dim", config.count("linear_head_dim", 128))
    taps = own.count("short_conv_kernel_size", config.count("linear_conv_kernel_dim", 4))
    GatedDeltaNet.check_heads(weights, heads, head, heads, head)
    width, channels = config.count("hidden_size"), heads * head
    rates = weights.values(f"{at}.forget_gate.A_log", heads, 1)[:, 0]
    shifts = weights.values(f"{at}.forget_gate.dt_bias", channels)
    return KimiDeltaAttention(
        heads,
        q=Linear.read(weights, f"{at}.q_proj", channels, width),
        k=Linear.read(weights, f"{at}.k_proj", channels, width),
        v=Linear.read(weights, f"{at}.v_proj", channels, width),
        convolution=_convolution(weights, at, channels, taps),
        decay_in=Linear.read(weights, f"{at}.forget_gate.f_a_proj", head, width),
        decay_out=Linear.read(weights, f"{at}.forget_gate.f_b_proj", channels, head).shifted(shifts),
        rates=rates if weights.is_gguf else -np.exp(rates),
        strength=Linear.read(weights, f"{at}.b_proj", heads, width),
        gate_in=Linear.read(weights, f"{at}.g_a_proj", head, width),
        gate_out=Linear.read(weights, f"{at}.g_b_proj", channels, head),
        norm=_norm(weights, f"{at}.o_norm", head),
        out=Linear.read(weights, f"{at}.o_proj", width, channels),
    )


def _latent_attention(weights: Weights, at: str) -> LatentAttention:
    config = weights.config
    return LatentAttention.read(
        weights,
        at,
        heads=config.count("num_attention_heads", 32),
        rank=config.count("kv_lora_rank", 512),
        own=config.count("qk_nope_head_dim", 128),
        shared=config.count("qk_rope_head_dim", 64),
        value=config.count("v_head_dim", 128),
        query_rank=config.count("q_lora_rank", None, least=0),
        has_bias=config.flag("attention_bias"),
    )


def _experts(weights: Weights, at: str) -> MixtureOfExperts:
    config = weights.config
    count = config.count(config.spelling("num_experts", "num_local_experts"), 256)
    inner = config.count("moe_intermediate_size", 1024)
    shared = config.count(config.spelling("num_shared_experts", "n_shared_experts"), 1, least=0)
    routing = SigmoidRouting(
        bias=weights.values(f"{at}.gate.e_score_correction_bias", count),
        scale=config.number("routed_scaling_factor", 2.446),
        groups=config.count(config.spelling("num_expert_group", "n_group"), 1),
        top_groups=config.count("topk_group", 1),
    )
    return MixtureOfExperts(
        router=Linear.read_router(weights, f"{at}.gate", count, config.count("hidden_size")),
        experts=Experts.read(
            weights,
            f"{at}.experts",
            count,
            inner,
            config.flag(config.spelling("moe_renormalize", "norm_topk_prob"), True),
            routing=routing,
            top_k=config.count(config.spelling("num_experts_per_token", "num_experts_per_tok"), 8),
            names=("w1", "w3", "w2"),
        ),
        shared=GatedMLP.read(weights, f"{at}.shared_experts", shared * inner) if shared else None,
    )


def _mlp(weights: Weights, index: int) -> Layer:
    config = weights.config
    if listed := config.items("mlp_layer_types", str, None):
        has_experts = listed[index : index + 1] == ["sparse"]
    else:
        has_experts = index >= config.count("first_k_dense_replace", 1, least=0)
    if has_experts:
        return _experts(weights, f"layers.{index}.mlp")
    return GatedMLP.read(weights, f"layers.{index}.mlp", config.count("intermediate_size"))


def build(weights: Weights) -> Transformer:
    config = weights.config
    config.require("mla_use_nope", True)
    config.require("moe_router_activation_func", "sigmoid")
    config.require("moe_layer_freq", 1)
    width = config.count("hidden_size")

    def layer(index: int, kind: str) -> PreNormLayer:
        at = f"layers.{index}"
        read_mixer = _latent_attention if kind == "full_attention" else _delta_attention
        return PreNormLayer(
            mixer_norm=_norm(weights, f"{at}.input_layernorm", width),
            mixer=read_mixer(weights, f"{at}.self_attn"),
            mlp_norm=_norm(weights, f"{at}.post_attention_layernorm", width),
            mlp=_mlp(weights, index),
        )

    def default_kind(index: int) -> str:
        attending = config.section("linear_attn_config").items(
            "full_attn_layers", int, None
        )  # counted from 1
        attends = index > 0 and index % 4 == 0 if attending is None else index + 1 in attending
        return "full_attention" if attends else "linear_attention"

    kinds = layer_types(weights, ("linear_attention", "full_attention"), default_kind)
    layers = [layer(index, kind) for index, kind in enumerate(kinds)]
    context = config.count("model_max_length", None, most=2**30)
    return Transformer(weights, layers, _norm(weights, "norm", width), context=context)
