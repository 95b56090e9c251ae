"""The drivers and tools that tools/test installs, and how tests reach them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import linattn

ROOT = Path(__file__).resolve().parent.parent
VULKAN_TOOLS = ROOT / ".venv-vulkan"

# For tests that make hundreds of states: kp builds its pipelines again for each new buffer.
without_kompute = pytest.mark.parametrize("backend", ["numpy", "opencl", "vulkan"], indirect=True)


def add_vulkan_drivers():
    """Lets the loader find two drivers that are not registered with it.

    The newer lavapipe comes first, since it cannot load after the system's libxcb has.
    """
    manifests = [
        *VULKAN_TOOLS.glob("share/vulkan/icd.d/*.json"),
        *Path("/usr/lib/chromium").glob("vk_swiftshader_icd.json"),
    ]
    if manifests:
        os.environ.setdefault("VK_ADD_DRIVER_FILES", os.pathsep.join(map(str, manifests)))


def missing(reason):
    """Skips the test, except in CI, where everything must be there."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def open_device(spec):
    try:
        return linattn.device(spec)
    except linattn.BackendError as error:
        missing(str(error))


def lavapipe(matrix):
    """The lavapipe that has cooperative matrices, or the one that has none."""
    for info in linattn.devices():
        is_lavapipe = info.backend == "vulkan" and "llvmpipe" in info.name
        if is_lavapipe and ("matrix" in info.handle.caps.features) == matrix:
            return linattn.device(info)
    missing(f"there is no lavapipe {'with' if matrix else 'without'} cooperative matrices")


def in_pieces(device, piece=(8, 8, 8)):
    """The device as one without a square tile is used: with tiles of 16 made of smaller ones."""
    return device.variant(features=device.caps.features | {"pieces"}, matrix_tile=16, matrix_piece=piece)


def tool(name, folder=None):
    """The path of a program, on PATH or in `folder`."""
    return shutil.which(name, path=folder) or missing(f"{name} is not installed")


def vulkan_tool(name):
    return tool(name, VULKAN_TOOLS / "bin")


def python(*arguments, env=None, cwd=ROOT, under=()):
    """Runs Python in a new process, with `env` added to the environment."""
    command = [*under, sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True, timeout=900
    )
