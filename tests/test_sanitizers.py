"""The whole check on each software driver, under the validation layer, and the kernels under Oclgrind."""

import json
from contextlib import closing

import machine
import pytest
from conftest import open_target

from linattn.check.cases import CASES
from linattn.check.trace import TracingRuntime
from linattn.check.trial import announce
from linattn.executor.kernel import KERNELS
from linattn.layers.base import OPS


@pytest.fixture
def validation(tmp_path):
    """Environment variables that turn on the validation layer with its synchronization checks."""
    layers = machine.VULKAN_TOOLS / "share/vulkan/explicit_layer.d"
    if not layers.is_dir():
        machine.missing("the validation layer is not installed")
    manifest = json.loads((layers / "VkLayer_khronos_validation.json").read_text())
    manifest["layer"]["library_path"] = str(machine.VULKAN_TOOLS / "lib" / manifest["layer"]["library_path"])
    (tmp_path / "validation.json").write_text(json.dumps(manifest))
    return {
        # The layer needs a newer C++ library than the system's, which NumPy would load first.
        "LD_PRELOAD": str(machine.VULKAN_TOOLS / "lib/libstdc++.so.6"),
        "VK_LOADER_DEBUG": "error",  # otherwise a layer that fails to load is left out in silence
        "VK_LAYER_PATH": str(tmp_path),
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
        "VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "true",
    }


def check_everything(target, env=None):
    done = machine.python("-m", "linattn.cli.check", "--backend", open_target(target).spec, "--json", env=env)
    found = json.loads(done.stdout)
    assert [result for result in found["results"] if not result["ok"]] == []
    assert (done.returncode, done.stderr) == (0, "")
    assert {result["op"] for result in found["results"]} == set(OPS)


@pytest.mark.parametrize("target", ["numpy", "opencl"])
def test_the_check_passes(target):
    check_everything(target)


@pytest.mark.parametrize(
    "target", ["vulkan", "swiftshader", "vulkan-matrix", pytest.param("kompute", marks=pytest.mark.kompute)]
)
def test_the_check_passes_and_the_validation_layer_finds_nothing(target, validation):
    check_everything(target, validation)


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


@pytest.fixture
def oclgrind(tmp_path):
    """Runs kernels under Oclgrind. Returns the process and the findings."""
    log = tmp_path / "oclgrind.log"
    under = [machine.tool("oclgrind"), "--data-races", "--uniform-writes", "--max-errors", "5", "--log", log]

    def run(family, *ops):
        # Oclgrind cannot interpret what its compiler makes of the vector kernels when it optimises.
        options = ["--build-options", "-cl-opt-disable -Dalways_inline=noinline"] * (family == "cpu")
        script, env = machine.ROOT / "tests/under_oclgrind.py", {"PYOPENCL_NO_CACHE": "1"}
        return machine.python(script, family, *ops, env=env, under=under + options), log.read_text()

    return run


@pytest.mark.parametrize(("family", "needs"), [("gpu", set()), ("cpu", {"cpu"})])
def test_oclgrind_finds_no_race_and_no_stray_access(oclgrind, family, needs):
    done, findings = oclgrind(family)
    assert not findings, findings
    assert done.returncode == 0, done.stderr
    runnable = {name for name, kernel in KERNELS.items() if kernel.needs == needs and "probe" not in name}
    assert set(done.stdout.split()) == runnable


@pytest.mark.parametrize("lanes", [32, 64])
def test_subgroups_wider_than_any_driver_here_give_the_same_result(oclgrind, lanes):
    done, findings = oclgrind(lanes)
    assert not findings, findings
    assert done.returncode == 0, done.stderr
    shuffling = {name for name, x in KERNELS.items() if x.needs | x.uses == {"subgroup"}}
    assert set(done.stdout.split()) == shuffling


@pytest.mark.parametrize(
    ("fault", "finding"),
    [("ST(result, 0, 0.0f);", "data race"), ("squares += 0 * LD(x, first + p.width);", "Invalid read")],
)
def test_oclgrind_sees_a_planted_fault(oclgrind, plant, fault, finding):
    plant("l2_norm", "const float inverse", f"{fault}\nconst float inverse")
    assert finding in oclgrind("gpu", "l2_norm")[1]
