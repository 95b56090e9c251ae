"""LFM2: gated short convolutions, with attention on normalised queries and keys in some layers.

LFM2-MoE has experts in place of all but its first MLPs.
"""

from __future__ import annotations

import math

from linattn.blocks import (
    Attention,
    Convolution,
    Experts,
    GatedMLP,
    Heads,
    Layer,
    Linear,
    MixtureOfExperts,
    PreNormLayer,
    RMSNorm,
    Rotary,
    ShortConvolution,
    SigmoidRouting,
    Transformer,
    Weights,
    layer_types,
)

_MLP_NAMES = ("w1", "w3", "w2")  # of gate, up and down


def _norm(weights: Weights, module: str, width: int) -> RMSNorm:
    return RMSNorm.read(weights, module, width, weights.config.number("norm_eps", 1e-5))


def _inner_width(weights: Weights) -> int:
    config = weights.config
    inner = config.count("block_ff_dim", None) or config.count("intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return inner
    if config.values.get("block_ffn_dim_multiplier", 1) is None:
        return 2 * inner // 3
    scaled = max(1, int(config.number("block_ffn_dim_multiplier", 1) * (2 * inner // 3)))
    multiple = config.count("block_multiple_of", 256)
    return math.ceil(scaled / multiple) * multiple


def _convolution(weights: Weights, at: str) -> ShortConvolution:
    config = weights.config
    width, has_bias = config.count("hidden_size"), config.flag("conv_bias")
    return ShortConvolution(
        bcx=Linear.read(weights, f"{at}.in_proj", 3 * width, width, has_bias),
        out=Linear.read(weights, f"{at}.out_proj", width, width, has_bias),
        convolution=Convolution.read(weights, f"{at}.conv", width, config.count("conv_L_cache", 3), has_bias),
    )


def _attention(weights: Weights, at: str, heads: Heads, rotary: Rotary) -> Attention:
    attention = Attention.read(weights, at, heads, out="out_proj")
    attention.q_norm = _norm(weights, f"{at}.q_layernorm", heads.width)
    attention.k_norm = _norm(weights, f"{at}.k_layernorm", heads.width)
    attention.rotary = rotary
    return attention


def _experts(weights: Weights, at: str) -> MixtureOfExperts:
    config = weights.config
    count = config.count("num_experts", 32)
    routing = SigmoidRouting(scale=config.number("routed_scaling_factor", 1), eps=1e-6)
    if config.flag("use_expert_bias", True):
        routing.bias = weights.values(f"{at}.expert_bias", count)
    return MixtureOfExperts(
        router=Linear.read_router(weights, f"{at}.gate", count, config.count("hidden_size")),
        experts=Experts.read(
            weights,
            f"{at}.experts",
            count,
            config.count("moe_intermediate_size"),
            config.flag("norm_topk_prob", True),
            routing=routing,
            names=_MLP_NAMES,
        ),
    )


def _mlp(weights: Weights, index: int) -> Layer:
    config = weights.config
    at = f"layers.{index}.feed_forward"
    if config.text("model_type") == "lfm2":
        return GatedMLP.read(weights, at, _inner_width(weights), names=_MLP_NAMES)
    if index < config.count("num_dense_layers", 2, least=0):
        return GatedMLP.read(weights, at, config.count("intermediate_size"), names=_MLP_NAMES)
    return _experts(weights, at)


def build(weights: Weights) -> Transformer:
    config = weights.config
    width, heads = config.count("hidden_size"), Heads.read(weights)
    rotary = Rotary.read(weights, heads.width, base=1e6)

    def layer(index: int, kind: str) -> PreNormLayer:
        at = f"layers.{index}"
        return PreNormLayer(
            mixer_norm=_norm(weights, f"{at}.operator_norm", width),
            mixer=_convolution(weights, f"{at}.conv")
            if kind == "conv"
            else _attention(weights, f"{at}.self_attn", heads, rotary),
            mlp=_mlp(weights, index),
            mlp_norm=_norm(weights, f"{at}.ffn_norm", width),
        )

    def default_kind(index: int) -> str:
        attending = config.items("full_attn_idxs", int, None)
        return "full_attention" if attending is None or index in attending else "conv"

    kinds = layer_types(weights, ("conv", "full_attention"), default_kind)
    layers = [layer(index, kind) for index, kind in enumerate(kinds)]
    norm = _norm(weights, "embedding_norm", width)
    return Transformer(
        weights, layers, norm, context=rotary.context, is_tied=config.flag("tie_embedding", True)
    )
