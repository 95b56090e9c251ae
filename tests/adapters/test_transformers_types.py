"""A patched model under autocast, and with numbers near the ends of their types."""

import copy

import pytest
import small_models as small
import torch
from small_models import assert_close

from linattn.transformers import DeviceCache, patch

F16, BF16 = torch.float16, torch.bfloat16
IDS, MASK = small.left_padded(12, 8).values()


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def in_passes(model, casts, cache=None):
    """The logits of the last two tokens, each in a pass of its own after the prompt's."""
    logits = []
    for (start, end), cast in zip(((0, 10), (10, 11), (11, 12)), casts, strict=True):
        with torch.autocast("cpu", cast, enabled=cast is not None):
            output = model(IDS[:, start:end], attention_mask=MASK[:, :end], cache=cache)
        cache = output.cache
        logits.append(output.logits.float())
    return torch.cat(logits[1:], dim=1)


@pytest.mark.parametrize("casts", [(BF16, None, None), (None, BF16, None), (F16, BF16, F16)], ids=str)
@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "llama"])
def test_autocast_in_only_some_passes(family, casts):
    model = small.build(family)
    exact = model(IDS, attention_mask=MASK).logits[:, 10:]
    with torch.autocast("cpu", BF16):
        rounded = model(IDS, attention_mask=MASK).logits[:, 10:]
    assert small.error(in_passes(patch(model, "numpy"), casts), exact) < 1.5 * small.error(rounded, exact)


@pytest.mark.parametrize("settings", [{}, {"k_format": "float16", "memory_limit": 0}], ids=str)
def test_a_cache_is_widened_for_values_that_it_could_not_hold(settings):
    model = patch(small.build("llama", num_hidden_layers=1), "numpy")
    cache = DeviceCache(**settings)
    with torch.autocast("cpu", F16):
        model(IDS[:, :11], attention_mask=MASK[:, :11], cache=cache)
    fork, before = copy.copy(cache), cache._state[0].arrays()
    model.model.layers[0].self_attn.v_proj.weight *= 1e6
    assert model(IDS[:, 11:], attention_mask=MASK, cache=cache).logits.isfinite().all()
    after = cache._state[0].arrays()
    assert 1e6 < abs(after["v"]).max() < 1e8
    for name in "kv":
        assert (after[name][0, :11] == before[name][0]).all()
        assert (after[name][1, :7] == before[name][1, :7]).all()
    assert fork._state[0].arrays()["v"].dtype == "float16"


def test_a_decay_whose_rate_overflows():
    """Where softplus(x) is exp(x), what is added to A_log and taken from dt_bias changes nothing."""
    model = small.build("qwen3_5")
    mixer = model.model.layers[0].linear_attn
    mixer.in_proj_a.weight.zero_()
    mixer.A_log.fill_(28), mixer.dt_bias.fill_(-30)
    expected = model(IDS).logits
    mixer.A_log.add_(1000), mixer.dt_bias.sub_(1000)
    assert_close(patch(model, "numpy")(IDS).logits, expected)


def test_a_float16_layer_whose_output_fits_only_after_its_norm():
    model = small.build("qwen3_5").half()
    mixer = model.model.layers[0].linear_attn
    mixer.in_proj_qkv.weight *= 1e3
    mixer.conv1d.weight *= 1e4
    exact = copy.deepcopy(model).float()(IDS).logits
    assert not model(IDS).logits.isfinite().all()
    ours = patch(model, "numpy")(IDS).logits
    assert ours.dtype == F16 and small.error(ours, exact) < 1e-2
