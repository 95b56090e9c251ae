"""Under a limit on the address space, memory that runs out is an error and never an abort."""

import os
import subprocess
import sys

import machine
import pytest

GROWING = """
import resource, sys
import numpy as np, linattn

device, cache, kept = linattn.device(sys.argv[1]), linattn.KVCache(), []
block = np.zeros((1, 256, 8, 128), np.float32)

def append():
    block[:] = sum(cache.lengths) // 256
    linattn.run("kv_cache_update", {"k": block, "v": block}, device, state=cache)

def refusal(grow):
    try:
        for _ in range(1000):
            grow()
    except linattn.BackendError as error:
        return error

append(), append()
limits = resource.getrlimit(resource.RLIMIT_AS)
with open("/proc/self/statm") as sizes:
    used = int(sizes.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 160 * 2**20, limits[1]))
assert "to compile l2_norm" in str(refusal(lambda: linattn.run("l2_norm", {"x": block[:, :1]}, device)))
assert refusal(append)
(tokens,) = cache.lengths
assert refusal(lambda: kept.append(linattn.asarray(block[:, :100], device)))
resource.setrlimit(resource.RLIMIT_AS, limits)

append()
assert tokens > 512
assert (cache.arrays()["v"][0] == np.arange(tokens + 256)[:, None, None] // 256).all()
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")


def test_a_cache_that_outgrows_the_limit_is_intact(api):
    if api.kind != "cpu":
        pytest.skip("a GPU's memory is not the process's")
    done = machine.python("-c", GROWING, api.spec)
    assert done.returncode == 0, done.stderr


def test_the_same_on_the_pocl_of_the_extra(no_drivers):
    python = machine.ROOT / ".venv-check/bin/python"
    if not any(python.parent.parent.glob("lib/*/site-packages/pocl_binary_distribution")):
        machine.missing("tools/check has not installed the extra `cpu`")
    command = [python, "-c", GROWING, "opencl"]
    done = subprocess.run(command, env=os.environ | no_drivers, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
