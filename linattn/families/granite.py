"""Granite 4.0-H: nine layers of Mamba-2 to one of attention without positions, and MLPs or experts.

Granite scales each block's result by r before adding it. Here the residual stream is 1 / r times
Granite's instead, which only the embedding and the norms' epsilon notice.
"""

from __future__ import annotations

from linattn.blocks import (
    Attention,
    Experts,
    GatedMLP,
    Heads,
    Layer,
    Linear,
    Mamba2,
    MixtureOfExperts,
    PreNormLayer,
    RMSNorm,
    Rotary,
    Transformer,
    Weights,
    layer_types,
)


def _mamba(weights: Weights, at: str) -> Mamba2:
    config = weights.config
    heads = config.count("mamba_n_heads", 128)
    if config.values.get("mamba_d_head") in (None, "auto"):
        channels = config.count("mamba_expand", 2) * config.count("hidden_size")
    else:
        channels = heads * config.count("mamba_d_head")
    return Mamba2.read(
        weights,
        at,
        heads=heads,
        channels=channels,
        groups=config.count("mamba_n_groups", 1),
        state_size=config.count("mamba_d_state", 256),
        taps=config.count("mamba_d_conv", 4),
        eps=config.number("rms_norm_eps", 1e-6),
        in_has_bias=config.flag("mamba_proj_bias"),
        conv_has_bias=config.flag("mamba_conv_bias", True),
        out_has_bias=config.flag("mamba_proj_bias"),
    )


def _attention(weights: Weights, at: str, heads: Heads, rotary: Rotary | None) -> Attention:
    attention = Attention.read(weights, at, heads, weights.config.flag("attention_bias"))
    attention.rotary = rotary
    attention.scale = weights.config.number("attention_multiplier", None if weights.is_gguf else 1)
    return attention


def _mlp(weights: Weights, at: str) -> Layer:
    config = weights.config
    count = config.count("num_local_experts", 0 if weights.is_gguf else 8, least=0)
    if weights.is_gguf:
        inner = config.count("shared_intermediate_size", None) or config.count("intermediate_size")
        shared = GatedMLP.read(weights, f"{at}.mlp.shared_expert" if count else f"{at}.mlp", inner)
    else:
        inner = config.count("shared_intermediate_size", 1024)
        shared = GatedMLP.read_joined(
            weights, f"{at}.shared_mlp.input_linear", f"{at}.shared_mlp.output_linear", inner
        )
    if not count:
        return shared
    router = Linear.read_router(weights, f"{at}.block_sparse_moe.router", count, config.count("hidden_size"))
    experts = Experts.read(
        weights, f"{at}.block_sparse_moe.experts", count, config.count("intermediate_size")
    )
    return MixtureOfExperts(router, experts, shared)


def _multiplier(weights: Weights, name: str) -> float:
    return weights.config.get(name, 1, lambda x: type(x) in (int, float) and 1e-6 <= x <= 1e6, "1e-6 to 1e6")


def build(weights: Weights) -> Transformer:
    config = weights.config
    heads = Heads.read(weights)
    positions = config.get("position_embedding_type", "nope", ("nope", "rope").__contains__, "nope or rope")
    # GGUF has the rows of q and k reordered, so that neighbouring channels turn together.
    rotary = Rotary.read(weights, heads.width, interleaved=weights.is_gguf) if positions == "rope" else None
    r = _multiplier(weights, "residual_multiplier")

    def norm(module: str, divisor: float = 1) -> RMSNorm:
        values = weights.values(f"{module}.weight", config.count("hidden_size"))
        return RMSNorm(values / divisor, config.number("rms_norm_eps", 1e-6) / r**2)

    def layer(at: str, kind: str) -> PreNormLayer:
        return PreNormLayer(
            mixer_norm=norm(f"{at}.input_layernorm"),
            mlp_norm=norm(f"{at}.post_attention_layernorm"),
            mixer=_mamba(weights, f"{at}.mamba")
            if kind in ("mamba", "linear_attention")
            else _attention(weights, f"{at}.self_attn", heads, rotary),
            mlp=_mlp(weights, at),
        )

    kinds = layer_types(
        weights, ("mamba", "attention", "linear_attention", "full_attention"), lambda _: "mamba"
    )
    return Transformer(
        weights,
        [layer(f"layers.{index}", kind) for index, kind in enumerate(kinds)],
        norm("norm", divisor=_multiplier(weights, "logits_scaling")),
        context=rotary.context if rotary else None,
        embedding_scale=_multiplier(weights, "embedding_multiplier") / r,
    )
