"""Attention on devices with small limits, and at sizes that reach real ones."""

import numpy as np
import pytest
from attention_support import HEADS, append, assert_close, attend, check, check_cached, draw, exact, tokens
from conftest import open_target

import linattn
from linattn.backends.base import Capabilities
from linattn.memory.page_format import PageFormat, page_count
from linattn.memory.pages import Usage
from linattn.operators.attention.segments import SEGMENT_SLOTS

SMALL_BINDING = {"max_binding_bytes": 60_000}


def launches(device, action):
    with device.runtime.profile() as profile:
        action()
    return [name for name, _ in profile.times]


def test_the_specifications_minimums(device):
    least = Capabilities("spirv")
    names = ("max_groups", "max_group_size", "max_shared_bytes", "max_push_bytes", "max_buffers")
    small = device.variant(**{name: getattr(least, name) for name in names})
    check(small, draw(0, 20, 70, heads=3, kv_heads=1, d=768, dv=768), causal=True)
    check(device.variant(max_groups=7), draw(1, 70), causal=True)


def test_arrays_and_caches_larger_than_a_binding(device):
    small, inputs, cache = device.variant(**SMALL_BINDING), draw(2, 330, batch=2), linattn.KVCache()
    check(small, inputs, causal=True)
    check(small, draw(3, 400) | {"cu_seqlens": np.array([0, 5, 250, 250, 400])}, window=90)
    check_cached(small, inputs, cache, causal=True)
    check_cached(small, draw(4, 1, batch=2), cache)


@pytest.mark.parametrize("shape", [(2, HEADS, 45, 201), (HEADS, 90, 201), (2, 1, 200, 201)], ids=str)
@pytest.mark.parametrize("dtype", [np.bool_, np.float32])
def test_masks_larger_than_a_binding(backend, shape, dtype):
    mask = (np.random.default_rng(5).random(shape) < 0.6).astype(dtype)
    check(backend.variant(**SMALL_BINDING), draw(5, *shape[-2:], batch=2) | {"mask": mask})


def test_stages_larger_than_a_binding(backend):
    small, inputs = backend.variant(**SMALL_BINDING), draw(6, 300)
    running = linattn.run(
        "kblock_softmax", inputs | tokens({name: inputs[name] for name in "kv"}, 0, 100), small
    )
    running = linattn.run("kblock_softmax", tokens(inputs, 100, 300) | {"q": inputs["q"]} | running, small)
    assert_close(running["running_out"] / running["running_sum"][..., None], exact(inputs))
    joined = linattn.run("kv_cache_update", {name: inputs[name] for name in "kv"}, small)
    assert np.array_equal(joined["v"], inputs["v"])


def test_a_page_larger_than_a_binding_is_refused():
    with pytest.raises(linattn.InputError, match="split the heads"):
        attend(linattn.device("numpy").variant(max_binding_bytes=20_000), draw(7, 1))


@pytest.mark.parametrize("slots", [2, 8])
def test_a_launch_reads_several_segments(api, slots):
    small, cache = api.variant({SEGMENT_SLOTS.name: slots}, **SMALL_BINDING), linattn.KVCache()
    check_cached(small, draw(8, 3, 1000), cache)
    step = draw(9, 1)
    names = launches(small, lambda: check_cached(small, step, cache))
    assert len([name for name in names if name not in ("kv_cache_update", "attention_combine")]) == 8 // slots


@pytest.mark.parametrize("chunk", [64, 1000, 32768])
def test_a_long_cache_has_few_segments_and_little_waste(chunk):
    standard = PageFormat(8, 128, 128, np.dtype(np.float16), np.dtype(np.float16))
    usage, pages = Usage.empty(linattn.device("numpy"), standard), []
    for count in [page_count(chunk) for _ in range(0, 32768, chunk)] + [1]:
        usage, taken = usage.take(count)
        pages += taken
    assert len(usage.segments) <= 8 and sum(segment.pages for segment in usage.segments) < 1.4 * len(
        set(pages)
    )


def test_long_work_goes_in_bounded_submissions(device):
    limit, inputs = 2e6, draw(10, 40, 1500)
    before = device.runtime.submitted
    check(device.variant(max_work=limit), inputs)
    assert device.runtime.submitted - before >= 40 * 1500 * HEADS * 2 * 48 / limit


def test_repeats_of_a_call_that_is_cut_into_slabs(backend):
    small, inputs, cache = backend.variant(max_work=8e4), draw(11, 140), linattn.KVCache()
    parts = [attend(small, tokens(inputs, t, t + 7), cache, window=30) for t in range(0, 140, 7)]
    assert_close(np.hstack(parts), exact(inputs, window=30))


@pytest.mark.parametrize("mode", ["auto", "staged"])
def test_70000_keys_outlast_a_loop_limit(api, mode):
    inputs = draw(12, 1, 70_000, heads=3, kv_heads=1)
    inputs["v"] += 1
    check(api, inputs, mode=mode)


def test_65537_queries_outlast_a_grid_limit(api):
    inputs = draw(13, 65_537, 3, heads=3, kv_heads=1)
    check(api, inputs)


def test_a_cache_larger_than_the_real_binding_of_lavapipe():
    device, cache = open_target("vulkan"), linattn.KVCache()
    inputs = draw(14, 1, 257, heads=4, kv_heads=4, d=256, dv=256, dtype=np.float16)
    block, last = tokens(inputs, 0, 256), tokens(inputs, 256, 257) | {"q": inputs["q"]}
    append(device, cache, {name: np.tile(block[name], (1, 256, 1, 1)) for name in "kv"})
    out = attend(device, last, cache)
    repeats = np.append(np.full(256, np.log(256)), 0)
    assert cache.lengths == (65_537,)
    assert_close(out, exact(inputs | {"mask": repeats}))
