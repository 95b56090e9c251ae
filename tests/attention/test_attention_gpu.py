"""The GPU-tuned attention kernels, forced on software devices and as chosen on any GPU that is present."""

import machine
import numpy as np
import pytest

import linattn
from linattn.accuracy import relative_error
from linattn.dtypes import BFLOAT16, FLOAT16, FLOAT32, TOLERANCES
from linattn.operators import matrix
from linattn.operators.attention.reference import attention as reference

GPUS = [info.spec for info in linattn.devices() if info.kind == "gpu"]
FORCED = {"attention_tuned_from": 1, "attention_matrix_prefill": 1, "attention_matrix_decode": 1}
FORCED |= {"attention_matrix_decode_width": 256}
SMALLEST = {"max_group_size": 128, "max_shared_bytes": 16384}
DEVICES = {
    "matrix": lambda: machine.lavapipe(matrix=True),
    "subgroups": lambda: machine.lavapipe(matrix=False),
    "plain": lambda: machine.open_device("vulkan:swiftshader").variant(features=frozenset(), **SMALLEST),
    "opencl": lambda: machine.open_device("opencl").variant(features=frozenset()),
}


class Target:
    """A device and an input type. `run` fails unless the tuned kernel for them does the work."""

    def __init__(self, name, dtype):
        device = DEVICES[name]() if name in DEVICES else linattn.device(name)
        self.device = device.variant(FORCED)
        self.dtype = dtype
        self.width = 16 if name in DEVICES else 128  # software devices compile wide heads slowly
        self.launches = []

    def vary(self, knobs=None, **caps):
        self.device = self.device.variant(knobs, **caps)
        return self

    def spread(self, groups):
        return self.vary({f"attention_{name}": groups for name in ("groups", "split_groups", "cores")})

    def draw(self, queries, keys, d=None, dv=None, batch=1, heads=4, kv_heads=2):
        d = d or self.width
        rng = np.random.default_rng([queries, keys, d])
        shapes = {"q": (queries, heads, d), "k": (keys, kv_heads, d), "v": (keys, kv_heads, dv or d)}
        return {
            name: rng.standard_normal((batch, *shape)).astype(self.dtype) for name, shape in shapes.items()
        }

    def tuned_launches(self, queries):
        """How many of the last call's launches were of the kernels for this device, type and call."""
        features = self.device.caps.features
        kernels = ("attention_tiled", "attention_thirds") if queries > 1 else ("attention_split",)
        if {FLOAT16: "matrix", BFLOAT16: "bfloat"}.get(self.dtype) in features:
            kernels = ("attention_matrix", "attention_warpgroup" if queries > 1 else "attention_direct")
        return sum(name.startswith(kernels) for name in self.launches)

    def run(self, inputs, state=None, **params):
        with self.device.runtime.profile() as profile:
            out = linattn.run("attention", inputs, self.device, state=state, **params)["out"]
        self.launches = [name for name, _ in profile.times]
        assert self.tuned_launches(inputs["q"].shape[1])
        assert not self.device.runtime.rejected  # a broken kernel must not pass by giving way to another
        return out

    def check(self, inputs, state=None, **params):
        out = self.run(inputs, state, **params)
        expected = reference(**inputs | (state.arrays() if state else {}), **params)["out"]
        assert relative_error(out, expected) < TOLERANCES[self.dtype]
        return out


def targets(*software):
    listed = [*software, *((gpu, dtype) for gpu in GPUS for dtype in TOLERANCES)]
    return pytest.mark.parametrize(
        "target", listed, ids=[f"{name}-{dtype}" for name, dtype in listed], indirect=True
    )


@pytest.fixture
def target(request):
    return Target(*request.param)


MATRIX, SUBGROUPS, PLAIN = ("matrix", FLOAT16), ("subgroups", FLOAT32), ("plain", BFLOAT16)
each_kernel = targets(MATRIX, SUBGROUPS)
each_device = targets(MATRIX, SUBGROUPS, PLAIN, ("opencl", FLOAT32))
# Few distinct counts, since a tile's rows are a compile-time constant.
decode_and_prefill = pytest.mark.parametrize("queries", [1, 70])


@each_device
@decode_and_prefill
@pytest.mark.parametrize("groups", [0, 64])
@pytest.mark.parametrize("params", [{}, {"causal": True}, {"window": 45}, {"scale": -0.3}, {"scale": 0.0}])
def test_whole_and_split_keys(target, queries, groups, params):
    target.spread(groups).check(target.draw(queries, 333, batch=2), **params)


