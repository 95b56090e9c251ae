"""Falcon-H1: Mamba-2 beside attention in every layer, and then an MLP.

Its config has multipliers for many of the values on the way. A GGUF file has them in its weights.
"""

from __future__ import annotations

import warnings

from linattn.blocks import (
    Attention,
    GatedMLP,
    Heads,
    Layer,
    Mamba2,
    RMSNorm,
    Rotary,
    Transformer,
    Value,
    Weights,
    layer_types,
)


def _is_multiplier(x: object) -> bool:
    return isinstance(x, int | float) and 1e-6 <= x <= 1e6


def _multiplier(weights: Weights, name: str) -> float:
    return weights.config.get(name, 1, _is_multiplier, "1e-6 to 1e6")


def _multipliers(weights: Weights, name: str, count: int) -> list[float]:
    def is_valid(x: object) -> bool:
        return isinstance(x, list) and len(x) == count and all(map(_is_multiplier, x))

    return weights.config.get(name, [1] * count, is_valid, f"{count} numbers from 1e-6 to 1e6")


def _norm(weights: Weights, module: str, multiplier: float = 1) -> RMSNorm:
    values = weights.values(f"{module}.weight", weights.config.count("hidden_size"))
    return RMSNorm(values * multiplier, weights.config.number("rms_norm_eps", 1e-5))


def _mamba(weights: Weights, at: str) -> Mamba2:
    config = weights.config
    expanded = config.count("mamba_expand", 2) * config.count("hidden_size")
    mamba = Mamba2.read(
        weights,
        at,
        heads=config.count("mamba_n_heads", 128),
        channels=config.count("mamba_d_ssm", expanded if "mamba_d_ssm" in config.values else 1024),
        groups=config.count("mamba_n_groups", 1),
        state_size=config.count("mamba_d_state", 256),
        taps=config.count("mamba_d_conv", 4),
        eps=config.number("rms_norm_eps", 1e-5) if config.flag("mamba_rms_norm") else None,
        in_has_bias=config.flag("mamba_proj_bias"),
        conv_has_bias=config.flag("mamba_conv_bias", True),
        out_has_bias=config.flag("projectors_bias"),
        multipliers=_multipliers(weights, "ssm_multipliers", 5),
    )
    mamba.norm_before_gate = config.flag("mamba_norm_before_gate", True)
    mamba.out = mamba.out.scaled(_multiplier(weights, "ssm_out_multiplier"))
    return mamba


def _attention(weights: Weights, at: str, heads: Heads, rotary: Rotary) -> Attention:
    attention = Attention.read(weights, at, heads, weights.config.flag("attention_bias"))
    attention.rotary = rotary
    attention.scale = _multiplier(weights, "key_multiplier") * heads.width**-0.5
    attention.out = attention.out.scaled(_multiplier(weights, "attention_out_multiplier"))
    return attention


def _mlp(weights: Weights, at: str) -> GatedMLP:
    config = weights.config
    mlp = GatedMLP.read(weights, at, config.count("intermediate_size"), config.flag("mlp_bias"))
    of_gate, of_down = _multipliers(weights, "mlp_multipliers", 2)
    return GatedMLP(mlp.gate.scaled(of_gate), mlp.up, mlp.down.scaled(of_down))


def _layer(weights: Weights, at: str, heads: Heads, rotary: Rotary) -> Layer:
    mamba_norm = _norm(weights, f"{at}.input_layernorm", _multiplier(weights, "ssm_in_multiplier"))
    mamba = _mamba(weights, f"{at}.mamba")
    attention_norm = _norm(weights, f"{at}.input_layernorm", _multiplier(weights, "attention_in_multiplier"))
    attention = _attention(weights, f"{at}.self_attn", heads, rotary)
    mlp_norm = _norm(weights, f"{at}.pre_ff_layernorm")
    mlp = _mlp(weights, f"{at}.feed_forward")

    def forward(x: Value) -> Value:
        x = x + mamba(mamba_norm(x)) + attention(attention_norm(x))
        return x + mlp(mlp_norm(x))

    return forward


def build(weights: Weights) -> Transformer:
    if weights.is_gguf and "lm_head.weight" not in weights:
        warnings.warn(
            "this GGUF file of Falcon-H1 has a tied embedding, and so lacks lm_head_multiplier. Its greedy "
            "answers are right, but sampled ones and log probabilities may not be: use the safetensors",
            stacklevel=2,
        )
    heads = Heads.read(weights)
    rotary = Rotary.read(weights, heads.width)
    kinds = layer_types(weights, ("hybrid",), lambda _: "hybrid")
    return Transformer(
        weights,
        [_layer(weights, f"layers.{index}", heads, rotary) for index in range(len(kinds))],
        _norm(weights, "final_layernorm", _multiplier(weights, "lm_head_multiplier")),
        context=rotary.context,
        embedding_scale=_multiplier(weights, "embedding_multiplier"),
    )
