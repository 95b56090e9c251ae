"""Every family against transformers, from both kinds of file."""

import json
import re

import gguf
import machine
import model_files
import numpy as np
import pytest
import torch
import transformers
from model_files import FAMILIES, IN_GGUF, build, ids, save, save_gguf
from safetensors.torch import load_file, save_file

import linattn
from linattn.accuracy import relative_error
from linattn.models.forward import Precision
from linattn.operators.linear.formats import random_blocks

NO_WINDOW = {"use_sliding_window": False, "layer_types": None}  # GGUF has no way to say it
_AS_IN_GGUF = {
    "qwen2": NO_WINDOW,
    "qwen3": NO_WINDOW,
    "qwen3_moe": {"use_sliding_window": False, "norm_topk_prob": True},
}


def assert_exact(ours, theirs):
    assert ours.dtype == np.float32 and ours.shape == theirs.shape
    assert relative_error(ours, theirs) < 1e-4


def assert_loads_as(reference, source, count=30, backend="numpy"):
    model = linattn.load_model(source, backend, dtype="float32")
    assert_exact(model.logits(ids(count)), model_files.logits(reference, ids(count)))
    return model


# Devices leave out the families that would launch nothing new.
_AS_OTHERS = ("qwen2", "qwen3_next", "granite_h", "nemotron_h")
_CASES = [
    (backend, family)
    for backend in ("numpy", "opencl", "vulkan")
    for family in FAMILIES
    if backend == "numpy" or family not in _AS_OTHERS
]


@pytest.mark.parametrize(("backend", "family"), _CASES, indirect=["backend"])
def test_logits_are_those_of_transformers_however_the_state_came_about(backend, family, tmp_path):
    reference, tokens = build(family), ids(40)
    exact = model_files.logits(reference, tokens)
    model = assert_loads_as(reference, save(reference, tmp_path), 40, backend)

    state = model.new_state(history=8)
    singly = [model.logits([token], state) for token in tokens[:20]]
    assert_exact(np.concatenate(singly), exact[:20])
    for token in ids(5, seed=1):
        model.logits([token], state)
    state.rewind(7)
    fork = state.fork()
    state.save(tmp_path / "state")
    for own in (state, fork, linattn.load(tmp_path / "state", backend)):
        assert_exact(np.concatenate([model.logits([token], own) for token in tokens[18:22]]), exact[18:22])


@pytest.mark.parametrize("family", IN_GGUF)
def test_a_gguf_file_gives_the_checkpoints_logits(family, tmp_path):
    reference = build(family, **_AS_IN_GGUF.get(family, {}))
    assert_loads_as(reference, save_gguf(reference, family, tmp_path / "model.gguf"))


def test_a_gguf_file_may_have_the_mixers_projections_joined(tmp_path):
    def join(writer, tensors):
        pairs = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
        for name, parts in pairs.items():
            tensors[f"blk.0.{name}.weight"] = np.concatenate(
                [tensors.pop(f"blk.0.{x}.weight") for x in parts]
            )

    reference = build("qwen3_5")
    assert_loads_as(reference, save_gguf(reference, "qwen3_5", tmp_path / "model.gguf", join))


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5", "lfm2", "granite_h", "falcon_h1", "kimi_linear"])
def test_a_gguf_file_may_have_q_k_and_v_fused(family, tmp_path):
    def fuse(writer, tensors):
        for name in [name for name in tensors if ".attn_k." in name]:
            parts = [tensors.pop(name.replace("attn_k", f"attn_{x}")) for x in "qkv"]
            tensors[name.replace("attn_k", "attn_qkv")] = np.concatenate(parts)

    reference = build(family, **NO_WINDOW if family == "qwen2" else {})
    assert_loads_as(reference, save_gguf(reference, family, tmp_path / "model.gguf", fuse))


def test_a_falcon_file_that_has_lost_its_heads_multiplier_is_named(tmp_path):
    def tie(writer, tensors):
        del tensors["output.weight"]

    path = save_gguf(build("falcon_h1"), "falcon_h1", tmp_path / "model.gguf", tie)
    with pytest.warns(UserWarning, match="lacks lm_head_multiplier"):
        linattn.load_model(path, "numpy")


def test_lfm2_as_ollama_writes_it(tmp_path):
    def rename(writer, tensors):
        tensors["output_norm.weight"] = tensors.pop("token_embd_norm.weight")
        model_files.set_metadata(writer, "lfm2.feed_forward_length", 96)

    reference = build("lfm2")
    assert_loads_as(reference, save_gguf(reference, "lfm2", tmp_path / "model.gguf", rename))


