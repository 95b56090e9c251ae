"""A caller's own `pyopencl.CommandQueue` as a device, and the `pyopencl.array.Array`s on it."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from linattn import dtypes
from linattn.backends.base import Dispatch
from linattn.backends.opencl import OpenCLDriver
from linattn.errors import InputError
from linattn.runtime.buffers import Buffer, Memory
from linattn.runtime.runtime import Runtime, launches_key

_ALIGNMENT = 16  # of the widest access that kernels make
_ANY_SIZE = 2**62  # OpenCL binds whole buffers, so their size is never used
_OUTLINES = 1024

# The dispatches of one submission, each with the bindings that lent buffers fill, as (binding, buffer).
_Outline = list[tuple[Dispatch, list[tuple[int, int]]]]


class _Lent(Buffer):
    """The memory of a pyopencl array. `events` is that array's own list."""

    __slots__ = ("events", "is_host", "is_output")
    events: list[Any]
    is_host: bool  # whether the bytes belong to a host object, which OpenCL cannot keep alive
    is_output: bool


def _lent(array: Any, is_host: bool = False, is_output: bool = False) -> _Lent:
    buffer = _Lent(Memory(array.base_data, _ANY_SIZE, -1), array.offset, array.nbytes, None, False)
    buffer.events, buffer.is_host, buffer.is_output = array.events, is_host, is_output
    buffer.key = (0, array.offset)  # no allocation has the serial 0
    return buffer


def _with_holes(dispatch: Dispatch) -> tuple[Dispatch, list[tuple[int, int]]]:
    handles = (handle for handle, _, _ in dispatch.bindings)
    return dispatch, [(binding, handle) for binding, handle in enumerate(handles) if type(handle) is int]


def _filled(dispatch: Dispatch, holes: list[tuple[int, int]], lent: list[_Lent]) -> Dispatch:
    pipeline, bindings, push, groups, barrier = dispatch
    bindings = bindings.copy()
    for binding, number in holes:
        bindings[binding] = (lent[number].memory.handle, 0, _ANY_SIZE)
    return Dispatch(pipeline, bindings, push, groups, barrier)


