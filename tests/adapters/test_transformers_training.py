"""A patched model's gradients against those of its unpatched self."""

import copy

import peft
import pytest
import small_models as small
import torch

import linattn
from linattn.transformers import patch

IDS = small.tokens(2, 21)


def gradients(model, **inputs):
    model.train().zero_grad()
    inputs = inputs or {"input_ids": IDS}
    labels = inputs["input_ids"]
    if "attention_mask" in inputs:  # a first token is predicted from padding
        real = inputs["attention_mask"]
        labels = labels.where((real * real.roll(1, 1)).bool(), -100)
    model(**inputs, labels=labels).loss.backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same(ours, theirs, tolerance=1e-4):
    assert ours.keys() == theirs.keys() and theirs
    for name, expected in theirs.items():
        assert small.error(ours[name], expected) <= tolerance, name


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_a_hybrid_has_the_same_gradients(api, family):
    model = small.build(family)
    expected = gradients(model)
    assert_same(gradients(patch(model, api)), expected)


@pytest.mark.parametrize("family", small.FAMILIES)
def test_every_family_trains_on_a_padded_batch(family):
    model, batch = small.build(family), small.left_padded(13, 7)
    expected = gradients(model, **batch)
    assert_same(gradients(patch(model, "numpy"), **batch), expected)


@pytest.mark.parametrize("family", ["qwen3_5", "mistral"])
def test_the_fused_attention_is_kept(family):
    model = small.build(family)
    expected = gradients(model)
    model.set_attn_implementation("sdpa")
    assert_same(gradients(patch(model, "numpy")), expected)


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2"])
def test_packed_sequences_do_not_see_each_other(family):
    model = small.build(family).train()
    weights = list(model.parameters())
    apart = sum(model(ids).logits.square().sum() for ids in IDS[:1].split([8, 13], dim=1))
    expected = torch.autograd.grad(apart, weights)
    positions = torch.cat([torch.arange(8), torch.arange(13)])[None]
    packed = patch(model, "numpy")(IDS[:1], position_ids=positions).logits.square().sum()
    assert_same(dict(enumerate(torch.autograd.grad(packed, weights))), dict(enumerate(expected)))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing_with_dropout(is_reentrant):
    model = small.build("qwen3_5", attention_dropout=0.3)
    torch.manual_seed(1)
    expected = gradients(model)
    patch(model, "opencl").activation_checkpointing_enable({"use_reentrant": is_reentrant})
    torch.manual_seed(1)
    assert_same(gradients(model), expected)


@pytest.mark.parametrize("patches_first", [False, True])
def test_lora(patches_first):
    def adapted(model):
        torch.manual_seed(1)
        model.activation_checkpointing_enable()
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
        )
        return peft.get_peft_model(model, settings)

    plain, model = adapted(small.build("qwen3_5")), small.build("qwen3_5")
    model = adapted(patch(model, "opencl")) if patches_first else patch(adapted(model), "opencl")
    assert_same(gradients(model), gradients(plain))
    ours, theirs = (small.generate(each.eval(), input_ids=IDS) for each in (model, plain))
    small.assert_same_generation(ours, theirs)


def test_bfloat16_is_as_near_to_float32_as_the_unpatched_model():
    def flat(model):
        return torch.cat([x.flatten() for x in gradients(model).values()])

    model = small.build("qwen3_5").bfloat16()
    exact = flat(copy.deepcopy(model).float())
    unpatched = small.error(flat(model), exact)
    assert small.error(flat(patch(model, "opencl")), exact) < 2 * unpatched


def test_a_frozen_decoder_passes_gradients_to_its_inputs_and_otherwise_fills_a_cache():
    model = small.build("qwen3_5").requires_grad_(False)
    embeddings = model.model.embed_tokens(IDS).requires_grad_()
    (expected,) = torch.autograd.grad(model(inputs_embeds=embeddings, labels=IDS).loss, embeddings)
    patch(model, "numpy")
    small.assert_close(
        torch.autograd.grad(model(inputs_embeds=embeddings, labels=IDS).loss, embeddings)[0], expected
    )
    assert model(IDS).cache.get_seq_length() == 21
    model.enable_input_require_grads()
    assert model(IDS).logits.requires_grad


def test_no_cache_joins_a_pass_with_gradients_to_another():
    model = patch(small.build("qwen3_5"), "numpy")
    unfilled = model(IDS).cache
    with torch.no_grad():
        filled = model(IDS).cache
        with pytest.raises(linattn.InputError, match="from a pass with gradients"):
            model(IDS, cache=unfilled)
    with pytest.raises(linattn.InputError, match="a cache is given in a pass that needs gradients"):
        model(IDS, cache=filled)
    assert filled.get_seq_length() == 21
