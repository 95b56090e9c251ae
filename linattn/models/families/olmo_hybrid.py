"""Olmo Hybrid: three layers of Gated DeltaNet, whose beta goes up to 2, to one layer of Olmo 3's attention.

The former normalise each block's input, and the latter its output.
"""

from __future__ import annotations

import numpy as np

from linattn.integers import ceil_div
from linattn.models.blocks import Dense, GatedMLP, Norm, Output, Projections, stacked
from linattn.models.files.checkpoint import Settings
from linattn.models.mixers import Attention, GatedDeltaNet, Heads
from linattn.models.network import Layer, Network, layer_types
from linattn.models.rotary import read_context, read_rotary
from linattn.models.weights import Weights
from linattn.operators.delta.stage_ops import MAX_HEAD

_OUT_NORM_EPS = 1e-5  # whatever the config says


def _taps(weights: Weights, at: str, sizes: list[int]) -> np.ndarray:
    """The convolution of q, k and v, which is one tensor or three. transformers saves it cut into thirds."""
    width, channels = weights.config.count("linear_conv_kernel_dim", 4, most=16), sum(sizes)
    names, third = [f"{at}.{x}_conv1d.weight" for x in "qkv"], ceil_div(channels, 3)
    if names[0] not in weights:
        return weights.values(f"{at}.conv1d.weight", channels, width)
    if not weights.has_rows(names[2], sizes[2]) and weights.has_rows(names[0], third):
        sizes = [third, third, channels - 2 * third]
    return np.concatenate([weights.values(*each, width) for each in zip(names, sizes, strict=True)])


def _delta_net(weights: Weights, at: str, norm: Norm) -> GatedDeltaNet:
    config = weights.config
    width, query_heads = config.count("hidden_size"), config.count("num_attention_heads")
    key_heads, heads = (
        config.count(f"linear_num_{x}_heads", query_heads, most=4096) for x in ("key", "value")
    )
    K = config.count("linear_key_head_dim", 3 * width // (4 * key_heads), most=MAX_HEAD)
    V = config.count("linear_value_head_dim", 2 * K, most=MAX_HEAD)
    if heads % key_heads or not 0 < max(K, V) <= MAX_HEAD:
        config.refuse(
            f"it has {heads} value heads of {V} for {key_heads} key heads of {K}; expected a multiple, "
            f"of at most {MAX_HEAD}"
        )
    sizes = {"q": key_heads * K, "k": key_heads * K, "v": heads * V, "g": heads * V, "a": heads, "b": heads}
    q, k, v, z, a, b = (Dense.read(weights, f"{at}.{x}_proj", size, width) for x, size in sizes.items())
    ab = stacked(a._replace(bias=weights.values(f"{at}.dt_bias", heads)), b)
    rates = -np.exp(weights.values(f"{at}.A_log", heads))
    strength = "double_sigmoid" if config.flag("linear_allow_neg_eigval", True) else "sigmoid"
    return GatedDeltaNet(
        norm,
        Projections(weights, stacked(q, k, v), z, ab, rates=rates, strength=strength),
        Output(weights, Dense.read(weights, f"{at}.o_proj", width, heads * V)),
        weights.put(_taps(weights, at, [sizes[x] for x in "qkv"])),
        Norm(weights.put(weights.values(f"{at}.o_norm.weight", V)), _OUT_NORM_EPS),
        key_heads,
        heads,
        K,
    )


def _has_positions(config: Settings) -> bool:
    """A base of null turns the rotation off, where a missing one is the default."""
    own = config.section("rope_scaling").values or config.section("rope_parameters").values
    return {"rope_theta": 1e4, **config.values, **own}["rope_theta"] is not None


def build(weights: Weights) -> Network:
    config = weights.config
    width, heads, has_bias = config.count("hidden_size"), Heads.read(config), config.flag("attention_bias")
    rotary = read_rotary(weights, heads.width) if _has_positions(config) else None

    def norm(module: str, size: int = width) -> Norm:
        values = weights.values(f"{module}.weight", size)
        return Norm(weights.put(values), config.number("rms_norm_eps", 1e-6))

    def attention(at: str, last: Norm) -> Attention:
        queries, keys = heads.query * heads.width, heads.kv * heads.width
        return Attention(
            None,
            Projections(weights, *Attention.read_qkv(weights, at, heads, has_bias)),
            Output(weights, Dense.read(weights, f"{at}.o_proj", width, queries, has_bias), last),
            heads,
            rotary,
            qk_norms=[norm(f"{at}.q_norm", queries), norm(f"{at}.k_norm", keys)],
        )

    def layer(at: str, kind: str) -> Layer:
        between = norm(f"{at}.post_attention_layernorm")
        mlp = GatedMLP.read(weights, f"{at}.mlp", config.count("intermediate_size"))
        if kind == "linear_attention":
            first = norm(f"{at}.input_layernorm")
            return _delta_net(weights, f"{at}.linear_attn", first), GatedMLP(weights, mlp, between)
        last = norm(f"{at}.post_feedforward_layernorm")
        return attention(f"{at}.self_attn", between), GatedMLP(weights, mlp, None, last)

    period, known = min(4, config.count("num_hidden_layers")), ("linear_attention", "full_attention")
    kinds = layer_types(config, known, lambda index: known[(index + 1) % period == 0])
    layers = [layer(f"layers.{index}", kind) for index, kind in enumerate(kinds)]
    return Network(weights, layers, norm("norm"), rotary.context if rotary else read_context(config))