@pytest.mark.parametrize("family", ["qwen3", "llama", "lfm2"])
def test_settings_that_transformers_ignores_in_a_family_are_ignored(family, tmp_path):
    path = save(build(family), tmp_path) / "config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"partial_rotary_factor": 0.5, "rotary_dim": 4})
    )
    assert_loads_as(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tmp_path)


def test_a_gguf_file_runs_on_both_apis(api, tmp_path):
    reference = build("qwen3_5")
    assert_loads_as(reference, save_gguf(reference, "qwen3_5", tmp_path / "model.gguf"), 40, api)


def test_long_input_is_taken_in_pieces(tmp_path):
    reference = build("qwen3_5")
    model = assert_loads_as(reference, save(reference, tmp_path), 900)
    exact = model_files.logits(reference, ids(900))
    assert model.generate(ids(900), max_tokens=1).tokens == [exact[-1].argmax()]


SCALINGS = {
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {"factor": 32.0},
}


@pytest.mark.parametrize("kind", SCALINGS)
def test_rotary_scaling(kind, tmp_path):
    trained = {} if kind == "linear" else {"original_max_position_embeddings": 64}
    reference = build(
        "llama", rope_parameters={"rope_type": kind, "rope_theta": 500.0} | SCALINGS[kind] | trained
    )
    assert relative_error(*(model_files.logits(x, ids(100)) for x in (reference, build("llama")))) > 0.01
    assert_loads_as(reference, save(reference, tmp_path), 100)

    def add_factors(writer, tensors):
        plain = 500.0 ** -(np.arange(8, dtype=np.float32) / 8)
        if kind == "llama3":
            tensors["rope_freqs.weight"] = plain / reference.model.rotary_emb.inv_freq.numpy()

    assert_loads_as(reference, save_gguf(reference, "llama", tmp_path / "model.gguf", add_factors), 100)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("lfm2", {"conv_bias": True, "block_auto_adjust_ff_dim": True, "block_multiple_of": 8}),
        ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [1], "attention_bias": True}),
        ("olmo_hybrid", {"rope_parameters": None, "linear_allow_neg_eigval": False, "attention_bias": True}),
        ("granite_h", {"mamba_proj_bias": True, "mamba_conv_bias": False, "tie_word_embeddings": True}),
        ("granite_h", {"layer_types": None, "mamba_n_groups": 8, "mamba_d_conv": 2, "mamba_expand": 3}),
        ("granite_h_moe", {"position_embedding_type": "rope", "attention_bias": True}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [0], "attention_bias": True}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "tie_word_embeddings": True}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 1.5}),
        ("falcon_h1", {"mamba_rms_norm": False, "attention_bias": True, "mlp_bias": True}),
        ("falcon_h1", {"mamba_norm_before_gate": True, "mamba_proj_bias": True, "projectors_bias": True}),
        ("nemotron_h_moe", {"moe_latent_size": None, "n_group": 1, "topk_group": 1, "use_bias": True}),
        ("nemotron_h_moe", {"mlp_bias": True, "norm_topk_prob": False, "use_conv_bias": False}),
        ("kimi_linear", {"q_lora_rank": 24, "attention_bias": True, "n_shared_experts": 2}),
    ],
)
def test_less_common_settings_from_shards(family, changes, tmp_path):
    reference = build(family, **changes)
    assert_loads_as(reference, save(reference, tmp_path, max_shard_size="40KB"))
    assert len(list(tmp_path.glob("*.safetensors"))) > 2


@pytest.mark.parametrize(
    "family", ["olmo_hybrid", "granite_h_moe", "lfm2_moe", "nemotron_h_moe", "kimi_linear"]
)
def test_tensors_may_have_their_published_names_or_those_of_transformers(family, tmp_path):
    reference, names = build(family), []
    for is_original in (True, False):
        folder = save(reference, tmp_path / str(is_original), save_original_format=is_original)
        assert_loads_as(reference, folder)
        names.append(load_file(folder / "model.safetensors").keys())
    assert names[0] != names[1]


_PUBLISHED_SETTINGS = {
    "nemotron_h_moe": {"layers_block_type": None, "hybrid_override_pattern": "ME*E"},
    "kimi_linear": {
        **dict.fromkeys(("layer_types", "mlp_layer_types", "linear_num_heads", "linear_head_dim")),
        **dict.fromkeys(("num_local_experts", "num_experts_per_tok", "n_group", "max_position_embeddings")),
        "linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1, 3], "num_heads": 4, "head_dim": 16},
        "first_k_dense_replace": 1,
        "num_experts": 12,
        "num_experts_per_token": 3,
        "num_expert_group": 4,
        "model_max_length": 2048,
        "mla_use_nope": True,
    },
}


