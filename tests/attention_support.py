"""Inputs and comparisons that the attention tests share.

Every head size and type costs a compile on each device, so most tests keep to the defaults.
"""

import numpy as np

import linattn
from linattn import dtypes
from linattn.accuracy import relative_error
from linattn.operators.attention import reference

HEADS, KV_HEADS, D, DV = 6, 2, 16, 32


def draw(seed, queries, keys=None, batch=1, heads=HEADS, kv_heads=KV_HEADS, d=D, dv=DV, dtype=np.float32):
    rng = np.random.default_rng(seed)
    keys = queries if keys is None else keys
    shapes = {"q": (queries, heads, d), "k": (keys, kv_heads, d), "v": (keys, kv_heads, dv)}
    return {name: rng.standard_normal((batch, *s), np.float32).astype(dtype) for name, s in shapes.items()}


def tokens(inputs, start, end):
    return {name: x[:, start:end] for name, x in inputs.items()}


def attend(device, inputs, state=None, **params):
    return linattn.run("attention", inputs, device, state=state, **params)["out"]


def append(device, cache, inputs):
    given = {name: inputs.get(name) for name in ("k", "v", "cu_seqlens")}
    assert linattn.run("kv_cache_update", given, device, state=cache) == {}


def exact(inputs, mode=None, **params):
    return reference.attention(**inputs, **params)["out"]


def assert_close(out, expected):
    assert relative_error(out, expected) <= dtypes.TOLERANCES[out.dtype]


def check(device, inputs, **params):
    """Runs without a cache and compares with the reference."""
    out = attend(device, inputs, **params)
    assert out.dtype == inputs["q"].dtype
    assert_close(out, exact(inputs, **params))
    return out


def check_cached(device, inputs, cache, **params):
    """Runs with a cache, and compares each sequence with the reference on what the cache then holds."""
    out = attend(device, inputs, cache, **params)
    held = cache.arrays()
    rows = [
        exact({"q": inputs["q"][[row]]} | {name: held[name][[row], :length] for name in "kv"}, **params)
        for row, length in enumerate(cache.lengths)
    ]
    assert_close(out, np.concatenate(rows))
    return out
