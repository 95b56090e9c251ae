"""What each vendor's tuning table chooses gives right results on a software driver."""

import dataclasses

import machine
import numpy as np
import pytest
from attention_support import draw

from linattn.backends.base import DeviceInfo
from linattn.check import trial
from linattn.check.case import Case
from linattn.check.cases import CASES
from linattn.check.variants import launches
from linattn.runtime import tuning
from linattn.runtime.device import Device


def wide(queries):
    """Heads as Qwen3.5's."""
    sizes = {"heads": 8, "kv_heads": 1, "d": 256, "dv": 256, "dtype": np.float16}
    return Case("attention", f"wide-{queries}", lambda _: draw(0, queries, 70, **sizes), {"causal": True})


CANDIDATES = [wide(1), wide(20), *(case for case in CASES if not case.full)]


def tuned_as(vendor, lanes, device):
    info = DeviceInfo("imagined", "vulkan", "imagined", "gpu")
    knobs = tuning.load(info, dataclasses.replace(device.caps, vendor=vendor, subgroup_size=lanes))
    assert all(value in tuning.KNOBS[name].candidates for name, value in knobs.items())
    return Device(device.info, device.runtime, device.caps, knobs)


@pytest.mark.parametrize(
    ("vendor", "lanes"), [("amd", 32), ("apple", 32), ("intel", 8), ("intel", 16), ("qualcomm", 64)]
)
def test_each_kernel_that_a_table_changes_is_right(vendor, lanes):
    device = machine.lavapipe(matrix=True)
    if vendor != "amd":
        device = device.variant(features=device.caps.features - {"matrix", "bfloat", "pieces"})
    tuned, plain, seen = tuned_as(vendor, lanes, device), tuned_as("", lanes, device), set()
    for case in CANDIDATES:
        inputs = case.inputs()
        own, usual = ({(x.kernel, x.constants) for x in launches(case, inputs, on)} for on in (tuned, plain))
        if changed := {kernel for kernel, _ in own - usual} - seen:
            seen |= changed
            result = trial.check(case, tuned)
            assert result.ok, f"{case.op}/{case.name}: {result.stage}: {result.message}"
    assert seen
