"""What to install on this system when an API has no device."""

from __future__ import annotations

import os
import platform
import sys

_FROM_THE_MAKER = "install the driver from your GPU's maker"


def _is_arm() -> bool:
    return platform.machine().lower() in ("arm64", "aarch64")


def settings(*names: str) -> str:
    """A clause that gives those of the variables that are set, since they can hide an installed driver."""
    given = " and ".join(f"{name}={os.environ[name]}" for name in names if name in os.environ)
    return given and f" with {given}"


def for_vulkan() -> str:
    if sys.platform == "darwin":
        return "install the Vulkan SDK, or MoltenVK 1.3 or later with `brew install molten-vk vulkan-loader`"
    if sys.platform == "win32":
        return f"{_FROM_THE_MAKER}, which has Vulkan"
    return (
        "install the Vulkan loader and your GPU's driver, or lavapipe for the CPU: "
        "`apt install libvulkan1 mesa-vulkan-drivers`, or `dnf install vulkan-loader mesa-vulkan-drivers`"
    )


def for_pyopencl() -> str:
    if sys.platform == "win32" and _is_arm():
        return f"it has no wheel for Windows on Arm, so use Vulkan, and {_FROM_THE_MAKER}"
    return "`pip install pyopencl`"


def for_opencl() -> str:
    if sys.platform == "darwin":
        return "use Vulkan, or install PoCL for the CPU: `conda install -c conda-forge pocl pyopencl`"
    if sys.platform == "win32":
        return f"{_FROM_THE_MAKER}, or Intel's CPU Runtime for OpenCL Applications"
    wheel = "" if _is_arm() else "`pip install 'pyopencl[pocl]'` or "
    return f"install your GPU's OpenCL driver, or PoCL for the CPU: {wheel}`apt install pocl-opencl-icd`"
