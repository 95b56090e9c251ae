"""Slices and reshapes of an `Array` are views that behave as NumPy's do."""

import numpy as np
import pytest
from attention_support import assert_close, exact
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import linattn
from linattn import dtypes


@pytest.mark.parametrize("dtype", [dtypes.FLOAT32, dtypes.FLOAT16, dtypes.INT8], ids=str)
def test_views_read_and_write_what_numpy_does(backend, dtype):
    @settings(max_examples=40, derandomize=True, database=None, deadline=None)
    @given(st.data())
    def check(data):
        host = (np.arange(720) % 127).astype(dtype).reshape(2, 3, 4, 5, 6)
        whole = view = linattn.asarray(host, backend)
        places = np.arange(host.size).reshape(host.shape)
        for _ in range(data.draw(st.integers(1, 3))):
            index = data.draw(basic_indices(places.shape, allow_newaxis=True))
            view, places = view[index], np.asarray(places[index])
            if places.size and data.draw(st.booleans()):
                first = data.draw(st.sampled_from([n for n in range(1, 13) if places.size % n == 0]))
                view, places = view.reshape(first, -1), places.reshape(first, -1)
        assert view.shape == places.shape
        np.testing.assert_array_equal(view.numpy(), host.ravel()[places])
        values = np.asarray(-1 - host.ravel()[places], dtype)
        view.write(linattn.asarray(values, backend) if data.draw(st.booleans()) else values)
        host.ravel()[places] = values
        np.testing.assert_array_equal(whole.numpy(), host)

    check()


def test_a_write_may_overlap_its_source(backend):
    x = linattn.asarray(np.arange(5000, dtype=np.int32), backend)
    x[4:].write(x[:-4])
    np.testing.assert_array_equal(x.numpy(), [0, 1, 2, 3, *range(4996)])


def test_an_op_takes_views_without_the_host(backend, monkeypatch):
    host = np.random.default_rng(0).normal(size=(1, 9, 128)).astype(np.float16)

    def split(x):
        parts = {"q": x[..., :64], "k": x[..., 64:96], "v": x[..., 96:]}
        return {name: part.reshape(1, 9, -1, 16) for name, part in parts.items()}

    x = linattn.asarray(host, backend)
    with monkeypatch.context() as patch:
        patch.setattr(backend.runtime, "read_into", None)
        out = linattn.run("attention", split(x), causal=True)["out"]
    assert_close(out.numpy(), exact(split(host), causal=True))


def test_a_view_keeps_its_memory(backend):
    view = linattn.asarray(np.arange(64, dtype=np.int32), backend)[32:]
    other = linattn.asarray(np.zeros(64, np.int32), backend)
    assert (view.numpy().tolist(), other.numpy().any()) == (list(range(32, 64)), False)


def test_bad_indices_and_shapes_are_refused():
    x = linattn.asarray(np.zeros((2, 3), np.float32), "numpy")
    for index in (2, -3, (0, 0, 0), [0], True, 0.5, slice(0, 1, 0), (..., ...), np.arange(2)):
        with pytest.raises(linattn.InputError, match="index"):
            x[index]
    for shape in ((4,), (-1, -1), (-2, -3), (2.0, 3), (0, -1)):
        with pytest.raises(linattn.InputError, match="shape is"):
            x.reshape(shape)
    assert [row.shape for row in x] == [(3,), (3,)]
