"""Imports the Vulkan binding, also where the system does not look for the loader."""

from __future__ import annotations

import importlib
import importlib.util
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from linattn.backends import advice
from linattn.errors import BackendError

_INTERFACE = "vulkan._vulkancache"


def _elsewhere() -> list[Path]:
    """The loaders of the Vulkan SDK and of Homebrew."""
    folders = [Path(sdk, "lib")] if (sdk := os.environ.get("VULKAN_SDK")) else []
    home = Path(os.path.expanduser("~"))  # `Path.home` raises for a user who has none
    folders += [Path("/opt/homebrew/lib"), Path("/usr/local/lib"), *home.glob("VulkanSDK/*/macOS/lib")]
    names = ("libvulkan.1.dylib", "libvulkan.so.1")
    return [folder / name for folder in folders for name in names if (folder / name).is_file()]


class _Redirected:
    """The binding opens the loader by a bare name as it is imported, and has no way to be given a path."""

    def __init__(self, ffi: Any, loader: Path) -> None:
        self._ffi, self._loader = ffi, loader

    def dlopen(self, name: str) -> Any:
        return self._ffi.dlopen(str(self._loader))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ffi, name)


def _with_loader(loader: Path) -> Any:
    package: Any = importlib.util.find_spec("vulkan")
    ffi = runpy.run_path(str(Path(package.origin).with_name("_vulkancache.py")))["ffi"]
    redirected: Any = SimpleNamespace(ffi=_Redirected(ffi, loader))
    sys.modules[_INTERFACE] = redirected
    try:
        binding: Any = importlib.import_module("vulkan")
    finally:
        del sys.modules[_INTERFACE]
    binding.ffi = vars(sys.modules["vulkan._vulkan"])["ffi"] = ffi
    return binding


def binding() -> Any:
    try:
        try:
            return importlib.import_module("vulkan")
        except OSError:
            if not (loaders := _elsewhere()):
                raise
            return _with_loader(loaders[0])
    except (ImportError, OSError) as missing:
        raise BackendError(f"Vulkan cannot be loaded ({missing}): {advice.for_vulkan()}") from missing
