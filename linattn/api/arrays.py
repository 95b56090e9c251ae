"""Arrays on a device, and the host data that may stand in for them."""

from __future__ import annotations

import dataclasses
import operator
import sys
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from linattn import dtypes
from linattn.api import recording, weights
from linattn.api.single_call import take_call
from linattn.errors import InputError
from linattn.operators.base import Spec
from linattn.operators.call import Call, Copy
from linattn.operators.linear.formats import FORMATS
from linattn.operators.linear.storage import Storage
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device
from linattn.runtime.selection import Backend, device, resolve
from linattn.runtime.tensor import Tensor

if TYPE_CHECKING:
    import torch

    from linattn.runtime.queues import QueueRuntime

_ALIGNMENT = 16  # bytes, of the widest access that kernels make
_INT32 = np.iinfo(np.int32)
_LARGEST = float(np.finfo(np.float32).max)


class Array:
    """An array in a device's memory. Make one with `linattn.asarray`; `linattn.run` also returns them.

    shape: a tuple of sizes.
    dtype: a NumPy type. It is float32 for weights in a format.
    device: the `Device` that holds it.
    format: the name of its weight format, such as "q4_k", or None.

    Basic slicing and `reshape` give views of the same memory, which every op takes. `copy.copy` gives an
    independent array. There is no arithmetic, and no pickling. `buffer`, `strided`, `storage` and
    `spec` are internal.
    """

    __slots__ = ("buffer", "device", "dtype", "format", "shape", "storage", "strided")

    def __init__(
        self,
        device: Device,
        buffer: Buffer,
        shape: tuple[int, ...],
        dtype: np.dtype,
        strided: Tensor | None = None,
        format: str | None = None,
        storage: Storage | None = None,
    ) -> None:
        self.device = device
        self.shape = shape
        self.dtype = dtype
        self.format = format
        self.storage = storage
        self.buffer = buffer
        self.strided = strided  # where the elements are, unless they are dense from the buffer's start

    def __repr__(self) -> str:
        kind = f"format={self.format!r}" if self.format else f"dtype={self.dtype}"
        return f"Array(shape={self.shape}, {kind}, device={self.device.spec!r})"

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype, self.strided, self.format, self.storage)

    def _tensor(self) -> Tensor:
        if self.format:
            raise InputError(
                f"an Array in the format {self.format} can only be read, whole or by a range of rows"
            )
        return self.strided or Tensor.dense(0, self.dtype, self.shape)

    def _viewed(self, view: Tensor) -> Array:
        """Whole multiples of the alignment go into the buffer's offset, so similar views share a program."""
        if not view.size:
            return Array(self.device, self.buffer, view.shape, self.dtype)
        size = self.dtype.itemsize
        skipped = 0 if view.base else view.extent()[0] * size // _ALIGNMENT * _ALIGNMENT
        view = dataclasses.replace(view, start=view.start - skipped // size)
        strided = None if view.is_dense and not view.start else view
        return Array(self.device, self.buffer.after(skipped), view.shape, self.dtype, strided)

    def __getitem__(self, index: Any) -> Array:
        """A view. `index` is NumPy's basic slicing: integers, slices, `...` and `None`.

        Weights in a format take only a range of rows. Any other index raises `InputError`.
        """
        if self.format and type(index) is slice and index.step in (None, 1):
            rows = Tensor.dense(0, self.dtype, self.shape)[index]
            if self.storage:
                storage = self.storage._replace(
                    first_row=self.storage.first_row + rows.start // self.shape[1]
                )
                return Array(self.device, self.buffer, rows.shape, self.dtype, None, self.format, storage)
            skipped = rows.start // self.shape[1] * FORMATS[self.format].layout.row_bytes(self.shape[1])
            return Array(self.device, self.buffer.after(skipped), rows.shape, self.dtype, None, self.format)
        return self._viewed(self._tensor()[index])

    def reshape(self, *shape: Any) -> Array:
        """A view of the same elements in another `shape`, given as sizes or as one tuple.

        One size may be -1, for the rest. Raises `InputError` if the number of elements differs, or if the
        array is in a format.
        """
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        try:
            sizes = tuple(map(operator.index, sizes))
        except TypeError:
            raise InputError(f"shape is {sizes!r}; expected integers") from None
        return self._viewed(self._tensor().reshape(*sizes))

    def numpy(self) -> np.ndarray:
        """Waits for the work that writes this array, and returns a NumPy copy of the same shape and type.

        Weights in a format are decoded exactly, to float32. Raises `BackendError` if the device failed.
        """
        runtime, dense = self.device.runtime, self
        if self.format:
            return _device_matrix(self).decoded()
        if self.strided:
            with runtime.lock:
                dense = Array(self.device, runtime.pool.take(self.spec.nbytes), self.shape, self.dtype)
                take_call(*_copying(self, dense), None)
        return runtime.read(dense.buffer, self.shape, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise InputError("an Array is in device memory, so NumPy cannot take it without a copy")
        return np.asarray(self.numpy(), dtype)

    def __copy__(self) -> Array:
        """Independent of this one, which `write` and replays change in place."""
        if self.format:  # it never changes
            return self
        return Array(self.device, self.device.runtime.upload(self.numpy()), self.shape, self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Array:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise InputError("an Array is in device memory, so it cannot be pickled: use its numpy()")

    def write(self, values: Any) -> None:
        """Replaces the contents in place, after the queued work.

        values: host data or an `Array`, of the same shape and type. float64 counts as float32.

        Inside `record()`, a write from an `Array` on the same device is replayed, one from host data happens
        only now, and any other is refused. Raises `InputError` for that, for another shape or type, and for
        an array in a format, which is read-only.
        """
        runtime = self.device.runtime
        if self.format:
            self._tensor()  # refuses
        if not (isinstance(values, Array) and values.format is None and values.device.runtime is runtime):
            if isinstance(values, Array) or is_pyopencl(values):
                recording.refuse(
                    "write() of these values cannot be replayed: pass an Array on the same device"
                )
            values = to_host("values", values)
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise InputError(
                f"values is {values.dtype} {list(values.shape)}; expected {self.dtype} {list(self.shape)}"
            )
        with runtime.lock:
            if isinstance(values, Array):
                recording.take(*_copying(values, self), None)
            elif self.strided:
                uploaded = Array(self.device, runtime.upload(values), self.shape, self.dtype)
                take_call(*_copying(uploaded, self), None)
            else:
                return runtime.write(self.buffer, values)
            runtime.note_written(self.buffer)


def _copying(source: Array, target: Array) -> tuple[Call, list[Buffer]]:
    # Two pyopencl arrays can share memory without a sign of it here.
    may_overlap = source.buffer.memory is target.buffer.memory or target.buffer.key is None
    device, key = target.device, (source.spec, target.spec, may_overlap)
    return device.calls.fetch(key, lambda: Copy(device, *key)), [source.buffer, target.buffer]


def is_pyopencl(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("pyopencl.array"), "Array", ()))


def queue_runtime(name: str, target: Device) -> QueueRuntime:
    """The runtime of a device that is given the pyopencl array `name`."""
    if not hasattr(target.runtime, "adopt"):
        raise InputError(
            f"{name} is a pyopencl array and the call is on {target.spec}: pass the array's queue as backend"
        )
    return cast("QueueRuntime", target.runtime)


def _from_foreign(name: str, value: Any) -> np.ndarray:
    if is_pyopencl(value):
        if value.queue is None or not value.flags.forc:
            raise InputError(f"{name} is read by the host, so expected a contiguous array with a queue")
        return value.get()
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.device.type != "cpu":
            raise InputError(f"{name} is a tensor on {value.device}; expected one on the CPU")
        if value.dtype == torch.bfloat16:
            return value.detach().view(torch.int16).numpy().view(dtypes.BFLOAT16)
        return value.numpy(force=True)
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """A PyTorch tensor that shares the array's memory."""
    import torch

    if array.dtype == dtypes.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_host(name: str, value: Any, saturate: bool = False) -> np.ndarray:
    """`value` as a contiguous array of a type that kernels read. It is copied only if it must be.

    Wide types become 32 bits. With `saturate` finite values out of range are clipped, which suits masks.
    """
    if type(value) is not np.ndarray:
        try:
            value = _from_foreign(name, value)
        except InputError:
            raise
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            raise InputError(
                f"{name} is a {type(value).__name__} that is not a host array: {error}"
            ) from error
    dtype = value.dtype
    if dtype not in dtypes.CODES:
        dtype = dtype.newbyteorder("=")
        if dtype == np.float64:
            dtype = dtypes.FLOAT32
            if saturate:
                value = np.where(np.isinf(value), value, np.clip(value, -_LARGEST, _LARGEST))
        elif dtype.kind in "iu" and dtype not in dtypes.CODES:
            own = np.iinfo(dtype)
            clipped = np.clip(value, max(own.min, _INT32.min), min(own.max, _INT32.max))
            if not saturate and not np.array_equal(clipped, value):
                raise InputError(f"{name} holds integers outside the range of int32")
            value, dtype = clipped, dtypes.INT32
        elif dtype not in dtypes.CODES:
            raise InputError(
                f"{name} has type {dtype}; expected float32, float16, bfloat16, an integer or bool"
            )
    if value.size > dtypes.MAX_ELEMENTS:
        raise InputError(f"{name} has {value.size} elements; the limit is {dtypes.MAX_ELEMENTS}")
    return np.asarray(value, dtype, order="C")


def matrix_array(matrix: weights.DeviceMatrix) -> Array:
    device, format, shape, buffer, storage = matrix
    return Array(device, buffer, shape, dtypes.FLOAT32, None, format, storage)


def _device_matrix(x: Array) -> weights.DeviceMatrix:
    assert x.format is not None
    return weights.DeviceMatrix(x.device, x.format, (x.shape[0], x.shape[1]), x.buffer, x.storage)


def asarray(x: Any, backend: Backend = "auto", *, format: str | None = None) -> Array:
    """Copies data to a device, and returns an `Array`.

    x: a NumPy array, a CPU tensor, a list, or an `Array`, which is returned as it is if it is already there.
        float64 becomes float32, and int64 becomes int32. A pyopencl array on the device's queue is not
        copied: the result shares its memory.
    backend: the device, in any form that `linattn.device` takes.
    format: one of ggml's, such as "q4_k". `x` is then a matrix in it, as the uint8 [N, bytes in a row] that
        the `gguf` package gives. The result has the shape [N, K] and stays compressed. It can be the weight
        of `linear`, `embedding` or `experts`.

    Raises `InputError` for an unsupported type, size or format, and `BackendError` if the device is absent or
    has no room.
    """
    if isinstance(x, Array) and x.format and format in (None, x.format):
        target = resolve(backend, x.device) if backend != "auto" else x.device
        if target.runtime is x.device.runtime:
            return x
        return matrix_array(_device_matrix(x).copied_to(target))
    if format is not None:
        blocks = np.asarray(x)
        matrix = weights.DeviceMatrix.empty(resolve(backend, None), format, weights.shape_of(blocks, format))
        matrix.fill(blocks.__getitem__)
        return matrix_array(matrix)
    if isinstance(x, Array) and (backend == "auto" or device(backend).runtime is x.device.runtime):
        return x
    is_lent = is_pyopencl(x)
    target = resolve(backend, x.queue if is_lent else None)
    if is_lent and hasattr(target.runtime, "adopt"):
        return Array(target, queue_runtime("x", target).adopt("x", x), x.shape, x.dtype)
    host = to_host("x", x)
    return Array(target, target.runtime.upload(host), host.shape, host.dtype)
