"""The optional parts of Vulkan that shaders use: which of them a device has, and how to enable them."""

from __future__ import annotations

from typing import Any

from linattn.backends.vulkan.calls import (
    NULL,
    VERSION_1_2,
    VERSION_1_3,
    chain,
    enumerate_all,
    ffi,
    instance,
    lib,
    query_properties,
    text,
    vk,
)

_SHUFFLES = (
    vk.VK_SUBGROUP_FEATURE_BASIC_BIT
    | vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
    | vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT
)
_COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT
_WIDTH_EXTENSION = "VK_EXT_subgroup_size_control"  # part of Vulkan 1.3
_MATRIX_EXTENSION = "VK_KHR_cooperative_matrix"
_BFLOAT_EXTENSION = "VK_KHR_shader_bfloat16"
_PORTABILITY_EXTENSION = "VK_KHR_portability_subset"
_BFLOAT = 1000141000  # both the extension's structure type and its component type


Shape = tuple[int, int, int]  # M, N and K
# In order of preference. Any that is not square becomes pieces of a tile of 16.
_SHAPES = ((16, 16, 16), (8, 16, 16), (16, 8, 16), (8, 8, 16), (16, 16, 8), (16, 8, 8), (8, 16, 8), (8, 8, 8))


def _bfloat_features(enabled: int) -> Any:
    """The binding predates the extension, so a structure of the same layout stands in.

    Its first and third flags are shaderBFloat16Type and shaderBFloat16CooperativeMatrix.
    """
    return vk.VkPhysicalDeviceMultiviewFeatures(
        sType=_BFLOAT, multiview=enabled, multiviewTessellationShader=enabled
    )


def _tiles(physical: Any) -> set[tuple[Shape, int]]:
    """The shape and operand type of each subgroup tile that sums in float32."""
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    shapes = enumerate_all(
        ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(instance(), name.encode())),
        "VkCooperativeMatrixPropertiesKHR",
        physical,
        structure_type=vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR,
    )
    return {
        ((shape.MSize, shape.NSize, shape.KSize), shape.AType)
        for shape in shapes
        if shape.AType == shape.BType
        and shape.CType == shape.ResultType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR
        and shape.scope == vk.VK_SCOPE_SUBGROUP_KHR
    }


def are_matrices_slow(vendor: str, driver: int, fewest_lanes: int, has_mixed_dot: bool) -> bool:
    """Whether a device reports cooperative matrices that are emulated, or slower than plain arithmetic.

    AMD's own drivers emulate them before RDNA3, which brought dot products of mixed signs. On Intel they
    are slow before Xe2, which dropped subgroups of 8.
    """
    if driver in (vk.VK_DRIVER_ID_AMD_PROPRIETARY, vk.VK_DRIVER_ID_AMD_OPEN_SOURCE):
        return not has_mixed_dot
    return vendor == "intel" and fewest_lanes < 16


