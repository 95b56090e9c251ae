"""A GGUF file's settings, under the names that transformers has for them."""

from __future__ import annotations

from typing import Any

from gguf import ExpertGatingFuncType

from linattn.models.files.checkpoint import Settings, Stored

MAX_LAYERS = 1024

MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
    "qwen3next": "qwen3_next",
    "lfm2": "lfm2",
    "lfm2moe": "lfm2_moe",
    "falcon-h1": "falcon_h1",
    "nemotron_h": "nemotron_h",
    "nemotron_h_moe": "nemotron_h",
    "kimi-linear": "kimi_linear",
    # Granite 4.0 without Mamba layers is converted to one of the last two.
    **dict.fromkeys(("granitehybrid", "granite", "granitemoe"), "granitemoehybrid"),
}
_SETTINGS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "full_attention_interval": "full_attention_interval",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "conv_L_cache": "shortconv.l_cache",
    "mamba_d_conv": "ssm.conv_kernel",
    "mamba_d_state": "ssm.state_size",
    "mamba_n_groups": "ssm.group_count",
    "mamba_n_heads": "ssm.time_step_rank",
    "num_local_experts": "expert_count",
    "shared_intermediate_size": "expert_shared_feed_forward_length",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "mamba_d_ssm": "ssm.inner_size",
    "mamba_num_heads": "ssm.time_step_rank",
    "ssm_state_size": "ssm.state_size",
    "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_latent_size": "moe_latent_size",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "linear_head_dim": "kda.head_dim",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "v_head_dim": "attention.value_length_mla",
}
_ROTARY = {
    "rope_theta": "freq_base",
    "rotary_dim": "dimension_count",
    "rope_type": "scaling.type",
    "factor": "scaling.factor",
    "original_max_position_embeddings": "scaling.original_context_length",
    "attention_factor": "scaling.yarn_attn_factor",
    "beta_fast": "scaling.yarn_beta_fast",
    "beta_slow": "scaling.yarn_beta_slow",
    "truncate": "scaling.yarn_truncate",
}


def section(metadata: Settings, prefix: str, names: dict[str, str]) -> dict[str, Any]:
    return {ours: metadata.values.get(f"{prefix}.{theirs}") for ours, theirs in names.items()}


def _layer_kind(architecture: str, block: str, tensors: dict[str, Stored]) -> str:
    """Told by the tensors whose names start with `block`."""
    if architecture in ("llama", "qwen2", "qwen3", "qwen3moe"):
        return "full_attention"
    if architecture == "falcon-h1":
        return "hybrid"
    if architecture == "kimi-linear":
        return "full_attention" if f"{block}.attn_kv_a_mqa.weight" in tensors else "linear_attention"
    if f"{block}.attn_q.weight" in tensors:
        return "full_attention"
    if architecture.startswith("lfm2"):
        return "conv"
    if architecture.startswith("nemotron_h") and f"{block}.ssm_in.weight" not in tensors:
        return "moe" if f"{block}.ffn_gate_inp.weight" in tensors else "mlp"
    return "linear_attention"


def _sigmoid_router(metadata: Settings, architecture: str) -> dict[str, Any]:
    metadata.require(f"{architecture}.expert_gating_func", ExpertGatingFuncType.SIGMOID.value)
    return {
        "norm_topk_prob": metadata.flag(f"{architecture}.expert_weights_norm", True),
        "routed_scaling_factor": metadata.values.get(f"{architecture}.expert_weights_scale") or 1,
    }


