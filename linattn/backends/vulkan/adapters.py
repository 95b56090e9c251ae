"""Finds Vulkan devices, reads their limits and opens them with the features that shaders use."""

from __future__ import annotations

import functools
from typing import Any

from linattn.backends.base import VENDORS, Capabilities, DeviceInfo
from linattn.backends.vulkan.calls import INSTALL, NULL, chain, create, enumerate_all, ffi, lib, text, vk
from linattn.errors import BackendError

_VERSION_1_1, _VERSION_1_2, _VERSION_1_3 = (vk.VK_MAKE_VERSION(1, minor, 0) for minor in (1, 2, 3))
_SHUFFLES = (
    vk.VK_SUBGROUP_FEATURE_BASIC_BIT
    | vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
    | vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT
)
_MATRIX_EXTENSION = "VK_KHR_cooperative_matrix"
_PORTABILITY_EXTENSION = "VK_KHR_portability_subset"


@functools.cache
def _instance() -> Any:
    available = enumerate_all(lib.vkEnumerateInstanceExtensionProperties, "VkExtensionProperties", NULL)
    # Without this extension the loader hides layered drivers such as MoltenVK.
    wanted = {"VK_KHR_portability_enumeration"} & {text(item.extensionName) for item in available}
    application = vk.VkApplicationInfo(pApplicationName="linattn", apiVersion=_VERSION_1_3)
    info = vk.VkInstanceCreateInfo(
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if wanted else 0,
        pApplicationInfo=application,
        ppEnabledExtensionNames=sorted(wanted),
    )
    handle = ffi.new("VkInstance*")
    if lib.vkCreateInstance(ffi.addressof(info), NULL, handle) != vk.VK_SUCCESS:
        raise BackendError(f"no Vulkan driver was found: {INSTALL}")
    return handle[0]