@each_kernel
@pytest.mark.parametrize("queries", [1, 3])
def test_odd_head_sizes(target, queries):
    target.check(target.draw(queries, 150, 21, 10, heads=6), causal=True)


@targets(SUBGROUPS)
@pytest.mark.parametrize(("queries", "d", "dv"), [(1, 80, 128), (40, 64, 40), (40, 256, 256)])
def test_wide_heads(target, queries, d, dv):
    target.check(target.draw(queries, 150, d, dv), causal=True)


@targets(SUBGROUPS)
@pytest.mark.parametrize("queries", [1, 9])
def test_widest_heads(target, queries):
    target.vary(features=target.device.caps.features - {"matrix", "bfloat"}, **SMALLEST)
    target.check(target.draw(queries, 70, 576, 64), causal=True)


@each_kernel
@pytest.mark.parametrize("max_work", [2e10, 1e5])
def test_a_decode_without_a_cache_reads_keys_in_place(target, max_work):
    inputs = target.draw(1, 333, batch=3)
    inputs["k"][0] = inputs["v"][2, :100] = (
        np.nan
    )  # beside what the second sequence sees, and behind a window
    out = target.vary(max_work=max_work).run(inputs, window=200)
    expected = reference(**{name: x[1:] for name, x in inputs.items()}, window=200)["out"]
    assert relative_error(out[1:], expected) < TOLERANCES[target.dtype]
    assert "kv_cache_update" not in target.launches
    assert (target.tuned_launches(1) > 1) == (max_work == 1e5)


@pytest.mark.parametrize("name", ["matrix", *GPUS])
@pytest.mark.parametrize("max_work", [2e10, 1e6])
def test_a_prompt_without_a_cache_reads_keys_in_place(name, max_work):
    target = Target(name, FLOAT16).vary({"attention_matrix_in_place": 1}, max_work=max_work)
    inputs = target.draw(150, 150, batch=3)
    # The second sequence's last block runs on into the third's keys, and the third's past the arrays' end.
    inputs["k"][0] = inputs["k"][2, :50] = inputs["v"][2, :50] = np.nan
    out = target.run(inputs, window=90)
    expected = reference(**{name: x[1:] for name, x in inputs.items()}, window=90)["out"]
    assert relative_error(out[1], expected[0]) < TOLERANCES[FLOAT16]
    assert relative_error(out[2, 140:], expected[1, 140:]) < TOLERANCES[FLOAT16]
    assert "kv_cache_update" not in target.launches


@targets()
@pytest.mark.parametrize("formats", [(None, None), ("int8", "int8"), ("fp8", None)])
@pytest.mark.parametrize(("heads", "width"), [(16, 256), (6, 80)])
def test_decodes_store_what_an_append_would(target, formats, heads, width):
    cache, appended = linattn.KVCache(*formats), linattn.KVCache(*formats)
    for keys in (254, 1, 1, 1, 1):
        inputs = target.draw(1, keys, width, batch=3, heads=heads)
        inputs |= {name: np.roll(inputs[name], sum(cache.lengths), -1) for name in "kv"}
        target.check(inputs, cache)
        linattn.run("kv_cache_update", {name: inputs[name] for name in "kv"}, target.device, state=appended)
    np.testing.assert_equal(cache.arrays(), appended.arrays())


@each_kernel
def test_queries_before_the_first_key_give_zeros(target):
    assert not target.check(target.draw(70, 5), causal=True)[:, :65].any()


@each_kernel
def test_packed_sequences(target):
    target.check(
        target.draw(170, 170) | {"cu_seqlens": np.array([0, 1, 3, 3, 68, 170], np.int32)}, causal=True
    )


@each_kernel
@pytest.mark.parametrize(("queries", "additive"), [(1, True), (70, False), (70, True)])
def test_masks_hide_nan(target, queries, additive):
    inputs = target.draw(queries, 200)
    keep = np.random.default_rng(0).random((1, 4, queries, 200)) < 0.7
    keep[..., :70] = keep[..., 131] = keep[:, 1, 0] = False
    inputs["k"][:, :70] = inputs["v"][:, :70] = np.nan
    inputs["v"][:, 131] = np.inf
    bias = np.where(keep, np.linspace(-2, 2, 200), -np.inf).astype(np.float32)
    extras = {"mask": bias, "sinks": np.array([-200, 0, 3, 200], np.float32)} if additive else {"mask": keep}
    out = target.check(inputs | extras, softcap=2.0 if additive else None)
    assert not out[0, 0, 1].any()


