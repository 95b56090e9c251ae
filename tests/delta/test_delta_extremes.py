"""The delta rule at the ends of float32: huge inputs, faint gates and NaN."""

import numpy as np
import pytest
from delta_data import (
    MODES,
    assert_close,
    assert_spoilt_from,
    by_row,
    check,
    every_mode,
    layer_inputs,
    reference,
    rule_inputs,
    state_space,
    tokens,
    without_states,
)

import linattn

FAMILY = {
    "plain": lambda inputs: (inputs, {}),
    "by_row": lambda inputs: (by_row(inputs), {}),
    "state_space": lambda inputs: (state_space(inputs), {"delta": False}),
}


@pytest.mark.parametrize(("mode", "T"), [("auto", 1), *((mode, 40) for mode in MODES)])
@pytest.mark.parametrize("size", [3e4, 1e17, 1e20, 1e30])
def test_huge_inputs_are_normalised(backend, mode, T, size):
    inputs, params = layer_inputs(T=T)
    inputs["qkv"] *= np.float32(size)
    inputs["initial_state"] *= np.float32(size)
    check("linear_attention", inputs, backend, mode=mode, **params)


@pytest.mark.parametrize(("mode", "T"), [("auto", 1), *((mode, 40) for mode in MODES)])
def test_the_norm_takes_any_finite_float(api, mode, T):
    inputs = rule_inputs(T=T)
    sizes = np.float32([6e37, 1, 1e-4, 2e16, 1e19] * 8)[:T, None, None]
    inputs["q"] *= sizes[::-1]
    inputs["k"] *= sizes
    check("gated_delta_rule", inputs, api, mode=mode, use_qk_l2norm=True)


def test_silu_of_a_huge_negative_number_is_zero(backend):
    inputs, params = layer_inputs(T=40)
    inputs["conv_weight"][-1], inputs["qkv"][..., -1] = 0.25, -3e38
    check("linear_attention", inputs, backend, **params)


def faint(T):
    """A token's decay is about one last place of the state, and what it writes is small too."""
    inputs = without_states(rule_inputs(T=T, Hv=1))
    inputs["g"][:], inputs["beta"][:] = -1e-7, 1e-5 * (0.5 + inputs["beta"] / 2)
    return inputs


@pytest.fixture(scope="module")
def long_memory():
    inputs = faint(65536)
    return inputs, reference("gated_delta_rule", inputs)


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("device", ["opencl", "opencl-portable", "vulkan", "vulkan-matrix"], indirect=True)
def test_faint_gates_do_not_drift(device, mode, long_memory):
    inputs, expected = long_memory
    for name, x in linattn.run("gated_delta_rule", inputs, device, mode=mode).items():
        assert_close(x, expected[name])


def test_faint_gates_do_not_drift_over_decode_steps(api):
    """A drift that comes to 1.7e-4 after 65,536 steps is 2e-5 after these."""
    inputs, state = faint(8192), linattn.RecurrentState()
    for t in range(8192):
        linattn.run("gated_delta_rule", tokens(inputs, t, t + 1), api, state=state)
    expected = reference("gated_delta_rule", inputs)["final_state"]
    assert np.linalg.norm(state.arrays()["recurrent_state"] - expected) < 5e-6 * np.linalg.norm(expected)


@every_mode
@pytest.mark.parametrize("variant", FAMILY)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_column_from_then_on(backend, mode, variant, value):
    inputs, params = FAMILY[variant](rule_inputs(T=70))
    assert_spoilt_from(backend, inputs, value, mode=mode, **params)


@every_mode
@pytest.mark.parametrize("name", ["q", "k", "g", "beta"])
def test_no_other_nan_reaches_back(backend, mode, name):
    inputs = rule_inputs(T=70)
    expected = reference("gated_delta_rule", inputs)["out"]
    inputs[name][0, 45] = np.nan
    out = linattn.run("gated_delta_rule", inputs, backend, mode=mode)["out"]
    assert np.isnan(out[0, 45]).all()
    assert_close(out[:, :45], expected[:, :45])
