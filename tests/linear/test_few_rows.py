"""Products of 2 to 8 rows."""

from pathlib import Path

import machine
import numpy as np
import pytest

import linattn
from linattn.accuracy import relative_error
from linattn.check.cases import CASES
from linattn.check.variants import launches
from linattn.operators.linear.formats import random_blocks

LIKE_GPUS = ["opencl-portable", "vulkan", "vulkan-portable", "vulkan-matrix"]


@pytest.mark.parametrize("device", [*LIKE_GPUS, "opencl"], indirect=True)
@pytest.mark.parametrize("name", ["eight-q4_k", "eight-f16", "five-wide", "few-fused"])
def test_a_product_is_one_launch_that_reads_the_weights_once(device, name):
    case = next(case for case in CASES if (case.op, case.name) == ("linear", name))
    (product,) = [x for x in launches(case, case.inputs(), device) if x.kernel.name != "linear_pack"]
    assert product.scalars[product.kernel.ints.index("tiles")] == 1


@pytest.mark.parametrize("device", [*LIKE_GPUS, "opencl"], indirect=True)
def test_rows_do_not_affect_each_other(device):
    rng = np.random.default_rng(0)
    weight = linattn.asarray(random_blocks(rng, "q6_k", 45, 1280), device, format="q6_k")
    x = rng.standard_normal((5, 1280), np.float32) * np.float32([[1e25], [1e-3], [1], [1], [0]])
    x[2, 700] = np.nan
    norm_weight = rng.standard_normal(1280, np.float32)
    inputs = {"x": x, "weight": weight, "norm_weight": norm_weight}
    out = linattn.run("linear", inputs, device, round_x=True)["out"].numpy()
    exact = x.astype(float)
    normed = exact / np.sqrt((exact * exact).mean(axis=1, keepdims=True) + 1e-6) * norm_weight
    expected = normed @ weight.numpy().T
    assert np.isnan(out[2]).all() and not out[4].any()
    assert max(relative_error(out[row], expected[row]) for row in (0, 1, 3)) < 2e-3


def test_the_kernels_for_nvidias_instructions_are_right_and_have_no_race(tmp_path):
    log = tmp_path / "oclgrind.log"
    under = [machine.tool("oclgrind"), "--data-races", "--uniform-writes", "--max-errors", "5", "--log", log]
    script = Path(__file__).with_name("few_rows_on_nvidia.py")
    env = {"PYTHONPATH": str(machine.ROOT / "tests"), "PYOPENCL_NO_CACHE": "1"}
    names = ["eight-f16", "eight-q8_0", "eight-q6_k", "two-mixing"]
    done = machine.python(script, *names, env=env, under=[*under, "--local-mem-size", "65536"])
    assert done.returncode == 0, done.stderr
    assert not log.read_text()
    assert {"linear_few_matrix", "linear_few_dots", "linear_packed"} <= set(done.stdout.split())
