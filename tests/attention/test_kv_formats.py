"""Quantised caches, and what a cache gives to a state file."""

import numpy as np
import pytest
from attention_support import append, assert_close, attend, check_cached, draw, exact, tokens

import linattn
from linattn import dtypes
from linattn.accuracy import relative_error
from linattn.api import cache_file

PAIRS = [("int8", "fp8"), ("fp8", "int8"), ("float16", None)]


def exported(cache):
    about, sources = cache_file.describe(cache)
    return about, {name: np.concatenate(list(source.pieces())) for name, source in sources.items()}


def bound(x, given):
    """How far rounding to the nearest code may move each element."""
    if given == "int8":
        return np.ptp(x, axis=-1, keepdims=True) / 510 * 1.001 + np.abs(x) * 1e-6
    if given == "fp8":
        return np.maximum(np.abs(x) / 16, np.abs(x).max(axis=-1, keepdims=True) / 448 / 1024) * 1.001
    return np.abs(x) / 2048 + 2**-25 if given else 0


@pytest.mark.parametrize(("k_format", "v_format"), PAIRS)
def test_rows_round_to_the_nearest_code_and_kernels_decode_them(device, k_format, v_format):
    inputs, cache = draw(0, 91, batch=2), linattn.KVCache(k_format, v_format)
    inputs["k"] += 2
    inputs["v"] *= np.logspace(-6, 0, inputs["v"].shape[-1], dtype=np.float32)
    inputs["q"][0, 3], inputs["k"][0, 1], inputs["v"][0, 2], inputs["k"][1, 1], inputs["v"][1, 2] = (
        0,
        0,
        0,
        3,
        -5,
    )
    check_cached(device, tokens(inputs, 0, 90), cache, causal=True)
    check_cached(device, tokens(inputs, 90, 91), cache)
    for name, given in zip("kv", (k_format, v_format), strict=True):
        x, most = inputs[name], bound(inputs[name], given)
        if (name, given) == ("k", "fp8"):  # a key may be rounded as its difference from its block's first
            most = np.maximum(most, bound(x - x[:, np.arange(91) // 64 * 64], given) + 1e-4)
        assert (np.abs(cache.arrays()[name] - x) <= most).all()


@pytest.mark.parametrize(("given", "most"), [("int8", 0.007), ("fp8", 0.029)])
@pytest.mark.parametrize("params", [{}, {"softcap": 500.0}])
def test_a_bias_of_the_keys_costs_no_precision(given, most, params):
    inputs = draw(8, 16, 1024, batch=2, d=128)
    inputs["k"][0, ..., [5, 60, 61, 127]] += np.float32([150, -400, 250, 300])[:, None, None]
    inputs["k"][1, :, 1, [0, 1, 2, 90]] += np.float32([-400, 400, 200, -150])[:, None]
    assert (
        relative_error(attend("numpy", inputs, linattn.KVCache(given), **params), exact(inputs, **params))
        < most
    )


def test_a_bias_in_every_channel_that_drifts_costs_little():
    inputs = draw(9, 16, 1024, d=128)
    bias = 20 * np.random.default_rng(0).standard_normal(128)
    inputs["k"] += np.outer(np.linspace(1, 1.2, 1024), bias)[:, None].astype(np.float32)
    assert relative_error(attend("numpy", inputs, linattn.KVCache("int8")), exact(inputs)) < 0.012


@pytest.mark.parametrize(("k_format", "v_format"), PAIRS[:2])
def test_biased_keys_are_stored_alike_however_they_come(device, k_format, v_format):
    plain, (whole, pieces) = draw(10, 140, batch=2), (linattn.KVCache(k_format, v_format) for _ in range(2))
    inputs = plain | {"q": plain["q"] / 64, "k": plain["k"] + np.float32([0, 150, 0, 0, 0, -400, 0, 0] * 2)}
    check_cached(device, inputs, whole, causal=True)
    assert np.abs(whole.arrays()["k"] - inputs["k"]).max() < {"int8": 0.02, "fp8": 0.3}[k_format]

    check_cached(device, tokens(inputs, 0, 63), pieces, causal=True)
    append(device, pieces, tokens(plain, 63, 70))
    pieces.rewind(7)
    for start, end in ((63, 64), (64, 65), (65, 66), (66, 140)):
        pieces = pieces.fork()
        check_cached(device, tokens(inputs, start, end), pieces, causal=True)
    np.testing.assert_equal(pieces.arrays(), whole.arrays())


@pytest.mark.parametrize("first", [np.nan, np.inf, 1e30])
def test_the_first_key_of_a_block_harms_no_other(backend, first):
    inputs, cache = draw(11, 0, 70), linattn.KVCache(*PAIRS[0])
    inputs["k"][0, 0, :, 3] = first
    append(backend, cache, tokens(inputs, 0, 30))
    append(backend, cache, tokens(inputs, 30, 70))
    assert (np.abs(cache.arrays()["k"] - inputs["k"])[:, 1:] <= bound(inputs["k"][:, 1:], "int8")).all()


def test_padding_of_odd_widths_stays_out_of_the_scales(backend):
    inputs, cache = draw(1, 20, d=37, dv=3), linattn.KVCache("int8", "int8")
    inputs["k"] += 50
    check_cached(backend, inputs, cache, scale=0.01)
    assert (np.abs(cache.arrays()["k"] - inputs["k"]) <= bound(inputs["k"], "int8")).all()


@pytest.mark.parametrize("queries", [1, 20])
def test_integer_scores_are_those_of_the_rounded_queries(device, queries):
    inputs, cache = draw(2, queries, 100), linattn.KVCache("int8", "fp8")
    inputs["k"] += 1
    inputs["q"][0, 0, 0], inputs["q"][0, 0, 1] = 0, 0.7
    out = attend(device, inputs, cache, q_format="int8")
    step = np.abs(inputs["q"]).max(axis=-1, keepdims=True) / 127
    rounded = np.rint(inputs["q"] / np.where(step, step, 1)) * step
    assert_close(out, exact(cache.arrays() | {"q": rounded}))
    assert 1e-4 < relative_error(out, exact(cache.arrays() | {"q": inputs["q"]})) < 2e-2


@pytest.mark.parametrize("name", ["k", "v"])
@pytest.mark.parametrize("queries", [1, 20])
def test_nan_survives_quantisation_unless_it_is_hidden(device, name, queries):
    inputs = draw(3, queries, 70)
    inputs[name][0, 5, 0, 2] = np.nan
    assert np.isnan(attend(device, inputs, linattn.KVCache(*PAIRS[0]))[0, :, 0]).all()
    cache, mask = linattn.KVCache(*PAIRS[0]), {"mask": np.arange(70) != 5}
    assert_close(attend(device, inputs | mask, cache), exact(inputs | cache.arrays() | mask))


@pytest.mark.parametrize(("given", "nbytes"), [(None, 1024), ("float16", 512), ("int8", 280), ("fp8", 280)])
def test_bytes_for_each_token_and_head(given, nbytes):
    device, cache = linattn.device("numpy"), linattn.KVCache(given, given)
    append(device, cache, draw(4, 0, 256, d=128, dv=128))
    used = device.memory_bytes()
    cache.reset()
    assert 0 <= used - device.memory_bytes() - 256 * 2 * nbytes < 1024


@pytest.mark.parametrize("memory_limit", [None, 30_000])
@pytest.mark.parametrize(("k_format", "v_format"), PAIRS[::2])
def test_a_saved_cache_keeps_its_codes_and_continues_elsewhere(
    backend, tmp_path, k_format, v_format, memory_limit
):
    cache = linattn.KVCache(k_format, v_format, memory_limit, tmp_path / "spill")
    inputs = draw(5, 0, 200, batch=3)
    inputs["k"][..., 7] += 10
    append("numpy", cache, inputs)
    cache.rewind([0, 200, 71])
    cache.save(tmp_path / "cache")
    loaded = linattn.load(tmp_path / "cache", backend)
    (about, tensors), (again, copies) = exported(cache), exported(loaded)
    assert about == again and tensors["k"].dtype == k_format and tensors["k"].shape[0] == 329
    assert {name: x.tobytes() for name, x in tensors.items()} == {
        name: x.tobytes() for name, x in copies.items()
    }
    check_cached(backend, draw(6, 1, batch=3), loaded)


@pytest.mark.parametrize(
    ("about", "tensors"),
    [
        ({"lengths": [10**15]}, {}),
        ({"lengths": [7, -2]}, {}),
        ({"lengths": None}, {}),
        ({"k_format": None}, {}),
        ({}, {"k_scales": np.zeros((5, 2, 1), np.float32)}),
        ({}, {"v": np.zeros((5, 3, 32), np.float32)}),
        ({}, {"v": np.zeros((5, 2, 0), np.float32)}),
        ({}, {"blocks": np.zeros(2, np.int32)}),
        ({}, {"blocks": np.ones(1, np.int32)}),
        ({"lengths": [5, 5]}, {"blocks": np.int32([0, -1])}),
        ({"window": 3, "history": 1, "peak_lengths": [7]}, {}),
        ({}, {"k_centres": np.zeros((5, 2, 16), np.int8)}),
        ({}, {"extra": np.zeros(1, dtypes.INT8)}),
    ],
)
def test_a_description_that_disagrees_with_its_tensors_is_refused(about, tensors):
    cache = linattn.KVCache("int8")
    append("numpy", cache, draw(7, 5))
    good_about, good_tensors = exported(cache)
    with pytest.raises(linattn.StateError):
        cache_file.rebuild(linattn.device("numpy"), good_about | about, good_tensors | tensors)
