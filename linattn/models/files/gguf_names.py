"""llama.cpp's names for tensors, by those of transformers."""

from __future__ import annotations

import re
from collections.abc import Container

_NAME = re.compile(r"(?:layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?")
_MLP = ("gate", "up", "down")


def _mamba(at: str) -> dict[str, str]:
    return {
        f"{at}.in_proj": "ssm_in",
        f"{at}.conv1d": "ssm_conv1d",
        f"{at}.A_log": "ssm_a",
        f"{at}.D": "ssm_d",
        f"{at}.dt_bias": "ssm_dt.bias",
        f"{at}.norm": "ssm_norm",
        f"{at}.out_proj": "ssm_out",
    }


def _mlps(at: str) -> dict[str, str]:
    """An MLP, or experts with their router."""
    return {
        **{f"{at}.{x}_proj": f"ffn_{x}" for x in _MLP},
        **{f"{at}.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in _MLP},
        **{f"{at}.shared_experts.{x}_proj": f"ffn_{x}_shexp" for x in _MLP},
        **{f"{at}.experts.{x}_proj": f"ffn_{x}_exps.weight" for x in (*_MLP, "gate_up")},
        f"{at}.gate": "ffn_gate_inp",
        f"{at}.router": "ffn_gate_inp",
        f"{at}.shared_expert_gate": "ffn_gate_inp_shexp",
        f"{at}.expert_bias": "exp_probs_b.bias",
        f"{at}.gate.e_score_correction_bias": "exp_probs_b.bias",
    }


_OUTSIDE_LAYERS = {
    "embed_tokens": "token_embd",
    "embeddings": "token_embd",
    "norm": "output_norm",
    "norm_f": "output_norm",
    "final_layernorm": "output_norm",
    "embedding_norm": "token_embd_norm",
    "lm_head": "output",
}
_IN_LAYERS = {
    "norm": "attn_norm",
    "input_layernorm": "attn_norm",
    "operator_norm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_ff_layernorm": "ffn_norm",
    # Attention
    **{f"{at}.{x}_proj": f"attn_{x}" for at in ("self_attn", "mixer") for x in "qkv"},
    **{f"self_attn.{x}_{norm}": f"attn_{x}_norm" for x in "qk" for norm in ("norm", "layernorm")},
    "self_attn.o_proj": "attn_output",
    "self_attn.out_proj": "attn_output",
    "mixer.o_proj": "attn_output",
    # Latent attention
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q_a", "q_b", "k_b", "v_b", "kv_b")},
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    # Gated DeltaNet
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    # KDA
    **{f"self_attn.{x}_conv1d": f"ssm_conv1d_{x}" for x in "qkv"},
    **{f"self_attn.forget_gate.f_{x}_proj": f"ssm_f_{x}" for x in "ab"},
    **{f"self_attn.g_{x}_proj": f"ssm_g_{x}" for x in "ab"},
    "self_attn.forget_gate.A_log": "ssm_a",
    "self_attn.forget_gate.dt_bias": "ssm_dt.bias",
    "self_attn.b_proj": "ssm_beta",
    "self_attn.o_norm": "ssm_norm",
    # Mamba-2, and LFM2's convolution
    **_mamba("mamba"),
    **_mamba("mixer"),
    **{f"conv.{x}": f"shortconv.{x}" for x in ("conv", "in_proj", "out_proj")},
    # MLPs and experts
    **_mlps("mlp"),
    **_mlps("block_sparse_moe"),
    **_mlps("feed_forward"),
    **_mlps("mixer"),
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    # The layer for multi-token prediction
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
}
# Some files have no suffix on these: Ollama's on the first, and Falcon-H1's on the second.
_MAY_BE_BARE = ("ssm_dt.bias", "ffn_norm.weight")


class TensorNames:
    """Of a file with this architecture, these tensors and so many layers."""

    def __init__(self, architecture: str, tensors: Container[str], layers: int) -> None:
        self._tensors = tensors
        self._layers = layers
        self._in_layers = dict(_IN_LAYERS)
        self._outside_layers = dict(_OUTSIDE_LAYERS)
        if architecture in ("qwen35", "qwen35moe", "qwen3next"):
            self._in_layers["post_attention_layernorm"] = "post_attention_norm"
        if "token_embd_norm.weight" not in tensors:  # Ollama's name for LFM2's last norm
            self._outside_layers["embedding_norm"] = "output_norm"

    def own_name(self, name: str) -> str:
        """The file's name for a tensor that transformers names thus."""
        if name == "mtp.norm.weight":
            return f"blk.{self._layers}.nextn.shared_head_norm.weight"
        if name.startswith("mtp."):  # the predictor is a block after the last layer
            name = f"layers.{self._layers}." + name.removeprefix("mtp.").removeprefix("layers.0.")
        parts = _NAME.fullmatch(name)
        assert parts is not None
        layer, module, suffix = parts.groups("")
        if not layer:
            return self._outside_layers.get(module, module) + suffix
        own = f"blk.{layer}.{self._in_layers.get(module, module)}{suffix}"
        bare = own.rpartition(".")[0]
        return bare if own.endswith(_MAY_BE_BARE) and bare in self._tensors else own
