"""Device arrays, and what importing linattn brings along."""

import copy
import gc
import pickle
import warnings
import weakref

import machine
import numpy as np
import pytest

import linattn


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_independent(backend, duplicate):
    original = linattn.asarray(np.ones(5, np.float32), backend)
    other = duplicate(original)
    original.write(np.zeros(5))
    assert other.device is original.device
    np.testing.assert_array_equal(other.numpy(), np.ones(5))


def test_pickling_is_refused():
    with pytest.raises(linattn.InputError, match="cannot be pickled"):
        pickle.dumps(linattn.asarray(np.ones(5), "numpy"))


def test_a_float64_mask_may_hold_its_lowest_value():
    x = np.arange(2.0).reshape(1, 2, 1, 1)
    inputs = {"q": x, "k": x, "v": x + 1, "mask": np.array([[np.finfo(float).min, 0], [-np.inf, -np.inf]])}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        out = linattn.run("attention", inputs, "numpy")["out"]
    np.testing.assert_array_equal(out.ravel(), [2, 0])


def test_a_call_keeps_no_host_array(backend):
    x = np.ones((1, 4, 2, 8), np.float32)
    out = linattn.run("l2_norm", {"x": x}, backend)["out"]
    watched = [weakref.ref(x), weakref.ref(out)]
    del x, out
    gc.collect()
    assert [each() for each in watched] == [None, None]


def test_importing_linattn_loads_no_optional_library():
    names = "{'torch', 'transformers', 'pyopencl', 'vulkan'}"
    ran = machine.python("-c", f"import sys, linattn; print(*{names} & set(sys.modules))")
    assert (ran.returncode, ran.stdout.strip()) == (0, "")
    assert not hasattr(linattn, "no_such_name")
