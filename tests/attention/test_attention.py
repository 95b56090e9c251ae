"""The op `attention` and its stages against the float64 reference."""

import itertools

import numpy as np
import pytest
from attention_support import DV, HEADS, KV_HEADS, D, assert_close, attend, check, draw, exact, tokens

import linattn
from linattn import dtypes
from linattn.accuracy import relative_error
from linattn.operators.attention import reference

MODES = pytest.mark.parametrize("mode", ["auto", "staged"])


def test_the_reference_is_the_definition():
    inputs = draw(0, 5, 9)
    rng = np.random.default_rng(0)
    mask, sinks = rng.standard_normal((HEADS, 5, 9)), rng.standard_normal(HEADS)
    out = exact(inputs | {"mask": mask, "sinks": sinks}, scale=0.4, softcap=3.0, causal=True, window=4)
    q, k, v = (inputs[name][0].astype(np.float64) for name in "qkv")
    for i, h in itertools.product(range(5), range(HEADS)):
        seen, own = range(i + 1, i + 5), h // (HEADS // KV_HEADS)
        weights = [np.exp(3 * np.tanh(0.4 * q[i, h] @ k[j, own] / 3) + mask[h, i, j]) for j in seen]
        mixed = sum(weight * v[j, own] for weight, j in zip(weights, seen, strict=True))
        np.testing.assert_allclose(out[0, i, h], mixed / (sum(weights) + np.exp(sinks[h])), rtol=1e-10)


@MODES
@pytest.mark.parametrize(
    "params",
    [{}, {"causal": True}, {"window": 70}, {"causal": True, "window": 1}, {"softcap": 2.0, "scale": 0.7}],
    ids=str,
)
def test_lengths_around_a_page(device, params, mode):
    for queries, keys in [(1, 1), (1, 300), (3, 64), (65, 65), (40, 129), (70, 20)]:
        check(device, draw(keys, queries, keys, batch=2), mode=mode, **params)


@pytest.mark.parametrize("dtype", [dtypes.FLOAT16, dtypes.BFLOAT16], ids=str)
def test_16_bit_types(device, dtype):
    check(device, draw(1, 70, dtype=dtype), causal=True)
    check(device, draw(2, 1, 300, dtype=dtype))


@pytest.mark.parametrize(
    ("d", "dv", "dtype"), [(1, 3, np.float16), (37, 20, np.float32), (576, 512, np.float32)], ids=str
)
def test_odd_and_extreme_widths(device, d, dv, dtype):
    check(device, draw(3, 19, 70, heads=3, kv_heads=1, d=d, dv=dv, dtype=dtype), causal=True)
    check(device, draw(4, 1, 70, heads=3, kv_heads=1, d=d, dv=dv, dtype=dtype))


def test_inputs_of_mixed_types(backend):
    inputs = draw(5, 20)
    check(backend, inputs | {"k": inputs["k"].astype(np.float16), "v": inputs["v"].astype(dtypes.BFLOAT16)})


def test_no_queries_and_no_keys(device):
    assert attend(device, draw(6, 0, 5)).shape == (1, 0, HEADS, DV)
    assert attend(device, draw(6, 3, batch=0)).shape == (0, 3, HEADS, DV)
    assert not check(device, draw(6, 4, 0), causal=True).any()


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_masks_and_splits(device, seed):
    rng = np.random.default_rng(seed)
    batch, total = int(rng.integers(1, 4)), int(rng.integers(2, 150))
    kv_heads = int(rng.integers(1, 3))
    heads = kv_heads * int(rng.choice([1, 3, 4]))
    inputs = draw(seed, total, batch=batch, heads=heads, kv_heads=kv_heads)
    leading = [size if rng.random() < 0.5 else 1 for size in (batch, heads, total)]
    mask = rng.standard_normal((*leading, total), np.float32)
    mask[rng.random(mask.shape) < 0.3] = -np.inf
    sinks = rng.standard_normal(heads, np.float32)
    params = {
        "causal": True,
        "window": int(rng.integers(1, total)) if seed % 2 else None,
        "softcap": 5.0 if seed % 3 == 0 else None,
        "mode": "staged" if seed % 4 == 0 else "auto",
    }
    whole = check(device, inputs | {"mask": mask, "sinks": sinks}, **params)

    cache, parts = linattn.KVCache(), []
    for start, end in itertools.pairwise([0, *sorted(rng.integers(0, total, 3)), total - 1, total]):
        rows = mask[:, :, start:end] if leading[2] > 1 else mask
        extra = {"mask": rows[..., :end], "sinks": sinks}
        parts.append(attend(device, tokens(inputs, start, end) | extra, cache, **params))
    assert_close(np.concatenate(parts, axis=1), whole)


