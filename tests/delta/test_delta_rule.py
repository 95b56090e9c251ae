"""The delta rule on inputs that have broken other implementations, in every mode."""

import numpy as np
import pytest
from delta_data import (
    assert_close,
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
from linattn.dtypes import BFLOAT16


@every_mode
@pytest.mark.parametrize("strength", [0.99, 1.99])
def test_identical_keys(device, mode, strength):
    inputs = rule_inputs(T=128)
    inputs["k"][:] = inputs["k"][0, 0, 0]
    inputs["beta"][:], inputs["g"][:] = strength, 0
    check("gated_delta_rule", inputs, device, mode=mode)


@every_mode
def test_a_key_that_is_nan_spoils_all_of_an_empty_state(device, mode):
    inputs = without_states(rule_inputs(T=3))
    inputs["k"][0, 2, 0, 1] = np.nan
    result = linattn.run("gated_delta_rule", inputs, device, mode=mode)
    assert np.isnan(result["out"][0, 2]).all() and np.isnan(result["final_state"]).all()


@every_mode
def test_strong_decay(device, mode):
    inputs = rule_inputs(T=70)
    inputs["g"][:] = -27.6
    check("gated_delta_rule", inputs, device, mode=mode)


@every_mode
def test_infinite_gates_among_weak_ones(device, mode):
    inputs = rule_inputs(T=70)
    inputs["g"][:] = -0.003
    inputs["g"][:, [0, 3, 4, 5, 6, 7, 31, 64]] = -np.inf
    check("gated_delta_rule", inputs, device, mode=mode)


@every_mode
@pytest.mark.parametrize("T", [0, 1, 17, 63, 64, 65, 1024])
def test_no_decay_around_chunk_edges(device, mode, T):
    inputs = rule_inputs(T=T)
    inputs["g"][:] = 0
    check("gated_delta_rule", inputs, device, mode=mode)


@every_mode
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_weak_decay_adds_up(backend, mode, dtype):
    inputs = rule_inputs(T=4096, Hv=1, dtype=dtype)
    inputs["initial_state"][:], inputs["beta"][:], inputs["g"][:] = 1, 0, -1e-4
    state = linattn.run("gated_delta_rule", inputs, backend, mode=mode)["final_state"]
    assert_close(state, np.full(state.shape, np.exp(-0.4096)))


def test_weak_decay_adds_up_over_decode_steps(api):
    inputs, state = without_states(rule_inputs(T=1)), linattn.RecurrentState()
    linattn.run("gated_delta_rule", inputs, api, state=state)
    start = state.arrays()["recurrent_state"]
    inputs["beta"][:], inputs["g"][:] = 0, -1.0003e-4
    resident = {name: linattn.asarray(x, api) for name, x in inputs.items()}
    for _ in range(2000):
        linattn.run("gated_delta_rule", resident, state=state)
    assert_close(state.arrays()["recurrent_state"], start * np.exp(-2000 * 1.0003e-4))


@every_mode
def test_norm_adds_epsilon_under_the_root(backend, mode):
    inputs = rule_inputs(T=20)
    inputs["q"] *= 1e-5
    inputs["k"] *= 4e-5
    inputs["q"][:, 3] = inputs["k"][:, 5] = 0
    check("gated_delta_rule", inputs, backend, mode=mode, use_qk_l2norm=True)


@every_mode
@pytest.mark.parametrize(("K", "V"), [(64, 128), (128, 64), (20, 36)])
def test_unequal_widths(backend, mode, K, V):
    for T in (1, 17):
        check("gated_delta_rule", rule_inputs(T=T, K=K, V=V), backend, mode=mode)


@pytest.mark.parametrize("mode", ["recurrent", "chunked"])
@pytest.mark.parametrize(("K", "V", "W", "dtype"), [(1, 3, 16, BFLOAT16), (256, 256, 2, np.float16)])
def test_ends_of_the_ranges(api, mode, K, V, W, dtype):
    inputs, params = layer_inputs(T=19, Hv=1, K=K, V=V, W=W, dtype=dtype)
    check("linear_attention", inputs, api, mode=mode, **params)


@every_mode
@pytest.mark.parametrize("T", [1, 37])
def test_every_sequence_and_head(device, mode, T):
    inputs, params = layer_inputs(B=3, T=T, Hk=2, Hv=4)
    check("linear_attention", inputs, device, mode=mode, **params)
    check("gated_delta_rule", rule_inputs(B=3, T=T, Hk=2, Hv=6), device, mode=mode)


@every_mode
@pytest.mark.parametrize("offsets", [[0, 1, 3, 68], [0, 0, 33, 33, 34, 68, 68]])
def test_packed_sequences(device, mode, offsets):
    inputs, params = layer_inputs(T=68, rows=len(offsets) - 1)
    check("linear_attention", inputs | {"cu_seqlens": np.array(offsets)}, device, mode=mode, **params)


@every_mode
@pytest.mark.parametrize("variant", ["no gate", "gate by row", "no delta", "state space"])
def test_the_rest_of_the_family(backend, mode, variant):
    for T in (1, 70):
        inputs, params = rule_inputs(T=T), {}
        if variant == "no gate":
            del inputs["g"]
        elif variant == "gate by row":
            inputs = by_row(inputs)
        elif variant == "state space":
            inputs, params = state_space(inputs), {"delta": False}
        else:
            del inputs["beta"]
            params["delta"] = False
        check("gated_delta_rule", inputs, backend, mode=mode, scale=0.7, **params)


def test_gates_by_row_in_chunks(device):
    inputs = rule_inputs(T=70, Hk=2, Hv=4, K=37, V=5, rows=3) | {"cu_seqlens": np.array([0, 3, 3, 70])}
    inputs = by_row(inputs)
    inputs["g"][:, 20], inputs["g"][:, 40:44, :, 3:6] = -np.inf, 1.5
    check("gated_delta_rule", inputs, device, mode="chunked")


@pytest.mark.parametrize("mode", ["recurrent", "chunked"])
def test_weak_decay_by_row_adds_up(backend, mode):
    inputs, rates = rule_inputs(T=4096, Hv=1), np.linspace(0, -3e-4, 16, dtype=np.float32)
    inputs["initial_state"][:], inputs["beta"][:], inputs["g"] = 1, 0, inputs["g"][..., None] * 0 + rates
    state = linattn.run("gated_delta_rule", inputs, backend, mode=mode)["final_state"]
    assert_close(state, np.broadcast_to(np.exp(4096 * rates.astype(float))[:, None], state.shape))


@pytest.mark.parametrize("mode", ["auto", "staged"])
def test_channels_first(backend, mode):
    inputs, params = layer_inputs(B=2, T=21)
    inputs["qkv"], inputs["conv_weight"] = inputs["qkv"].swapaxes(1, 2), inputs["conv_weight"][:, None]
    check("linear_attention", inputs, backend, mode=mode, channels_first=True, **params)


@every_mode
@pytest.mark.parametrize("cuts", [[65, 81], [1, 2, 3, 4, 81], [2, 3, 3, 40, 41, 81]])
def test_split_calls_equal_one_call(backend, mode, cuts):
    inputs, params = layer_inputs(B=2, T=81)
    inputs["g"][:] = -0.01
    whole, state = reference("linear_attention", without_states(inputs), **params), linattn.RecurrentState()
    parts = [
        linattn.run("linear_attention", tokens(inputs, start, end), backend, state=state, mode=mode, **params)
        for start, end in zip([0, *cuts], cuts, strict=False)
    ]
    assert {name for part in parts for name in part} == {"out"}
    assert state.lengths == (81, 81)
    assert_close(np.concatenate([part["out"] for part in parts], axis=1), whole["out"])
    assert_close(state.arrays()["recurrent_state"], whole["final_state"])
    assert_close(state.arrays()["conv_state"], whole["conv_state"])


@every_mode
@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_in_small_slabs(device, mode, seed):
    rng = np.random.default_rng(seed)
    offsets = np.concatenate([[0], rng.integers(0, 150, rng.integers(1, 6)).cumsum()])
    Hk = int(rng.integers(1, 4))
    inputs, params = layer_inputs(seed, T=offsets[-1], Hk=Hk, Hv=2 * Hk, rows=len(offsets) - 1)
    small = device.variant(max_work=float(rng.uniform(1e5, 1e6)))
    check("linear_attention", inputs | {"cu_seqlens": offsets}, small, mode=mode, **params)


@pytest.mark.parametrize("mode", ["auto", "chunked"])
def test_long_input_needs_no_more_scratch(api, mode):
    api.trim()
    check("gated_delta_rule", rule_inputs(T=6554, Hv=1), api, mode=mode)
    scratch, pipelines = api.runtime.scratch_bytes, len(api.runtime.pipelines)
    check("gated_delta_rule", rule_inputs(T=65537, Hv=1), api, mode=mode)
    assert (api.runtime.scratch_bytes, len(api.runtime.pipelines)) == (scratch, pipelines)


def launches(device, T, **params):
    inputs, shape = layer_inputs(T=T)
    with device.runtime.profile() as profile:
        linattn.run("linear_attention", inputs, device, **shape, **params)
    return [name for name, _ in profile.times]


def test_launch_counts(api):
    assert len(launches(api, 1)) == 1
    assert launches(api, 20, mode="chunked") == launches(api, 200, mode="chunked")


def test_same_call_gives_same_bits(device):
    inputs, params = layer_inputs(T=70)
    first, second = (linattn.run("linear_attention", inputs, device, **params) for _ in range(2))
    assert all(np.array_equal(first[name], second[name]) for name in first)
