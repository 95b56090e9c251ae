"""`short_conv` and the convolution stages."""

import numpy as np
import pytest
from delta_data import assert_close, check, conv_inputs, layer_inputs, reference, tokens, without_states

import linattn
from linattn.dtypes import BFLOAT16


@pytest.mark.parametrize("T", [0, 1, 2, 20])
def test_short_conv(device, T):
    check("short_conv", conv_inputs(B=3, T=T), device)


@pytest.mark.parametrize(("W", "dtype"), [(1, np.float16), (16, BFLOAT16)])
def test_odd_channels_and_extreme_widths(backend, W, dtype):
    check("short_conv", conv_inputs(B=2, T=11, H=7, W=W, dtype=dtype), backend)


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_slabs_in_both_layouts(backend, channels_first, packed):
    inputs = conv_inputs(T=40, rows=5) if packed else conv_inputs(B=3, T=13)
    if packed:
        inputs["cu_seqlens"] = np.array([0, 1, 3, 3, 40, 40])
    if channels_first:
        inputs["bcx"] = inputs["bcx"].swapaxes(1, 2)
    check("short_conv", inputs, backend.variant(max_work=1600.0), channels_first=channels_first)


@pytest.mark.parametrize("prompt", [1, 2])
@pytest.mark.parametrize("W", [1, 4])
def test_short_prompt_then_decode(backend, prompt, W):
    layer, shape = layer_inputs(T=6, W=W)
    for op, inputs, params in (("short_conv", conv_inputs(T=6, W=W), {}), ("linear_attention", layer, shape)):
        state, whole = linattn.RecurrentState(), reference(op, without_states(inputs), **params)
        cuts = [(0, prompt), *((t, t + 1) for t in range(prompt, 6))]
        outs = [linattn.run(op, tokens(inputs, *cut), backend, state=state, **params)["out"] for cut in cuts]
        assert_close(np.concatenate(outs, axis=1), whole["out"])
        assert_close(state.arrays()["conv_state"], whole["conv_state"])


@pytest.mark.parametrize("T", [1, 9])
def test_stages(backend, T):
    inputs, _ = layer_inputs(B=2, T=T)
    x = {"x": 30 * inputs["qkv"], "conv_state": inputs["conv_state"]}
    check("conv_silu", x | {name: inputs[name] for name in ("conv_weight", "conv_bias")}, backend)
    check("conv_state_update", x, backend)
    check("conv_state_update", {"x": x["x"]}, backend, width=4)


def test_taps_are_oldest_first():
    inputs = {
        "bcx": np.array([[[1.0, 2.0, 3.0]]]),
        "conv_weight": [[100.0, 10.0, 1.0]],
        "conv_state": [[[5.0, 4.0]]],
    }
    result = linattn.run("short_conv", inputs, "numpy")
    assert result["out"].item() == 2 * 543
    assert result["conv_state"].tolist() == [[[4, 3]]]