@MODES
@pytest.mark.parametrize("dtype", [np.bool_, np.int64, np.float16])
def test_mask_types_over_several_pages(backend, dtype, mode):
    keep = np.random.default_rng(7).random((2, 1, 9, 201)) < 0.6
    mask = np.where(keep, 0.5, -np.inf).astype(dtype) if dtype is np.float16 else (keep * -256).astype(dtype)
    inputs = draw(7, 9, 201, batch=2)
    assert_close(attend(backend, inputs | {"mask": mask}, mode=mode), exact(inputs | {"mask": keep}))


@pytest.mark.parametrize("shape", [(70,), (5, 70), (HEADS, 1, 70), (2, 1, 1, 70)], ids=str)
def test_masks_broadcast(device, shape):
    check(device, draw(8, 5, 70, batch=2) | {"mask": np.random.default_rng(8).random(shape) < 0.5})


@pytest.mark.parametrize("added", [1, 30])
def test_a_mask_of_the_new_keys_leaves_the_earlier_visible(device, added):
    inputs, cache = draw(9, 70 + added, batch=2), linattn.KVCache()
    attend(device, tokens(inputs, 0, 70), cache)
    mask = np.random.default_rng(9).random((2, 1, added, 70 + added)) < 0.5
    mask[..., :70], mask[0, ..., -1] = True, False
    out = attend(device, tokens(inputs, 70, None) | {"mask": mask[..., 70:]}, cache)
    assert_close(out, exact(inputs | {"q": inputs["q"][:, 70:], "mask": mask}))


@MODES
@pytest.mark.parametrize("with_sinks", [False, True])
def test_masked_rows_give_zeros_and_masked_pages_nothing(device, with_sinks, mode):
    mask = np.zeros((20, 200), np.float32)
    mask[:5], mask[:, :64], mask[:, 128:192] = -np.inf, -np.inf, -np.inf
    sinks = {"sinks": np.linspace(-1, 1, HEADS, dtype=np.float32)} if with_sinks else {}
    out = check(device, draw(10, 20, 200) | {"mask": mask} | sinks, mode=mode)
    assert not out[:, :5].any() and out[:, 5:].all()


@MODES
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("kind", ["bool", "float", "window"])
def test_hidden_keys_may_hold_nan(device, kind, queries, mode):
    clean = draw(11, queries, 150)
    keep = np.arange(150) >= 70
    if kind != "window":
        keep[[100, 149]] = False
        clean["mask"] = keep if kind == "bool" else np.where(keep, 0, -np.inf).astype(np.float32)
    params = {"window": 81 - queries if kind == "window" else None, "mode": mode}
    dirty = clean | {name: np.where(keep[:, None, None], clean[name], np.nan) for name in "kv"}
    assert_close(attend(device, dirty, **params), exact(clean, **params))


@MODES
@pytest.mark.parametrize("name", ["k", "v"])
@pytest.mark.parametrize("queries", [3, 20])
@pytest.mark.parametrize("window", [None, 30])
def test_nan_reaches_only_the_queries_that_see_it(device, name, queries, window, mode):
    clean, params = draw(11, queries, 150), {"causal": True, "window": window, "mode": mode}
    key, sees = (
        (151 - queries - window, np.arange(queries) < 1)
        if window
        else (149, np.arange(queries) == queries - 1)
    )
    dirty = clean[name].copy()
    dirty[0, key, :, 3] = np.nan
    out = attend(device, clean | {name: dirty}, **params)
    assert np.isnan(out[0, sees, :, 3]).all()
    assert_close(out[:, ~sees], exact(clean, **params)[:, ~sees])


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("queries", [1, 20])
def test_a_visible_nan_reaches_the_output(device, name, queries):
    inputs = draw(12, queries, 70)
    inputs[name][0, 0, 0] = np.nan
    out = attend(device, inputs)
    assert np.isnan(out[0, 0, 0]).all() and np.isfinite(out[0, :, -1]).all()


def test_the_lowest_finite_mask_is_added_like_any_other(device):
    mask = np.zeros((20, 100), np.float32)
    mask[:3], mask[:, :70] = np.finfo(np.float32).min, np.finfo(np.float32).min
    check(device, draw(13, 20, 100) | {"mask": mask})


