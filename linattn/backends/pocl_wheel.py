"""Lets the PoCL of the extra `cpu` compile on a CPU that is newer than its LLVM 14, such as AMD's Zen 5.

LLVM calls such a CPU "generic", and then refuses that name as a target. This PoCL has no setting for the
name, and no later wheel exists, so the name is replaced in its record of the device.
"""

from __future__ import annotations

import ctypes
from typing import Any

_BUILD = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
_DEVICE = "pthread-x86_64-unknown-linux-gnu"
_NAME_AT = 640  # `llvm_cpu` in that build's `_cl_device_id`
# By the floats in a vector. No name is longer than "generic", whose place it takes.
_NAMES = {16: b"skx", 8: b"haswell", 4: b"core2"}


def cpu_name(device: Any) -> ctypes.Array[ctypes.c_char]:
    """The name's own memory. Only for that build."""
    address = ctypes.c_size_t.from_address(device.int_ptr + _NAME_AT).value
    return (ctypes.c_char * len(b"generic\0")).from_address(address)


def name_the_cpu(device: Any) -> None:
    """Leaves every other driver, and every CPU that LLVM knows, as it is."""
    if device.platform.version == _BUILD and _DEVICE in device.version:
        name = cpu_name(device)
        if name.value == b"generic":
            name.value = _NAMES.get(device.native_vector_width_float, _NAMES[4])
