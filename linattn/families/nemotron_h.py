"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without positions, an MLP or experts."""

from __future__ import annotations

from collections.abc import Callable

from linattn.blocks import (
    Attention,
    Experts,
    Heads,
    Layer,
    Linear,
    Mamba2,
    MixtureOfExperts,
    RMSNorm,
    SigmoidRouting,
    SquaredReluMLP,
    Transformer,
    Weights,
)


def _eps(weights: Weights) -> float:
    return weights.config.number("layer_norm_epsilon", 1e-5)


def _mamba(weights: Weights, at: str) -> Mamba2:
    config = weights.config
    heads = config.count("mamba_num_heads", 128)
    return Mamba2.read(
        weights,
        at,
        heads=heads,
        channels=heads * config.count("mamba_head_dim", 64),
        groups=config.count(config.spelling("mamba_n_groups", "n_groups"), 8),
        state_size=config.count("ssm_state_size", 128),
        taps=config.count(config.spelling("mamba_d_conv", "conv_kernel"), 4),
        eps=_eps(weights),
        in_has_bias=config.flag("use_bias"),
        conv_has_bias=config.flag(config.spelling("mamba_conv_bias", "use_conv_bias"), True),
        out_has_bias=config.flag("use_bias"),
    )


def _attention(weights: Weights, at: str) -> Attention:
    return Attention.read(weights, at, Heads.read(weights, weights.config.count("attention_head_dim", 128)))


def _mlp(weights: Weights, at: str, size: str = "intermediate_size") -> SquaredReluMLP:
    return SquaredReluMLP.read(weights, at, weights.config.count(size), weights.config.flag("mlp_bias"))


def _experts(weights: Weights, at: str) -> MixtureOfExperts:
    config = weights.config
    width = config.count("hidden_size")
    latent = config.count("moe_latent_size", None, least=0)
    count = config.count(config.spelling("n_routed_experts", "num_local_experts"))
    routing = SigmoidRouting(
        bias=weights.values(f"{at}.gate.e_score_correction_bias", count),
        scale=config.number("routed_scaling_factor", 1),
        groups=config.count("n_group", 1),
        top_groups=config.count("topk_group", 1),
    )
    mixture = MixtureOfExperts(
        router=Linear.read_router(weights, f"{at}.gate", count, width),
        experts=Experts.read(
            weights,
            f"{at}.experts",
            count,
            config.count("moe_intermediate_size"),
            config.flag("norm_topk_prob", True),
            routing=routing,
            width=latent,
            is_gated=False,
        ),
        shared=_mlp(weights, f"{at}.shared_experts", "moe_shared_expert_intermediate_size"),
    )
    if latent:
        has_bias = config.flag("mlp_bias")
        mixture.to_latent = Linear.read(weights, f"{at}.fc1_latent_proj", latent, width, has_bias)
        mixture.from_latent = Linear.read(weights, f"{at}.fc2_latent_proj", width, latent, has_bias)
    return mixture


# A config names its layers in a list, or by the letters of a pattern.
_READERS: dict[str, Callable[[Weights, str], Layer]] = {
    **dict.fromkeys(("linear_attention", "mamba", "M"), _mamba),
    **dict.fromkeys(("full_attention", "attention", "*"), _attention),
    **dict.fromkeys(("mlp", "-"), _mlp),
    **dict.fromkeys(("moe", "E"), _experts),
}


def _kinds(weights: Weights) -> list[str]:
    config = weights.config
    listed = config.items(config.spelling("layers_block_type", "layer_types"), str, None)
    kinds = listed or list(config.text("hybrid_override_pattern"))
    if unknown := set(kinds) - _READERS.keys():
        config.refuse(f"it has layers of the type {min(unknown)!r}; expected one of {', '.join(_READERS)}")
    return kinds


def build(weights: Weights) -> Transformer:
    config = weights.config
    config.require("mlp_hidden_act", "relu2")
    config.require("mamba_hidden_act", "silu", "swish")
    config.require("sliding_window", None)
    width = config.count("hidden_size")

    def layer(at: str, kind: str) -> Layer:
        norm = RMSNorm.read(weights, f"{at}.norm", width, _eps(weights))
        block = _READERS[kind](weights, f"{at}.mixer")
        return lambda x: x + block(norm(x))

    layers = [layer(f"layers.{index}", kind) for index, kind in enumerate(_kinds(weights))]
    norm = RMSNorm.read(weights, "norm_f", width, _eps(weights))
    return Transformer(weights, layers, norm, embedding="embeddings")
