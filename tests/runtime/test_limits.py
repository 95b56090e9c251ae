"""Plans keep within a device's limits, and the check reaches every kernel that a device can select."""

import functools
import subprocess

import machine
import numpy as np
import pytest

import linattn
from linattn.backends.base import Capabilities, DeviceInfo
from linattn.check import trial
from linattn.check.case import Case
from linattn.check.cases import CASES
from linattn.check.variants import launches, minimum_limits, schedule, variants
from linattn.operators import matrix
from linattn.operators.linear import tiling
from linattn.operators.linear.formats import FORMATS
from linattn.operators.linear.matrix import Matrix
from linattn.runtime import sources, tuning
from linattn.runtime.device import Device
from linattn.runtime.kernel import KERNELS
from linattn.runtime.program import Program
from linattn.runtime.tensor import Tensor

DEFAULT_CASES = [case for case in CASES if not case.full]
GPU = {"max_group_size": 1024, "max_shared_bytes": 49152, "max_binding_bytes": 2**31, "max_buffers": 32}
MATRIX = {
    "features": frozenset({"subgroup", "dot", "half", "matrix", "bfloat"}),
    "subgroup_size": 32,
    "matrix_tile": 16,
}
PIECES = MATRIX | {"features": MATRIX["features"] | {"pieces"}, "matrix_piece": (8, 8, 16)}
HOPPER = MATRIX | {"features": MATRIX["features"] | {"warpgroup"}}
SUBGROUP = frozenset({"subgroup"})

# Kinds of device that CI does not have. They are planned for, and nothing runs.
PROFILES = {
    "the least that Vulkan allows": ("gpu", Capabilities("spirv")),
    "16 lanes": (
        "gpu",
        Capabilities("spirv", "arm", SUBGROUP, 16, max_group_size=512, max_shared_bytes=32768),
    ),
    "64 lanes": ("gpu", Capabilities("spirv", "amd", SUBGROUP | {"dot", "half"}, 64, **GPU)),
    "128 lanes": ("gpu", Capabilities("spirv", "qualcomm", SUBGROUP, 128, **GPU)),
    "Vulkan matrices": ("gpu", Capabilities("spirv", "nvidia", **MATRIX, **GPU)),
    "matrices in pieces": ("gpu", Capabilities("spirv", "intel", **PIECES, **GPU)),
    "matrices of 64 lanes": ("gpu", Capabilities("spirv", "amd", **MATRIX | {"subgroup_size": 64}, **GPU)),
    "PTX matrices": (
        "gpu",
        Capabilities("opencl", "nvidia", **HOPPER, **GPU, alignment=0, max_push_bytes=1024),
    ),
    "OpenCL GPU": ("gpu", Capabilities("opencl", max_group_size=256, max_shared_bytes=32768, alignment=0)),
    "OpenCL CPU": (
        "cpu",
        Capabilities("opencl", "", frozenset({"cpu"}), **GPU, alignment=0, max_push_bytes=768),
    ),
}


def imagined(name):
    kind, caps = PROFILES[name]
    info = DeviceInfo(name, "opencl" if caps.language == "opencl" else "vulkan", name, kind)
    matrix.PROBED[info, caps.matrix_piece] = matrix.PTX_LAYOUT
    return Device(info, None, caps, tuning.load(info, caps))


@functools.cache
def scheduled(profile):
    """What the default check launches there."""
    device = imagined(profile)
    forms, cases = variants(device), schedule(DEFAULT_CASES, device, False)
    return [x for case, form in cases for x in launches(case, case.inputs(), forms[form])]


def find(op, name):
    return next(case for case in CASES if (case.op, case.name) == (op, name))


def assert_passes(case, device):
    result = trial.check(case, device)
    assert result.ok, f"{result.stage}: {result.message}"