@each_device
@decode_and_prefill
def test_nan_outside_the_window_and_in_dropped_slots(target, queries):
    cache, past = linattn.KVCache(), target.draw(queries, 300)
    past["k"][:, :37] = past["v"][:, :37] = past["k"][:, 137:] = past["v"][:, 137:] = np.nan
    target.run(past, cache)
    cache.rewind(163)
    target.check(target.draw(queries, queries), cache, window=101)


@each_kernel
@decode_and_prefill
def test_nan_in_sight_is_not_swallowed(target, queries):
    inputs = target.draw(queries, 100)
    inputs["k"][:, 7, 0, 0] = inputs["v"][:, 9, 1, 3] = np.nan
    out = target.run(inputs).astype(np.float32)
    assert np.isnan(out[:, :, :2]).all()
    assert np.isnan(out[:, :, 2:, 3]).all()


@each_device
@pytest.mark.parametrize("groups", [0, 64])
@pytest.mark.parametrize(("params", "key"), [({"causal": True}, 300), ({"window": 45}, 240)])
def test_a_value_that_is_not_finite_reaches_only_queries_that_see_it(target, groups, params, key):
    clean = target.draw(70, 333, batch=2)
    v = clean["v"].copy()
    v[0, key, 1, 5], v[1, key, 1, 5] = np.nan, np.inf
    out = target.spread(groups).run(clean | {"v": v}, **params)
    behind = np.arange(263, 333) - key
    sees = np.outer((behind >= 0) & (behind < params.get("window", 333)), [0, 0, 1, 1]) > 0
    assert 0 < sees.sum() < 140 and not np.isfinite(out[:, sees, 5].astype(np.float32)).any()
    assert (
        relative_error(out[:, ~sees], reference(**clean, **params)["out"][:, ~sees])
        < TOLERANCES[target.dtype]
    )


@each_kernel
@decode_and_prefill
def test_a_value_that_is_nan_reaches_only_heads_that_see_it(target, queries):
    clean = target.draw(queries, 200) | {"mask": np.ones((1, 4, queries, 200), bool)}
    clean["mask"][0, 1, :, 100] = False
    v = clean["v"].copy()
    v[0, 100, 0, 5] = np.nan
    out = target.run(clean | {"v": v})
    assert np.isnan(out[0, :, 0, 5].astype(np.float32)).all()
    assert relative_error(out[:, :, 1:], reference(**clean)["out"][:, :, 1:]) < TOLERANCES[target.dtype]


