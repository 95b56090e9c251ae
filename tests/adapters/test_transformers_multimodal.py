"""Models that wrap a decoder, with and without images."""

import copy

import pytest
import small_models as small
import torch
import transformers
from small_models import assert_close, assert_same_generation, generate, patched

import linattn
from linattn.transformers import DeviceCache, patch

IMAGE = 1
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP |= {"image_size": 8, "patch_size": 4}
QWEN = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
QWEN |= {"out_hidden_size": 32, "num_position_embeddings": 16}
# By name: the model type, its decoder's family, and its other settings.
WRAPPERS = {
    "gemma3": ("gemma3", "gemma3", {"vision_config": SIGLIP, "mm_tokens_per_image": 4}),
    "paligemma": ("paligemma", "gemma", {"vision_config": SIGLIP, "projection_dim": 32}),
    "paligemma2": ("paligemma", "gemma2", {"vision_config": SIGLIP, "projection_dim": 32}),
    "llava": ("llava", "llama", {"vision_config": SIGLIP}),
    "idefics3": ("idefics3", "llama", {"vision_config": SIGLIP}),
    "lfm2_vl": ("lfm2_vl", "lfm2", {"vision_config": SIGLIP, "projector_hidden_size": 16}),
    "qwen3_5": ("qwen3_5", "qwen3_5", {"vision_config": QWEN}),
    "qwen3_5_moe": ("qwen3_5_moe", "qwen3_5_moe", {"vision_config": QWEN}),
}
MASKING = ["gemma3", "paligemma", "paligemma2"]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def build(name, attention="eager"):
    model_type, family, settings = WRAPPERS[name]
    text = small.config(family).to_dict()
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, image_token_id=IMAGE, **copy.deepcopy(settings)
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    if name == "gemma3":  # it starts as zeros, which would make all of an image's tokens alike
        model.model.multi_modal_projector.mm_input_projection_weight.normal_()
    return small.remember_long(model)


def text(*lengths):
    inputs = small.left_padded(*lengths)
    inputs["input_ids"][inputs["input_ids"] == IMAGE] += 1
    return inputs


def with_images(name, *lengths):
    """The image is not first, and PaliGemma's prefix is longer than the window and ends before the text."""
    inputs = text(*lengths)
    inputs["input_ids"][:, -8:-4] = IMAGE
    types = (inputs["input_ids"] == IMAGE).long()
    if name.startswith("qwen"):
        pixels, grid = torch.randn(16 * len(lengths), 24), torch.tensor([[1, 4, 4]] * len(lengths))
        return inputs | {"mm_token_type_ids": types, "pixel_values": pixels, "image_grid_thw": grid}
    if name != "gemma3":
        types = (torch.arange(max(lengths)) >= max(lengths) - 2).long().expand_as(types)
    return inputs | {"token_type_ids": types, "pixel_values": torch.randn(len(lengths), 3, 8, 8)}


def assert_unchanged(model, inputs, backend="numpy", **options):
    real = inputs["attention_mask"].bool()
    theirs, uncached = generate(model, 3, **inputs), model(**inputs, use_cache=False).logits
    with patched(backend, model):
        ours = generate(model, 3, **inputs, **options)
        assert_close(model(**inputs, use_cache=False).logits[real], uncached[real])
        assert_close(model(**inputs).logits[real], uncached[real])
    assert isinstance(ours.cache, DeviceCache)
    assert_same_generation(ours, theirs)


@pytest.mark.parametrize("name", WRAPPERS)
def test_text_alone(name):
    assert_unchanged(build(name), text(9, 4), cache_implementation="static")


@pytest.mark.parametrize("lengths", [(10,), (12, 9)], ids=["whole", "padded"])
@pytest.mark.parametrize(
    ("name", "attention"), [*((name, "eager") for name in MASKING), ("gemma3", "sdpa"), ("paligemma", "sdpa")]
)
def test_masks_that_the_model_builds(name, attention, lengths):
    model = build(name, attention)
    assert_unchanged(model, with_images(name, *lengths))
    assert_unchanged(model, text(*lengths))


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "qwen3_5_moe"])
def test_a_prompt_with_an_image_on_a_device(name):
    assert_unchanged(build(name), with_images(name, 12, 9), "opencl")


@pytest.mark.parametrize("name", MASKING)
def test_a_later_turn_may_bring_text_but_no_image(name):
    model, first = build(name), with_images(name, 10)
    reply = {"input_ids": text(3)["input_ids"], "token_type_ids": torch.zeros(1, 3).long()}
    expected = model(**reply, cache=model(**first).cache).logits
    cache = patch(model, "numpy")(**first).cache
    with pytest.raises(linattn.InputError, match="images only in a cache's first pass"):
        model(**first | {"attention_mask": None}, cache=cache)
    assert_close(model(**reply, cache=cache).logits, expected)


@pytest.mark.parametrize("use_cache", [False, True])
def test_positions_that_restart_separate_packed_sequences(use_cache):
    model, ids = build("gemma3"), text(9, 9)["input_ids"]
    expected = torch.cat([model(part).logits for part in ids.split([2, 7], dim=1)], dim=1)
    options = {"position_ids": torch.tensor([[0, 1, *range(7)]]), "use_cache": use_cache}
    assert_close(model(ids, **options).logits, expected)
    assert_close(patch(model, "numpy")(ids, **options).logits, expected)


def test_a_decoder_patched_by_itself_says_to_patch_the_whole_model():
    model = build("gemma3")
    patch(model.model.language_model, "numpy")
    with pytest.raises(linattn.InputError, match="patch that whole model"):
        model(**text(9))


def test_another_model_continues_a_saved_conversation_about_an_image(tmp_path):
    model = patch(build("qwen3_5"), "numpy")
    first = generate(model, 2, **with_images("qwen3_5", 10))
    first.cache.save(tmp_path / "cache")
    ids = first.sequences

    def step(model, cache):
        return model(ids[:, -1:], cache=cache).logits

    def turn(model, cache):
        return torch.stack(generate(model, 2, input_ids=ids, cache=cache).logits)

    for continued in (step, turn):
        other, loaded = patch(build("qwen3_5"), "numpy"), DeviceCache.load(tmp_path / "cache", "numpy")
        assert torch.equal(continued(other, loaded), continued(model, copy.copy(first.cache)))


def test_decoders_that_share_a_cache_are_refused():
    vlm = build("paligemma").config.to_dict()
    model = transformers.PI0Model(
        transformers.PI0Config(vlm_config=vlm, dit_config=small.config("gemma").to_dict())
    )
    with pytest.raises(linattn.InputError, match="PI0Model, whose decoders share one cache"):
        patch(model, "numpy")
