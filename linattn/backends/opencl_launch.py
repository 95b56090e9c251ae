"""Enqueues and times OpenCL kernels at the least cost for each launch."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import itertools
import operator
import re
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from linattn.backends import advice
from linattn.backends.base import Dispatch
from linattn.errors import BackendError, HalfDoneError, OutOfMemoryError
from linattn.interrupts import Action, perform

try:
    import pyopencl as cl
except ImportError as missing:
    raise BackendError(f"pyopencl cannot be imported ({missing}): {advice.for_pyopencl()}") from missing

_NO_MEMORY = {
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
}
_Sizes = ctypes.c_size_t * 2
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


def _build(queue: Any, code: str, name: str) -> tuple[Any, Any]:
    limit = re.search(r"#define MAX_REGISTERS \((\d+)\)", code)
    is_limited = limit and "cl_nv_compiler_options" in queue.device.extensions
    options = ["-w", f"-cl-nv-maxrregcount={limit[1]}"] if limit and is_limited else ["-w"]
    with warnings.catch_warnings():  # some compilers log their progress, of which pyopencl warns
        warnings.simplefilter("ignore", cl.CompilerWarning)
        program = cl.Program(queue.context, code).build(options, devices=[queue.device])
    return program, cl.Kernel(program, name)


class Pipeline:
    def __init__(self, queue: Any, code: str, name: str, group_size: int) -> None:
        try:
            self.program, self.kernel = _build(queue, code, name)
        except cl.Error:
            raise
        except Exception:  # pyopencl has caches of its own, and each fails in its own way if it is read-only
            vars(cl)["_PYOPENCL_NO_CACHE"] = True
            self.program, self.kernel = _build(queue, code, name)
        self.name = name
        self.group = (group_size, 1)
        # `set_arg` tries every other kind of argument first, which takes longer than the launch.
        self.set_bytes = getattr(self.kernel, "_set_arg_buf", self.kernel.set_arg)
        self.spare_kernels: list[ctypes.c_void_p] = []  # of `NativeLauncher`


class LaunchList(NamedTuple):
    """OpenCL has no command buffers, so a batch is a list of calls, which a loop written in C makes."""

    calls: list[Any]
    pipelines: list[Pipeline]  # of each launch
    ends: list[int]  # the calls up to and including each launch


def _joined(batches: Sequence[LaunchList]) -> LaunchList:
    if len(batches) == 1:
        return batches[0]
    whole = LaunchList([], [], [])
    for calls, pipelines, ends in batches:
        whole.ends.extend(len(whole.calls) + end for end in ends)
        whole.calls.extend(calls)
        whole.pipelines.extend(pipelines)
    return whole


def _handles(bindings: Sequence[tuple[Any, int, int]]) -> list[Any]:
    """None for an unused binding. NVIDIA's driver spends 0.4 microseconds of a launch on each other."""
    return [handle if size else None for handle, _, size in bindings]


def _status(code: int) -> Any:
    return next((name for name, value in vars(cl.status_code).items() if value == code), code)


