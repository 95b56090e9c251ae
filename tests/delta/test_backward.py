"""`gated_delta_rule_backward` and `conv_silu_backward` against their float64 references."""

import numpy as np
import pytest

import linattn
from linattn.accuracy import relative_error
from linattn.check.case import Case
from linattn.check.variants import launches
from linattn.operators.backward import delta
from linattn.operators.base import OPS

RULE, CONV = "gated_delta_rule_backward", "conv_silu_backward"


def normal(rng, **shapes):
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def rule_inputs(tokens, sequences=1, by_row=False):
    rng = np.random.default_rng(tokens)
    keys, values, states = (1, tokens, 2, 20), (1, tokens, 4, 9), (sequences, 4, 20, 9)
    inputs = normal(rng, q=keys, k=keys, v=values, d_out=values, initial_state=states, d_final_state=states)
    gates = -0.05 * rng.random((1, tokens, 4, 20) if by_row else (1, tokens, 4), np.float32)
    return inputs | {"g": gates, "beta": rng.random((1, tokens, 4), np.float32)}


def conv_inputs(tokens, sequences=1, width=4):
    shapes = {"conv_weight": (19, 1, width), "conv_bias": (19,), "conv_state": (sequences, 19, width - 1)}
    return normal(np.random.default_rng(tokens), x=(1, tokens, 19), d_out=(1, tokens, 19), **shapes)


def checked(op, inputs, device, tolerance=2e-5):
    params = {"use_qk_l2norm": True} if op == RULE else {}
    results, expected = linattn.run(op, inputs, device, **params), OPS[op].reference(**inputs, **params)
    assert results.keys() == expected.keys()
    for name, exact in expected.items():
        assert relative_error(results[name], exact) <= tolerance, name
    return results


@pytest.mark.parametrize("by_row", [False, True])
def test_sequences_that_are_cut_into_slabs_and_heads(backend, by_row, monkeypatch):
    monkeypatch.setattr(delta, "_CPU_SCRATCH_BYTES", 100_000)
    monkeypatch.setattr(delta, "_GPU_SCRATCH_SHARE", 0)
    inputs = rule_inputs(150, 5, by_row) | {"cu_seqlens": np.array([0, 3, 3, 120, 150, 150])}
    device = backend.variant()
    scans = [x for x in launches(Case(RULE, "", None), inputs, device) if x.kernel is delta.SCAN]
    assert len(scans) > 10
    first, second = (checked(RULE, inputs, device) for _ in range(2))
    assert all(first[name].tobytes() == second[name].tobytes() for name in first)


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("gate", [0, -1e-7, -5, -40, -1e30, -np.inf])
def test_gates_of_any_size(backend, gate, by_row):
    inputs = rule_inputs(40, by_row=by_row)
    inputs["g"][:] = gate
    results = checked(RULE, inputs, backend)
    assert gate > -100 or not results["d_g"].any()


@pytest.mark.parametrize("beta", [0, 0.99, 1, 1.9])
def test_identical_keys(backend, beta):
    inputs = rule_inputs(100)
    inputs["k"][:], inputs["g"][:], inputs["beta"][:] = inputs["k"][:, :1], 0, beta
    checked(RULE, inputs, backend)


def test_rows_whose_squares_overflow_or_vanish(backend):
    inputs = rule_inputs(20)
    checked(RULE, inputs | {"q": inputs["q"] * 1e25, "k": inputs["k"] * 1e-5}, backend)


def test_no_tokens(backend):
    inputs = rule_inputs(0)
    assert np.array_equal(checked(RULE, inputs, backend)["d_initial_state"], inputs["d_final_state"])
    assert not checked(CONV, conv_inputs(0), backend)["d_conv_weight"].any()


def test_a_nan_stays_in_its_sequence(backend):
    inputs = rule_inputs(30, 2) | {"cu_seqlens": np.array([0, 9, 30])}
    clean = checked(RULE, inputs, backend)
    inputs["d_out"][0, 9, 0, 0] = np.nan
    spoilt = linattn.run(RULE, inputs, backend, use_qk_l2norm=True)
    assert (
        np.array_equal(spoilt["d_k"][:, :9], clean["d_k"][:, :9]) and np.isnan(spoilt["d_k"][0, 9, 0]).all()
    )


@pytest.mark.parametrize("width", [1, 4, 16])
def test_a_convolution_that_is_cut_into_slabs(backend, width):
    inputs = conv_inputs(200, 4, width) | {"cu_seqlens": np.array([0, 2, 2, 165, 200])}
    device = backend.variant(max_work=64 * 19 * (6.0 * width + 30))
    assert len(launches(Case(CONV, "", None), inputs, device)) > 4
    checked(CONV, inputs, device)
    del inputs["d_out"]
    expected = OPS["conv_silu"].reference(**inputs)["out"]
    assert relative_error(linattn.run("conv_silu", inputs, backend)["out"], expected) < 2e-5


def test_a_convolution_far_out_on_the_silu(backend):
    inputs = conv_inputs(40)
    checked(CONV, inputs | {"conv_bias": np.resize(np.float32([1e30, -1e30, 90, -90, 0]), 19)}, backend)


def test_scratch_does_not_grow_with_the_sequence(monkeypatch):
    monkeypatch.setattr(delta, "_GPU_SCRATCH_SHARE", 0)

    def scratch(tokens):
        device = linattn.device("opencl")
        device.trim()
        shapes = dict.fromkeys(("q", "k", "v", "d_out"), (1, tokens, 1, 32))
        linattn.run(RULE, normal(np.random.default_rng(0), beta=(1, tokens, 1), **shapes), device)
        return device.runtime.scratch_bytes

    assert 0 < scratch(40_000) < 1.2 * scratch(10_000)


@pytest.mark.quick
def test_a_gradient_of_another_shape_is_refused():
    inputs = rule_inputs(3)
    with pytest.raises(linattn.InputError, match=r"d_out has shape \[1, 2, 4, 9\]; expected \[B=1, T=3"):
        linattn.run(RULE, inputs | {"d_out": inputs["d_out"][:, :2]}, "numpy")