class Adapter:
    """A physical device of Vulkan 1.1 or later."""

    def __init__(self, index: int, physical: Any, version: int, family: int, timestamp_bits: int) -> None:
        self.index = index  # among all of the loader's devices
        self.physical = physical
        self.family = family
        self.timestamp_bits = timestamp_bits
        listed = enumerate_all(
            lib.vkEnumerateDeviceExtensionProperties, "VkExtensionProperties", physical, NULL
        )
        self._extensions = {text(item.extensionName) for item in listed}

        self._subgroup = vk.VkPhysicalDeviceSubgroupProperties()
        self._allocation = vk.VkPhysicalDeviceMaintenance3Properties()
        self._driver = vk.VkPhysicalDeviceDriverProperties()
        self._widths = vk.VkPhysicalDeviceSubgroupSizeControlProperties()
        self._root = vk.VkPhysicalDeviceProperties2()
        wanted = [self._root, self._subgroup, self._allocation]
        wanted += [self._driver] * (version >= _VERSION_1_2) + [self._widths] * (version >= _VERSION_1_3)
        lib.vkGetPhysicalDeviceProperties2(physical, chain(*wanted))
        self.properties = self._root.properties

        self._core12 = vk.VkPhysicalDeviceVulkan12Features()
        self._core13 = vk.VkPhysicalDeviceVulkan13Features()
        self._matrix = vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR()
        if version >= _VERSION_1_3:
            wanted = [vk.VkPhysicalDeviceFeatures2(), self._core12, self._core13]
            wanted += [self._matrix] * (_MATRIX_EXTENSION in self._extensions)
            lib.vkGetPhysicalDeviceFeatures2(physical, chain(*wanted))

        self.fixes_width = bool(
            self._core13.subgroupSizeControl
            and self._core13.computeFullSubgroups
            and self._widths.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
        )
        self.is_cpu = self.properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
        self.caps = self._capabilities()

    def describe(self, index: int) -> DeviceInfo:
        properties = self.properties
        driver = f"{text(self._driver.driverName)} {text(self._driver.driverInfo)}".strip()
        version = f"Vulkan {properties.apiVersion >> 22 & 127}.{properties.apiVersion >> 12 & 1023}"
        discrete = properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
        return DeviceInfo(
            f"vulkan:{index}",
            "vulkan",
            text(properties.deviceName),
            "cpu" if self.is_cpu else "gpu",
            f"{driver or hex(properties.driverVersion)} ({version})",
            rank=int(discrete or "llvmpipe" in text(properties.deviceName)),
            handle=self,
        )

    def seconds(self, start: int, end: int) -> float:
        """The time between two timestamps."""
        return (end - start) % 2**self.timestamp_bits * self.properties.limits.timestampPeriod * 1e-9

    def _subgroup_size(self) -> int:
        """The width that every subgroup is certain to have, or 0 if there is none."""
        subgroup = self._subgroup
        if not subgroup.supportedStages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
            return 0
        if subgroup.supportedOperations & _SHUFFLES != _SHUFFLES or subgroup.subgroupSize < 4:
            return 0
        if self.fixes_width:
            return min(max(32, self._widths.minSubgroupSize), self._widths.maxSubgroupSize)
        # Intel's compilers choose a width for each shader, whatever the device reports.
        return 0 if VENDORS.get(self.properties.vendorID) == "intel" else subgroup.subgroupSize

    def _matrix_tile(self) -> int:
        core = self._core12
        needed = (core.shaderFloat16, core.vulkanMemoryModel, core.vulkanMemoryModelDeviceScope)
        if not (self._matrix.cooperativeMatrix and self.fixes_width and all(needed)):
            return 0
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        query = ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(_instance(), name.encode()))
        shapes = enumerate_all(
            query,
            "VkCooperativeMatrixPropertiesKHR",
            self.physical,
            structure_type=vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR,
        )
        half, single = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
        sides = [
            shape.MSize
            for shape in shapes
            if shape.MSize == shape.NSize == shape.KSize in (8, 16)
            and (shape.AType, shape.BType, shape.CType, shape.ResultType) == (half, half, single, single)
            and shape.scope == vk.VK_SCOPE_SUBGROUP_KHR
        ]
        return max(sides, default=0)

    def _capabilities(self) -> Capabilities:
        limits = self.properties.limits
        width = self._subgroup_size()
        tile = self._matrix_tile() if width else 0
        discrete = self.properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
        group_size = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
        if width and self.fixes_width:
            group_size = min(group_size, width * self._widths.maxComputeWorkgroupSubgroups)
        return Capabilities(
            "spirv",
            vendor=VENDORS.get(self.properties.vendorID, ""),
            features=frozenset(["subgroup"] * bool(width) + ["matrix"] * bool(tile)),
            subgroup_size=width,
            matrix_tile=tile,
            max_groups=min(limits.maxComputeWorkGroupCount[0], limits.maxComputeWorkGroupCount[1]),
            max_group_size=group_size,
            max_shared_bytes=limits.maxComputeSharedMemorySize,
            max_binding_bytes=limits.maxStorageBufferRange,
            max_allocation_bytes=self._allocation.maxMemoryAllocationSize,
            max_allocations=limits.maxMemoryAllocationCount,
            max_push_bytes=limits.maxPushConstantsSize,
            max_buffers=limits.maxPerStageDescriptorStorageBuffers,
            alignment=max(16, limits.minStorageBufferOffsetAlignment),
            # Older lavapipe ends an invocation's loops after 65,535 iterations, with no error.
            max_loop=60000 if self.is_cpu else 2**31 - 1,
            max_work=2e11 if discrete else 2e9 if self.is_cpu else 2e10,
        )

    def open(self) -> Any:
        """Creates a logical device with one compute queue."""
        features, extensions = [], sorted({_PORTABILITY_EXTENSION} & self._extensions)
        if self.fixes_width:
            features.append(
                vk.VkPhysicalDeviceVulkan13Features(subgroupSizeControl=1, computeFullSubgroups=1)
            )
        if "matrix" in self.caps.features:
            extensions.append(_MATRIX_EXTENSION)
            features += [
                vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(cooperativeMatrix=1),
                vk.VkPhysicalDeviceVulkan12Features(
                    shaderFloat16=1, vulkanMemoryModel=1, vulkanMemoryModelDeviceScope=1
                ),
            ]
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.family, queueCount=1, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions)
        info.pNext = chain(*features)
        return create("Device", self.physical, info, f"opening {text(self.properties.deviceName)}")


def discover() -> list[DeviceInfo]:
    adapters = []
    devices = enumerate_all(lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", _instance())
    for index, physical in enumerate(devices):
        properties = ffi.new("VkPhysicalDeviceProperties*")
        lib.vkGetPhysicalDeviceProperties(physical, properties)
        families = enumerate_all(
            lib.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", physical
        )
        compute = [i for i, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
        if compute and properties.apiVersion >= _VERSION_1_1:
            bits = families[compute[0]].timestampValidBits
            adapters.append(Adapter(index, physical, properties.apiVersion, compute[0], bits))
    if not adapters:
        raise BackendError(f"no device with Vulkan 1.1 or later was found: {INSTALL}")
    return [adapter.describe(index) for index, adapter in enumerate(adapters)]
