"""Small random models in the files that users bring: folders as transformers saves them, and GGUF."""

import functools
import json
import re
import zlib

import gguf
import numpy as np
import small_models
import tokenizers
import torch
import transformers

import linattn

transformers.logging.disable_progress_bar()

IN_GGUF = (
    "llama",
    "qwen2",
    "qwen3",
    "lfm2",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_next",
    "granite_h",
    "granite_h_moe",
    "qwen3_moe",
    "lfm2_moe",
    "falcon_h1",
    "nemotron_h",
    "nemotron_h_moe",
    "kimi_linear",
)
FAMILIES = (*IN_GGUF, "olmo_hybrid")
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 320
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}{% endif %}"
)
_ARCHITECTURES = {"qwen3_5": "qwen35", "qwen3_5_moe": "qwen35moe", "qwen3_next": "qwen3next"}
_OTHER_ARCHITECTURES = {
    "granite_h": "granitehybrid",
    "granite_h_moe": "granitehybrid",
    "qwen3_moe": "qwen3moe",
    "lfm2_moe": "lfm2moe",
    "falcon_h1": "falcon-h1",
    "kimi_linear": "kimi-linear",
}


def _router_biases(model):
    return {name: x for name, x in model.named_buffers() if name.endswith("_bias")}


def build(family, seed=0, **changes):
    """Norms and biases start at one or zero, which would hide a mistake in either."""
    sizes = {"vocab_size": VOCABULARY, "intermediate_size": 64, "max_position_embeddings": 2048}
    sizes |= {"block_auto_adjust_ff_dim": False} if family == "lfm2" else {}
    model = small_models.build(family, seed, **sizes | changes)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 and not name.endswith("A_log"):
            weight.data += 0.3 * torch.randn_like(weight)
    for bias in _router_biases(model).values():
        bias += 0.2 * torch.randn_like(bias)
    return model


def lasting(family):
    """A model whose weights no version of PyTorch changes, with a bias wherever one can be."""
    changes = {"attention_bias": True, "mlp_bias": True, "conv_bias": True, "mamba_proj_bias": True}
    if family in ("qwen2", "qwen3"):
        changes |= {"use_sliding_window": False, "layer_types": None}
    model = build(family, **changes)
    for name, weight in model.named_parameters():
        words = np.random.PCG64(zlib.crc32(name.encode())).random_raw(weight.numel()) >> 56
        values = torch.tensor(words.astype(np.float32) / 512 - 0.25).reshape(weight.shape)
        weight.data = torch.zeros_like(values) if name.endswith("A_log") else values
    for bias in _router_biases(model).values():
        bias.copy_(torch.arange(len(bias)) / 64)
    return model


def layer_names(family, folder):
    """The name of the first layer of `lasting`'s states, for each kind of file."""
    sources = [save(lasting(family), folder)]
    if family in IN_GGUF:
        sources.append(save_gguf(lasting(family), family, folder / "model.gguf"))
    return [next(iter(linattn.load_model(source, "numpy").new_state())) for source in sources]


def logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].float().numpy()


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=count).tolist()


@functools.cache
def tokenizer():
    """Byte-level, so that a random model's tokens cut characters in half."""
    built = tokenizers.Tokenizer(tokenizers.models.BPE())
    built.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    built.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL,
        initial_alphabet=built.pre_tokenizer.alphabet(),
        show_progress=False,
    )
    built.train_from_iterator([__doc__, TEMPLATE, "the river runs through the valley, naïve 日本語"], trainer)
    return built


