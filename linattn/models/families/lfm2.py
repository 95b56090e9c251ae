"""LFM2: gated short convolutions, with attention on normalised queries and keys in some layers."""

from __future__ import annotations

from linattn.integers import round_up
from linattn.models.blocks import Dense, GatedMLP, Norm, Output, Projections
from linattn.models.files.checkpoint import Settings
from linattn.models.mixers import Attention, Heads, ShortConvolution
from linattn.models.network import Layer, Network, layer_types
from linattn.models.rotary import read_rotary
from linattn.models.weights import Weights


def _inner_width(config: Settings) -> int:
    inner = config.count("block_ff_dim", None) or config.count("intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return inner
    if config.values.get("block_ffn_dim_multiplier", 1) is None:
        return 2 * inner // 3
    scaled = int(config.number("block_ffn_dim_multiplier", 1) * (2 * inner // 3))
    return round_up(max(1, scaled), config.count("block_multiple_of", 256))


def build(weights: Weights) -> Network:
    config = weights.config
    width, heads, has_bias = config.count("hidden_size"), Heads.read(config), config.flag("conv_bias")
    rotary = read_rotary(weights, heads.width, base=1e6)

    def norm(module: str, size: int = width) -> Norm:
        return Norm(weights.put(weights.values(f"{module}.weight", size)), config.number("norm_eps", 1e-5))

    def convolution(at: str, first: Norm) -> ShortConvolution:
        return ShortConvolution(
            first,
            Projections(weights, Dense.read(weights, f"{at}.in_proj", 3 * width, width, has_bias)),
            Output(weights, Dense.read(weights, f"{at}.out_proj", width, width, has_bias)),
            weights.put(weights.values(f"{at}.conv.weight", width, config.count("conv_L_cache", 3, most=16))),
            weights.put(weights.bias(f"{at}.conv", width, has_bias)),
        )

    def attention(at: str, first: Norm) -> Attention:
        return Attention(
            first,
            Projections(weights, *Attention.read_qkv(weights, at, heads, has_bias=False)),
            Output(weights, Dense.read(weights, f"{at}.out_proj", width, heads.query * heads.width)),
            heads,
            rotary,
            qk_norms=[norm(f"{at}.{x}_layernorm", heads.width) for x in "qk"],
        )

    def layer(at: str, kind: str) -> Layer:
        first = norm(f"{at}.operator_norm")
        mixer = convolution(f"{at}.conv", first) if kind == "conv" else attention(f"{at}.self_attn", first)
        mlp = GatedMLP.read(weights, f"{at}.feed_forward", _inner_width(config), names=("w1", "w3", "w2"))
        return mixer, GatedMLP(weights, mlp, norm(f"{at}.ffn_norm"))

    attending, known = config.items("full_attn_idxs", int, None), ("conv", "full_attention")
    kinds = layer_types(config, known, lambda index: known[attending is None or index in attending])
    layers = [layer(f"layers.{index}", kind) for index, kind in enumerate(kinds)]
    return Network(
        weights, layers, norm("embedding_norm"), rotary.context, config.flag("tie_embedding", True)
    )
