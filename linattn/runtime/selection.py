"""Finds the device that a `backend` argument names, and opens each device once."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from typing import TYPE_CHECKING, Any, Union

from linattn import backends
from linattn.backends.base import DeviceInfo
from linattn.errors import BackendError, InputError
from linattn.runtime import tuning
from linattn.runtime.device import Device
from linattn.runtime.runtime import Runtime

if TYPE_CHECKING:
    import pyopencl

Backend = Union[str, Device, DeviceInfo, "pyopencl.CommandQueue"]

_lock = threading.RLock()
_opened: dict[str, Device] = {}  # under its own spec and every other that has named it
_queues: weakref.WeakValueDictionary[str, Device] = weakref.WeakValueDictionary()  # by spec


class _Inherited:
    """Takes the place of a device's lock in a forked child, so that any use of the device is refused."""

    def __init__(self, backend: str) -> None:
        self._backend = backend

    def __enter__(self) -> None:
        backends.refuse_inherited(self._backend)

    def __exit__(self, *_: object) -> None: ...


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # a thread that held it is not in the child
    for opened in (*_opened.values(), *_queues.values()):
        opened.runtime.lock = threading.RLock() if opened.backend == "numpy" else _Inherited(opened.backend)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _found(backend: str) -> tuple[DeviceInfo, ...]:
    backends.refuse_inherited(backend)
    with _lock, contextlib.suppress(BackendError):
        return backends.discover(backend)
    return ()


def devices() -> list[DeviceInfo]:
    """Every usable device, with its `spec`, `backend`, `name` and `kind`. None is opened."""
    return [info for backend in backends.NAMES for info in _found(backend)]


def _preference(info: DeviceInfo) -> tuple[bool, int]:
    return info.kind == "gpu", info.rank


@functools.cache
def _automatic(is_launch_bound: bool = False) -> DeviceInfo:
    opencl, vulkan = _found("opencl"), _found("vulkan")
    gpus = [info for info in opencl + vulkan if info.kind == "gpu"]
    # A GPU with memory of its own first. OpenCL reaches matrix units only on NVIDIA, where it
    # also launches faster; elsewhere Vulkan has more to offer.
    # Vulkan submits hundreds of launches at once, so it comes first where those would set the pace.
    best = max(
        gpus,
        key=lambda i: (i.rank > 0, (i.backend == "opencl") == ("NVIDIA" in i.name and not is_launch_bound)),
        default=None,
    )
    return best or next(iter(opencl), None) or backends.discover("numpy")[0]


def find(spec: str) -> DeviceInfo:
    """The device that a spec other than "auto" names."""
    backend, _, which = spec.partition(":")
    if backend not in backends.NAMES:
        raise InputError(f"backend is {spec!r}; expected 'auto' or one of {', '.join(backends.NAMES)}")
    with _lock:
        found = backends.discover(backend)
    if which.isdecimal() and int(which) < len(found):
        return found[int(which)]
    # A short number is an index. A longer one can be part of a name, as in "opencl:4090".
    is_index = which.isdecimal() and len(which) < 3
    matching = [i for i in found if which.lower() in f"{i.name} {i.driver}".lower() and not is_index]
    if not matching:
        listed = ", ".join(f"{info.spec} ({info.name})" for info in found)
        raise BackendError(f"no device matches {spec!r}; the {backend} devices are {listed}")
    return max(matching, key=_preference)


def _open(info: DeviceInfo) -> Device:
    with _lock:
        if info.spec not in _opened:
            driver = backends.connect(info)
            _opened[info.spec] = Device(info, Runtime(driver), driver.caps, tuning.load(info, driver.caps))
        return _opened[info.spec]


def _open_queue(queue: Any) -> Device:
    """The queue object holds its device, so that both go when the caller has dropped them."""
    from linattn.backends import opencl
    from linattn.runtime.queues import QueueRuntime

    spec = f"opencl:queue-{queue.int_ptr:x}"
    backends.refuse_inherited("opencl")
    with _lock:
        opened = _queues.get(spec)
        if opened is None:
            info, driver = opencl.connect_queue(queue, spec)
            opened = Device(info, QueueRuntime(driver), driver.caps, tuning.load(info, driver.caps))
            _queues[spec] = opened
        queue.linattn_device = opened
    return opened


def resolve(spec: Backend, resident: Backend | None) -> Device:
    """The device for a call. `resident` is where the call's state or inputs are, if anywhere."""
    if isinstance(spec, str):
        if spec == "auto":
            spec = os.environ.get("LINATTN_BACKEND") or "auto"
            if spec == "auto":
                return _open(_automatic()) if resident is None else resolve(resident, None)
        opened = _opened.get(spec) or _queues.get(spec)
        if opened is None:
            opened = _opened[spec] = _open(find(spec))
        return opened
    if isinstance(spec, Device):
        return spec
    if isinstance(spec, DeviceInfo):
        return _open(spec)
    if isinstance(spec, getattr(sys.modules.get("pyopencl"), "CommandQueue", ())):
        return getattr(spec, "linattn_device", None) or _open_queue(spec)
    raise InputError(
        f"backend is a {type(spec).__name__}; expected a string such as 'opencl', a Device "
        "or a pyopencl.CommandQueue"
    )


def device(spec: Backend = "auto") -> Device:
    """The opened device that `spec` names, or that works on a pyopencl queue. Later calls share it."""
    return resolve(spec, None)


def model_device(spec: Backend, is_launch_bound: bool) -> Device:
    """As `device`, but "auto" is the fastest for a model whose launches are short, or long."""
    is_automatic = spec == "auto" and os.environ.get("LINATTN_BACKEND", "") in ("", "auto")
    return _open(_automatic(is_launch_bound)) if is_automatic else device(spec)