def save(model, folder, with_text=False, **options):
    model.save_pretrained(folder, **options)
    if with_text:
        tokenizer().save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def _in_turns(config, x, axis=0, first=0):
    """llama.cpp gives value head h the key head h % Hk."""
    keys, heads = config.linear_num_key_heads, config.linear_num_value_heads
    before, values = np.split(np.moveaxis(x, axis, 0), [first])
    turned = values.reshape(keys, heads // keys, -1, *values.shape[1:]).swapaxes(0, 1).reshape(values.shape)
    return np.moveaxis(np.concatenate([before, turned]), 0, axis)


def _falcon_multiplier(config, name):
    """What a GGUF file has in this tensor."""
    keys = config.mamba_n_groups * config.mamba_d_state
    rows = [config.mamba_d_ssm, config.mamba_d_ssm, keys, keys, config.mamba_n_heads]
    multipliers = {
        "embed_tokens": config.embedding_multiplier,
        "output": config.lm_head_multiplier,
        "q_proj": config.attention_in_multiplier,
        "k_proj": config.attention_in_multiplier * config.key_multiplier,
        "v_proj": config.attention_in_multiplier,
        "o_proj": config.attention_out_multiplier,
        "in_proj": config.ssm_in_multiplier * np.repeat(config.ssm_multipliers, rows)[:, None],
        "out_proj": config.ssm_out_multiplier,
        "gate_proj": config.mlp_multipliers[0],
        "down_proj": config.mlp_multipliers[1],
    }
    return np.float32(multipliers.get(name.split(".")[-2], 1))


def _kimi_mixer(config, name, x):
    name = name.replace("forget_gate.", "").replace("dt_bias", "dt_proj.bias")
    if "conv1d" in name:
        parts = zip("qkv", np.split(x, 3), strict=True)
        return {name.replace("conv1d", f"{part}_conv1d"): own[None] for part, own in parts}
    if "kv_b_proj" in name:
        k, v = np.split(x.reshape(config.num_attention_heads, -1, x.shape[1]), [config.qk_nope_head_dim], 1)
        return {name.replace("kv_b", "k_b"): k.swapaxes(1, 2), name.replace("kv_b", "v_b"): v}
    return {name: -np.exp(x) if name.endswith("A_log") else x}


def _nemotron_name(name):
    if ".experts." in name:
        return name.replace("mixer", "mlp") + ".weight" * ("up_proj" in name)
    return name.replace("model.", "backbone.")


def converted(family, config, name, x):
    """A checkpoint's tensor as the tensors that GGUF has for it."""
    if name == "lm_head.weight":
        name = "output.weight"
    if found := re.search(r"shared_experts\.(\w+)_proj\.(\w+)", name):
        return {f"blk.{name.split('.')[2]}.ffn_{found[1]}_shexp.{found[2]}": x}
    if name.endswith(("expert_bias", "e_score_correction_bias")):
        return {f"blk.{name.split('.')[2]}.exp_probs_b.bias": x}
    if family == "kimi_linear" and "self_attn" in name:
        return _kimi_mixer(config, name, x)
    if family == "falcon_h1" and name.endswith("weight"):
        x = x * _falcon_multiplier(config, name)
    if family.startswith("nemotron"):
        name = _nemotron_name(name)
    name = name.replace("feed_forward.experts", "mlp.experts")
    if family.startswith(("llama", "granite")) and re.search(r"\.[qk]_proj", name):
        x = x.reshape(-1, 2, config.head_dim // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
    if re.search(r"conv(1d)?\.weight", name):
        x = x[:, 0]
    if family in _ARCHITECTURES and name.endswith("norm.weight") and "linear_attn" not in name:
        x = x + 1
    if name.endswith("A_log"):
        x = -np.exp(x)
    if name.endswith(("mamba.A_log", "mamba.D", "mixer.A_log", "mixer.D")):
        x = x[:, None]
    if name.endswith("mamba.norm.weight"):
        x = x.reshape(config.mamba_n_groups, -1)
    if name.endswith("mixer.norm.weight"):
        x = x.reshape(config.n_groups, -1)
    if "shared_mlp" in name:
        at = name.replace("shared_mlp", "mlp.shared_expert" if config.num_local_experts else "mlp")
        parts = ("gate", "up") if "input" in name else ("down",)
        pairs = zip(parts, np.split(x, len(parts)), strict=True)
        return {re.sub(r"\w+_linear", f"{part}_proj", at): own for part, own in pairs}
    name = name.replace("block_sparse_moe.router", "mlp.gate").replace("block_sparse_moe", "mlp")
    if family.startswith("qwen3_5") and "linear_attn" in name and "attn.norm" not in name:
        keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        x = _in_turns(config, x, int("out_proj" in name), keys * bool(re.search("qkv|conv1d", name)))
    if name.endswith("gate_up_proj"):
        halves = zip(("gate", "up"), np.split(x, 2, axis=1), strict=True)
        return {name.replace("gate_up", part) + ".weight": half for part, half in halves}
    name = name.replace("dt_bias", "dt_proj.bias").replace("experts.down_proj", "experts.down_proj.weight")
    return {name: x[0] if "shared_expert_gate" in name else x}


def _mamba_settings(writer, config):
    writer.add_ssm_conv_kernel(config.mamba_d_conv)
    writer.add_ssm_state_size(config.mamba_d_state)
    writer.add_ssm_group_count(config.mamba_n_groups)
    writer.add_ssm_time_step_rank(config.mamba_n_heads)
    writer.add_ssm_inner_size(config.mamba_n_heads * config.mamba_d_head)


def _grouped_router_settings(writer, config):
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    writer.add_expert_shared_count(config.n_shared_experts)
    writer.add_expert_weights_scale(config.routed_scaling_factor)
    writer.add_expert_group_count(config.n_group)
    writer.add_expert_group_used_count(config.topk_group)


def _nemotron_settings(writer, config):
    kinds = config.layer_types
    writer.add_head_count_kv([config.num_key_value_heads * (x == "full_attention") for x in kinds])
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.layer_norm_epsilon)
    writer.add_ssm_conv_kernel(config.conv_kernel)
    writer.add_ssm_state_size(config.ssm_state_size)
    writer.add_ssm_group_count(config.n_groups)
    writer.add_ssm_time_step_rank(config.mamba_num_heads)
    writer.add_ssm_inner_size(config.mamba_num_heads * config.mamba_head_dim)
    if "moe" in kinds:
        _grouped_router_settings(writer, config)
        writer.add_expert_weights_norm(config.norm_topk_prob)
        writer.add_expert_shared_feed_forward_length(config.moe_shared_expert_intermediate_size)
        writer.add_uint32("nemotron_h_moe.moe_latent_size", config.moe_latent_size)


def _kimi_settings(writer, config):
    writer.add_head_count_kv([int(x == "full_attention") for x in config.layer_types])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_kda_head_dim(config.linear_head_dim)
    writer.add_kv_lora_rank(config.kv_lora_rank)
    writer.add_rope_dimension_count(config.qk_rope_head_dim)
    writer.add_key_length(config.kv_lora_rank + config.qk_rope_head_dim)
    writer.add_key_length_mla(config.qk_nope_head_dim + config.qk_rope_head_dim)
    writer.add_value_length_mla(config.v_head_dim)
    writer.add_leading_dense_block_count(config.mlp_layer_types.count("dense"))
    _grouped_router_settings(writer, config)


def _granite_settings(writer, config):
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)
    writer.add_rope_scaling_finetuned(config.position_embedding_type == "rope")
    _mamba_settings(writer, config)
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_shared_feed_forward_length(config.shared_intermediate_size)


