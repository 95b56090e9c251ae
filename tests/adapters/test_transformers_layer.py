"""`linear_attention` on the activations of a Qwen3.5 layer, against that layer's own result."""

import small_models as small
import torch
import transformers

import linattn
from linattn.accuracy import relative_error


@torch.no_grad()
def test_prefill_and_then_decode(api):
    model = small.build("qwen3_5")
    layer, cache = model.model.layers[0].linear_attn, transformers.DynamicCache(config=model.config)
    seen = {}
    for name in ("in_proj_qkv", "in_proj_a", "in_proj_b"):
        getattr(layer, name).register_forward_hook(lambda _, __, out, name=name: seen.update({name: out}))
    layer.norm.register_forward_pre_hook(lambda _, inputs: seen.update(out=inputs[0]))

    state = linattn.RecurrentState()
    for count in (200, 1, 1, 1):  # the prompt spans four chunks
        layer(torch.randn(2, count, 32), cache=cache)
        inputs = {
            "qkv": seen["in_proj_qkv"],
            "g": -layer.A_log.exp() * torch.nn.functional.softplus(seen["in_proj_a"] + layer.dt_bias),
            "beta": seen["in_proj_b"].sigmoid(),
            "conv_weight": layer.conv1d.weight,
        }
        assert inputs["g"][:, :, 0].sum(1).min() > -1, "the first head must remember the whole prompt"
        out = linattn.run("linear_attention", inputs, api, state=state, num_k_heads=2, head_k_dim=16)["out"]
        assert relative_error(out, seen["out"].reshape(out.shape)) < 2e-5

    ours = state.arrays()
    assert relative_error(ours["recurrent_state"], cache.get_recurrent_state(0)) < 2e-5
    assert (ours["conv_state"] == cache.get_conv_state(0)[..., 1:].numpy()).all()
