"""Choosing a device, moving data, and what happens when a driver is absent or fails."""

import importlib

import hybrid
import machine
import numpy as np
import pytest

import linattn
from linattn import backends
from linattn.backends.base import Code, DeviceInfo
from linattn.errors import OutOfMemoryError
from linattn.runtime import selection
from linattn.runtime.device import Device
from linattn.runtime.runtime import Runtime

ROWS = {"x": np.ones((1, 3, 2, 16), np.float32)}


def reopened(device):
    """A second connection to a device, which a test may break."""
    driver = backends.connect(device.info)
    return Device(device.info, Runtime(driver), driver.caps, {})


def replace_vulkan_calls(monkeypatch, module, **calls):
    module = importlib.import_module(f"linattn.backends.vulkan.{module}")
    real = module.lib

    class Library:
        def __getattr__(self, name):
            return calls.get(name) or getattr(real, name)

    monkeypatch.setattr(module, "lib", Library())


def test_every_listed_spec_opens_that_device(api):
    for info in linattn.devices():
        opened = linattn.device(info.spec)
        assert (opened.spec, opened.backend, opened.name, opened.kind) == (
            info.spec,
            info.backend,
            info.name,
            info.kind,
        )
    assert linattn.device(api.spec) is linattn.device(api.backend) is linattn.device(api) is api


def test_a_device_is_found_by_part_of_its_name():
    assert "SwiftShader" in machine.open_device("vulkan:sWIFTsh").name


@pytest.mark.parametrize("which", ["99", "no such card"])
def test_a_named_device_never_falls_back(api, which):
    with pytest.raises(linattn.BackendError, match=f"no device matches.*{api.spec}"):
        linattn.run("l2_norm", ROWS, f"{api.backend}:{which}")


@pytest.mark.parametrize("spec", ["cuda", "", "OpenCL", 0, None])
def test_an_unknown_backend_is_refused(spec):
    with pytest.raises(linattn.InputError, match="backend is"):
        linattn.device(spec)


def test_auto_takes_the_environment_and_then_the_inputs_device(api, monkeypatch):
    resident = {"x": linattn.asarray(ROWS["x"], api)}
    monkeypatch.delenv("LINATTN_BACKEND", raising=False)
    assert linattn.run("l2_norm", resident)["out"].device is api
    monkeypatch.setenv("LINATTN_BACKEND", "numpy")
    assert linattn.device().backend == "numpy"
    with pytest.raises(linattn.InputError, match=f"x is on {api.spec}"):
        linattn.run("l2_norm", resident)


@pytest.mark.parametrize(
    ("present", "chosen"),
    [
        ("opencl PoCL cpu 0, vulkan llvmpipe cpu 1", "opencl PoCL"),
        ("vulkan llvmpipe cpu 1", "numpy NumPy"),
        ("opencl PoCL cpu 0, vulkan Mali gpu 0", "vulkan Mali"),
        ("opencl Radeon gpu 1, vulkan Radeon gpu 1", "vulkan Radeon"),
        ("opencl NVIDIA gpu 1, vulkan NVIDIA gpu 1", "opencl NVIDIA"),
        ("opencl Radeon gpu 1, vulkan Iris gpu 0", "opencl Radeon"),
    ],
)
def test_auto_prefers_a_gpu_then_cpu_opencl(present, chosen, monkeypatch):
    rows = [row.split() for row in present.split(", ")]
    infos = [DeviceInfo(backend, backend, name, kind, rank=int(rank)) for backend, name, kind, rank in rows]
    monkeypatch.setattr(selection, "found", lambda backend: tuple(i for i in infos if i.backend == backend))
    monkeypatch.setattr(selection, "_last_resort", lambda: backends.discover("numpy")[0])
    best = selection._automatic.__wrapped__()
    assert f"{best.backend} {best.name}" == chosen


WITHOUT_DRIVERS = """
import sys
{prelude}
import numpy as np, linattn
assert not any(sys.modules.get(name) for name in ("pyopencl", "vulkan", "kp", "torch"))
assert [info.spec for info in linattn.devices()] == ["numpy"]
print(linattn.run("l2_norm", dict(x=np.ones((1, 1, 1, 4))))["out"].round(3).sum())
for backend in ("opencl", "vulkan", "kompute"):
    try:
        linattn.device(backend)
    except linattn.BackendError as error:
        print(error)
"""


@pytest.mark.parametrize(
    "prelude", ["", "sys.modules.update(pyopencl=None, vulkan=None)"], ids=["drivers", "bindings"]
)
def test_linattn_works_without(prelude, no_drivers):
    done = machine.python("-c", WITHOUT_DRIVERS.format(prelude=prelude), env=no_drivers)
    assert done.returncode == 0, done.stderr
    total, *refusals = done.stdout.splitlines()
    assert total == "2.0"
    assert len(refusals) == 3
    assert all("install" in refusal for refusal in refusals)
    assert done.stderr.count("UserWarning") == 1 and done.stderr.startswith("<string>:7: ")
    assert refusals[0] in done.stderr and refusals[1] in done.stderr
    assert prelude or all(no_drivers["VK_DRIVER_FILES"] in refusal for refusal in refusals[:2])


