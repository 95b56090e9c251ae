"""Finds the device that a `backend` argument names, and opens each device once."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import threading
import traceback
import warnings
import weakref
from typing import TYPE_CHECKING, Any, Union

from linattn import backends
from linattn.backends.base import DeviceInfo
from linattn.errors import BackendError, InputError
from linattn.runtime import shutdown, tuning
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


def _at_exit() -> None:
    _lock.acquire(timeout=shutdown.PATIENCE_SECONDS)  # for good: no other thread finds or opens a device now
    runtimes = [opened.runtime for opened in (*_opened.values(), *_queues.values())]
    shutdown.close(runtime for runtime in runtimes if not isinstance(runtime.lock, _Inherited))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
shutdown.after_exit_handlers(_at_exit)


def found(backend: str) -> tuple[DeviceInfo, ...]:
    """A backend's devices, of which there may be none."""
    backends.refuse_inherited(backend)
    with _lock, contextlib.suppress(BackendError):
        return backends.discover(backend)
    return ()


def devices() -> list[DeviceInfo]:
    """Lists every usable device, without opening any. The last is NumPy, which is always there.

    Each has `spec` (a string that `backend=` accepts), `backend`, `name`, `kind` ("gpu" or "cpu") and
    `driver`. A backend with no device is left out; `linattn.device("vulkan")` and the like say why.

    Raises `BackendError` in a forked child whose parent has used or listed devices.
    """
    return [info for backend in backends.NAMES for info in found(backend)]


def _preference(info: DeviceInfo) -> tuple[bool, int]:
    return info.kind == "gpu", info.rank


def _why_unused(backend: str) -> str:
    try:
        names = " and ".join(info.name for info in backends.discover(backend))
    except BackendError as error:
        return str(error)
    return f"it has only {names}, on the CPU, which backend={backend!r} would use"


def _callers_level() -> int:
    """The `stacklevel` that gives a warning the line which called linattn."""
    frames = enumerate(traceback.walk_stack(inspect.currentframe()))
    packages = (
        (level, frame.f_globals.get("__name__", "").partition(".")[0]) for level, (frame, _) in frames
    )
    return next((level for level, package in packages if package != "linattn"), 1)


@functools.cache
def _last_resort() -> DeviceInfo:
    """NumPy, with one warning for the process."""
    warnings.warn(
        "linattn runs on NumPy, which is slow; backend='numpy' or LINATTN_BACKEND=numpy does so without "
        f"this warning.\n  OpenCL: {_why_unused('opencl')}\n  Vulkan: {_why_unused('vulkan')}",
        stacklevel=_callers_level(),
    )
    return backends.discover("numpy")[0]


@functools.cache
def _automatic(is_launch_bound: bool = False) -> DeviceInfo:
    opencl, vulkan = found("opencl"), found("vulkan")
    gpus = [info for info in opencl + vulkan if info.kind == "gpu"]
    # A GPU with memory of its own first. OpenCL reaches matrix units only on NVIDIA, where it
    # also launches faster; elsewhere Vulkan has more to offer.
    # Vulkan submits hundreds of launches at once, so it comes first where those would set the pace.
    best = max(
        gpus,
        key=lambda i: (i.rank > 0, (i.backend == "opencl") == ("NVIDIA" in i.name and not is_launch_bound)),
        default=None,
    )
    with _lock:
        return best or next(iter(opencl), None) or _last_resort()


def find(spec: str) -> DeviceInfo:
    """The device that a spec other than "auto" names."""
    backend, _, which = spec.partition(":")
    if backend not in backends.NAMES:
        raise InputError(f"backend is {spec!r}; expected 'auto' or one of {', '.join(backends.NAMES)}")
    with _lock:
        present = backends.discover(backend)
    if which.isdecimal() and int(which) < len(present):
        return present[int(which)]
    # A short number is an index. A longer one can be part of a name, as in "opencl:4090".
    is_index = which.isdecimal() and len(which) < 3
    matching = [i for i in present if which.lower() in f"{i.name} {i.driver}".lower() and not is_index]
    if not matching:
        listed = ", ".join(f"{info.spec} ({info.name})" for info in present)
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
    """Opens a device and returns its `Device`. Later calls for the same device return the same object.

    spec: one of these, which every `backend=` also accepts.
        "auto": $LINATTN_BACKEND if set; else the best GPU; else OpenCL on the CPU; else NumPy, with
            one warning that says why.
        "opencl", "vulkan", "kompute" or "numpy": that backend's best device.
        "vulkan:1" or "vulkan:radeon": by index, or by part of the device's or the driver's name.
        An entry of `devices()`, a `Device`, or an in-order `pyopencl.CommandQueue` to work on.

    Raises `InputError` for any other `spec`, and `BackendError`, with the cause, if the device is absent
    or cannot be opened. A named backend never falls back to another.
    """
    return resolve(spec, None)


def model_device(spec: Backend, is_launch_bound: bool) -> Device:
    """As `device`, but "auto" is the fastest for a model whose launches are short, or long."""
    is_automatic = spec == "auto" and os.environ.get("LINATTN_BACKEND", "") in ("", "auto")
    return _open(_automatic(is_launch_bound)) if is_automatic else device(spec)
