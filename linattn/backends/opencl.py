"""OpenCL 1.2 through pyopencl: one in-order queue for each device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from linattn.backends import advice, headroom, huge_pages, pocl_cache
from linattn.backends.base import LLVMPIPE_LOOPS, VENDORS, Capabilities, Code, DeviceInfo, Dispatch, Driver
from linattn.backends.opencl_launch import Clock, LaunchList, Pipeline, cl, failure, is_nvidia, launcher
from linattn.backends.opencl_small_copies import SmallCopies
from linattn.backends.pinning import native_threads, pin_workers
from linattn.backends.pocl_wheel import name_the_cpu
from linattn.backends.polling import Poller
from linattn.errors import BackendError, InputError
from linattn.interrupts import Action

_WRITES_IN_FLIGHT = 64


def describe(device: Any, spec: str) -> DeviceInfo:
    kind = "cpu" if device.type & cl.device_type.CPU and not device.type & cl.device_type.GPU else "gpu"
    driver = f"{device.platform.name} {device.driver_version}".strip()
    # Among GPUs, one with memory of its own comes first.
    rank = 0 if device.host_unified_memory else 1
    return DeviceInfo(spec, "opencl", device.name.strip(), kind, driver, rank, device)


def _is_usable(device: Any) -> bool:
    """Leaves out OpenCL 1.1 and older, and devices such as FPGA emulators that would pass for a GPU."""
    is_old = device.opencl_c_version.startswith(("OpenCL C 1.0", "OpenCL C 1.1"))
    is_processor = device.type & (cl.device_type.CPU | cl.device_type.GPU)
    return all((device.available, device.compiler_available, device.endian_little, is_processor, not is_old))


def _devices(platform: Any) -> list[Any]:
    """A driver's usable devices. If it has none, the error says why."""
    if obstacle := pocl_cache.obstacle(platform):
        raise BackendError(obstacle)
    try:
        listed = platform.get_devices()
        if usable := list(filter(_is_usable, listed)):
            return usable
        names = " and ".join(device.name.strip() for device in listed)
        cause = (
            f"has only {names}, and no CPU or GPU that compiles OpenCL C 1.2" if names else "lists no device"
        )
    except cl.Error as error:
        cause = f"cannot list its devices ({error})"
    raise BackendError(f"the OpenCL driver {platform.name} {cause}: {advice.for_opencl()}")


def discover() -> list[DeviceInfo]:
    threads, platforms = native_threads(), []
    with contextlib.suppress(cl.Error):  # the loader's way to say that there are none
        platforms = cl.get_platforms()
    found, causes = [], []
    for platform in platforms:
        try:
            found += _devices(platform)
        except BackendError as error:
            causes.append(str(error))
    if not found:
        where = advice.settings("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES")
        raise BackendError(
            "; ".join(dict.fromkeys(causes))
            or f"no OpenCL driver could be loaded{where}: {advice.for_opencl()}"
        )
    pin_workers(found, native_threads() - threads)
    return [describe(device, f"opencl:{index}") for index, device in enumerate(found)]


def connect(info: DeviceInfo) -> Driver:
    try:
        context = cl.Context([info.handle])  # Intel's CPU queue does not keep it alive; the driver does
        return OpenCLDriver(cl.CommandQueue(context), info.kind)
    except cl.Error as error:
        raise failure(f"opening {info.name}", error) from error


def connect_queue(queue: Any, spec: str) -> tuple[DeviceInfo, OpenCLDriver]:
    """A driver that works on a caller's queue."""
    if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise InputError("backend is an out-of-order queue; expected an in-order one")
    if not _is_usable(queue.device):
        raise BackendError(
            f"the queue is on {queue.device.name}; expected a little-endian CPU or GPU "
            "with a compiler for OpenCL C 1.2 or later"
        )
    if obstacle := pocl_cache.obstacle(queue.device.platform):
        raise BackendError(obstacle)
    info = describe(queue.device, spec)
    return info, OpenCLDriver(queue, info.kind)


