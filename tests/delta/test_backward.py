"""`gated_delta_rule_backward` and `conv_silu_backward` against their float64 references."""

import machine
import numpy as np
import pytest

import linattn
from linattn.accuracy import relative_error
from linattn.check.case import Case
from linattn.check.variants import launches
from linattn.dtypes import BFLOAT16, TOLERANCES
from linattn.operators.backward import delta, delta_matrix, delta_portable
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
    scans = [x for x in launches(Case(RULE, "", None), inputs, device) if x.kernel is delta_portable.SCAN]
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


@pytest.fixture(scope="module")
def matrix_units():
    """Compiling takes the time, so its tests all have one shape. Their long sequence is cut twice."""
    return machine.lavapipe(matrix=True).variant(max_work=128 * 20.0 * 4 * 32 * 32)


def half_inputs(**sizes):
    rng = np.random.default_rng(0)
    keys, values, states = (1, 300, 2, 32), (1, 300, 4, 32), (4, 4, 32, 32)
    inputs = normal(rng, q=keys, k=keys, v=values, d_out=values, initial_state=states, d_final_state=states)
    inputs |= {name: inputs[name] * size for name, size in sizes.items()}
    inputs |= {name: inputs[name].astype(BFLOAT16) for name in ("q", "k", "v", "d_out")}
    inputs |= {"g": -0.05 * rng.random(values[:3], np.float32), "beta": rng.random(values[:3], np.float32)}
    return inputs | {"cu_seqlens": np.array([0, 3, 3, 280, 300])}


def checked_on_matrix_units(inputs, device):
    return checked(RULE, inputs, device, TOLERANCES[BFLOAT16])


def test_matrix_units_take_packed_sequences_that_are_cut(matrix_units):
    inputs = half_inputs()
    kernels = [x.kernel for x in launches(Case(RULE, "", None), inputs, matrix_units)]
    assert kernels.count(delta_matrix.SCAN) == 6 and delta_portable.SCAN not in kernels
    first, second = (checked_on_matrix_units(inputs, matrix_units) for _ in range(2))
    assert all(first[name].tobytes() == second[name].tobytes() for name in first)
    assert np.array_equal(first["d_initial_state"][1], inputs["d_final_state"][1])


@pytest.mark.parametrize("gate", [0, -1e-7, -5, -40, -1e30, -np.inf])
def test_matrix_units_take_gates_of_any_size(matrix_units, gate):
    inputs = half_inputs()
    inputs["g"][:] = gate
    checked_on_matrix_units(inputs, matrix_units)


def test_matrix_units_give_a_closed_gate_among_open_ones_no_gradient(matrix_units):
    inputs = half_inputs()
    inputs["g"][:, 5::23] = -np.inf
    assert not checked_on_matrix_units(inputs, matrix_units)["d_g"][:, 5::23].any()


@pytest.mark.parametrize("beta", [0, 0.99, 1, 1.9])
def test_matrix_units_take_identical_keys(matrix_units, beta):
    inputs = half_inputs()
    inputs["k"][:], inputs["g"][:], inputs["beta"][:] = inputs["k"][:, :1], 0, beta
    checked_on_matrix_units(inputs, matrix_units)


@pytest.mark.parametrize(
    "sizes",
    [
        {"d_out": 1e-8, "d_final_state": 1e-8},
        {"d_out": 1e4, "d_final_state": 0},
        {"v": 1e-20, "initial_state": 0, "d_out": 1e20},
        {"initial_state": 1e12, "d_final_state": 1e12},
        {"q": 1e25, "k": 1e-10},
        {"q": np.resize([1, 0, 1e6], (300, 1, 1)), "k": np.resize([1e-6, 1, 0, 1e6], (300, 1, 1))},
        {"v": np.logspace(-8, 8, 32), "d_out": np.logspace(8, 0, 300)[:, None, None]},
    ],
    ids=["faint-loss", "scaled-loss", "values", "states", "rows", "uneven-rows", "uneven-values"],
)
def test_matrix_units_take_inputs_of_any_size(matrix_units, sizes):
    sizes = {name: np.float32(size) for name, size in sizes.items()}
    checked_on_matrix_units(half_inputs(**sizes), matrix_units)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["q", "k", "v", "g", "beta", "d_out", "initial_state", "d_final_state"])
def test_matrix_units_give_nothing_finite_and_wrong_after_a_bad_input(matrix_units, name, bad):
    inputs = half_inputs()
    inputs[name][(2, 0, 0, 0) if "state" in name else (0, 100, 0, 0)[: inputs[name].ndim]] = bad
    results = linattn.run(RULE, inputs, matrix_units, use_qk_l2norm=True)
    with np.errstate(all="ignore"):
        expected = OPS[RULE].reference(**inputs, use_qk_l2norm=True)
    for output, exact in expected.items():
        result = results[output].astype(np.float64)
        is_finite = np.isfinite(result)
        assert relative_error(result[is_finite], exact[is_finite]) <= TOLERANCES[BFLOAT16], output
        assert (is_finite[3] if "state" in output else is_finite[0, 280:]).all(), output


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