@pytest.mark.parametrize("family", _PUBLISHED_SETTINGS)
def test_settings_may_have_their_published_names(family, tmp_path):
    reference = build(family)
    path = save(reference, tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | _PUBLISHED_SETTINGS[family]))
    assert assert_loads_as(reference, tmp_path).context == 2048


def test_kimis_cache_holds_one_latent_for_all_heads(tmp_path):
    reference = build("kimi_linear")
    model = linattn.load_model(save(reference, tmp_path), "numpy")
    state = model.new_state()
    model.logits(ids(5), state)
    (cache,) = [layer for layer in state.values() if isinstance(layer, linattn.KVCache)]
    assert {name: x.shape for name, x in cache.arrays().items()} == {"k": (1, 5, 1, 40), "v": (1, 5, 1, 32)}


def test_olmos_convolution_may_be_cut_between_q_k_and_v(tmp_path):
    reference = build("olmo_hybrid")
    path = save(reference, tmp_path, save_original_format=False) / "model.safetensors"
    tensors = load_file(path)
    for name in [name for name in tensors if "conv1d" in name]:
        for x, part in zip("qkv", tensors.pop(name).split([32, 32, 64]), strict=True):
            tensors[name.replace("conv1d", f"{x}_conv1d")] = part.clone()
    save_file(tensors, path)
    assert_loads_as(reference, tmp_path)


@pytest.mark.parametrize(
    "spelling",
    [
        {},
        {"rope_parameters": None},
        {"rope_theta": None},
        {"rope_theta": None, "rope_parameters": {"rope_theta": 50}},
    ],
)
def test_olmo_rotates_when_transformers_does(spelling, tmp_path):
    path = save(build("olmo_hybrid"), tmp_path) / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"]
    path.write_text(json.dumps(config | spelling))
    assert_loads_as(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tmp_path)


def test_a_granite_gguf_file_with_rotation(tmp_path):
    reference = build("granite_h", position_embedding_type="rope")
    assert_loads_as(reference, save_gguf(reference, "granite_h", tmp_path / "model.gguf"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_are_read_exactly(dtype, tmp_path):
    reference = build("qwen3_5")
    save(reference.to(dtype), tmp_path)
    assert_loads_as(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), tmp_path
    )


def test_qwen3_5_as_published_loads_its_text_model(tmp_path):
    text = build("qwen3_5")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.Qwen3_5ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.mtp = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([torch.nn.Linear(4, 4)])})
    assert_loads_as(text, save(whole, tmp_path))


def test_a_split_gguf_file_as_ollama_writes_it(tmp_path):
    def add_extras(writer, tensors):
        model_files.set_metadata(writer, "qwen35.block_count", 4)
        writer.add_nextn_predict_layers(1)
        writer.add_rope_dimension_sections([2, 1, 1])
        extras = ("v.blk.0.attn_q.weight", "mtp.fc.weight", "blk.3.attn_q.weight")
        tensors |= dict.fromkeys(extras, np.ones((4, 4), np.float32))

    reference = build("qwen3_5")
    save_gguf(reference, "qwen3_5", tmp_path / "model.gguf", add_extras, split_max_tensors=20)
    first, *_, last = sorted(tmp_path.iterdir())
    assert_loads_as(reference, first)
    assert_loads_as(reference, last)


def _quantised(reference, kind_of):
    """Rounds the matrices in place. Returns an `edit` that stores them so."""
    blocks = {}
    for name, weight in reference.named_parameters():
        if weight.ndim == 2 and (kind := kind_of(name)):
            data = gguf.quantize(weight.detach().numpy(), kind)
            weight.data = torch.tensor(gguf.dequantize(data, kind))
            blocks[weight.detach().numpy().tobytes()] = data, kind
    return lambda _, tensors: tensors.update(
        {name: blocks.get(x.tobytes(), x) for name, x in tensors.items()}
    )


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
@pytest.mark.parametrize("family", ["qwen3", "olmo_hybrid", "granite_h"])
def test_quantising_while_loading_gives_ggmls_weights(family, format, tmp_path):
    reference = build(family)
    save(reference, tmp_path)
    _quantised(reference, lambda _: gguf.GGMLQuantizationType[format.upper()])
    model = linattn.load_model(tmp_path, "numpy", dtype="float32", quantize=format)
    assert_exact(model.logits(ids(9)), model_files.logits(reference, ids(9)))