def test_the_default_check_reaches_every_kernel_with_every_set_of_features():
    profiles = ["Vulkan matrices", "matrices in pieces", "PTX matrices", "OpenCL CPU"]
    reached = {(x.kernel, x.features) for profile in profiles for x in scheduled(profile)}
    for kernel in KERNELS.values():
        if "probe" not in kernel.name:  # these measure a device and compute nothing for a user
            assert (kernel, kernel.needs) in reached
            assert all((kernel, kernel.needs | {feature}) in reached for feature in kernel.uses), kernel


def test_the_default_check_reaches_every_matrix_scan():
    launched = scheduled("matrices of 64 lanes")
    layers = ((False, True), (True, True), (False, False))  # BY_ROW and DELTA
    forms = {x.form[2:] for x in launched if x.kernel.name == "delta_scan_matrix"}
    assert forms == {(*roles, *layer) for roles in ((1, 0), (1, 1), (2, 1)) for layer in layers}


@pytest.mark.parametrize("profile", PROFILES)
def test_every_case_can_be_planned_and_the_long_ones_select_no_unchecked_kernel(profile):
    device = imagined(profile)
    checked = {(x.kernel, x.features) for x in scheduled(profile)}
    for case in CASES:
        assert {(x.kernel, x.features) for x in launches(case, case.inputs(), device)} <= checked, case.name


def test_the_ptx_kernels_are_valid_opencl_c():
    """Only NVIDIA's driver runs them, but the compiler that PoCL brings can read them."""
    clang = machine.tool("clang-15")
    device = imagined("PTX matrices")
    for launch in {x.kernel: x for x in scheduled("PTX matrices") if x.features}.values():
        code = sources.code(launch.kernel, device.caps, launch.constants, launch.features).body
        command = [
            clang,
            "-x",
            "cl",
            "-cl-std=CL1.2",
            "-target",
            "nvptx64",
            "-Dasm=__asm__",
            "-D__NV_CL_C_VERSION=120",
        ]
        done = subprocess.run(
            [*command, "-fsyntax-only", "-w", "-"], input=code, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr


def enforce(device, monkeypatch):
    """Fails the test if a dispatch exceeds the limits that the device was given."""
    driver, caps = device.runtime.driver, device.caps
    prepare = driver.prepare

    def checked(dispatches):
        for dispatch in dispatches:
            assert max(dispatch.groups) <= caps.max_groups
            assert len(dispatch.push) <= caps.max_push_bytes and len(dispatch.bindings) <= caps.max_buffers
            for _, offset, size in dispatch.bindings if caps.alignment else ():
                assert offset % caps.alignment == 0 and size <= caps.max_binding_bytes
        return prepare(dispatches)

    monkeypatch.setattr(driver, "prepare", checked)


LAYER_CASES = [
    ("linear_attention", "chunked-f32"),
    ("linear_attention", "packed"),
    ("linear_attention", "generate"),
    ("gated_delta_rule", "recurrent"),
    ("short_conv", "f16"),
    ("attention", "generate-f16"),
    ("attention", "long-decode"),
]


@pytest.mark.parametrize(("op", "name"), LAYER_CASES)
def test_layers_are_right_at_the_minimum_limits_and_below(api, op, name, monkeypatch):
    """Small cases meet lower limits still, so that they are wrapped and cut as large ones would be."""
    least = minimum_limits(api).variant(features=api.caps.features - {"cpu"})
    device = least.variant(max_groups=31, max_binding_bytes=2**17, max_work=3e5)
    enforce(device, monkeypatch)
    assert_passes(find(op, name), device)


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("gated_delta_rule", "4096-recurrent"),
        ("gated_delta_rule", "65537-tokens"),
        ("attention", "70000-keys"),
    ],
)
def test_long_inputs_are_right_on_the_driver_that_ends_long_loops(op, name, monkeypatch):
    device = machine.lavapipe(matrix=False)
    enforce(device, monkeypatch)
    assert_passes(find(op, name), device)


def zeros(**shapes):
    return {name: np.zeros(shape, np.float16) for name, shape in shapes.items()}