@MODES
@pytest.mark.parametrize("queries", [1, 20])
def test_float16_sums_do_not_overflow(device, queries, mode):
    inputs = draw(14, queries, 1024, dtype=np.float16)
    inputs["q"][:], inputs["v"][:] = 0, 100
    assert (attend(device, inputs, mode=mode) == 100).all()


@MODES
@pytest.mark.parametrize("queries", [1, 20])
def test_large_scores_and_sinks(device, queries, mode):
    plain = draw(15, queries, 100, dtype=np.float16)
    sinks = np.array([-200, 200, 0] * 2, np.float32)
    check(device, plain | {name: plain[name] * 8 + 300 for name in "qk"} | {"sinks": sinks}, mode=mode)
    check(device, plain | {"sinks": sinks}, mode=mode)


@pytest.mark.parametrize("softcap", [1e-3, 50.0, 1e6])
def test_softcap_keeps_its_accuracy_at_any_size(device, softcap):
    check(device, draw(16, 20, 40), softcap=softcap, scale=1.0)


@MODES
def test_packed_sequences_equal_separate_calls(device, mode):
    offsets = np.array([0, 1, 3, 3, 68], np.int32)
    inputs = draw(17, 68)
    out = check(device, inputs | {"cu_seqlens": offsets}, causal=True, mode=mode)
    for start, end in itertools.pairwise(offsets):
        assert_close(out[:, start:end], exact(tokens(inputs, start, end), causal=True))
    mask = np.random.default_rng(17).random((68, 68)) < 0.7
    check(device, inputs | {"cu_seqlens": offsets, "mask": mask}, mode=mode)


def test_one_packed_call_mixes_a_prefill_with_decodes(device):
    cache, histories = linattn.KVCache(), [draw(row, 0) for row in range(4)]
    for seed, counts in enumerate([(63, 0, 5, 70), (1, 80, 1, 0), *[(1, 2, 0, 3)] * 3]):
        offsets = np.cumsum([0, *counts])
        inputs = draw(seed, offsets[-1])
        out = attend(device, inputs | {"cu_seqlens": offsets}, cache, causal=True)
        for history, (start, end) in zip(histories, itertools.pairwise(offsets), strict=True):
            own = tokens(inputs, start, end)
            history |= {name: np.hstack([history[name], own[name]]) for name in "kv"}
            assert_close(out[:, start:end], exact(history | {"q": own["q"]}, causal=True))
    assert cache.lengths == (67, 86, 6, 79)


def test_the_same_call_gives_the_same_bits_and_keeps_its_inputs(device):
    inputs = draw(18, 3, 700)
    kept = {name: x.copy() for name, x in inputs.items()}
    resident = {name: linattn.asarray(x, device) for name, x in inputs.items()}
    assert np.array_equal(attend(device, inputs), attend(device, resident).numpy())
    assert all(
        np.array_equal(inputs[name], x) and np.array_equal(resident[name], x) for name, x in kept.items()
    )


def test_blocks_folded_one_by_one_give_attention(backend):
    inputs, running = draw(19, 7, 150, batch=2), {}
    mask = np.random.default_rng(19).random((7, 150)) < 0.7
    mask[0, :100] = False
    for start, end in [(0, 100), (100, 100), (100, 150)]:
        given = tokens(inputs, start, end) | {"q": inputs["q"], "mask": mask[:, start:end]} | running
        running = linattn.run("kblock_softmax", given, backend, softcap=4.0)
        for name, expected in reference.kblock_softmax(**given, softcap=4.0).items():
            assert_close(running[name][:, 1:], expected[:, 1:])
    out = running["running_out"] / running["running_sum"][..., None]
    assert_close(out, exact(inputs | {"mask": mask}, softcap=4.0))


@pytest.mark.parametrize(("d", "dv", "dtype"), [(D, DV, np.float32), (1, 3, np.float16)], ids=str)
def test_kv_cache_update_without_a_state_joins_arrays(backend, d, dv, dtype):
    inputs = draw(20, 0, 140, batch=2, d=d, dv=dv, dtype=dtype)
    given = {name: inputs[name][:, 70:] for name in "kv"} | {
        f"past_{name}": inputs[name][:, :70] for name in "kv"
    }
    joined = linattn.run("kv_cache_update", given, backend)
    assert all(relative_error(joined[name], inputs[name]) == 0 for name in "kv")
