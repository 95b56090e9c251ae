"""Integer products on a CPU."""

import machine
import numpy as np
import pytest

import linattn
from linattn import backends
from linattn.accuracy import relative_error
from linattn.operators.linear.formats import random_blocks
from linattn.runtime.device import Device
from linattn.runtime.runtime import Runtime

SIXTEEN_BITS = 1e-4  # the error of a product whose x keeps that many


@pytest.fixture(scope="module", params=["as compiled", "without AVX2"])
def cpu(request):
    device = machine.open_device("opencl")
    if "cpu" not in device.caps.features:
        pytest.skip("this concerns CPUs alone")
    if request.param == "as compiled":
        return device
    driver = backends.connect(device.info)
    plain_compile = driver.compile
    driver.compile = lambda code: plain_compile(code._replace(body=f"#undef __AVX2__\n{code.body}"))
    return Device(device.info, Runtime(driver), driver.caps, {})


def errors(device, format, x):
    """Of each row of a product."""
    blocks = random_blocks(np.random.default_rng(0), format, 70, x.shape[1])
    weight = linattn.asarray(blocks, device, format=format)
    with device.runtime.profile() as profile:
        out = linattn.run("linear", {"x": x, "weight": weight}, device, round_x=True)["out"].numpy()
    assert [launch.kernel.name for launch in profile.launches] == ["linear_cpu_dots"]
    return list(map(relative_error, out, x.astype(float) @ weight.numpy().T))


@pytest.mark.parametrize(
    ("format", "depth"), [("q8_0", 288), ("iq4_nl", 480), ("q5_1", 2848), ("q2_k", 256), ("q6_k", 2816)]
)
def test_a_row_need_not_be_whole_runs_or_panels(cpu, format, depth):
    x = np.random.default_rng(1).standard_normal((3, depth), np.float32)
    assert max(errors(cpu, format, x)) < SIXTEEN_BITS


def test_rounding_keeps_float32s_range_and_no_sum_overflows(cpu):
    x = np.random.default_rng(1).standard_normal((3, 512), np.float32) * np.float32([[1e-30], [1e30], [1]])
    x[2] = -1  # every integer is the largest
    assert max(errors(cpu, "q8_0", x)) < SIXTEEN_BITS