def _of_one_family(metadata: Settings, architecture: str, tensors: dict[str, Stored]) -> dict[str, Any]:
    """The settings that a file leaves unsaid, or says in its architecture's own way."""

    def count(key: str) -> int:
        return metadata.count(f"{architecture}.{key}")

    def has(module: str) -> bool:
        return any(f".{module}." in name for name in tensors)

    dense_layers = metadata.count(f"{architecture}.leading_dense_block_count", 0, least=0)
    if architecture.startswith("granite"):  # where this key says whether there is any rotation
        is_rotary = metadata.flag(f"{architecture}.rope.scaling.finetuned", True)
        return {"position_embedding_type": "rope" if is_rotary else "nope"}
    if architecture == "qwen3moe":
        return {"norm_topk_prob": True}
    if architecture == "lfm2moe":
        own = {"num_dense_layers": dense_layers, "use_expert_bias": has("exp_probs_b")}
        return own | _sigmoid_router(metadata, architecture)
    if architecture == "falcon-h1":
        return {"mamba_rms_norm": has("ssm_norm"), "mamba_norm_before_gate": False}
    if architecture.startswith("nemotron_h"):
        keys = (
            f"{architecture}.attention.layer_norm_epsilon",
            f"{architecture}.attention.layer_norm_rms_epsilon",
        )
        return {
            "layer_norm_epsilon": metadata.number(metadata.spelling(*keys)),
            "mamba_head_dim": count("ssm.inner_size") // count("ssm.time_step_rank"),
            **_sigmoid_router(metadata, architecture),
        }
    if architecture == "kimi-linear":
        return {
            "first_k_dense_replace": dense_layers,
            "linear_num_heads": count("attention.head_count"),
            "qk_nope_head_dim": count("attention.key_length_mla") - count("rope.dimension_count"),
            **_sigmoid_router(metadata, architecture),
        }
    return {}


def config_of(metadata: Settings, architecture: str, tensors: dict[str, Stored]) -> Settings:
    config = section(metadata, architecture, _SETTINGS)
    predictors = metadata.count(f"{architecture}.nextn_predict_layers", 0, least=0)
    layers = metadata.count(f"{architecture}.block_count", most=MAX_LAYERS) - predictors
    for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
        if type(config[name]) is list:  # of each layer, with 0 where it has none
            sizes = set(metadata.items(f"{architecture}.{_SETTINGS[name]}", int)[:layers]) - {0}
            config[name] = sizes.pop() if len(sizes) == 1 else sorted(sizes) or None
    if architecture == "lfm2" and "blk.0.ffn_gate.weight" in tensors:
        # Ollama's files state the width from before LFM2 takes two thirds of it.
        config["intermediate_size"] = tensors["blk.0.ffn_gate.weight"].shape[0]
    kinds = [_layer_kind(architecture, f"blk.{n}", tensors) for n in range(layers)]
    if "linear_attention" in kinds and architecture != "kimi-linear":
        inner, heads = (
            metadata.count(f"{architecture}.ssm.{name}") for name in ("inner_size", "time_step_rank")
        )
        config["linear_value_head_dim"] = config["mamba_d_head"] = inner // heads
    config |= _of_one_family(metadata, architecture, tensors)
    if "token_embd.weight" not in tensors:
        metadata.refuse("it lacks the tensor token_embd.weight")
    rotary = section(metadata, f"{architecture}.rope", _ROTARY)
    if rotary["rope_type"] in (None, "none"):
        linear = (
            None
            if rotary["rope_type"]
            else rotary["factor"] or metadata.values.get(f"{architecture}.rope.scale_linear")
        )
        rotary |= {"rope_type": "linear" if linear else "default", "factor": linear}
    for name in ("rope.scaling.attn_factor", "rope.scaling.yarn_log_multiplier", "attention.sliding_window"):
        if metadata.values.get(f"{architecture}.{name}") not in (None, 1 if name.endswith("factor") else 0):
            metadata.refuse(f"it sets {architecture}.{name}, which is not supported")
    if not metadata.flag(f"{architecture}.attention.causal", True):
        metadata.refuse(f"it turns {architecture}.attention.causal off; only causal models are supported")
    config |= {
        "model_type": MODEL_TYPES[architecture],
        "num_hidden_layers": layers,
        "layer_types": kinds,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": True,
        "rope_parameters": rotary,
        "block_auto_adjust_ff_dim": False,
        "mlp_only_layers": [n for n in range(layers) if f"blk.{n}.ffn_gate_inp.weight" not in tensors],
    }
    return Settings(metadata.path, config)