FALLING_BACK = """
import warnings, linattn
from linattn.runtime.selection import model_device
warnings.simplefilter("always")
print(linattn.device().spec, linattn.device().spec, model_device("auto", True).spec)
linattn.device("opencl")
"""


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("XDG_CACHE_HOME", "/proc/absent", "cannot write to its cache folder /proc/absent/pocl"),
        ("POCL_CACHE_DIR", "/proc", "cannot write to its cache folder /proc "),  # PoCL still lists its device
        ("POCL_CACHE_DIR", "", "cannot write to its cache folder  ("),
        ("POCL_DEVICES", "none", "Portable Computing Language lists no device"),
    ],
)
def test_a_driver_that_cannot_work_is_not_called_absent(variable, value, cause, no_drivers, monkeypatch):
    if [info.driver[:8] for info in linattn.devices() if info.backend == "opencl"] != ["Portable"]:
        pytest.skip("PoCL is not the only OpenCL driver")
    del no_drivers["OCL_ICD_VENDORS"]
    monkeypatch.delenv("POCL_CACHE_DIR", raising=False)
    changes = no_drivers | {"LINATTN_BACKEND": "", variable: value}
    done = machine.python("-c", FALLING_BACK, env=changes)
    assert done.stdout == "numpy numpy numpy\n"
    warned, raised = done.stderr.split("Traceback")
    assert warned.count("UserWarning") == 1 and cause in warned
    assert "BackendError: " in raised and cause in raised


@pytest.mark.parametrize("nbytes", [0, 1, 7, 2**16 + 1, 2**24 + 5])
def test_bytes_come_back_as_they_went(backend, nbytes):
    data = np.random.default_rng(nbytes).integers(0, 256, nbytes, np.uint8)
    sent = data.copy()
    array = linattn.asarray(sent, backend)
    sent[:] = 0
    np.testing.assert_array_equal(array.numpy(), data)


def test_a_partial_write_keeps_what_a_kernel_wrote(backend):
    out = linattn.run("l2_norm", {"x": linattn.asarray(ROWS["x"], backend)})["out"]
    backend.runtime.write(out.buffer, np.float32([7]), offset=8)
    np.testing.assert_allclose(out.numpy().ravel()[:4], [0.25, 0.25, 7, 0.25], rtol=1e-5)


def test_more_buffers_than_vulkan_allows_allocations():
    device = reopened(machine.open_device("vulkan"))
    heap = device.runtime.driver._heap
    heap._max_blocks = 2
    arrays = [linattn.asarray(np.int32([n]), device) for n in range(5000)]
    assert [int(arrays[n].numpy()[0]) for n in (0, 2500, 4999)] == [0, 2500, 4999]
    large = device.runtime.pool.take(2**25)
    with pytest.raises(OutOfMemoryError, match="allocations that Vulkan allows"):
        device.runtime.pool.take(2**25)
    del arrays, large
    device.trim()
    assert len(heap._blocks) == 1


@pytest.mark.parametrize(
    ("call", "result", "message"),
    [
        ("vkQueueSubmit", -4, "submitting work: VK_ERROR_DEVICE_LOST"),
        ("vkWaitForFences", -4, "waiting for the device: VK_ERROR_DEVICE_LOST"),
        ("vkWaitForFences", 2, "waiting for the device: VK_TIMEOUT"),
    ],
)
def test_a_lost_vulkan_device_is_an_error_from_then_on(call, result, message, monkeypatch):
    device = reopened(machine.open_device("vulkan"))
    linattn.run("l2_norm", ROWS, device)
    with monkeypatch.context() as patch:
        replace_vulkan_calls(patch, "queue", **{call: lambda *_: result})
        with pytest.raises(linattn.BackendError, match=message):
            linattn.run("l2_norm", ROWS, device)
    with pytest.raises(linattn.BackendError, match="unusable until the process restarts"):
        linattn.run("l2_norm", ROWS, device)


def test_a_vulkan_device_that_reports_success_and_does_nothing_is_lost(monkeypatch):
    array = linattn.asarray(ROWS["x"], reopened(machine.open_device("vulkan")))
    array.numpy()
    replace_vulkan_calls(monkeypatch, "queue", vkQueueSubmit=lambda *_: 0, vkWaitForFences=lambda *_: 0)
    with pytest.raises(linattn.BackendError, match="VK_ERROR_DEVICE_LOST"):
        array.numpy()


