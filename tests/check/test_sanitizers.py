"""The check on each software driver, and on the Vulkan ones under the validation layer."""

import json
from contextlib import closing

import machine
import pytest
from check_cases import cases_by_size
from conftest import open_target

from linattn.check.cases import CASES
from linattn.check.trace import TracingRuntime
from linattn.check.trial import announce
from linattn.check.variants import launches
from linattn.operators.base import OPS


def check_everything(target, env=None, cases=()):
    options = ["--backend", open_target(target).spec, "--json", *(f"--case={name}" for name in cases)]
    done = machine.python("-m", "linattn.cli.check", *options, env=env)
    found = json.loads(done.stdout)
    assert [result for result in found["results"] if not result["ok"]] == []
    assert (done.returncode, done.stderr) == (0, "")
    assert {result["op"] for result in found["results"]} == set(OPS)


def covering_cases(target):
    """Compiling takes the time, so a case runs only if no smaller one has reached its op and its kernels."""
    device, seen, names = open_target(target), set(), set()
    for case, inputs in cases_by_size():
        if new := {case.op, *(x.kernel for x in launches(case, inputs, device))} - seen:
            seen |= new
            names.add(case.name)
    return names


@pytest.mark.quick
def test_the_check_passes_on_numpy():
    check_everything("numpy")


def test_each_op_and_kernel_passes_on_the_systems_opencl():
    """The whole check runs on Intel's runtime, and in tools/test on the PoCL that a new user gets."""
    check_everything("opencl", cases=covering_cases("opencl"))


@pytest.mark.quick
def test_the_smallest_case_of_each_op_passes_on_opencl():
    smallest = {case.op: case.name for case, _ in reversed(cases_by_size())}
    check_everything("opencl", cases=set(smallest.values()))


def test_the_check_passes_and_the_validation_layer_finds_nothing(validation):
    check_everything("vulkan", validation)


@pytest.mark.parametrize(
    "target", ["swiftshader", "vulkan-matrix", pytest.param("kompute", marks=pytest.mark.kompute)]
)
def test_each_op_and_shader_passes_on_the_other_vulkan_drivers(target, validation):
    check_everything(target, validation, covering_cases(target))


def test_tracing_blames_no_sound_kernel():
    """The stage at fault is found by the kernels' NumPy forms, so those must hold for a device's launches."""
    device = machine.open_device("vulkan")
    for case in CASES:
        if not case.full:
            with closing(TracingRuntime(device, announce(case, "", device).tolerance)) as tracer:
                case.run(case.inputs(), tracer.device)
                assert tracer._first is None, (case.op, case.name)


WITHOUT_BARRIERS = """
import linattn, linattn.backends.vulkan.driver as driver
from linattn.check.cases import CASES
driver.compute_barrier = lambda commands: None
case = next(case for case in CASES if (case.op, case.name) == ("gated_delta_rule", "staged"))
case.run(case.inputs(), linattn.device("vulkan"))
"""


def test_the_validation_layer_sees_a_missing_barrier(validation):
    machine.open_device("vulkan")
    done = machine.python("-c", WITHOUT_BARRIERS, env=validation)
    assert "SYNC-HAZARD" in done.stdout + done.stderr
