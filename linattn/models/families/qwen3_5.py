"""Qwen3.5 and Qwen3-Next: three layers of Gated DeltaNet to one of gated attention, with MLPs or experts."""

from __future__ import annotations

import numpy as np

from linattn.models.blocks import Dense, Experts, GatedMLP, Norm, Output, Projections, stacked
from linattn.models.mixers import Attention, GatedDeltaNet, Heads
from linattn.models.network import Layer, Network, layer_types
from linattn.models.rotary import read_rotary
from linattn.models.weights import Weights
from linattn.operators.delta.stage_ops import MAX_HEAD
from linattn.operators.experts.launches import MAX_EXPERTS


def _delta_net(weights: Weights, at: str, norm: Norm) -> GatedDeltaNet:
    config = weights.config
    width, is_next = config.count("hidden_size"), config.text("model_type") == "qwen3_next"
    key_heads, heads = (
        config.count("linear_num_key_heads", most=4096),
        config.count("linear_num_value_heads", most=4096),
    )
    K, V = (config.count(f"linear_{name}_head_dim", most=MAX_HEAD) for name in ("key", "value"))
    share, keys, values = heads // key_heads, 2 * key_heads * K, heads * V
    if heads % key_heads:
        config.refuse(f"it has {heads} value heads for {key_heads} key heads; expected a multiple")

    # Where each value head lies in the file. GGUF has Qwen3.5's in turns: one for each key head, and again.
    interleave = share if weights.is_gguf and not is_next else 1
    order = np.arange(heads).reshape(interleave, -1).T.ravel()
    value_rows = (order[:, None] * V + np.arange(V)).ravel()
    channels = np.concatenate([np.arange(keys), keys + value_rows])

    def rows(name: str, count: int) -> Dense:
        return Dense.read(weights, f"{at}.in_proj_{name}", count, width)

    if is_next and f"{at}.in_proj_qkv.weight" not in weights:  # each key head's q, k, v and z lie together
        fused, by_head = rows("qkvz", keys + 2 * values), np.arange(keys + 2 * values).reshape(key_heads, -1)
        q, k, v, gate = (part.ravel() for part in np.split(by_head, [K, 2 * K, 2 * K + share * V], axis=1))
        qkv, z = fused.chosen(np.concatenate([q, k, v])), fused.chosen(gate)
    else:
        qkv, z = rows("qkv", keys + values).chosen(channels), rows("z", values).chosen(value_rows)
    if is_next:
        ab = rows("ba", 2 * heads).chosen(
            np.arange(2 * heads).reshape(key_heads, 2, share).swapaxes(0, 1)[::-1]
        )
    else:
        ab = stacked(*(rows(name, heads).chosen(order) for name in "ab"))
    rates, shifts = (weights.values(f"{at}.{name}", heads)[order] for name in ("A_log", "dt_bias"))
    ab = ab._replace(bias=np.concatenate([shifts, np.zeros(heads)]))
    taps = config.count("linear_conv_kernel_dim", 4, most=16)
    return GatedDeltaNet(
        norm,
        Projections(weights, qkv, z, ab, rates=rates if weights.is_gguf else -np.exp(rates)),
        Output(weights, Dense.read(weights, f"{at}.out_proj", width, values)),
        weights.put(weights.values(f"{at}.conv1d.weight", keys + values, taps)[channels]),
        Norm(weights.put(weights.values(f"{at}.norm.weight", V)), norm.eps),
        key_heads,
        heads,
        K,
        interleave,
    )


def _experts(weights: Weights, at: str, norm: Norm, normalize: bool) -> Experts:
    config = weights.config
    routers = [
        weights.rows(f"{at}.{name}.weight", count, config.count("hidden_size"), may_quantize=False)
        for name, count in (
            ("gate", config.count("num_experts", most=MAX_EXPERTS)),
            ("shared_expert_gate", 1),
        )
    ]
    shared = GatedMLP.read(weights, f"{at}.shared_expert", config.count("shared_expert_intermediate_size"))
    return Experts(weights, at, config.count("moe_intermediate_size"), norm, routers, shared, normalize)


def build(weights: Weights) -> Network:
    config = weights.config
    family, width, heads = config.text("model_type"), config.count("hidden_size"), Heads.read(config, 256)
    rotary, has_bias = read_rotary(weights, heads.width, share=0.25), config.flag("attention_bias")

    def norm(module: str, size: int = width) -> Norm:
        """These weights are centred on zero, but in GGUF."""
        values = weights.values(f"{module}.weight", size) + (not weights.is_gguf)
        return Norm(weights.put(values), config.number("rms_norm_eps", 1e-6))

    def attention(at: str, first: Norm) -> Attention:
        return Attention(
            first,
            Projections(weights, *Attention.read_qkv(weights, at, heads, has_bias, is_gated=True)),
            Output(weights, Dense.read(weights, f"{at}.o_proj", width, heads.query * heads.width, has_bias)),
            heads,
            rotary,
            qk_norms=[norm(f"{at}.{x}_norm", heads.width) for x in "qk"],
        )

    def has_experts(index: int) -> bool:
        if family != "qwen3_next":
            return "moe" in family
        is_due = (index + 1) % config.count("decoder_sparse_step", 1) == 0 and config.count(
            "num_experts", 0, least=0
        ) > 0
        return is_due and index not in config.items("mlp_only_layers", int, [])

    def layer(index: int, kind: str) -> Layer:
        at = f"layers.{index}"
        first, second = norm(f"{at}.input_layernorm"), norm(f"{at}.post_attention_layernorm")
        mixer = (
            attention(f"{at}.self_attn", first)
            if kind == "full_attention"
            else _delta_net(weights, f"{at}.linear_attn", first)
        )
        if has_experts(index):
            normalize = family != "qwen3_next" or config.flag("norm_topk_prob", True)
            return mixer, _experts(weights, f"{at}.mlp", second, normalize)
        mlp = GatedMLP.read(weights, f"{at}.mlp", config.count("intermediate_size"))
        return mixer, GatedMLP(weights, mlp, second)

    interval, known = config.count("full_attention_interval", 4), ("linear_attention", "full_attention")
    kinds = layer_types(config, known, lambda index: known[(index + 1) % interval == 0])
    return Network(weights, [layer(*each) for each in enumerate(kinds)], norm("norm"), rotary.context)
