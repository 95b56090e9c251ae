"""Files that are damaged or not supported are refused by name, before any memory is taken."""

import json
import shutil
import struct
import time

import machine
import model_files
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from model_files import build, save, save_gguf, set_metadata
from safetensors.torch import load_file, save_file

import linattn
from linattn.engine.loading import planned
from linattn.models.text.detokenizer import detokenize

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


@pytest.fixture(scope="module")
def reference():
    return build("qwen3_5_moe")


@pytest.fixture(scope="module")
def clean(reference, tmp_path_factory):
    folder = save(reference, tmp_path_factory.mktemp("model"), with_text=True)
    save_gguf(reference, "qwen3_5_moe", folder / "model.gguf")
    return folder


@pytest.fixture
def folder(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "model")


def assert_refused(source, *words):
    runtime = linattn.device("numpy").runtime
    before, start = runtime.used_bytes(), time.monotonic()
    with pytest.raises(linattn.InputError) as refusal:
        linattn.load_model(source, "numpy")
    assert all(word in str(refusal.value) for word in words), refusal.value
    assert runtime.used_bytes() <= before and time.monotonic() - start < 20


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-100], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: POINTER, "git-LFS"),
        (lambda data: b"<!DOCTYPE html>" + data, "not a"),
    ],
)
def test_damaged_weights(folder, name, change, cause):
    path = folder / name
    path.write_bytes(change(path.read_bytes()))
    assert_refused(path if name == "model.gguf" else folder, name, cause)


@pytest.mark.parametrize(("at", "what"), [(8, "tensors"), (16, "keys"), (24, "string")])
def test_a_gguf_header_that_claims_too_much(folder, at, what):
    data = bytearray((folder / "model.gguf").read_bytes())
    struct.pack_into("<Q", data, at, 2**60)
    (folder / "model.gguf").write_bytes(data)
    assert_refused(folder / "model.gguf", "model.gguf", "claims", what)


def test_a_missing_shard_or_part(reference, tmp_path):
    save(reference, tmp_path, max_shard_size="60KB")
    save_gguf(reference, "qwen3_5_moe", tmp_path / "model.gguf", split_max_tensors=20)
    for suffix, source in (("safetensors", tmp_path), ("gguf", min(tmp_path.glob("*.gguf")))):
        (lost,) = tmp_path.glob(f"*00002-of*.{suffix}")
        lost.unlink()
        assert_refused(source, lost.name, "missing")
    (tmp_path / "model.safetensors.index.json").unlink()
    assert_refused(tmp_path, "model.safetensors.index.json", "missing")


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json", "model.safetensors"])
def test_a_link_whose_file_is_gone_does_not_pass_for_a_file_left_out(folder, name):
    (folder / name).unlink()
    (folder / name).symlink_to("../blobs/1234")
    assert_refused(folder, name, "link to ../blobs/1234")


