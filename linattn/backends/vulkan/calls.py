"""The Vulkan binding, called below its wrappers, which cost more than a launch does."""

from __future__ import annotations

import functools
from typing import Any

from linattn.backends import advice
from linattn.backends.vulkan import loader
from linattn.errors import BackendError, OutOfMemoryError

vk = loader.binding()
ffi, lib = vk.ffi, vk.lib
NULL = ffi.NULL
VERSION_1_1, VERSION_1_2, VERSION_1_3 = (vk.VK_MAKE_VERSION(1, minor, 0) for minor in (1, 2, 3))

_NO_MEMORY = (vk.VK_ERROR_OUT_OF_HOST_MEMORY, vk.VK_ERROR_OUT_OF_DEVICE_MEMORY)


def check(result: int, doing: str) -> None:
    """Raises unless a call succeeded."""
    if result != vk.VK_SUCCESS:
        prefixes = ("VK_ERROR_", "VK_TIMEOUT", "VK_INCOMPLETE")
        names = [name for name, value in vars(vk).items() if name.startswith(prefixes) and value == result]
        kind = OutOfMemoryError if result in _NO_MEMORY else BackendError
        raise kind(f"Vulkan failed while {doing}: {names[0] if names else result}")


def create(kind: str, parent: Any, info: Any, doing: str = "") -> Any:
    """Calls `vkCreate<kind>` and returns the new handle."""
    handle = ffi.new(f"Vk{kind}*")
    result = getattr(lib, f"vkCreate{kind}")(parent, ffi.addressof(info), NULL, handle)
    check(result, doing or f"creating a Vk{kind}")
    return handle[0]


def enumerate_all(function: Any, kind: str, *arguments: Any, structure_type: int = 0) -> Any:
    """Makes both calls of Vulkan's count-then-fill pattern and returns the filled array."""
    count = ffi.new("uint32_t*")
    function(*arguments, count, NULL)
    items = ffi.new(f"{kind}[]", count[0])
    if structure_type:
        for item in items:
            item.sType = structure_type
    if count[0]:
        function(*arguments, count, items)
    return items


def chain(*structures: Any) -> Any:
    """Links structures through `pNext` and returns a pointer to the first. The caller keeps them alive."""
    head = NULL
    for structure in reversed(structures):
        structure.pNext = head
        head = ffi.addressof(structure)
    return head


def query_properties(physical: Any, *structures: Any) -> Any:
    """Fills in structures with a device's properties, and returns its core ones."""
    root = vk.VkPhysicalDeviceProperties2()
    lib.vkGetPhysicalDeviceProperties2(physical, chain(root, *structures))
    return ffi.new("VkPhysicalDeviceProperties*", root.properties)  # a copy, since `root` goes


def text(characters: Any) -> str:
    return ffi.string(characters).decode(errors="replace")


def none_found(cause: str) -> BackendError:
    where = advice.settings("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_LOADER_DRIVERS_SELECT")
    return BackendError(f"{cause}{where}: {advice.for_vulkan()}")


@functools.cache
def instance() -> Any:
    available = enumerate_all(lib.vkEnumerateInstanceExtensionProperties, "VkExtensionProperties", NULL)
    # Without this extension the loader hides layered drivers such as MoltenVK.
    wanted = {"VK_KHR_portability_enumeration"} & {text(item.extensionName) for item in available}
    application = vk.VkApplicationInfo(pApplicationName="linattn", apiVersion=VERSION_1_3)
    info = vk.VkInstanceCreateInfo(
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if wanted else 0,
        pApplicationInfo=application,
        ppEnabledExtensionNames=sorted(wanted),
    )
    handle = ffi.new("VkInstance*")
    result = lib.vkCreateInstance(ffi.addressof(info), NULL, handle)
    if result == vk.VK_ERROR_INCOMPATIBLE_DRIVER:
        raise none_found("no Vulkan driver could be loaded")
    check(result, "starting its drivers")
    return handle[0]
