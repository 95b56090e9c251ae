"""Each kernel's source, shader and SPIR-V agree with its declaration and with each other."""

import re
import runpy
import subprocess

import machine
import pytest

from linattn.runtime import sources
from linattn.runtime.kernel import KERNELS

BUILD = runpy.run_path(str(machine.ROOT / "tools/build_shaders.py"))
SHADER_KERNELS = BUILD["shader_kernels"]()
STALE = "run tools/build_shaders.py"

# The SPIR-V capabilities that the Vulkan backend has checked or enabled, for each feature.
ALLOWED = {
    "core": {"Shader"},
    "subgroup": {"GroupNonUniform", "GroupNonUniformShuffle", "GroupNonUniformArithmetic"},
    "matrix": {
        "CooperativeMatrixKHR",
        "Float16",
        "GroupNonUniformVote",
        "VulkanMemoryModel",
        "VulkanMemoryModelDeviceScope",
    },
    "dot": {"DotProduct", "DotProductInput4x8BitPacked"},
    "half": {"Float16"},
    "pieces": set(),
    "bfloat": {"BFloat16TypeKHR", "BFloat16CooperativeMatrixKHR"},
}


def name_of(kernel):
    return kernel.name


def code_of(kernel):
    """A kernel's source with its includes and without comments."""
    return re.sub(r"//.*", "", sources.expand(sources.source_path(kernel)))


@pytest.mark.quick
def test_every_file_belongs_to_a_declared_kernel():
    def stems(pattern):
        return {path.stem for path in machine.ROOT.glob(pattern)}

    built = {path.stem for kernel in SHADER_KERNELS for path, _ in BUILD["builds"](kernel)}
    assert stems("kernels/*/*.cl") == set(KERNELS)
    assert stems("shaders/*/*.comp") == set(map(name_of, SHADER_KERNELS))
    assert stems("shaders/spirv/*.spv") == stems("shaders/spirv/*.sha256") == built


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=name_of)
@pytest.mark.quick
def test_the_source_keeps_to_its_declaration(kernel):
    """Barriers follow from what is declared as read or written, so a store must never surprise them."""
    code = code_of(kernel)
    stored = set(re.findall(r"\bST\w*\((\w+),", code))
    stored |= set(re.findall(r"\(__global (?!const)\w+\s*\*\)\s*ADDRESS\((\w+),", code))
    assert not stored & set(kernel.reads)
    assert {*kernel.writes, *kernel.updates} & set(re.findall(r"\w+", code))
    own = re.sub(r"//.*|#define.*", "", (sources.source_path(kernel)).read_text())
    assert set(re.findall(r"\bp\.(\w+)", own)) <= {*kernel.int_fields, *kernel.floats}
    assert set(re.findall(r"\b(?:LD[4IW]?|LDW[24]|ST[4W]?|STW[24]|HAS|ADDRESS)\((\w+)", own)) <= set(
        kernel.buffers
    )


@pytest.mark.parametrize("kernel", SHADER_KERNELS, ids=name_of)
@pytest.mark.quick
def test_the_shader_and_its_spirv_are_current(kernel):
    assert (sources.shader_path(kernel)).read_text() == sources.glsl_source(kernel), STALE
    for path, text in BUILD["builds"](kernel):
        assert BUILD["is_current"](path, text), STALE
        assert not BUILD["is_current"](path, text + "\n")


@pytest.mark.parametrize("kernel", SHADER_KERNELS, ids=name_of)
def test_spirv_is_valid_and_uses_only_what_its_device_has_enabled(kernel):
    for path, _ in BUILD["builds"](kernel):
        command = [machine.vulkan_tool("spirv-val"), "--target-env", "vulkan1.1", path]
        validation = subprocess.run(command, capture_output=True, text=True)
        assert validation.returncode == 0, validation.stderr
        listing = subprocess.check_output([machine.vulkan_tool("spirv-dis"), path], text=True)
        features = {"core", *kernel.needs, *path.name.split(".")[1:-1]}
        allowed = set().union(*(ALLOWED[feature] for feature in features))
        assert {"Shader"} <= set(re.findall(r"OpCapability (\w+)", listing)) <= allowed