def test_mixed_types_and_one_that_no_kernel_reads_are_not_rounded_again(tmp_path):
    kinds = {
        "q_proj": "Q5_0",
        "k_proj": "Q8_0",
        "gate_proj": "Q4_1",
        "up_proj": "MXFP4",
        "down_proj": "TQ2_0",
    }
    reference = build("qwen3", intermediate_size=256, **NO_WINDOW)
    edit = _quantised(
        reference, lambda name: getattr(gguf.GGMLQuantizationType, kinds.get(name.split(".")[-2], ""), None)
    )
    path = save_gguf(reference, "qwen3", tmp_path / "model.gguf", edit)
    with pytest.warns(UserWarning, match="TQ2_0.*become F16"):
        model = linattn.load_model(path, "numpy")
    assert_exact(model.logits(ids(9)), model_files.logits(reference, ids(9)))


@pytest.mark.parametrize("keys", ["Q4_0", "Q5_0"])
def test_kimi_with_mixed_types_and_its_latents_matrix_whole(keys, tmp_path):
    kinds = {"q_proj": "Q4_0", "k_proj": keys, "v_proj": "Q8_0", "kv_b_proj": "Q8_0"}
    reference = build("kimi_linear")
    quantise = _quantised(
        reference, lambda name: getattr(gguf.GGMLQuantizationType, kinds.get(name.split(".")[-2], ""), None)
    )

    def edit(writer, tensors):
        del tensors["blk.1.attn_k_b.weight"], tensors["blk.1.attn_v_b.weight"]
        tensors["blk.1.attn_kv_b.weight"] = (
            reference.model.layers[1].self_attn.kv_b_proj.weight.detach().numpy()
        )
        quantise(writer, tensors)

    assert_loads_as(reference, save_gguf(reference, "kimi_linear", tmp_path / "model.gguf", edit))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_nvfp4_has_a_factor_for_each_matrix_or_expert(tmp_path, backend, family):
    rng, changes = np.random.default_rng(0), {"hidden_size": 64} | (NO_WINDOW if family == "qwen3" else {})
    stored = {}

    def quantise(_, tensors):
        for name, x in tensors.items():
            if re.search(r"ffn_(gate|up)(_exps)?\.weight", name):
                blocks = random_blocks(rng, "nvfp4", x.size // 64, 64).reshape(*x.shape[:-1], -1)
                stored[name] = blocks, rng.uniform(0.5, 2, x.shape[:-2] or 1).astype(np.float32)
        for name, (blocks, factors) in stored.items():
            tensors[name] = blocks, gguf.GGMLQuantizationType.NVFP4
            tensors[name.replace("weight", "scale")] = tensors[name.replace("weight", "input_scale")] = (
                factors
            )

    def decode(_, tensors):
        for name, (blocks, factors) in stored.items():
            values = gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4)
            tensors[name] = (values * factors[:, None, None]).reshape(values.shape)

    paths = [
        save_gguf(build(family, **changes), family, tmp_path / x.__name__, x) for x in (quantise, decode)
    ]
    got, want = (linattn.load_model(path, backend, dtype="float32").logits(ids(3)) for path in paths)
    assert_exact(got, want)


@pytest.mark.parametrize("family", ["qwen3_5", "olmo_hybrid", "granite_h"])
def test_the_precision_of_a_gpu_holds_values_beyond_float16(family, tmp_path, monkeypatch):
    """The residual stream, the values and the MLP's hidden units all pass 65,504 here."""
    with_matrix_units = Precision.of(None, machine.lavapipe(matrix=True))
    monkeypatch.setattr(Precision, "of", lambda *_: with_matrix_units)
    reference = build(family)
    factors = {"embed_tokens": 1e6, "v_proj": 1e6, "up_proj": 1e6, "linear_attn.out_proj": 1e5}
    factors |= {"input_linear": 1e3, "mamba.conv1d": 1e3}
    for name, weight in reference.named_parameters():
        weight.data *= factors.get(next((part for part in factors if part in name), None), 1)
    exact = model_files.logits(reference, ids(17))
    model = linattn.load_model(save(reference, tmp_path), "numpy")
    assert model.dtype == "bfloat16"
    state = model.new_state()
    ours = np.concatenate([model.logits(ids(17)[:16], state), model.logits(ids(17)[16:], state)])
    assert relative_error(ours, exact) <= relative_error(
        model_files.logits(reference.bfloat16(), ids(17)), exact
    )


@pytest.mark.parametrize("backend", ["opencl"], indirect=True)
def test_smollm2_writes_what_transformers_does(backend):
    name, messages = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [{"role": "user", "content": "Name three rivers."}],
    )
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        machine.missing(f"{name} cannot be downloaded: {error}")
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    theirs = reference.generate(**prompt, max_new_tokens=24, do_sample=False)[
        0, prompt["input_ids"].shape[1] :
    ]
    ours = linattn.load_model(name, backend, dtype="float32").generate(messages, max_tokens=24)
    assert (ours.tokens, ours.text) == (theirs.tolist(), tokenizer.decode(theirs))
