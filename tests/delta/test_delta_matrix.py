"""The matrix-unit kernels round their operands to 16 bits: these inputs would show it."""

import functools
import itertools

import delta_data
import machine
import numpy as np
import pytest
from delta_data import (
    FAMILY,
    assert_close,
    assert_nothing_reaches_back,
    assert_spoilt_from,
    by_row,
    check,
    reference,
    state_space,
    tokens,
    without_states,
)

import linattn
from linattn.dtypes import BFLOAT16

GPUS = [info.spec for info in linattn.devices() if info.kind == "gpu"]
# With 16, two heads have one tile of columns in a group and ten have two.
SPREADS = {"shared columns": 16, "whole columns": 0}
K = 32 if GPUS else 16  # a whole pair of tiles; lavapipe compiles wider heads slowly
layer_inputs, rule_inputs = (
    functools.partial(f, K=K) for f in (delta_data.layer_inputs, delta_data.rule_inputs)
)


def with_matrix_units(name):
    device = linattn.device(name) if name in GPUS else machine.lavapipe(matrix=True)
    if "matrix" not in device.caps.features:
        pytest.skip(f"{device.name} has no matrix units")
    return device


@pytest.fixture(scope="module", params=itertools.product(["lavapipe", *GPUS], SPREADS), ids="-".join)
def units(request):
    name, spread = request.param
    return with_matrix_units(name).variant({"delta.matrix_spread": SPREADS[spread]})


@pytest.fixture
def run(units):
    def checked(op, inputs, **params):
        with units.runtime.profile() as profile:
            check(op, inputs, units, mode="chunked", **params)
        assert "delta_scan_matrix" in dict(profile.times)

    return checked


@pytest.mark.parametrize("strength", [0.99, 2.0])
def test_identical_keys(run, strength):
    inputs, params = layer_inputs(T=256, dtype=np.float16)
    inputs["qkv"][:, :, K : 2 * K] = inputs["conv_state"][:, K : 2 * K] = 1
    inputs["beta"][:], inputs["g"][:] = strength, 0
    run("linear_attention", inputs, **params)


@pytest.mark.parametrize("gate", [-27.6, -np.inf])
def test_strong_gates_among_weak_ones(run, gate):
    inputs = rule_inputs(T=70, dtype=np.float16)
    inputs["g"][:, [0, 3, 4, 31, 64]] = gate
    run("gated_delta_rule", inputs)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_column_from_then_on(units, value):
    assert_spoilt_from(units, rule_inputs(T=70, dtype=np.float16), value, mode="chunked")


@pytest.mark.parametrize("variant", FAMILY)
def test_nothing_that_is_not_finite_reaches_back(units, variant):
    inputs, params = FAMILY[variant](rule_inputs(T=70, dtype=np.float16))
    assert_nothing_reaches_back(units, "gated_delta_rule", inputs, mode="chunked", **params)


def test_nothing_that_is_not_finite_reaches_back_through_the_convolution(units):
    inputs, params = layer_inputs(T=70, dtype=np.float16)
    assert_nothing_reaches_back(units, "linear_attention", inputs, mode="chunked", **params)


def test_a_rewind_drops_nan_only_once_it_passes_that_token(units):
    inputs, params = layer_inputs(T=45, Hv=3, dtype=np.float16)
    inputs, state = by_row(inputs), linattn.RecurrentState(48)
    inputs["qkv"][0, 40, -1] = np.nan
    linattn.run("linear_attention", tokens(inputs, 0, 45), units, state=state, mode="chunked", **params)
    state.rewind(4)
    assert np.isnan(state.arrays()["recurrent_state"][0, -1, :, -1]).all()
    state.rewind(1)
    expected = reference("linear_attention", tokens(inputs, 0, 40), **params)["final_state"]
    assert_close(state.arrays()["recurrent_state"], expected, np.float16)


def test_state_beyond_float16(run):
    inputs = rule_inputs(T=70, dtype=np.float16)
    inputs["initial_state"] *= 1e7
    run("gated_delta_rule", inputs, scale=1e-5)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_bfloat16_values_beyond_float16(run, size):
    inputs = rule_inputs(T=70, dtype=BFLOAT16)
    for name in ("q", "v", "initial_state"):
        inputs[name] = (inputs[name].astype(np.float32) * size).astype(inputs[name].dtype)
    run("gated_delta_rule", inputs)


def test_long_keys_with_weak_writes(run):
    inputs = rule_inputs(T=70, dtype=np.float16)
    inputs["k"] *= 300
    inputs["beta"] /= 300**2
    inputs["k"][:, 9] = inputs["v"][:, 11] = 0
    run("gated_delta_rule", inputs)


