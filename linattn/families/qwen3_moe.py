"""Qwen3-MoE: attention on normalised queries and keys, and experts or an MLP in each layer."""

from __future__ import annotations

from linattn.blocks import (
    Attention,
    Experts,
    GatedMLP,
    Heads,
    Layer,
    Linear,
    MixtureOfExperts,
    PreNormLayer,
    RMSNorm,
    Rotary,
    Transformer,
    Weights,
    layer_types,
)


def _norm(weights: Weights, module: str, width: int) -> RMSNorm:
    return RMSNorm.read(weights, module, width, weights.config.number("rms_norm_eps", 1e-6))


def _attention(weights: Weights, at: str, heads: Heads, rotary: Rotary) -> Attention:
    config = weights.config
    attention = Attention.read(weights, at, heads, config.flag("attention_bias"))
    attention.q_norm = _norm(weights, f"{at}.q_norm", heads.width)
    attention.k_norm = _norm(weights, f"{at}.k_norm", heads.width)
    attention.rotary = rotary
    if config.flag("use_sliding_window"):
        attention.window = config.count("sliding_window", None if "sliding_window" in config.values else 4096)
    return attention


def _mlp(weights: Weights, index: int) -> Layer:
    config = weights.config
    at = f"layers.{index}.mlp"
    count = config.count(config.spelling("num_experts", "num_local_experts"), 128, least=0)
    is_skipped = (index + 1) % config.count("decoder_sparse_step", 1) != 0
    if not count or is_skipped or index in config.items("mlp_only_layers", int, []):
        return GatedMLP.read(weights, at, config.count("intermediate_size"))
    return MixtureOfExperts(
        router=Linear.read_router(weights, f"{at}.gate", count, config.count("hidden_size")),
        experts=Experts.read(
            weights,
            f"{at}.experts",
            count,
            config.count("moe_intermediate_size"),
            config.flag("norm_topk_prob"),
        ),
    )


def build(weights: Weights) -> Transformer:
    width, heads = weights.config.count("hidden_size"), Heads.read(weights)
    rotary = Rotary.read(weights, heads.width)

    def layer(index: int) -> PreNormLayer:
        at = f"layers.{index}"
        return PreNormLayer(
            mixer_norm=_norm(weights, f"{at}.input_layernorm", width),
            mixer=_attention(weights, f"{at}.self_attn", heads, rotary),
            mlp_norm=_norm(weights, f"{at}.post_attention_layernorm", width),
            mlp=_mlp(weights, index),
        )

    kinds = layer_types(weights, ("full_attention",), lambda _: "full_attention")
    layers = [layer(index) for index in range(len(kinds))]
    return Transformer(weights, layers, _norm(weights, "norm", width), context=rotary.context)
