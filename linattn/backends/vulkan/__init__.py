"""Vulkan 1.1 and later through the `vulkan` binding."""

from linattn.backends.vulkan.adapters import discover
from linattn.backends.vulkan.driver import VulkanDriver as connect

__all__ = ["connect", "discover"]