class Features:
    """`names` are those of `Capabilities.features`. Without any, only core Vulkan 1.1 is used."""

    def __init__(self, physical: Any, version: int, vendor: str, driver: int) -> None:
        self.names: set[str] = set()
        self.subgroup_size = 0
        self.matrix_tile = 0
        self.matrix_piece: Shape = (0, 0, 0)
        self.max_subgroups = 0  # in a group; set only where pipelines must ask for their subgroup size
        self._votes = False  # whether subgroups are used and can vote, as matrix kernels need
        self._physical = physical
        self._version = version
        self._vendor = vendor
        self._fewest_lanes = 0
        self._has_mixed_dot = False
        listed = enumerate_all(
            lib.vkEnumerateDeviceExtensionProperties, "VkExtensionProperties", physical, NULL
        )
        self._extensions = {text(item.extensionName) for item in listed}
        if version >= VERSION_1_3 or _WIDTH_EXTENSION in self._extensions:
            self._find_subgroups()
        if "subgroup" in self.names and version >= VERSION_1_3:
            self._find_dot_products()
        if version >= VERSION_1_2 and self._query(vk.VkPhysicalDeviceVulkan12Features()).shaderFloat16:
            self.names.add("half")
        has_matrices = self._votes and version >= VERSION_1_3 and _MATRIX_EXTENSION in self._extensions
        if has_matrices and not are_matrices_slow(vendor, driver, self._fewest_lanes, self._has_mixed_dot):
            self._find_matrices()

    def _query(self, structure: Any) -> Any:
        root = vk.VkPhysicalDeviceFeatures2()
        lib.vkGetPhysicalDeviceFeatures2(self._physical, chain(root, structure))
        return structure

    def _find_subgroups(self) -> None:
        """Shaders need full subgroups of a known width, which only subgroup size control promises."""
        subgroup = vk.VkPhysicalDeviceSubgroupProperties()
        widths = vk.VkPhysicalDeviceSubgroupSizeControlProperties()
        query_properties(self._physical, subgroup, widths)
        control = self._query(vk.VkPhysicalDeviceSubgroupSizeControlFeatures())
        shuffles = (
            subgroup.supportedStages & _COMPUTE and subgroup.supportedOperations & _SHUFFLES == _SHUFFLES
        )
        if not (control.computeFullSubgroups and shuffles and subgroup.subgroupSize >= 4):
            return
        self.names.add("subgroup")
        self.subgroup_size = subgroup.subgroupSize
        self._fewest_lanes = widths.minSubgroupSize
        self._votes = bool(subgroup.supportedOperations & vk.VK_SUBGROUP_FEATURE_VOTE_BIT)
        if control.subgroupSizeControl and widths.requiredSubgroupSizeStages & _COMPUTE:
            # An Intel thread's registers are shared by its lanes, so there the fewest lanes spill least.
            wanted = 8 if self._vendor == "intel" else 32
            self.subgroup_size = min(max(wanted, widths.minSubgroupSize), widths.maxSubgroupSize)
            self.max_subgroups = widths.maxComputeWorkgroupSubgroups

    def _find_dot_products(self) -> None:
        """A software driver's count though they are not accelerated, so that the kernels get checked."""
        speeds = vk.VkPhysicalDeviceShaderIntegerDotProductProperties()
        is_software = query_properties(self._physical, speeds).deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
        self._has_mixed_dot = bool(speeds.integerDotProduct4x8BitPackedMixedSignednessAccelerated)
        if self._query(vk.VkPhysicalDeviceShaderIntegerDotProductFeatures()).shaderIntegerDotProduct and (
            speeds.integerDotProduct4x8BitPackedSignedAccelerated or is_software
        ):
            self.names.add("dot")

    def _find_matrices(self) -> None:
        core = self._query(vk.VkPhysicalDeviceVulkan12Features())
        matrix = self._query(vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR())
        needed = (core.shaderFloat16, core.vulkanMemoryModel, core.vulkanMemoryModelDeviceScope)
        if not (matrix.cooperativeMatrix and all(needed)):
            return
        tiles = _tiles(self._physical)
        shape = next((shape for shape in _SHAPES if (shape, vk.VK_COMPONENT_TYPE_FLOAT16_KHR) in tiles), None)
        if shape is None:
            return
        self.names.add("matrix")
        self.matrix_tile = max(shape)
        if min(shape) < max(shape):
            self.names.add("pieces")
            self.matrix_piece = shape
        if _BFLOAT_EXTENSION in self._extensions and (shape, _BFLOAT) in tiles:
            bfloat = self._query(_bfloat_features(0))
            if bfloat.multiview and bfloat.multiviewTessellationShader:
                self.names.add("bfloat")

    @property
    def has_budget(self) -> bool:
        return "VK_EXT_memory_budget" in self._extensions

    def request(self) -> tuple[list[str], list[Any]]:
        """The extensions and feature structures with which to create the device."""
        extensions, structures = sorted({_PORTABILITY_EXTENSION} & self._extensions), []
        if "subgroup" in self.names:
            extensions += [_WIDTH_EXTENSION] * (self._version < VERSION_1_3)
            structures.append(
                vk.VkPhysicalDeviceSubgroupSizeControlFeatures(
                    subgroupSizeControl=int(self.max_subgroups > 0), computeFullSubgroups=1
                )
            )
        if "dot" in self.names:
            structures.append(vk.VkPhysicalDeviceShaderIntegerDotProductFeatures(shaderIntegerDotProduct=1))
        if "matrix" in self.names:
            extensions.append(_MATRIX_EXTENSION)
            structures.append(vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(cooperativeMatrix=1))
        if "half" in self.names:
            model = int("matrix" in self.names)
            structures.append(
                vk.VkPhysicalDeviceVulkan12Features(
                    shaderFloat16=1, vulkanMemoryModel=model, vulkanMemoryModelDeviceScope=model
                )
            )
        if "bfloat" in self.names:
            extensions.append(_BFLOAT_EXTENSION)
            structures.append(_bfloat_features(1))
        return extensions, structures
