"""What other drivers and systems do differently, as far as it can be staged here."""

import ctypes.util
import platform
import sys
from pathlib import Path

import machine
import numpy as np
import pytest

import linattn
from linattn import backends
from linattn.backends import advice
from linattn.errors import OutOfMemoryError


def test_float16_results_are_rounded_to_nearest_where_the_driver_may_truncate():
    device = machine.open_device("vulkan")
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    near = [np.nextafter(ties, np.float32(towards)) for towards in (0, np.inf)]
    values = np.concatenate([halves, ties, *near, np.float32([65519.9, 65520, 1e30, np.inf, np.nan])])
    values = np.resize(np.concatenate([values, -values]), (1, 8192, 1, 32))
    cache = linattn.KVCache(k_format="float16", v_format="float16")
    linattn.run("kv_cache_update", {"k": values, "v": values}, device, state=cache)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(cache.arrays()["k"], values.astype(np.float16))


@pytest.mark.parametrize(
    ("vendor", "driver", "fewest_lanes", "has_mixed_dot", "is_slow"),
    [
        ("amd", "AMD_PROPRIETARY", 32, False, True),  # RDNA2
        ("amd", "AMD_PROPRIETARY", 32, True, False),  # RDNA3
        ("amd", "MESA_RADV", 32, True, False),
        ("intel", "INTEL_OPEN_SOURCE_MESA", 8, True, True),  # Arc A-series
        ("intel", "INTEL_PROPRIETARY_WINDOWS", 16, True, False),  # Xe2
        ("nvidia", "NVIDIA_PROPRIETARY", 32, False, False),
    ],
)
def test_matrix_units_that_are_slow_are_left_out(vendor, driver, fewest_lanes, has_mixed_dot, is_slow):
    machine.open_device("vulkan")
    from linattn.backends.vulkan.features import are_matrices_slow, vk

    driver = getattr(vk, f"VK_DRIVER_ID_{driver}")
    assert are_matrices_slow(vendor, driver, fewest_lanes, has_mixed_dot) == is_slow


def test_an_old_moltenvk_is_refused(monkeypatch):
    info = machine.open_device("vulkan").info
    from linattn.backends.vulkan.calls import vk

    old = vk.VkPhysicalDeviceDriverProperties(driverID=vk.VK_DRIVER_ID_MOLTENVK, driverInfo=b"1.2.11")
    monkeypatch.setattr(info.handle, "_driver", old)
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(linattn.BackendError, match=r"MoltenVK is 1\.2\.11: .*MoltenVK 1\.3 or later"):
        backends.connect(info)


def test_an_integrated_gpu_goes_on_in_the_hosts_memory_when_its_own_heap_is_full(monkeypatch):
    heap = backends.connect(machine.lavapipe(matrix=False).info)._heap
    from linattn.backends.vulkan import heap as module

    # As on an AMD APU. Both types are then taken from the one that this driver has.
    kinds, real = heap._types, module.lib
    kinds.memoryTypeCount = kinds.memoryHeapCount = 2
    kinds.memoryHeaps[0].size, kinds.memoryHeaps[1].size, kinds.memoryHeaps[1].flags = 2**28, 2**29, 0
    kinds.memoryTypes[1].heapIndex, kinds.memoryTypes[1].propertyFlags = 1, module._MAPPABLE

    class Library:
        def __getattr__(self, name):
            return getattr(real, name)

        def vkGetBufferMemoryRequirements(self, device, buffer, needs):
            real.vkGetBufferMemoryRequirements(device, buffer, needs)
            needs.memoryTypeBits = 3

        def vkAllocateMemory(self, device, info, *rest):
            info.memoryTypeIndex = 0
            return real.vkAllocateMemory(device, info, *rest)

    monkeypatch.setattr(module, "lib", Library())
    taken = [heap.allocate(100 * 2**20) for _ in range(4)]
    assert [block.heap for block in heap._blocks] == [0, 0, 1, 1]
    assert heap.total_bytes() == 2**28 + 2**29
    with pytest.raises(OutOfMemoryError, match="no heap has that much left"):
        heap.allocate(2**30)
    for each in taken:
        heap.free(each)


def test_the_sdks_loader_is_found_when_the_systems_does_not_load(tmp_path):
    machine.open_device("vulkan")
    name = ctypes.util.find_library("vulkan")
    loaded = next(x.split()[-1] for x in Path("/proc/self/maps").read_text().splitlines() if name in x)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / name).symlink_to(loaded)
    (tmp_path / name).write_text("not a library")
    script = "import linattn; print(linattn.run('l2_norm', dict(x=[[[[3.0, 4.0]]]]), 'vulkan')['out'].sum())"
    broken = {"LD_LIBRARY_PATH": str(tmp_path)}
    assert "Vulkan cannot be loaded" in machine.python("-c", script, env=broken).stderr
    done = machine.python("-c", script, env=broken | {"VULKAN_SDK": str(tmp_path)})
    assert float(done.stdout or "nan") == pytest.approx(1.4, rel=1e-5), done.stderr


@pytest.mark.parametrize(
    ("system", "processor", "named", "unnamed"),
    [
        ("darwin", "arm64", "brew install molten-vk", ("apt", "pyopencl[pocl]")),
        ("win32", "AMD64", "GPU's maker", ("apt", "brew", "pyopencl[pocl]")),
        ("win32", "ARM64", "no wheel", ("apt", "brew", "pip install")),
        ("linux", "aarch64", "apt install pocl-opencl-icd", ("brew", "pyopencl[pocl]")),
        ("linux", "x86_64", "pyopencl[pocl]", ("brew",)),
    ],
)
def test_advice_names_only_what_the_system_can_install(system, processor, named, unnamed, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: processor)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        text = advice.for_vulkan() + advice.for_opencl() + advice.for_pyopencl()
    assert named in text and not any(each in text for each in unnamed)
