"""A real model's kernels in other vendors' compilers, and the check on Intel's CPU runtime."""

import json
import os
import platform
import subprocess

import machine
import pytest

INTEL = machine.ROOT / ".venv-intel/lib"


def compile_for(model, *arguments):
    """With Debian's stable compilers, which do not change."""
    if platform.machine() != "x86_64":
        machine.missing("the vendors' compilers are for x86-64")
    machine.tool("apt-get")
    command = [machine.ROOT / "tools/vendors", "--model", model, "--strict", "--json", *arguments]
    env = os.environ | {"VENDORS_SUITE": "trixie"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_no_kernel_fails_or_spills_on_amd_or_in_metal():
    status, found = compile_for("qwen3.5-9b-q4_k_m", "vega", "rdna3", "metal")
    for target in found.values():
        assert [form for form in target["forms"] if "failure" in form or form["spills"]] == []
        assert {"delta_step", "rope", "attention_combine"} <= {form["kernel"] for form in target["forms"]}
    assert status == 0

    # Without the vendor's table, wide heads do spill.
    held = ["--set", "attention_matrix_held_width=256", "--set", "attention_matrix_buffers=2"]
    status, found = compile_for("qwen3.5-0.8b-f16", "rdna3", "--kernel", "attention_matrix", *held)
    assert status == 1 and max(form["spills"] for form in found["rdna3"]["forms"]) > 0


@pytest.fixture
def intel(tmp_path):
    """Environment variables under which Intel's CPU runtime is the only driver."""
    if not (INTEL / "libintelocl.so").exists():
        machine.missing("Intel's CPU runtime is not installed")
    (tmp_path / "intel.icd").write_text(f"{INTEL / 'libintelocl.so'}\n")
    found = dict.fromkeys(("OCL_ICD_VENDORS", "VK_DRIVER_FILES", "VK_ICD_FILENAMES"), str(tmp_path))
    return found | {"LD_LIBRARY_PATH": str(INTEL), "XDG_CACHE_HOME": str(tmp_path / "cache")}


def test_the_check_passes_on_intels_cpu_runtime(intel):
    done = machine.python("-m", "linattn.cli.check", "--backend", "opencl", "--json", env=intel)
    found = json.loads(done.stdout)
    assert "Intel" in found["devices"][0]["driver"]
    assert [result for result in found["results"] if not result["ok"]] == []
    assert done.returncode == 0


AS_A_GPU = """
import linattn
from linattn.check import trial
from linattn.check.cases import CASES
device = linattn.device()
assert "Intel" in device.info.driver
case = next(case for case in CASES if (case.op, case.name) == ("linear", "half-q4_k"))
result = trial.check(case, device.variant(features=frozenset({"half"})))
print(result.ok, *result.kernels)
"""


def test_auto_opens_it_and_float16_products_are_right_though_no_cache_can_be_written(intel, tmp_path):
    (tmp_path / "cache").write_text("a file, so nothing can be made in it")
    done = machine.python("-c", AS_A_GPU, env=intel)
    assert done.returncode == 0, done.stderr
    assert {"True", "linear_packed"} <= set(done.stdout.split())