class Launcher:
    """Launches through pyopencl. A pipeline has one kernel object, whose arguments are set as they change."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self.last: deque[Any] = deque(maxlen=1)  # the event of the last launch, if it has one

    def prepare(self, dispatches: Sequence[Dispatch]) -> LaunchList:
        batch, current = LaunchList([], [], []), dict[Any, Any]()
        for pipeline, bindings, push, (across, down), _ in dispatches:
            kernel, group = pipeline.kernel, pipeline.group
            for index, handle in enumerate(_handles(bindings)):
                if current.get((pipeline, index), ...) is not handle:
                    current[pipeline, index] = handle
                    batch.calls.append(Action(kernel.set_arg, index, handle))
            batch.calls.append(Action(pipeline.set_bytes, len(bindings), push))
            grid = (across * group[0], down)
            batch.calls.append(Action(cl.enqueue_nd_range_kernel, self._queue, kernel, grid, group))
            batch.pipelines.append(pipeline)
            batch.ends.append(len(batch.calls))
        return batch

    def _loop(self, calls: Iterator[Any]) -> Action:
        return Action(self.last.extend, filter(None, map(Action.__call__, calls)))

    def enqueue(self, batches: Sequence[LaunchList], then: Sequence[Action] = ()) -> None:
        batch = _joined(batches)
        waiting = iter(batch.calls)
        try:
            if not (code := perform((self._loop(waiting), *then))):
                return
            cause = _status(code)
        except cl.Error as error:
            cause, code = error, error.code
        accepted = bisect.bisect_left(batch.ends, len(batch.calls) - operator.length_hint(waiting))
        refusal = failure(f"launching {batch.pipelines[accepted].name}", cause, code)
        raise HalfDoneError(refusal) if accepted else refusal

    def discard(self, batch: LaunchList) -> None:
        """Releases what `prepare` took."""


class NativeLauncher(Launcher):
    """Launches straight through the OpenCL loader that pyopencl uses, with one call for each.

    pyopencl asks for an event with every launch, which costs NVIDIA's GPUs 2 microseconds. And each
    launch here has a kernel object of its own that keeps its arguments; pyopencl takes 0.4 ms to make one.
    On a CPU, the host's time for a launch is taken from the driver's threads.
    """

    def __init__(self, queue: Any) -> None:
        super().__init__(queue)
        self._handle = ctypes.c_void_p(queue.int_ptr)
        self._loader = ctypes.CDLL(sys.modules[cl.Kernel.__module__].__file__)
        self._loader.clCreateKernel.restype = ctypes.c_void_p

    def _kernel(self, pipeline: Pipeline) -> ctypes.c_void_p:
        if pipeline.spare_kernels:
            return pipeline.spare_kernels.pop()
        code, program = ctypes.c_int32(), ctypes.c_void_p(pipeline.program.int_ptr)
        kernel = ctypes.c_void_p(
            self._loader.clCreateKernel(program, pipeline.name.encode(), ctypes.byref(code))
        )
        if code.value:
            raise failure(f"preparing {pipeline.name}", _status(code.value), code.value)
        weakref.finalize(pipeline, self._loader.clReleaseKernel, kernel).atexit = False
        return kernel

    def prepare(self, dispatches: Sequence[Dispatch]) -> LaunchList:
        batch, set_argument, memory = LaunchList([], [], []), self._loader.clSetKernelArg, ctypes.c_void_p()
        size, pointer = ctypes.c_size_t(ctypes.sizeof(memory)), ctypes.byref(memory)
        for pipeline, bindings, push, (across, down), _ in dispatches:
            kernel = self._kernel(pipeline)
            code = set_argument(kernel, len(bindings), ctypes.c_size_t(len(push)), push)
            for index, handle in enumerate(_handles(bindings)):
                memory.value = None if handle is None else handle.int_ptr
                code = code or set_argument(kernel, index, size, pointer)
            if code:
                raise failure(f"preparing {pipeline.name}", _status(code), code)
            sizes = _Sizes(across * pipeline.group[0], down), _Sizes(*pipeline.group)
            batch.calls.append((self._handle, kernel, 2, None, *sizes, 0, None, None))
            batch.pipelines.append(pipeline)
            batch.ends.append(len(batch.calls))
        return batch

    def _loop(self, calls: Iterator[Any]) -> Action:
        return Action(next, filter(None, itertools.starmap(self._loader.clEnqueueNDRangeKernel, calls)), 0)

    def discard(self, batch: LaunchList) -> None:
        for pipeline, (_, kernel, *_) in zip(batch.pipelines, batch.calls, strict=True):
            pipeline.spare_kernels.append(kernel)


def is_nvidia(queue: Any) -> bool:
    return "NVIDIA" in queue.device.platform.name


def launcher(queue: Any) -> Launcher:
    if is_nvidia(queue) or queue.device.platform.name == "Portable Computing Language":
        # Windows does not look a name up in a library's dependencies.
        with contextlib.suppress(OSError, AttributeError):
            return NativeLauncher(queue)
    return Launcher(queue)


class Clock:
    """Profiling slows every launch, so it has a queue of its own."""

    def __init__(self, queue: Any) -> None:
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self._queue = cl.CommandQueue(queue.context, queue.device, profiling)
        self._stamped = Launcher(self._queue)
        self._plain = launcher(self._queue) if is_nvidia(queue) else self._stamped
        if isinstance(self._plain, NativeLauncher):
            self._sink = cl.Buffer(queue.context, cl.mem_flags.WRITE_ONLY, 4)
            self._hold = Pipeline(queue, _HOLD, "hold", 1).kernel
            self._hold.set_arg(0, self._sink)
            self._rounds = _HOLD_ROUNDS

    def each(self, dispatches: Sequence[Dispatch]) -> list[float]:
        events: list[Any] = []
        for dispatch in dispatches:
            self._stamped.enqueue([self._stamped.prepare([dispatch])])
            events += self._stamped.last
        self._queue.finish()
        return [(event.profile.end - event.profile.start) * 1e-9 for event in events]

    def _spin(self, rounds: int) -> Any:
        self._hold.set_arg(1, np.int32(rounds))
        return cl.enqueue_nd_range_kernel(self._queue, self._hold, (1,), (1,))

    def total(self, dispatches: Sequence[Dispatch]) -> float:
        """Events would slow eventless launches, so those are timed from a kernel before to one after.

        The first keeps the device busy until all are queued. The gaps between launches count.
        """
        if not isinstance(self._plain, NativeLauncher):
            return sum(self.each(dispatches))
        batch = self._plain.prepare(dispatches)
        before = self._spin(min(self._rounds * (len(dispatches) + 4), 2**28))
        self._plain.enqueue([batch])
        self._plain.discard(batch)
        after = self._spin(0)
        if before.command_execution_status == cl.command_execution_status.COMPLETE:
            self._rounds = min(2 * self._rounds, _MOST_HOLD_ROUNDS)
        self._queue.finish()
        return (after.profile.start - before.profile.end) * 1e-9
