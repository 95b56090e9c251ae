"""The two kernels of CPU OpenCL, with gates by row and with a journal."""

import delta_data
import machine
import numpy as np
import pytest
from delta_data import assert_close, check, layer_inputs, reference, state_space, tokens

import linattn

# The last strip of 130 columns reaches past a row's end, and 20 rows are no whole vector.
SIZES = {"Hk": 2, "Hv": 4, "K": 20, "V": 130}
both = pytest.mark.parametrize("mode", ["recurrent", "chunked"])


@pytest.fixture(scope="module")
def cpu():
    device = machine.open_device("opencl")
    if "cpu" not in device.caps.features:
        pytest.skip("this OpenCL device is no CPU")
    return device


def by_row(T):
    inputs, params = layer_inputs(T=T, **SIZES)
    return delta_data.by_row(inputs), params


@both
def test_each_row_has_its_own_gate_from_zero_to_minus_infinity(cpu, mode):
    inputs, params = by_row(71)
    check("linear_attention", inputs, cpu, mode=mode, **params)


@both
def test_a_gate_that_is_nan_spoils_its_head(cpu, mode):
    inputs, params = by_row(9)
    inputs["g"][0, 8, 1, 19] = np.nan
    out = linattn.run("linear_attention", inputs, cpu, mode=mode, **params)["out"]
    assert np.isnan(out[0, 8]).all(axis=1).tolist() == [False, True, False, False]


@pytest.mark.parametrize("kind", ["gates by row", "state space"])
def test_a_prompt_is_journaled_in_chunks(cpu, kind):
    inputs, params = by_row(50) if kind == "gates by row" else layer_inputs(T=50, **SIZES)
    if kind == "state space":
        inputs, params = state_space(inputs), params | {"delta": False, "use_qk_l2norm": False}
    state = linattn.RecurrentState(21)
    with cpu.runtime.profile() as profile:
        linattn.run("linear_attention", tokens(inputs, 0, 50), cpu, state=state, **params)
    assert {name for name, _ in profile.times if "cpu" in name} == {"delta_cpu_chunks"}
    for length in (49, 38, 29):
        state.rewind(state.lengths[0] - length)
        expected = reference("linear_attention", tokens(inputs, 0, length), **params)
        assert_close(state.arrays()["recurrent_state"], expected["final_state"])
        assert_close(state.arrays()["conv_state"], expected["conv_state"])
