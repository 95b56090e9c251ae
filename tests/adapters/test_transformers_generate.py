"""A patched model generates what the unpatched one does, in every mode and on both APIs."""

import copy
import functools

import pytest
import small_models as small
import torch
import transformers
from small_models import assert_close, assert_same_generation, generate, patched

import linattn
from linattn.transformers import DeviceCache

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Subject:
    """A model, an assistant that is right only some of the time, and what the unpatched pair generates."""

    def __init__(self, name):
        if name == "smollm2":
            self.model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
            tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
            texts = ["The three largest rivers of Europe, in order of length, are", "Once upon a time"]
            self.batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
            self.reply = tokenizer(". And of Asia:", return_tensors="pt").input_ids
        else:
            self.model = small.build(name)
            self.batch, self.reply = small.left_padded(70, 3), small.tokens(1, 5, seed=1)
        self.prompt = self.batch["input_ids"][:1]
        shared = {id(weight): weight for weight in self.model.parameters()}
        self.assistant = copy.deepcopy(self.model, shared)
        self.assistant.model.layers[-1].register_forward_hook(self._blur)
        self.assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
        self.expected = functools.cache(lambda mode: mode(self))

    @staticmethod
    def _blur(layer, inputs, output):
        return output * (1 + torch.arange(output.shape[-1]).sin())


def padded(subject):
    return [generate(subject.model, **subject.batch)]


def beams(subject):
    return [generate(subject.model, 5, **subject.batch, num_beams=2, num_return_sequences=2)]


def turns(subject):
    first = generate(subject.model, 3, input_ids=subject.prompt)
    ids = torch.cat([first.sequences, subject.reply], dim=1)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "cache": first.cache}
    return [first, generate(subject.model, 3, **inputs)]


def assisted(subject):
    return [generate(subject.model, 8, input_ids=subject.prompt, assistant_model=subject.assistant)]


def greedy(subject):
    return [generate(subject.model, 32, input_ids=subject.prompt, min_new_tokens=32)]


@pytest.fixture(scope="module", params=["qwen3_5", "qwen3_next", "lfm2", "smollm2"])
def subject(request):
    return Subject(request.param)


@pytest.mark.parametrize("mode", [greedy, padded, beams, turns, assisted])
def test_generation_is_unchanged(subject, api, mode, monkeypatch):
    expected = subject.expected(mode)
    crops, crop = [], DeviceCache.crop
    monkeypatch.setattr(DeviceCache, "crop", lambda cache, count: (crops.append(count), crop(cache, count)))
    with patched(api, subject.model, subject.assistant):
        results = mode(subject)
    for ours, theirs in zip(results, expected, strict=True):
        assert_same_generation(ours, theirs)
        assert {layer.home for layer in ours.cache._state.values()} == {api}
    assert any(crops) == (mode is assisted)


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2"])
def test_assisted_decoding_continues_a_cache_that_had_no_history(family, api):
    model, assistant = small.build(family), small.build(family, seed=1)
    with patched(api, model, assistant):
        first = generate(model, 3, input_ids=small.tokens(1, 9))
        ids, options = first.sequences, {"cache": first.cache, "assistant_model": assistant}
        with pytest.raises(linattn.InputError, match="pass only the new input_ids"):
            generate(model, input_ids=ids, **options)
        ours = generate(model, input_ids=ids[:, -1:], attention_mask=torch.ones_like(ids), **options)
    theirs = generate(model, input_ids=ids)
    theirs.sequences = theirs.sequences[:, 11:]
    assert_same_generation(ours, theirs)


def test_drafts_longer_than_the_least_history():
    model, assistant = (small.build("qwen3_5", seed, pad_token_id=None) for seed in (0, 1))
    assistant.generation_config.update(num_assistant_tokens=70, assistant_confidence_threshold=0.0)
    prompt = small.tokens(1, 9)
    theirs = generate(model, 72, input_ids=prompt)
    enough = [lambda ids, scores, **_: torch.tensor([ids.shape[1] > 10])]
    options = {"input_ids": prompt, "assistant_model": assistant, "stopping_criteria": enough}
    with patched("opencl", model, assistant):
        with pytest.raises(linattn.StateError, match="longer history"):
            generate(model, 72, **options)
        ours = generate(model, 72, **options, num_assistant_tokens=70).sequences
    assert ours.tolist() == theirs.sequences[:, : ours.shape[1]].tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 2},
        {"prompt_lookup_num_tokens": 3},
        {"prefill_chunk_size": 4},
        {"use_cache": False},
        {"assistant_early_exit": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_options_of_generate(options):
    model = small.build("qwen3_5")
    inputs = small.left_padded(12)
    inputs["input_ids"][:, 6:] = inputs["input_ids"][:, :6]  # something for prompt lookup to find
    inputs["attention_mask"][:, :4] = 0  # a whole chunk of padding
    torch.manual_seed(0)
    theirs = generate(model, **inputs, **options)
    torch.manual_seed(0)
    with patched("opencl", model):
        assert_same_generation(generate(model, **inputs, **options), theirs)


@pytest.mark.parametrize("family", small.FAMILIES)
def test_every_family(family):
    assert small.FAMILIES.keys() == linattn.transformers.families.DECODERS.keys()
    model, inputs = small.build(family), small.left_padded(9, 4)
    theirs = generate(model, **inputs)
    with patched("opencl", model):
        assert_same_generation(generate(model, **inputs), theirs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["qwen3_5", "lfm2"])
@torch.no_grad()
def test_half_precision_is_as_near_to_float32_as_pytorch(family, dtype, api):
    model, ids = small.build(family).to(dtype), small.tokens(2, 12)
    exact = copy.deepcopy(model).float()(ids).logits

    def logits():
        first = model(ids[:, :11])
        return torch.cat([first.logits, model(ids[:, 11:], cache=first.cache).logits], dim=1)

    theirs = logits()
    with patched(api, model):
        ours = logits()
    assert ours.dtype == dtype
    assert small.error(ours, exact) < 1.5 * small.error(theirs, exact)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_prompt_with_an_image(family):
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "patch_size": 2,
        "out_hidden_size": 32,
        "num_position_embeddings": 16,
    }
    config = transformers.AutoConfig.for_model(
        family, text_config=small.config(family).to_dict(), vision_config=vision, image_token_id=1
    )
    model = small.remember_long(transformers.AutoModelForImageTextToText.from_config(config))
    ids = torch.tensor([[5, 6, 1, 1, 1, 1, 7, 8]])
    inputs = {
        "input_ids": ids,
        "mm_token_type_ids": (ids == 1).int(),
        "pixel_values": torch.randn(16, 3 * 2 * 2 * 2),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }
    with torch.no_grad():
        theirs, uncached = generate(model, **inputs), model(**inputs, use_cache=False).logits
        with patched("opencl", model):
            ours = generate(model, **inputs)
            assert_close(model(**inputs, use_cache=False).logits, uncached)
    assert isinstance(ours.cache, DeviceCache)
    assert_same_generation(ours, theirs)