@pytest.mark.parametrize("profile", ["the least that Vulkan allows", "Vulkan matrices", "OpenCL GPU"])
def test_no_launch_of_a_large_call_outlasts_a_display_driver(profile):
    device, keys = imagined(profile), (1, 65536, 8, 128)
    tokens = (1, 16384, 32, 128)
    calls = {
        "attention": zeros(q=(1, 512, 32, 128), k=keys, v=keys),
        "gated_delta_rule": zeros(q=tokens, k=tokens, v=tokens, g=tokens[:3], beta=tokens[:3]),
    }
    for op, inputs in calls.items():
        case = Case(op, "large", make=None)
        work = [launch.work for launch in launches(case, inputs, device)]
        assert max(work) <= device.caps.max_work < sum(work)


@pytest.mark.parametrize("mode", ["recurrent", "chunked", "staged"])
def test_no_grid_axis_of_a_real_layer_exceeds_the_limit(mode, monkeypatch):
    device, gates = imagined("the least that Vulkan allows"), (1, 4096, 32)
    inputs = zeros(qkv=(1, 4096, 8192), g=gates, beta=gates, conv_weight=(8192, 4))
    grids, submissions = [], Program.submissions

    def noted(*arguments):
        made = submissions(*arguments)
        grids.extend(dispatch.groups for each in made for dispatch in each.dispatches)
        return made

    monkeypatch.setattr(Program, "submissions", noted)
    params = {"num_k_heads": 16, "head_k_dim": 128, "mode": mode}
    launches(Case("linear_attention", "real", None, params), inputs, device)
    assert max(map(max, grids)) <= 65535


def test_a_state_that_no_binding_holds_is_refused(api):
    case = find("gated_delta_rule", "chunked")
    with pytest.raises(linattn.Error, match="binds at most 1024"):
        case.run(case.inputs(), api.variant(max_binding_bytes=1024))


@pytest.mark.parametrize("profile", PROFILES)
def test_every_product_has_a_tiling_that_fits(profile):
    device, rng = imagined(profile), np.random.default_rng(0)
    for _ in range(1500):
        rows, columns, blocks = (int(2 ** rng.uniform(0, most)) for most in (11, 20, 9))
        format = FORMATS[rng.choice(list(FORMATS))]
        depth, layout = blocks * rng.choice([format.block, 256]).item(), format.layout
        weights = Matrix(Tensor.dense(0, layout.dtype, (1,)), layout, columns, depth, depth, layout.has_units)
        assert tiling.choose(device, rows, columns, weights, bool(rng.integers(2))).fits(device)


@pytest.mark.parametrize("profile", ["64 lanes", "Vulkan matrices"])
def test_no_submission_of_a_model_outlasts_a_slow_gpus_display_driver(profile, monkeypatch):
    """At a fiftieth of the H100's rates, a submission's products must take under half of Windows's 2 s."""
    monkeypatch.syspath_prepend(machine.ROOT / "tools")
    from compilers import models

    device, seconds, submissions = (
        imagined(profile).variant(max_work=2e11, max_allocation_bytes=2**33),
        [],
        Program.submissions,
    )
    flops = (300e12 if "matrix" in device.caps.features else 40e12) / 50

    def time_of(launch):
        given = dict(zip(launch.kernel.buffers, launch.tensors, strict=True))
        given |= dict(zip(launch.kernel.ints, launch.scalars, strict=False))
        if not {"weight", "rows", "columns", "depth"} <= given.keys() or given["weight"] is None:
            return 0
        products = 2 * given["rows"] * given["columns"] * given["depth"]
        return max(products / flops, given["weight"].nbytes / (2e12 / 50))

    def noted(*arguments):
        made = submissions(*arguments)
        seconds.extend(sum(map(time_of, each.launches)) for each in made)
        return made

    monkeypatch.setattr(Program, "submissions", noted)
    config, *formats = models.MODELS["qwen3.5-9b-q4_k_m"]
    deep = config | {"layer_types": config["layer_types"] * 16}
    monkeypatch.setitem(models.MODELS, "deep", (deep, *formats))
    list(models.launches("deep", device))
    assert 0.1 < max(seconds) < 1
