"""Finds Vulkan devices, reads their limits and opens them."""

from __future__ import annotations

import re
from typing import Any

from linattn.backends import advice
from linattn.backends.base import LLVMPIPE_LOOPS, VENDORS, Capabilities, DeviceInfo
from linattn.backends.vulkan import calls
from linattn.backends.vulkan.calls import VERSION_1_1, VERSION_1_2, VERSION_1_3, ffi, lib, text, vk
from linattn.backends.vulkan.features import Features
from linattn.errors import BackendError


class Adapter:
    """A physical device of Vulkan 1.1 or later."""

    def __init__(self, index: int, physical: Any, version: int, family: int, timestamp_bits: int) -> None:
        self.index = index  # among all of the loader's devices
        self.physical = physical
        self.family = family
        self.timestamp_bits = timestamp_bits
        self._allocation = vk.VkPhysicalDeviceMaintenance3Properties()
        self._driver = vk.VkPhysicalDeviceDriverProperties()
        self._buffer = vk.VkPhysicalDeviceMaintenance4Properties()
        wanted = [self._allocation]
        wanted += [self._driver] * (version >= VERSION_1_2) + [self._buffer] * (version >= VERSION_1_3)
        self.properties = calls.query_properties(physical, *wanted)
        self.is_cpu = self.properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
        self.is_discrete = self.properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
        # Mesa's driver for Apple's GPUs gives Mesa as the vendor.
        is_apple = text(self.properties.deviceName).startswith("Apple")
        self._vendor = "apple" if is_apple else VENDORS.get(self.properties.vendorID, "")
        self.features = Features(physical, version, self._vendor, self._driver.driverID)
        self.caps = self._capabilities()

    def describe(self, index: int) -> DeviceInfo:
        properties = self.properties
        driver = f"{text(self._driver.driverName)} {text(self._driver.driverInfo)}".strip()
        version = f"Vulkan {properties.apiVersion >> 22 & 127}.{properties.apiVersion >> 12 & 1023}"
        return DeviceInfo(
            f"vulkan:{index}",
            "vulkan",
            text(properties.deviceName),
            "cpu" if self.is_cpu else "gpu",
            f"{driver or hex(properties.driverVersion)} ({version})",
            rank=int(self.is_discrete or "llvmpipe" in text(properties.deviceName)),
            handle=self,
        )

    def seconds(self, start: int, end: int) -> float:
        """The time between two timestamps."""
        return (end - start) % 2**self.timestamp_bits * self.properties.limits.timestampPeriod * 1e-9

    def free_bytes(self, is_local: bool) -> int:
        """Of the device's largest heap, or the host's: what the driver says is left, or else its size."""
        budget, root = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT(), vk.VkPhysicalDeviceMemoryProperties2()
        wanted = [budget] if self.features.has_budget else []
        lib.vkGetPhysicalDeviceMemoryProperties2(self.physical, calls.chain(root, *wanted))
        heaps = root.memoryProperties.memoryHeaps[0 : root.memoryProperties.memoryHeapCount]
        sizes = [
            (heap.size, budget.heapBudget[index] - budget.heapUsage[index] if wanted else heap.size)
            for index, heap in enumerate(heaps)
            if bool(heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT) == is_local
        ]
        return max(0, max(sizes, default=(0, 0))[1])

    def _capabilities(self) -> Capabilities:
        limits, features = self.properties.limits, self.features
        group_size = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
        if features.max_subgroups:
            group_size = min(group_size, features.subgroup_size * features.max_subgroups)
        allocation = self._allocation.maxMemoryAllocationSize
        return Capabilities(
            "spirv",
            vendor=self._vendor,
            features=frozenset(features.names),
            subgroup_size=features.subgroup_size,
            matrix_tile=features.matrix_tile,
            matrix_piece=features.matrix_piece,
            max_groups=min(limits.maxComputeWorkGroupCount[0], limits.maxComputeWorkGroupCount[1]),
            max_group_size=group_size,
            max_shared_bytes=limits.maxComputeSharedMemorySize,
            max_binding_bytes=limits.maxStorageBufferRange,
            max_allocation_bytes=min(allocation, self._buffer.maxBufferSize or allocation) // 256 * 256,
            max_allocations=limits.maxMemoryAllocationCount,
            max_push_bytes=limits.maxPushConstantsSize,
            max_buffers=min(
                limits.maxPerStageDescriptorStorageBuffers,
                limits.maxDescriptorSetStorageBuffers,
                limits.maxPerStageResources,
            ),
            alignment=max(16, limits.minStorageBufferOffsetAlignment),
            max_loop=LLVMPIPE_LOOPS if self.is_cpu else 2**31 - 1,
            max_work=2e11 if self.is_discrete else 2e9 if self.is_cpu else 2e10,
        )

    def open(self, request: tuple[list[str], list[Any]] | None = None) -> Any:
        """Creates a logical device with one compute queue."""
        version = tuple(map(int, re.findall(r"\d+", text(self._driver.driverInfo))[:2]))
        if self._driver.driverID == vk.VK_DRIVER_ID_MOLTENVK and version < (1, 3):
            # It would give arrays the lengths of the shaders' placeholders, without a word.
            raise BackendError(f"MoltenVK is {text(self._driver.driverInfo)}: {advice.for_vulkan()}")
        extensions, features = request or self.features.request()
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.family, queueCount=1, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions)
        info.pNext = calls.chain(*features)
        return calls.create("Device", self.physical, info, f"opening {text(self.properties.deviceName)}")


def discover() -> list[DeviceInfo]:
    adapters = []
    devices = calls.enumerate_all(lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", calls.instance())
    for index, physical in enumerate(devices):
        properties = ffi.new("VkPhysicalDeviceProperties*")
        lib.vkGetPhysicalDeviceProperties(physical, properties)
        families = calls.enumerate_all(
            lib.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", physical
        )
        compute = [i for i, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
        if compute and properties.apiVersion >= VERSION_1_1:
            bits = families[compute[0]].timestampValidBits
            adapters.append(Adapter(index, physical, properties.apiVersion, compute[0], bits))
    if not adapters:
        raise calls.none_found("no device with Vulkan 1.1 or later was found")
    return [adapter.describe(index) for index, adapter in enumerate(adapters)]
