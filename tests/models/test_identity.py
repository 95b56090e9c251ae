"""A state goes only with the model that filled it, now and in every later release."""

import copy
import hashlib
import json
import shutil

import machine
import model_files
import numpy as np
import pytest
from model_files import ids, lasting, save, save_gguf

import linattn

pytestmark = pytest.mark.quick

DATA = machine.ROOT / "tests/data"


@pytest.fixture
def folder(tmp_path):
    return save(lasting("qwen3_5"), tmp_path / "model")


def filled(model, path=None):
    state = model.new_state(history=4)
    model.logits(ids(9), state)
    if path:
        state.save(path)
    return linattn.load(path, "numpy") if path else state


def other_weights(folder):
    reference = lasting("qwen3_5")
    reference.model.layers[0].mlp.down_proj.weight.data[-1, -1] += 1
    save(reference, folder)


def other_theta(folder):
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 500
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("change", "cause"), [(other_weights, "weights"), (other_theta, "rope"), (None, "quantize")]
)
def test_a_model_that_differs_anywhere_refuses_a_state(folder, tmp_path, change, cause):
    model, twin = linattn.load_model(folder, "numpy"), shutil.copytree(folder, tmp_path / "twin")
    if change:
        change(twin)
    other = linattn.load_model(twin, "numpy", quantize=None if change else "q8_0")
    state, extended = filled(model), model.new_state(history=4)
    extended.extend(state)
    for own in (state, state.fork([0]), copy.deepcopy(state), extended, filled(model, tmp_path / "state")):
        with pytest.raises(linattn.StateError, match=cause):
            other.logits([1], own)
        assert own.lengths == (9,)
    with pytest.raises(linattn.StateError, match=cause):
        filled(other).restore(state.snapshot())
    with pytest.raises(linattn.StateError, match=cause):
        filled(other).extend(state)


def test_a_copy_elsewhere_takes_it_even_if_the_files_have_gone(folder, tmp_path):
    model = linattn.load_model(folder, "numpy")
    twin = linattn.load_model(save(lasting("qwen3_5"), tmp_path / "twin", max_shard_size="40KB"), "numpy")
    shutil.rmtree(folder)
    exact = model.logits([1], filled(model))
    for state in (filled(model), filled(model, tmp_path / "state")):
        np.testing.assert_allclose(twin.logits([1], state), exact, atol=1e-5)


def test_a_file_that_is_overwritten_does_not_lend_its_identity(folder, tmp_path):
    model = linattn.load_model(folder, "numpy")
    other_weights(tmp_path / "other")
    (folder / "model.safetensors").write_bytes((tmp_path / "other/model.safetensors").read_bytes())
    with pytest.warns(UserWarning, match="written to after"):
        state = filled(model, tmp_path / "state")
    with pytest.raises(linattn.StateError, match="weights"):
        linattn.load_model(folder, "numpy").logits([1], state)
    assert model.logits([1], state).shape == (1, 320)


def test_only_saving_and_loading_identify_a_model(folder, monkeypatch):
    monkeypatch.setattr("linattn.models.files.identity._weights_digest", pytest.fail)
    model = linattn.load_model(folder, "numpy")
    state = filled(model)
    state.restore(state.snapshot())
    assert len(model.generate([1], max_tokens=2, state=state.fork()).tokens) == 2


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("model-state-v2", "4cf643709445a56e"),
        ("model-state-v2-origin", "a060b49d4edd392b"),
    ],
)
def test_a_kept_state_of_a_model_continues(tmp_path, name, digest):
    """Each has the tokens 1 to 9. They are never made again."""
    path, reference = DATA / f"{name}.safetensors", lasting("qwen3_5")
    assert hashlib.sha256(path.read_bytes()).hexdigest()[:16] == digest
    model = linattn.load_model(save_gguf(reference, "qwen3_5", tmp_path / "model.gguf"), "numpy")
    exact = model_files.logits(reference, list(range(1, 12)))[9:]
    np.testing.assert_allclose(model.logits([10, 11], linattn.load(path, "numpy")), exact, atol=1e-4)


# What released versions call these models' layers in a saved state, from a folder and from a GGUF file.
NAMES = {
    "llama": ["0@0526b6de72da", "0@ededd8a11faa"],
    "qwen2": ["0@9073b48623b2", "0@9073b48623b2"],
    "qwen3": ["0@3fbe1af35319", "0@3fbe1af35319"],
    "lfm2": ["0@cc2d1fb64961", "0@cc2d1fb64961"],
    "qwen3_5": ["0@1b8aa28aa1ec", "0@e16cfcfa879d"],
    "qwen3_5_moe": ["0@62fe2ed5470e", "0@8ee99d5469eb"],
    "qwen3_next": ["0@7d0f8d6af349", "0@88ed3b5277f3"],
    "granite_h": ["0@285e796e0718", "0@5a935b028512"],
    "granite_h_moe": ["0@7b5859beaf8f", "0@e1b8555f43c8"],
    "olmo_hybrid": ["0@9f359a2169f8"],
    "qwen3_moe": ["0@b50389000fe4", "0@97d8b0cacce2"],
    "lfm2_moe": ["0@43fcfb7b5709", "0@602fbcbd9280"],
    "falcon_h1": ["0@7154eb88fbc1", "0@1fa9d1ee21f0"],
    "nemotron_h": ["0@3d716a7febc6", "0@10d43dc7948d"],
    "nemotron_h_moe": ["0@f38d775373da", "0@7487f6232485"],
    "kimi_linear": ["0@30d4e556734e", "0@b44954efeae3"],
}


@pytest.mark.parametrize("family", NAMES)
def test_a_familys_layers_keep_their_names(family, tmp_path):
    assert model_files.layer_names(family, tmp_path) == NAMES[family]