def test_a_failed_vulkan_compile_names_the_kernel_and_leaves_the_device_usable(monkeypatch):
    device = reopened(machine.open_device("vulkan"))
    with monkeypatch.context() as patch:
        replace_vulkan_calls(patch, "pipelines", vkCreateComputePipelines=lambda *_: -13)
        with pytest.raises(linattn.BackendError, match="compiling l2_norm: VK_ERROR_UNKNOWN"):
            linattn.run("l2_norm", ROWS, device)
    np.testing.assert_allclose(linattn.run("l2_norm", ROWS, device)["out"], 0.25, rtol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_failed_opencl_compile_carries_the_compilers_message():
    code = Code("broken", "__kernel void broken() { no_such_name = 1; }", (), 1, 0, 0, False)
    with pytest.raises(linattn.BackendError, match=r"(?s)compiling broken.*no_such_name"):
        machine.open_device("opencl").runtime.driver.compile(code)


def test_a_refused_opencl_launch_carries_the_drivers_message():
    device = reopened(machine.open_device("opencl"))
    linattn.run("l2_norm", ROWS, device)
    device.trim()
    for pipeline in device.runtime.pipelines.values():
        pipeline.group = (2 * device.caps.max_group_size, 1)
    with pytest.raises(linattn.BackendError, match=r"launching l2_norm.*INVALID_WORK"):
        linattn.run("l2_norm", ROWS, device)


def test_a_kp_that_does_not_fit_numpy_is_refused(tmp_path):
    machine.open_device("vulkan")
    built = list(machine.ROOT.glob(".venv-kompute/lib/*/site-packages/kp.*.so"))
    if not built or np.__version__.startswith("1."):
        machine.missing("this needs NumPy 2, and the kp that tools/test builds for NumPy 1")
    (tmp_path / built[0].name).symlink_to(built[0])
    script = f"import sys; sys.path.append({str(tmp_path)!r}); import linattn, logging\n"
    script += "assert 'kompute' not in [info.backend for info in linattn.devices()]\n"
    script += "assert not logging.root.handlers\nlinattn.device('kompute')"
    last_line = machine.python("-c", script).stderr.splitlines()[-1]
    assert "BackendError: this build of kp returns wrong data" in last_line
    assert "numpy<2" in last_line


@pytest.mark.kompute
def test_a_kompute_device_that_does_nothing_is_lost():
    device = reopened(machine.open_device("kompute"))
    out = linattn.run("l2_norm", {"x": linattn.asarray(ROWS["x"], device)})["out"]
    device.runtime.driver._sequence = type("Ignoring", (), {"eval": lambda *_: None})()
    with pytest.raises(linattn.BackendError, match="the device is lost"):
        out.numpy()


@pytest.mark.kompute
def test_kompute_refuses_an_array_that_one_binding_cannot_hold():
    device = machine.open_device("kompute")
    with pytest.raises(linattn.BackendError, match=f"allows {device.caps.max_binding_bytes}"):
        device.runtime.pool.take(device.caps.max_binding_bytes + 1)


def test_small_copies_through_arguments_and_pinned_memory():
    """Only NVIDIA's driver gets these, but they work on any."""
    device = reopened(machine.open_device("opencl"))
    runtime, driver = device.runtime, device.runtime.driver
    module = importlib.import_module("linattn.backends.opencl_small_copies")
    driver._small_copies = module.SmallCopies(driver.queue, driver._launcher)
    rng = np.random.default_rng(0)
    expected = np.zeros(70_000, np.uint8)
    buffer, reads = runtime.upload(expected), []
    for offset, size in [(0, 4), (8, 4000), (100, 4004), (20, 16000), (24, 16004), (3, 8), (40, 7)]:
        expected[offset : offset + size] = rng.integers(256, size=size)
        runtime.write(buffer, expected[offset : offset + size], offset)
        reads += [(runtime.read_later(buffer, count), expected[:count].copy()) for count in (20_000, 70_000)]
    for read, wanted in reversed(reads):
        np.testing.assert_array_equal(read(), wanted)
    del reads, read
    assert len(driver._small_copies._idle_pinned) == 7


def test_launches_straight_through_the_opencl_loader():
    """NVIDIA's driver and PoCL get this launcher, which works on any."""
    device = reopened(machine.open_device("opencl"))
    driver = device.runtime.driver
    driver._launcher = importlib.import_module("linattn.backends.opencl_launch").NativeLauncher(driver.queue)
    model, (tokens,) = hybrid.started(device, 63)
    step = hybrid.Decoder(model, device, [7])
    hybrid.assert_outputs(step([8]), [[*tokens, 7, 8]])
    device.trim()
    for pipeline in device.runtime.pipelines.values():
        pipeline.group = (2 * device.caps.max_group_size, 1)
    with pytest.raises(linattn.BackendError, match=r"launching delta.*INVALID_WORK"):
        step([9])
    hybrid.assert_holds(model, [[*tokens, 7, 8]])