def test_packed_sequences_and_shared_key_heads(run):
    inputs, params = layer_inputs(T=68, Hk=2, Hv=10, dtype=np.float16, rows=4)
    run("linear_attention", inputs | {"cu_seqlens": np.array([0, 1, 3, 3, 68])}, **params)


def test_many_short_sequences_in_one_group(run):
    offsets = np.cumsum([0, *np.random.default_rng(0).choice([0, 1, 5, 16, 17, 40], 70)])
    inputs, params = layer_inputs(T=offsets[-1], Hk=2, Hv=10, dtype=np.float16, rows=70)
    run("linear_attention", inputs | {"cu_seqlens": offsets}, **params)


def test_large_state_forgotten_within_a_chunk(run):
    inputs = rule_inputs(T=14, dtype=np.float16)
    inputs["initial_state"] *= 1e4
    inputs["g"][:, 6] = -40
    run("gated_delta_rule", inputs)


def test_widths_that_fill_no_tile(run):
    inputs, params = layer_inputs(T=17, K=20, V=7, dtype=np.float16)
    inputs["qkv"] = inputs["qkv"].swapaxes(1, 2)
    run("linear_attention", inputs | {"skip": np.float32([2, -1])}, channels_first=True, **params)


@pytest.mark.parametrize("trouble", ["closed gates", "identical keys", "a forgotten state", "a faded state"])
def test_gates_by_row(run, trouble):
    inputs = by_row(rule_inputs(T=256 if trouble == "identical keys" else 45, dtype=np.float16))
    if trouble == "identical keys":
        inputs["k"][:], inputs["beta"][:] = inputs["k"][0, 0, 0], 1.99
        inputs["g"][:] = np.linspace(0, -2e-4, K)
    elif trouble == "a forgotten state":
        inputs["initial_state"] *= 1e4
        inputs["g"][:, 0] = -np.linspace(9, 16, K)
    elif trouble == "a faded state":
        inputs["beta"][:, 34:], inputs["g"][:, 34:] = 0, -np.linspace(3, 4, K)
    run("gated_delta_rule", inputs)


@pytest.mark.parametrize("kind", ["gates by row", "state space"])
def test_a_prompt_is_journaled_in_chunks(units, kind):
    inputs, params = layer_inputs(T=45, Hv=3, dtype=np.float16)
    if kind == "state space":
        inputs, params = state_space(inputs), params | {"delta": False, "use_qk_l2norm": False}
    else:
        inputs = by_row(inputs)
    state = linattn.RecurrentState(48)
    with units.runtime.profile() as profile:
        out = linattn.run(
            "linear_attention", tokens(inputs, 0, 45), units, state=state, mode="chunked", **params
        )
    assert "delta_scan_matrix" in dict(profile.times)
    assert_close(
        out["out"], reference("linear_attention", without_states(inputs), **params)["out"], np.float16
    )
    for length in (44, 33, 2):
        state.rewind(state.lengths[0] - length)
        expected = reference("linear_attention", tokens(inputs, 0, length), **params)
        assert_close(state.arrays()["recurrent_state"], expected["final_state"], np.float16)
        assert_close(state.arrays()["conv_state"], expected["conv_state"])


@pytest.mark.parametrize("name", ["lavapipe", *GPUS])
@pytest.mark.parametrize("heads", [1, 3, 5])
def test_the_solver_takes_any_number_of_heads_to_a_key_head(name, heads):
    device = with_matrix_units(name).variant({"delta.matrix_solve_heads": 1})
    inputs = rule_inputs(T=40, Hk=2, Hv=2 * heads, dtype=np.float16)
    with device.runtime.profile() as profile:
        check("gated_delta_rule", inputs, device, mode="chunked")
    assert "delta_solve_matrix" in dict(profile.times)


@pytest.mark.parametrize("way", ["tiles of pieces", "operands through shared memory"])
def test_the_ways_of_other_vendors(way):
    # lavapipe takes a subgroup's barrier for the whole group's, so there every subgroup must compute.
    device = machine.lavapipe(matrix=True).variant({"delta.matrix_chunk": 16, "delta.matrix_spread": 0})
    device = machine.in_pieces(device) if "pieces" in way else device.variant({"matrix_in_registers": 0})
    with device.runtime.profile() as profile:
        check("gated_delta_rule", rule_inputs(T=40, K=16, dtype=np.float16), device, mode="chunked")
    assert "delta_scan_matrix" in dict(profile.times)
