"""Enqueues and times OpenCL kernels at the least cost for each launch."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from linattn.backends.base import Dispatch
from linattn.errors import BackendError, OutOfMemoryError

try:
    import pyopencl as cl
except ImportError as missing:
    raise BackendError(f"pyopencl cannot be imported ({missing}): `pip install pyopencl`") from missing

_NO_MEMORY = {
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
}
_HOLD = """__kernel void hold(__global float* x, int rounds) {
    float y = 1.0f;
    for (int i = 0; i < rounds; i++) y = y * y - 1.5f;
    *x = y;
}"""
# Of that loop, for each launch: about 20 microseconds at first, and more on a host that enqueues slowly.
_HOLD_ROUNDS, _MOST_HOLD_ROUNDS = 10_000, 160_000


def failure(doing: str, error: Any, code: int | None = None) -> BackendError:
    kind = OutOfMemoryError if getattr(error, "code", code) in _NO_MEMORY else BackendError
    return kind(f"OpenCL failed while {doing}: {error}")


def build(queue: Any, code: str) -> Any:
    with warnings.catch_warnings():  # some compilers log their progress, of which pyopencl warns
        warnings.simplefilter("ignore", cl.CompilerWarning)
        return cl.Program(queue.context, code).build(["-w"], devices=[queue.device])


class Pipeline:
    def __init__(self, kernel: Any, group_size: int, buffers: int) -> None:
        self.kernel = kernel
        self.handle = ctypes.c_void_p(kernel.int_ptr)
        self.group = (group_size, 1)
        self.native_group = (ctypes.c_size_t * 2)(*self.group)
        # `set_arg` tries every other kind of argument first, which takes longer than the launch.
        self.set_bytes = getattr(kernel, "_set_arg_buf", kernel.set_arg)
        self.unset: list[Any] = [None] * buffers
        self.buffers = self.unset  # as last set: setting one costs more than comparing it

    def forget(self, buffers: list[Any]) -> None:
        if self.buffers is buffers:
            self.buffers = self.unset


class Enqueued(NamedTuple):
    """A launch with its arguments in the form that is passed on."""

    pipeline: Pipeline
    buffers: list[Any]
    push: bytes
    grid: tuple[int, int]
    native_grid: Any


def prepare(dispatches: Sequence[Dispatch]) -> list[Enqueued]:
    batch = []
    for pipeline, bindings, push, (across, down), _ in dispatches:
        grid = (across * pipeline.group[0], down)
        buffers = [handle for handle, _, _ in bindings]
        batch.append(Enqueued(pipeline, buffers, push, grid, (ctypes.c_size_t * 2)(*grid)))
    return batch


def _eventless_enqueue(queue: Any) -> Any:
    """clEnqueueNDRangeKernel from the loader that pyopencl uses, where calling it directly pays.

    pyopencl asks for an event with every launch, which costs NVIDIA's GPUs 2 microseconds each.
    """
    if "NVIDIA" not in queue.device.platform.name:
        return None
    try:
        return ctypes.CDLL(cl._cl.__file__).clEnqueueNDRangeKernel
    except (OSError, AttributeError):  # Windows does not look a name up in a library's dependencies
        return None


class Launcher:
    def __init__(self, queue: Any, events: bool = False) -> None:
        self.queue = queue
        self._handle = ctypes.c_void_p(queue.int_ptr)
        self.eventless = None if events else _eventless_enqueue(queue)

    def enqueue(self, batch: Sequence[Enqueued]) -> Any:
        """Returns the last launch's event, unless launches are eventless."""
        eventless, event = self.eventless, None
        for pipeline, buffers, push, grid, native_grid in batch:
            current = pipeline.buffers
            if current is not buffers:
                pipeline.buffers = pipeline.unset
                for index, buffer in enumerate(buffers):
                    if buffer is not current[index]:
                        pipeline.kernel.set_arg(index, buffer)
                pipeline.set_bytes(len(buffers), push)
                pipeline.buffers = buffers
            if eventless is None:
                event = cl.enqueue_nd_range_kernel(self.queue, pipeline.kernel, grid, pipeline.group)
            elif code := eventless(
                self._handle, pipeline.handle, 2, None, native_grid, pipeline.native_group, 0, None, None
            ):
                names = [name for name, value in vars(cl.status_code).items() if value == code]
                raise failure(f"launching {pipeline.kernel.function_name}", [*names, code][0], code)
        return event


class Clock:
    """Profiling slows every launch, so it has a queue of its own."""

    def __init__(self, queue: Any) -> None:
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self._queue = cl.CommandQueue(queue.context, queue.device, profiling)
        self._stamped, self._plain = Launcher(self._queue, events=True), Launcher(self._queue)
        if self._plain.eventless:
            self._sink = cl.Buffer(queue.context, cl.mem_flags.WRITE_ONLY, 4)
            self._hold = cl.Kernel(build(queue, _HOLD), "hold")
            self._hold.set_arg(0, self._sink)
            self._rounds = _HOLD_ROUNDS

    def each(self, batch: Sequence[Enqueued]) -> list[float]:
        events = [self._stamped.enqueue([launch]) for launch in batch]
        self._queue.finish()
        return [(event.profile.end - event.profile.start) * 1e-9 for event in events]

    def _spin(self, rounds: int) -> Any:
        self._hold.set_arg(1, np.int32(rounds))
        return cl.enqueue_nd_range_kernel(self._queue, self._hold, (1,), (1,))

    def total(self, batch: Sequence[Enqueued]) -> float:
        """Events would slow eventless launches, so those are timed from a kernel before to one after.

        The first keeps the device busy until all are queued. The gaps between launches count.
        """
        if not self._plain.eventless:
            return sum(self.each(batch))
        before = self._spin(min(self._rounds * (len(batch) + 4), 2**28))
        self._plain.enqueue(batch)
        after = self._spin(0)
        if before.command_execution_status == cl.command_execution_status.COMPLETE:
            self._rounds = min(2 * self._rounds, _MOST_HOLD_ROUNDS)
        self._queue.finish()
        return (after.profile.start - before.profile.end) * 1e-9
