"""The backends, each imported only when asked for, so that linattn imports with no driver.

A backend module has `discover() -> list[DeviceInfo]` and `connect(info) -> Driver`. `discover`
raises a `BackendError` that says what to install when it finds nothing.
"""

from __future__ import annotations

import functools
import importlib

from linattn.backends.base import DeviceInfo, Driver

NAMES = ("opencl", "vulkan", "kompute", "numpy")


@functools.cache
def discover(backend: str) -> tuple[DeviceInfo, ...]:
    """The devices of one backend."""
    return tuple(importlib.import_module(f"{__name__}.{backend}").discover())


def connect(info: DeviceInfo) -> Driver:
    """Opens a device."""
    return importlib.import_module(f"{__name__}.{info.backend}").connect(info)
