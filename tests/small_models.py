"""Small transformers models with random weights, and comparisons of a model with its patched self."""

import contextlib

import torch
import transformers

import linattn
from linattn.accuracy import relative_error

# PyTorch's threads spin while they wait, which makes them many times slower beside other tests.
torch.set_num_threads(1)

VOCABULARY = 96

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "tie_word_embeddings": False,
}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}
_CONV = {"layer_types": ["conv", "full_attention", "conv"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 16}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_WINDOW = {"sliding_window": 5}
_SOME_WINDOWS = _WINDOW | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}

# The model type and the settings of each family in linattn.transformers.families.
FAMILIES = {
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", _SOME_WINDOWS | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9}),
    "gemma3": ("gemma3_text", _SOME_WINDOWS | {"query_pre_attn_scalar": 9}),
    "gpt_oss": ("gpt_oss", _SOME_WINDOWS | _LOCAL),
    "granite": ("granite", {"attention_multiplier": 0.4}),
    "lfm2": ("lfm2", _CONV),
    "lfm2_moe": ("lfm2_moe", _CONV | _EXPERTS | {"num_dense_layers": 1}),
    "llama": ("llama", {}),
    "mistral": ("mistral", _WINDOW),
    "mixtral": ("mixtral", _WINDOW | _LOCAL),
    "olmo2": ("olmo2", {}),
    "phi3": ("phi3", _WINDOW),
    "qwen2": ("qwen2", _SOME_WINDOWS | {"use_sliding_window": True}),
    "qwen3": ("qwen3", _SOME_WINDOWS | {"use_sliding_window": True}),
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA | _SHARED),
    "qwen3_moe": ("qwen3_moe", _WINDOW | _EXPERTS | {"use_sliding_window": True}),
    "qwen3_next": ("qwen3_next", _DELTA | _SHARED),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
}

_GRANITE = {
    "layer_types": ["mamba", "attention", "mamba"],
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "shared_intermediate_size": 64,
    "embedding_multiplier": 3,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.3,
    "logits_scaling": 5,
    "rms_norm_eps": 0.01,
}
# As in the real model, v has more channels than q or k.
_OLMO = {"linear_value_head_dim": 16, "rope_parameters": {"rope_theta": None}, "rms_norm_eps": 0.01}
_FALCON = {
    "mamba_d_ssm": 48,
    "mamba_n_heads": 6,
    "mamba_n_groups": 2,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "mamba_rms_norm": True,
    "mamba_norm_before_gate": False,
    "embedding_multiplier": 3.0,
    "lm_head_multiplier": 0.3,
    "attention_in_multiplier": 1.2,
    "attention_out_multiplier": 0.6,
    "key_multiplier": 0.7,
    "ssm_in_multiplier": 0.8,
    "ssm_out_multiplier": 0.4,
    "ssm_multipliers": [0.5, 1.3, 0.9, 1.5, 0.7],
    "mlp_multipliers": [1.4, 0.5],
}
_NEMOTRON = {
    "layers_block_type": ["linear_attention", "mlp", "full_attention"],
    "mamba_num_heads": 6,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 16,
    "layer_norm_epsilon": 0.01,
}
_GROUPED = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
_NEMOTRON_EXPERTS = {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "moe"],
    "num_hidden_layers": 4,
    "n_routed_experts": 12,
    "moe_shared_expert_intermediate_size": 24,
    "moe_latent_size": 24,
    "routed_scaling_factor": 2.5,
}
_KIMI = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_key_value_heads": 4,
    "linear_num_heads": 4,
    "linear_head_dim": 16,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "num_local_experts": 12,
    "rms_norm_eps": 0.01,
}
# Families that only `load_model` has.
_UNPATCHED = {
    "granite_h": ("granitemoehybrid", _GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0}),
    "granite_h_moe": ("granitemoehybrid", _GRANITE | _LOCAL | {"mamba_n_groups": 2}),
    "olmo_hybrid": ("olmo_hybrid", _DELTA | _OLMO),
    "falcon_h1": ("falcon_h1", _FALCON),
    "nemotron_h": ("nemotron_h", _NEMOTRON),
    "nemotron_h_moe": ("nemotron_h", _NEMOTRON | _GROUPED | _NEMOTRON_EXPERTS),
    "kimi_linear": ("kimi_linear", _KIMI | _GROUPED),
}


def config(family, **changes):
    model_type, settings = (FAMILIES | _UNPATCHED)[family]
    return transformers.AutoConfig.for_model(model_type, **(_SIZES | settings | changes))


def remember_long(model):
    """As initialised, a gated-delta layer forgets within a token, which would hide a wrong state."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data = torch.linspace(-7, -3, weight.numel()).reshape(weight.shape)
    return model.eval()


def build(family, seed=0, **changes):
    """Eager attention is the reference, since PyTorch's fused kernel has no softcap and no sinks."""
    torch.manual_seed(seed)
    settings = config(family, **changes)
    return remember_long(transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager"))


def tokens(rows, count, seed=0):
    return torch.randint(1, VOCABULARY, (rows, count), generator=torch.Generator().manual_seed(seed))


def left_padded(*lengths):
    mask = (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": tokens(*mask.shape) * mask, "attention_mask": mask}


@contextlib.contextmanager
def patched(backend, *models):
    try:
        for model in models:
            linattn.transformers.patch(model, backend)
        yield
    finally:
        for model in models:
            linattn.transformers.unpatch(model)


def generate(model, count=6, **arguments):
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(max_new_tokens=count, **(options | arguments))


def error(ours, theirs):
    return relative_error(ours.detach().double(), theirs.detach().double())


def assert_close(ours, theirs):
    """Both sides are float32, through several layers that may each be 2e-5 from exact."""
    assert error(ours, theirs) < 1e-4


def assert_same_generation(ours, theirs):
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))