@targets(SUBGROUPS)
@pytest.mark.parametrize("q_format", [None, "int8"])
@pytest.mark.parametrize("queries", [1, 70])
def test_biased_keys_in_a_quantised_cache(target, queries, q_format):
    inputs, cache = target.draw(queries, 200), linattn.KVCache("int8", "fp8")
    inputs["k"][..., 3::4] += np.linspace(-20, 30, target.width // 4).astype(target.dtype)
    inputs["q"][:] = np.rint(127 * inputs["q"] / np.abs(inputs["q"]).max(-1, keepdims=True)) / 256
    out = target.run(inputs, cache, q_format=q_format)
    held = cache.arrays()
    assert relative_error(out, reference(inputs["q"], **held)["out"]) < TOLERANCES[target.dtype]
    assert np.abs(held["k"] - inputs["k"].astype(np.float32)).max() < 0.03


@each_kernel
@decode_and_prefill
def test_large_scores_and_sums(target, queries):
    inputs = target.draw(queries, 1024)
    flat = inputs | {"q": 0 * inputs["q"], "v": np.full_like(inputs["v"], 100)}
    assert relative_error(target.run(flat), np.full(inputs["q"].shape, 100)) < 1e-6
    # Whole numbers keep these products exact in float32, so that near ties are decided alike.
    large = {name: (300 + 2 * np.rint(inputs[name].astype(np.float32))).astype(target.dtype) for name in "qk"}
    target.check(inputs | large, scale=0.125)


@each_kernel
@decode_and_prefill
def test_scores_that_keep_rising(target, queries):
    inputs = target.draw(queries, 600)
    inputs["q"][..., 0] = 1
    inputs["k"][..., 0] = np.arange(600)[:, None] * [0.25, 1]
    target.check(inputs, causal=True)


@each_kernel
@decode_and_prefill
def test_many_faint_keys_beside_a_heavy_one(target, queries):
    inputs = {name: np.zeros_like(x) for name, x in target.draw(queries, 3000).items()}
    inputs["q"][..., 0], inputs["k"][:, 0, :, 0], inputs["v"][:, 1:] = 1, 16, 1000
    target.spread(0).check(inputs, scale=1.0)


@targets()
@pytest.mark.parametrize(("d", "dv"), [(192, 128), (64, 192), (64, 64)])
def test_heads_of_whole_panels(target, d, dv):
    target.check(target.draw(150, 400, d, dv, heads=6), window=300)


@pytest.mark.parametrize(
    ("name", "dtype"), [PLAIN, *((gpu, dtype) for gpu in GPUS for dtype in (BFLOAT16, FLOAT32))]
)
@decode_and_prefill
def test_beyond_the_range_of_float16(name, dtype, queries):
    target = Target(name, dtype)
    inputs = target.draw(queries, 150)
    factors = {"q": 2.0**-40, "k": 2.0**40, "v": 2.0**70}
    target.check({key: (x * factors[key]).astype(dtype) for key, x in inputs.items()}, causal=True)


@each_kernel
@pytest.mark.parametrize(("queries", "formats"), [(1, ("int8", "fp8")), (70, ("float16", "int8"))])
def test_cache_formats(target, queries, formats):
    cache, past = linattn.KVCache(*formats), target.draw(queries, 200)
    past["k"][:, 5], past["v"][:, 6], past["v"][:, 7], past["v"][:, 190:] = 0, 0, 3, np.nan
    target.run(past, cache)
    cache.rewind(10 + queries)
    target.check(target.draw(queries, 2), cache, causal=True)


@each_kernel
@decode_and_prefill
@pytest.mark.parametrize("groups", [0, 64])
def test_resuming_over_spilled_pages(target, queries, groups, tmp_path):
    cache = linattn.KVCache(memory_limit=1, spill_dir=tmp_path)
    target.spread(groups).check(target.draw(queries, 700), cache, causal=True)
    assert target.tuned_launches(queries) > 1


@targets(MATRIX, ("matrix", FLOAT32))
@decode_and_prefill
def test_int8_queries_agree_with_integer_products(target, queries, tmp_path):
    inputs = target.draw(queries, 150)
    inputs["q"][..., 0], inputs["k"][..., 0] = 100, 0  # coarse codes, far from the unrounded result
    inputs["q"][:, 0, 1] = 0
    # Near a tie, two devices may round to different codes, so q keeps clear of ties.
    q, step = inputs["q"][..., 1:], 100 / 127
    q[:] = np.where(q == 0, 0, (np.rint(q.astype(np.float32) / step) + 0.3) * step)
    cache = linattn.KVCache("int8")
    out = target.run(inputs, cache, q_format="int8")
    cache.save(tmp_path / "cache")
    asked = inputs | {name: inputs[name][:, :0] for name in "kv"}
    same_codes = linattn.load(tmp_path / "cache", "numpy")
    expected = linattn.run("attention", asked, "numpy", state=same_codes, q_format="int8")
    assert relative_error(out, expected["out"]) < TOLERANCES[target.dtype]
    if target.dtype == FLOAT32 and "dot" in target.device.caps.features:
        assert any(name.endswith(("_dots", "_thirds")) for name in target.launches)


@each_kernel
def test_a_cache_of_several_segments(target):
    cache = linattn.KVCache()
    target.vary({"attention_segments": 8})
    for keys in (60, 200, 700, 2500, 1):
        target.check(target.draw(1, keys), cache)


@pytest.mark.parametrize("name", ["matrix", *GPUS])
@pytest.mark.parametrize(
    "knobs",
    [
        {"attention_matrix_row_tiles": 2, "attention_matrix_subgroups": 2, "attention_matrix_buffers": 1},
        {"attention_matrix_key_tiles": 1, "attention_matrix_subgroups": 8, "matrix_in_registers": 0},
    ],
)
def test_matrix_tile_shapes(name, knobs):
    # Whole tiles of rows, since lavapipe takes a subgroup's barrier for the whole group's.
    target = Target(name, FLOAT16).vary(knobs)
    target.check(target.draw(64, 170), causal=True)


def test_tiles_made_of_pieces():
    target = Target("matrix", FLOAT16)
    target.device = machine.in_pieces(target.device)
    target.check(target.draw(70, 170), causal=True)


def test_layouts_are_read_from_a_probe():
    lane, element = np.divmod(np.arange(256), 8)
    nvidia = 16 * (lane // 4 + element // 2 % 2 * 8) + lane % 4 * 2 + element % 2 + element // 4 * 8
    amd = 16 * (2 * element + lane // 16) + lane % 16
    assert matrix.encode(nvidia, nvidia) == 0o117652430
    assert matrix.encode(amd, np.full(256, -1)) == 0o21076543
    assert matrix.encode(np.roll(amd, 1), amd) == 0
    assert matrix.encode(np.full(256, -1), amd) == 0
    assert matrix.encode(amd & 127, amd) == 0