def _capabilities(device: Any, kind: str) -> Capabilities:
    is_llvmpipe = "llvmpipe" in device.name  # a CPU that runs kernels as a GPU would
    features = {"cpu"} if kind == "cpu" and not is_llvmpipe else set()
    # NVIDIA's OpenCL has no subgroup or matrix extension, but accepts inline PTX for both.
    takes_ptx = "NVIDIA" in device.platform.name and "cl_nv_device_attribute_query" in device.extensions
    ptx = device.compute_capability_major_nv if takes_ptx else 0
    if ptx >= 5:
        features.add("subgroup")
    if ptx >= 7:
        features |= {"dot", "half"}
    if "cl_khr_fp16" in device.extensions.split() and "cpu" not in features and not takes_ptx:
        features.add("half")
    if ptx >= 8:
        features |= {"matrix", "bfloat"}
    # wgmma.h selects its target in a way that has been tried from driver 580 on.
    if ptx == 9 and int(device.driver_version.partition(".")[0]) >= 580:
        features.add("warpgroup")
    return Capabilities(
        "opencl",
        vendor=VENDORS.get(device.vendor_id, "") if kind == "gpu" else "",
        features=frozenset(features),
        subgroup_size=32 if "subgroup" in features else 0,
        matrix_tile=16 if "matrix" in features else 0,
        max_groups=2**31 - 1,
        max_group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        max_shared_bytes=device.local_mem_size,
        max_binding_bytes=device.max_mem_alloc_size,
        max_allocation_bytes=device.max_mem_alloc_size,
        max_allocations=2**31 - 1,
        max_push_bytes=device.max_parameter_size - 8 * 32,
        max_buffers=32,
        alignment=0,
        max_loop=LLVMPIPE_LOOPS if is_llvmpipe else 2**31 - 1,
        max_work=max(2e10, 2e9 * device.max_compute_units),
    )


