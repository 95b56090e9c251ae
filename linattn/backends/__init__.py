"""The backends, each imported only when asked for, so that linattn imports with no driver.

A backend module has `discover() -> list[DeviceInfo]` and `connect(info) -> Driver`. `discover`
raises a `BackendError` that says what to install when it finds nothing.
"""

from __future__ import annotations

import functools
import importlib
import os

from linattn.backends.base import DeviceInfo, Driver
from linattn.errors import BackendError

NAMES = ("opencl", "vulkan", "kompute", "numpy")

_loaded_by: dict[str, int] = {}  # the process in which each backend's devices were found


def refuse_inherited(backend: str) -> None:
    """A driver's threads and its link to the device do not survive `fork`, and a call would hang."""
    if _loaded_by.get(backend, os.getpid()) != os.getpid():
        raise BackendError(
            f"this process was forked after its parent had used or listed {backend} devices, whose drivers "
            "do not work in a forked child: start it with multiprocessing's 'spawn' method"
        )


@functools.cache
def _discovered(backend: str) -> tuple[DeviceInfo, ...]:
    found = tuple(importlib.import_module(f"{__name__}.{backend}").discover())
    if backend != "numpy":
        _loaded_by[backend] = os.getpid()
    return found


def discover(backend: str) -> tuple[DeviceInfo, ...]:
    """The devices of one backend."""
    refuse_inherited(backend)
    return _discovered(backend)


def connect(info: DeviceInfo) -> Driver:
    """Opens a device."""
    refuse_inherited(info.backend)
    return importlib.import_module(f"{__name__}.{info.backend}").connect(info)