def _settings(writer, family, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", 0))
    writer.add_head_count(config.num_attention_heads)
    if family.startswith("nemotron"):
        return _nemotron_settings(writer, config)
    if family == "kimi_linear":
        return _kimi_settings(writer, config)
    rotary, kv = config.rope_parameters, config.num_key_value_heads
    by_layer = family.startswith(("lfm2", "granite"))
    writer.add_head_count_kv([kv * (x == "full_attention") for x in config.layer_types] if by_layer else kv)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps if family.startswith("lfm2") else config.rms_norm_eps)
    writer.add_rope_freq_base(rotary["rope_theta"])
    writer.add_rope_dimension_count(int(config.head_dim * rotary.get("partial_rotary_factor", 1)))
    if rotary["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rotary["rope_type"]))
        writer.add_rope_scaling_factor(rotary["factor"])
        writer.add_rope_scaling_orig_ctx_len(rotary.get("original_max_position_embeddings", 1))
    if family.startswith("granite"):
        _granite_settings(writer, config)
    if family == "falcon_h1":
        _mamba_settings(writer, config)
    if family == "lfm2_moe":
        writer.add_leading_dense_block_count(config.num_dense_layers)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    if family.startswith("lfm2"):
        writer.add_shortconv_l_cache(config.conv_L_cache)
    if family in _ARCHITECTURES:
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    if family in ("qwen3_5_moe", "qwen3_next", "qwen3_moe", "lfm2_moe"):
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if family in ("qwen3_5_moe", "qwen3_next"):
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)


def _text(writer):
    described = json.loads(tokenizer().to_str())["model"]
    tokens = sorted(described["vocab"], key=described["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in SPECIAL else 1 for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in described["merges"]])
    writer.add_eos_token_id(0)
    writer.add_chat_template(TEMPLATE)


def save_gguf(model, family, path, edit=lambda writer, tensors: None, **options):
    """`edit` may change the metadata and the tensors: arrays, or pairs of bytes and a ggml type."""
    config, architecture = model.config, (_ARCHITECTURES | _OTHER_ARCHITECTURES).get(family, family)
    code = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(code, config.num_hidden_layers), {}
    for name, weight in [*model.named_parameters(), *_router_biases(model).items()]:
        for own, x in converted(family, config, name, weight.detach().numpy()).items():
            tensors[names.get_name(own, (".weight", ".bias")) or own] = np.ascontiguousarray(x)
    if family == "falcon_h1":
        tensors = {name.replace("ffn_norm.weight", "ffn_norm"): x for name, x in tensors.items()}
    writer = gguf.GGUFWriter(path, architecture, **options)
    _settings(writer, family, config)
    _text(writer)
    edit(writer, tensors)
    for name, x in tensors.items():
        data, kind = x if type(x) is tuple else (x, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def set_metadata(writer, key, value):
    writer.kv_data[0].pop(key, None)
    writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