class OpenCLDriver(Driver):
    def __init__(self, queue: Any, kind: str) -> None:
        name_the_cpu(queue.device)
        self.queue = queue
        self.caps = _capabilities(queue.device, kind)
        self.shares_host_memory = kind == "cpu"
        self._context = queue.context
        self._launcher = launcher(queue)
        self._small_copies = SmallCopies(queue, self._launcher) if is_nvidia(queue) else None
        self._clock: Clock | None = None
        self._writes: list[Any] = []
        self._poller = Poller() if kind == "cpu" else None
        self._has_launched = False  # since the last wait

    def allocate(self, nbytes: int) -> Any:
        """Drivers allocate on first use, but a shortage must surface before a launch changes a state."""
        try:
            if self.shares_host_memory:
                return self._allocate_for_cpu(nbytes)
            handle = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)
            cl.enqueue_fill_buffer(self.queue, handle, np.zeros(1, np.uint32), 0, 4)
        except cl.Error as error:
            raise failure(f"allocating {nbytes} bytes", error) from error
        return handle

    def _allocate_for_cpu(self, nbytes: int) -> Any:
        headroom.for_buffer(nbytes)
        # PoCL allocates at once with this flag. On first use it would abort instead of failing.
        handle = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        if huge_pages.would_help(nbytes):
            # Only the address is wanted, which is known without waiting for the queue.
            mapping: Any = cl.enqueue_map_buffer(
                self.queue, handle, cl.map_flags.READ, 0, (nbytes,), np.dtype(np.uint8), is_blocking=False
            )
            mapped, _ = mapping  # pyopencl's annotation leaves the event out
            huge_pages.request(mapped.ctypes.data, nbytes)
            mapped.base.release(self.queue)
        return handle

    def free(self, handle: Any) -> None:
        handle.release()

    def wrap(self, data: np.ndarray, writable: bool) -> Any:
        access = cl.mem_flags.READ_WRITE if writable else cl.mem_flags.READ_ONLY
        try:
            return cl.Buffer(self._context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=data)
        except cl.Error as error:
            raise failure(f"sharing {data.size} bytes", error) from error

    def write(self, handle: Any, offset: int, data: np.ndarray) -> None:
        # A small write goes from a private copy, so that it need not wait for the queue.
        blocking = data.size > 2**18 or len(self._writes) >= _WRITES_IN_FLIGHT
        try:
            if self._small_copies and self._small_copies.can_write(offset, data.size):
                return self._small_copies.write(handle, offset, data)
            source = data if blocking else data.copy()
            event = cl.enqueue_copy(self.queue, handle, source, dst_offset=offset, is_blocking=blocking)
        except cl.Error as error:
            raise failure("copying to the device", error) from error
        if blocking:
            self._writes.clear()
        else:
            self._writes.append(event)

    def read(self, handle: Any, offset: int, out: np.ndarray) -> None:
        try:
            cl.enqueue_copy(self.queue, out, handle, src_offset=offset)
        except cl.Error as error:
            raise failure("copying from the device", error) from error
        self._writes.clear()

    def read_later(self, handle: Any, offset: int, out: np.ndarray) -> Callable[[], object]:
        def copying(action: Callable[[], Any]) -> Any:
            try:
                return action()
            except cl.Error as error:
                raise failure("copying from the device", error) from error

        def start() -> Callable[[], None]:
            if self._small_copies and self._small_copies.can_read(out.size):
                return self._small_copies.read_later(handle, offset, out)
            return cl.enqueue_copy(self.queue, out, handle, src_offset=offset, is_blocking=False).wait

        arrive = copying(start)
        earlier, self._writes = self._writes, []  # dropping one would wait for it

        def wait() -> None:
            copying(arrive)
            earlier.clear()

        return wait

    def total_bytes(self) -> int:
        return self.queue.device.global_mem_size

    def compile(self, code: Code) -> Pipeline:
        try:
            return Pipeline(self.queue, code.body, code.name, code.group_size)
        except cl.Error as error:
            raise failure(f"compiling {code.name}", error) from error

    def prepare(self, dispatches: Sequence[Dispatch]) -> LaunchList:
        return self._launcher.prepare(dispatches)

    def submit(self, batches: Sequence[LaunchList], then: Sequence[Action] = ()) -> None:
        self._has_launched = True
        self._launcher.enqueue(batches, then)
        try:
            self.queue.flush()
        except cl.Error as error:
            raise failure("starting work", error) from error

    def time(self, dispatches: Sequence[Dispatch], each: bool) -> list[float]:
        self.synchronize()
        try:
            self._clock = self._clock or Clock(self.queue)
            return self._clock.each(dispatches) if each else [self._clock.total(dispatches)]
        except cl.Error as error:
            raise failure("timing launches", error) from error

    def discard(self, batch: LaunchList) -> None:
        self._launcher.discard(batch)

    def mark(self) -> Any:
        """An event that ends with the work submitted so far."""
        try:
            event = cl.enqueue_marker(self.queue)
            self.queue.flush()
        except cl.Error as error:
            raise failure("marking the queue", error) from error
        return event

    def wait_for(self, events: Sequence[Any]) -> None:
        """Holds later work back, though not the host, until events from elsewhere have ended."""
        try:
            awaited = []
            for event in events:
                status = event.command_execution_status
                if status < 0:
                    raise BackendError(f"an array waits on an OpenCL command that failed with {status}")
                if status and (queue := event.command_queue) != self.queue:
                    awaited.append(event)
                    if queue is not None:  # a user event has none
                        queue.flush()
            if awaited:
                cl.enqueue_barrier(self.queue, wait_for=awaited)
        except cl.Error as error:
            raise failure("waiting for an array's events", error) from error

    def synchronize(self) -> None:
        try:
            if self._poller and self._has_launched:
                self._has_launched = False
                event = self.mark()
                self._poller.poll(lambda: event.command_execution_status > 0)
            self.queue.finish()
        except cl.Error as error:
            raise failure("waiting for the device", error) from error
        self._writes.clear()