def test_layers_that_the_config_leaves_out_are_warned_of(folder):
    configure(folder, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    with pytest.warns(UserWarning, match="1 more layers than its config"):
        assert len(linattn.load_model(folder, "numpy").new_state()) == 2


@pytest.mark.parametrize(
    "content",
    [model_files.TEMPLATE.encode("utf-16-le"), b"<html>Not found</html>", b"\r\n"],
    ids=["utf-16", "html", "blank"],
)
def test_a_template_that_would_drop_the_prompt(folder, content):
    (folder / "chat_template.jinja").write_bytes(content)
    with pytest.raises(linattn.InputError, match="never reads `messages`"):
        linattn.load_model(folder, "numpy").tokenize([{"role": "user", "content": "Hello"}])


def test_a_source_may_be_under_the_home_folder(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    for source in ("~/model", "~/model/model.gguf"):
        assert linattn.load_model(source, "numpy").vocabulary == model_files.VOCABULARY


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": 2**20}, ("model.safetensors", "[32]", "[1048576]")),
        ({"vocab_size": 321}, ("embed_tokens", "320", "321")),
        ({"model_type": "gpt2"}, ("config.json", "gpt2")),
        ({"rope_parameters": {"rope_type": "longrope"}}, ("longrope",)),
        ({"hidden_act": "gelu"}, ("gelu",)),
        ({"is_causal": False}, ("is_causal",)),
        ({"num_hidden_layers": "3"}, ("num_hidden_layers",)),
        ({"attention_bias": True}, ("lacks", "q_proj.bias")),
        *(({"quantization_config": {"quant_method": x}}, (x.upper(),)) for x in ("gptq", "awq", "fp8")),
    ],
)
def test_a_config_that_is_unknown_or_disagrees_with_the_weights(folder, changes, words):
    configure(folder, **changes)
    assert_refused(folder, *words)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("granite_h", {"time_step_limit": [0.001, 0.1]}, "time_step_limit"),
        ("granite_h", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granite_h", {"residual_multiplier": 0}, "residual_multiplier"),
        ("granite_h", {"mamba_n_groups": 3}, "3 groups"),
        ("granite_h", {"mamba_conv_bias": False}, "conv1d.bias"),
        (
            "olmo_hybrid",
            {"layer_types": ["linear_attention", "sliding_attention", "linear_attention"]},
            "sliding",
        ),
        ("olmo_hybrid", {"linear_num_key_heads": 3}, "3 key heads"),
        ("qwen3_moe", {"hidden_act": "gelu"}, "gelu"),
        ("falcon_h1", {"ssm_multipliers": [1, 2]}, "ssm_multipliers"),
        ("falcon_h1", {"time_step_limit": [0.001, 0.1]}, "time_step_limit"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M-W"}, "'W'"),
        ("nemotron_h_moe", {"n_group": 5}, "5 groups"),
        ("nemotron_h_moe", {"num_experts_per_tok": 7}, "at most 6"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("kimi_linear", {"moe_router_activation_func": "softmax"}, "moe_router_activation_func"),
        ("kimi_linear", {"kv_lora_rank": 1024}, "latent keys"),
    ],
)
def test_settings_of_one_family_that_would_be_run_wrongly(family, changes, cause, tmp_path):
    configure(save(build(family), tmp_path), **changes)
    assert_refused(tmp_path, cause)


@pytest.mark.parametrize(
    ("name", "dtype", "cause"),
    [("q_proj.weight", torch.float8_e4m3fn, "FP8"), ("q_proj.weight_scale", torch.float32, "weight_scale")],
)
def test_weights_that_would_be_run_wrongly(folder, name, dtype, cause):
    tensors = load_file(folder / "model.safetensors")
    tensors[f"model.layers.1.self_attn.{name}"] = torch.ones(128, 32).to(dtype)
    save_file(tensors, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    assert_refused(folder, "model.safetensors", cause)


@pytest.mark.parametrize(
    "key",
    ["general.architecture", "tokenizer.ggml.pre", "tokenizer.ggml.model", "qwen35moe.rope.scaling.type"],
)
def test_unknown_names_in_a_gguf_file(reference, tmp_path, key):
    path = save_gguf(
        reference, "qwen3_5_moe", tmp_path / "x.gguf", lambda w, _: set_metadata(w, key, "novel")
    )
    assert_refused(path, "x.gguf", "'novel'")


@pytest.mark.parametrize("name", ["lm_head.bias", "model.norm.bias", "model.embed_tokens.lora_embedding_A"])
def test_a_tensor_outside_the_layers_that_nothing_reads(folder, name):
    save_file(load_file(folder / "model.safetensors") | {name: torch.ones(320)}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    assert_refused(folder, name)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_beside_the_weights(folder, name):
    (folder / name).write_text("{}")
    assert_refused(folder, name, "LoRA")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("qwen35moe.block_count", 2, "block_count"),
        ("qwen35moe.attention.causal", False, "attention.causal"),
        ("general.type", "adapter", "LoRA"),
    ],
)
def test_a_gguf_file_that_would_be_run_wrongly(reference, tmp_path, key, value, cause):
    path = save_gguf(reference, "qwen3_5_moe", tmp_path / "x.gguf", lambda w, _: set_metadata(w, key, value))
    assert_refused(path, "x.gguf", cause)


def test_rotated_weights_in_a_gguf_file(reference, tmp_path):
    key = "prism.hadamard.version"
    path = save_gguf(reference, "qwen3_5_moe", tmp_path / "x.gguf", lambda w, _: set_metadata(w, key, 1))
    assert_refused(path, "x.gguf", key)


def test_pickled_weights_are_not_opened(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(folder, "pytorch_model.bin", "pickled")
    assert_refused(folder / "pytorch_model.bin", "pytorch_model.bin", "pickled")


@pytest.mark.parametrize("source", ["", 7, "absent.gguf", "/absent/folder"])
def test_a_source_that_is_not_there(source):
    assert_refused(source, str(source))


@pytest.mark.parametrize("options", [{"dtype": "int8"}, {"quantize": "q4_k"}])
def test_bad_options(clean, options):
    with pytest.raises(linattn.InputError, match=next(iter(options))):
        linattn.load_model(clean, "numpy", **options)


def test_a_model_larger_than_the_device_is_refused_with_both_sizes(clean, monkeypatch):
    monkeypatch.setattr(linattn.Device, "total_bytes", lambda _: 1000)
    with pytest.raises(linattn.BackendError, match=r"needs \d{6} bytes.* has 1000 bytes"):
        linattn.load_model(clean, "numpy")


def test_weights_that_are_nan_give_an_error_and_no_text(tmp_path):
    reference = build("llama")
    reference.model.norm.weight.data[0] = np.nan
    with pytest.raises(linattn.BackendError, match="not finite"):
        linattn.load_model(save(reference, tmp_path), "numpy").generate([1], max_tokens=2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_an_editor_on_windows(clean, folder, encoding):
    for name in ("config.json", "generation_config.json", "chat_template.jinja"):
        text = (folder / name).read_text()
        (folder / name).write_text(text, "utf-8-sig" if "jinja" in name else encoding, newline="\r\n")
    messages = [{"role": "user", "content": "Hello"}]
    theirs, ours = (linattn.load_model(x, "numpy").generate(messages, max_tokens=5) for x in (clean, folder))
    assert ours == theirs


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.data())
def test_any_damage_to_a_gguf_header_is_an_input_error(clean, tmp_path_factory, data):
    content = bytearray((clean / "model.gguf").read_bytes())
    end = content.rindex(b"output.weight") + 64
    words = st.sampled_from([0, 1, 9, 2**31, 2**63, 2**64 - 1]).map(lambda x: struct.pack("<Q", x))
    for _ in range(data.draw(st.integers(1, 3))):
        at, new = (
            data.draw(st.integers(0, 1500) | st.integers(0, end)),
            data.draw(words | st.binary(max_size=2)),
        )
        content[at : at + len(new)] = new
    path = tmp_path_factory.getbasetemp() / "fuzzed.gguf"
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    try:
        assert detokenize(planned(path, None, None).checkpoint.tokenizer, [5], special=False) is not None
    except linattn.InputError as error:
        assert "fuzzed.gguf" in str(error)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data())
def test_any_value_in_a_config_loads_or_is_an_input_error(clean, tmp_path_factory, data):
    folder, config = (
        tmp_path_factory.getbasetemp() / "fuzzed",
        json.loads((clean / "config.json").read_text()),
    )
    shutil.copytree(clean, folder, dirs_exist_ok=True)
    own = data.draw(st.sampled_from([config, config["rope_parameters"]]))
    odd = [None, 0, 1, -1, 2**31 - 1, 2**70, 0.5, 1e-300, float("nan"), True, "yarn", [], [[]], {}, {"a": 1}]
    own[data.draw(st.sampled_from(sorted(own)))] = data.draw(st.sampled_from(odd))
    (folder / "config.json").write_text(json.dumps(config))
    try:
        assert planned(folder, None, None).network.nbytes
    except linattn.InputError as error:
        assert "fuzzed" in str(error)


def test_kernels_need_nothing_of_the_extra_and_models_name_it():
    code = """
import sys
sys.modules.update(dict.fromkeys(["gguf", "tokenizers", "jinja2", "huggingface_hub", "torch"]))
import linattn, linattn.cli.check, linattn.cli.bench, linattn.cli.generate
linattn.run("rms_norm", {"x": [[1.0, 2.0]]}, "numpy")
assert "linattn.models" not in sys.modules
try:
    linattn.load_model("model.gguf")
except linattn.Error as error:
    print(error)
linattn.cli.generate.main(["model.gguf", "Hello"])
"""
    done = machine.python("-c", code)
    assert "linattn[models]" in done.stdout, done.stderr
    assert done.returncode == 2 and done.stderr.startswith("linattn-generate: models need")
