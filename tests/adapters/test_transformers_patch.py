"""What `patch` changes, what it leaves alone, and what it refuses."""

import copy
import pickle

import machine
import pytest
import small_models as small
import torch
import transformers
from small_models import assert_close

import linattn
from linattn.transformers import DeviceCache, patch, unpatch

IDS = small.tokens(2, 9)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def device_of(model):
    cache = model(IDS).cache
    return cache._state[0].home.backend if isinstance(cache, DeviceCache) else None


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2"])
def test_unpatch_restores_a_model_that_was_patched_twice(family):
    model = small.build(family)
    before, attributes = model(IDS).logits, [set(vars(module)) for module in model.modules()]
    assert device_of(patch(model, "numpy")) == "numpy"
    assert device_of(patch(model, "opencl")) == "opencl"
    assert device_of(unpatch(unpatch(model))) is None
    assert torch.equal(model(IDS).logits, before)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert model.model.layers[1].self_attn.config is model.config


def test_a_model_with_the_same_config_is_untouched():
    model = small.build("qwen3_5")
    other = type(model)(model.config).eval()
    before = other(IDS).logits
    patch(model, "opencl")(IDS)
    assert other.config is model.config and device_of(other) is None
    assert torch.equal(other(IDS).logits, before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_patched_model_has_its_own_weights(duplicate):
    model = patch(small.build("qwen3_5"), "opencl")
    expected, other = model(IDS).logits, duplicate(model)
    for weight in unpatch(model).parameters():
        weight.zero_()
    assert device_of(other) == "opencl"
    assert torch.equal(other(IDS).logits, expected)
    assert_close(unpatch(other)(IDS).logits, expected)


def test_a_saved_model_is_not_patched(tmp_path):
    model = patch(small.build("qwen3_5"), "opencl")
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert device_of(loaded) is None
    assert_close(model(IDS).logits, loaded(IDS).logits)


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "gpt_oss"])
def test_changed_weights_are_used(family):
    model, other = patch(small.build(family), "opencl"), small.build(family, seed=1)
    model(IDS)
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        ours.data.copy_(theirs)  # this leaves no trace in a tensor's version
    assert_close(model(IDS).logits, other(IDS).logits)


def test_outputs_keep_their_form():
    model = small.build("qwen3_next")
    options = {"output_hidden_states": True, "output_router_logits": True}
    embeddings = model.model.embed_tokens(IDS)
    theirs, loss = model.model(inputs_embeds=embeddings, **options), model(IDS, labels=IDS).loss
    patch(model, "opencl")
    ours = model.model(inputs_embeds=embeddings, **options)
    assert (type(ours), list(ours)) == (type(theirs), list(theirs))
    for name in ("hidden_states", "router_logits"):
        assert_close(torch.stack(ours[name]), torch.stack(theirs[name]))
    assert list(map(type, model.model(IDS, return_dict=False))) == [torch.Tensor, DeviceCache]
    assert_close(model(IDS, labels=IDS).loss, loss)


def test_inference_mode_and_compile():
    model = small.build("qwen3_5")
    expected = model(IDS).logits
    patch(model, "opencl")
    assert_close(torch.compile(model, backend="eager")(IDS).logits, expected)
    with torch.inference_mode():
        assert_close(model(IDS).logits, expected)


CALLS = {
    "output_attentions": lambda model: model(IDS, output_attentions=True),
    "is_causal": lambda model: model(IDS, is_causal=False),
    "cu_seq_lens_q": lambda model: model(IDS, cu_seq_lens_q=torch.tensor([0, 4, 9])),
    r"attention_mask has shape \[2, 1, 9, 9\]": lambda model: model(
        IDS, attention_mask=torch.ones(2, 1, 9, 9)
    ),
    "attention_mask is a dict": lambda model: model(IDS, attention_mask={"full_attention": None}),
    "negative values": lambda model: model(IDS, attention_mask=(IDS % 2) * torch.finfo().min),
    "cache is a Cache": lambda model: model(IDS, cache=transformers.Cache(layers=[])),
    r"QuantizedCache.*DeviceCache\(k_format": lambda model: model(
        IDS, cache=transformers.QuantizedCache("fp8", small.config("llama"))
    ),
    r"offloads.*DeviceCache\(memory_limit": lambda model: model(
        IDS, cache=transformers.DynamicCache(offloading=True)
    ),
    "generate_batch.*linattn.Engine": lambda model: model.generate_batch(IDS.tolist(), max_new_tokens=1),
    "9 tokens from an unpatched model": lambda model: model(IDS, cache=small.build("llama")(IDS).cache),
    "float64": lambda model: model.double()(IDS),
    "attention_dropout": lambda model: model.train()(IDS),
    "needs input_ids": lambda model: model(),
    "called on its own": lambda model: model.model.layers[0].linear_attn(torch.ones(1, 1, 32)),
}


@pytest.mark.parametrize("message", CALLS)
def test_an_unsupported_call_is_refused(message):
    model = patch(small.build("qwen3_5", attention_dropout=0.1), "numpy")
    with pytest.raises(linattn.Error, match=message):
        CALLS[message](model)


def test_bidirectional_attention_is_refused():
    model = patch(small.build("gemma3", use_bidirectional_attention=True), "opencl")
    with pytest.raises(linattn.InputError, match="causal"):
        model(IDS)


def altered(change):
    model = small.build("qwen3_5")
    change(model.model.layers)
    return model


MODELS = {
    "GPT2Model, which linattn does not support": lambda: transformers.GPT2Model(
        transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)
    ),
    "model is a str": lambda: "Qwen/Qwen3.5-0.8B",
    "hidden_act='gelu'": lambda: small.build("qwen3_5", hidden_act="gelu"),
    "on meta": lambda: small.build("llama").to("meta"),
    "Identity in layer 1": lambda: altered(
        lambda layers: setattr(layers[1], "self_attn", torch.nn.Identity())
    ),
    "layer_idx=2 in layer 1": lambda: altered(lambda layers: layers.pop(1)),
    "another library": lambda: altered(lambda layers: setattr(layers[2].linear_attn, "forward", print)),
}


@pytest.mark.parametrize("message", MODELS)
def test_an_unsupported_model_is_refused(message):
    with pytest.raises(linattn.InputError, match=message):
        patch(MODELS[message](), "opencl")


def test_an_absent_device_leaves_the_model_alone():
    model = small.build("llama")
    with pytest.raises(linattn.BackendError, match="no such thing"):
        patch(model, "opencl:no such thing")
    assert device_of(model) is None


def test_without_pytorch_only_this_module_is_missing():
    script = "import sys; sys.modules['torch'] = None; import linattn; print('in'); linattn.transformers"
    result = machine.python("-c", script)
    assert result.stdout == "in\n"
    assert "BackendError" in result.stderr and "extra `transformers`" in result.stderr


def test_a_method_that_another_library_set_is_called_and_put_back():
    model, calls = small.build("llama"), []

    def theirs(*args, **kwargs):
        calls.append(args)
        return type(model).prepare_inputs_for_generation(model, *args, **kwargs)

    model.prepare_inputs_for_generation = theirs
    patch(model, "numpy").generate(IDS, max_new_tokens=2)
    assert len(calls) == 2
    assert unpatch(model).prepare_inputs_for_generation is theirs


def test_a_model_whose_decoder_alone_is_unpatched_keeps_its_own_caches():
    model = patch(small.build("llama"), "numpy")
    unpatch(model.model)
    cache = small.generate(model, 2, input_ids=IDS, cache_implementation="static").cache
    assert type(cache) is transformers.StaticCache
