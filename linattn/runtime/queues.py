"""A caller's own `pyopencl.CommandQueue` as a device, and the `pyopencl.array.Array`s on it."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from linattn import dtypes
from linattn.backends.opencl import OpenCLDriver
from linattn.errors import InputError
from linattn.interrupts import Action
from linattn.runtime.buffers import Buffer, Memory
from linattn.runtime.runtime import Commands, Runtime

_ALIGNMENT = 16  # of the widest access that kernels make
_ANY_SIZE = 2**62  # OpenCL binds whole buffers, so their size is never used


class _Lent(Buffer):
    """The memory of a pyopencl array. `events` is that array's own list."""

    __slots__ = ("events", "is_host", "is_output")

    def __init__(self, array: Any, is_host: bool = False, is_output: bool = False) -> None:
        super().__init__(Memory.new(array.base_data, _ANY_SIZE), array.offset, array.nbytes, recurs=False)
        self.events: list[Any] = array.events
        self.is_host = is_host  # whether the bytes belong to a host object, which OpenCL cannot keep alive
        self.is_output = is_output


def _lent(buffers: Sequence[Buffer]) -> list[_Lent]:
    wholes = (buffer.whole or buffer for buffer in buffers)
    return [whole for whole in wholes if type(whole) is _Lent]


def _is_contiguous(array: Any) -> bool:
    """pyopencl's own flag also looks at the strides of axes of length 1."""
    expected = array.dtype.itemsize
    for size, stride in zip(array.shape[::-1], array.strides[::-1], strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


class QueueRuntime(Runtime):
    """Orders launches after the events of the caller's arrays, and gives the outputs an event."""

    driver: OpenCLDriver
    owns_queue = False

    def __init__(self, driver: OpenCLDriver) -> None:
        super().__init__(driver)
        self._context = driver.queue.context
        self._in_use: deque[tuple[Any, list[Any]]] = deque()  # host-backed buffers, until an event
        # Making a pyopencl array takes twenty times as long as copying one.
        self._template = functools.lru_cache(256)(
            functools.partial(cl.array.Array, driver.queue, data=self.absent.memory.handle)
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
        return _Lent(array, is_host)

    def output(self, shape: tuple[int, ...], dtype: np.dtype, nbytes: int) -> tuple[Any, Buffer]:
        """A new pyopencl array in pooled memory, and its buffer."""
        owner = self.pool.take(nbytes)
        array = self._template(shape, dtype).with_queue(self.driver.queue)
        # Views of the array share this object, so the memory goes back when the last of them does.
        array.base_data = cl.Buffer.from_int_ptr(owner.memory.handle.int_ptr)
        array.base_data.linattn_owner = owner
        array.events = []
        return array, _Lent(array, is_output=True)

    def write(self, buffer: Buffer, data: np.ndarray, offset: int = 0) -> None:
        with self.lock:
            lent = self._await([buffer])
            super().write(buffer, data, offset)
            self._mark(lent, lent)

    def read_into(self, buffer: Buffer, out: np.ndarray, offset: int = 0) -> None:
        with self.lock:
            self._await([buffer])
            super().read_into(buffer, out, offset)

    def submit(self, commands: Commands, then: Sequence[Action] = (), arrays: Sequence[Buffer] = ()) -> None:
        lent = self._await(arrays)
        try:
            super().submit(commands, then)
        finally:
            self._mark(lent, [buffer for buffer in lent if buffer.is_output])

    def note_written(self, buffer: Buffer) -> None:
        lent = _lent([buffer])
        self._mark(lent, lent)

    def _await(self, buffers: Sequence[Buffer]) -> list[_Lent]:
        lent = _lent(buffers)
        self.driver.wait_for([event for buffer in lent for event in buffer.events])
        return lent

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