def _is_contiguous(array: Any) -> bool:
    """pyopencl's own flag also looks at the strides of axes of length 1."""
    expected = array.dtype.itemsize
    for size, stride in zip(array.shape[::-1], array.strides[::-1], strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


class QueueRuntime(Runtime):
    """Launches on the caller's buffers are recorded as outlines, which leave those buffers out.

    An outline therefore neither keeps such a buffer alive nor goes stale when its handle is reused,
    and serves again when the next call brings other buffers.
    """

    driver: OpenCLDriver

    def __init__(self, driver: OpenCLDriver) -> None:
        super().__init__(driver)
        self._context = driver.queue.context
        self._outlines: dict[tuple[Any, ...], list[_Outline]] = {}
        self._in_use: deque[tuple[Any, list[Any]]] = deque()  # host-backed buffers, until an event
        # Making a pyopencl array takes twenty times as long as copying one.
        self._template = functools.lru_cache(256)(
            functools.partial(cl.array.Array, driver.queue, data=self._absent.memory.handle)
        )

    def adopt(self, name: str, array: Any) -> Buffer:
        """The buffer of a pyopencl array that kernels can read where it is."""
        queue, data = self.driver.queue, array.base_data
        if array.dtype not in dtypes.CODES:
            raise InputError(
                f"{name} has type {array.dtype}; a pyopencl array is not converted, so expected "
                "float32, float16, bfloat16, int32, int8, uint8 or bool"
            )
        if not array.size:
            return self.pool.take(0)
        if not isinstance(array.base_data, cl.MemoryObjectHolder):
            raise InputError(f"{name} is held in a {type(data).__name__}; expected an OpenCL buffer")
        if data.get_info(cl.mem_info.CONTEXT) != self._context:
            raise InputError(f"{name} is in another OpenCL context than the call's queue")
        if array.queue is not queue and array.queue is not None and array.queue != queue:
            raise InputError(f"{name} is on another queue than the call: pass {name}.with_queue(queue)")
        if not array.flags.c_contiguous and not _is_contiguous(array):
            raise InputError(
                f"{name} has shape {list(array.shape)} and strides {list(array.strides)}; "
                "expected a C-contiguous array"
            )
        flags, size = data.get_info(cl.mem_info.FLAGS), data.get_info(cl.mem_info.SIZE)
        end = array.offset + array.nbytes
        if flags & cl.mem_flags.WRITE_ONLY:
            raise InputError(f"{name} is in a WRITE_ONLY buffer; expected one that kernels may read")
        if end > size or array.offset < 0:
            raise InputError(f"{name} spans bytes {array.offset} to {end} of a buffer of {size}")
        if end > dtypes.MAX_ELEMENTS * array.dtype.itemsize:
            raise InputError(
                f"{name} ends at element {end // array.dtype.itemsize} of its buffer; the limit is "
                f"{dtypes.MAX_ELEMENTS}: put it in a sub-buffer"
            )
        if array.offset % _ALIGNMENT:
            raise InputError(
                f"{name} starts at byte {array.offset} of its buffer; expected a multiple of {_ALIGNMENT}: "
                f"pass {name}.copy()"
            )
        is_host = bool(flags & cl.mem_flags.USE_HOST_PTR)
        if is_host and data.get_host_array((1,), dtypes.UINT8).ctypes.data % _ALIGNMENT:
            raise InputError(f"{name} is in host memory that is not aligned to {_ALIGNMENT} bytes")
        return _lent(array, is_host)

    def output(self, shape: tuple[int, ...], dtype: np.dtype, nbytes: int) -> tuple[Any, Buffer]:
        """A new pyopencl array in pooled memory, and its buffer."""
        owner = self.pool.take(nbytes)
        array = self._template(shape, dtype).with_queue(self.driver.queue)
        # Views of the array share this object, so the memory goes back when the last of them does.
        array.base_data = cl.Buffer.from_int_ptr(owner.memory.handle.int_ptr)
        array.base_data._linattn_owner = owner
        array.events = []
        return array, _lent(array, is_output=True)

    def write(self, buffer: Buffer, data: np.ndarray, offset: int = 0) -> None:
        if type(buffer) is not _Lent:
            return super().write(buffer, data, offset)
        with self.lock:
            self.driver.wait_for(buffer.events)
            super().write(buffer, data, offset)
            self._mark([buffer], [buffer])

    def read_into(self, buffer: Buffer, out: np.ndarray, offset: int = 0) -> None:
        with self.lock:
            if type(buffer) is _Lent:
                self.driver.wait_for(buffer.events)
            super().read_into(buffer, out, offset)

    def flush(self) -> None:
        pending, driver = self.pending, self.driver
        lent = [buffer for _, bound, _ in pending for buffer in bound if type(buffer) is _Lent]
        if not lent:
            return super().flush()
        driver.wait_for([event for buffer in lent for event in buffer.events])
        if self._profile is not None:
            return super().flush()
        self.pending = []
        try:
            for outline in self._outlined(pending):
                batch = driver.prepare([_filled(dispatch, holes, lent) for dispatch, holes in outline])
                try:
                    self._submit([batch])
                finally:
                    driver.discard(batch)
        finally:
            self._mark(lent, [buffer for buffer in lent if buffer.is_output])

    def _outlined(self, pending: list[Any]) -> list[_Outline]:
        key = launches_key(pending)
        outlines = self._outlines.get(key)
        if outlines is None:
            numbers = itertools.count()

            def numbered(buffer: Buffer) -> Buffer:
                """A lent buffer's number takes the place of its handle."""
                if type(buffer) is not _Lent:
                    return buffer
                return Buffer(Memory(next(numbers), _ANY_SIZE, -1), buffer.offset, buffer.nbytes, None, False)

            stand_ins = [(plan, list(map(numbered, bound)), values) for plan, bound, values in pending]
            outlines = [list(map(_with_holes, batch)) for _, batch in self._submissions(stand_ins)]
            if len(self._outlines) >= _OUTLINES:
                del self._outlines[next(iter(self._outlines))]
            self._outlines[key] = outlines
        return outlines

    def _mark(self, used: list[_Lent], written: list[_Lent]) -> None:
        """Ties buffers to the work so far: other queues can wait for it, and host memory outlives it."""
        while self._in_use and self._in_use[0][0].command_execution_status <= 0:
            self._in_use.popleft()
        held = [buffer.memory.handle for buffer in used if buffer.is_host]
        if not held and not written:
            return
        event = self.driver.mark()
        for buffer in written:
            buffer.events[:] = [event]  # it follows their earlier events
        if held:
            self._in_use.append((event, held))

    def synchronize(self) -> None:
        with self.lock:
            super().synchronize()
            self._in_use.clear()

    def trim(self) -> None:
        with self.lock:
            super().trim()
            self._outlines.clear()
