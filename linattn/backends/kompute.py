"""Vulkan through Kompute (`kp`), with the shaders of the Vulkan backend.

kp enables no device feature, binds whole buffers and records no barrier between dispatches. So only
the portable shaders run, one buffer must fit one binding, and every dispatch is waited for.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from linattn import backends
from linattn.backends.base import BlockingDriver, Code, DeviceInfo, Dispatch, Driver
from linattn.errors import BackendError, OutOfMemoryError
from linattn.integers import ceil_div
from linattn.recent import Recent

_handlers = logging.root.handlers[:]
try:
    from kp import Manager, OpAlgoDispatch, OpTensorSyncDevice, OpTensorSyncLocal
except ImportError as missing:
    raise BackendError(
        f"Kompute cannot be imported ({missing}): install linattn's extra `kompute`, which builds kp "
        "from source as docs/devices.md describes, or use backend='vulkan', which runs the same shaders"
    ) from missing
finally:
    logging.root.handlers[:] = _handlers  # importing kp configures the application's logging

_CACHED_ALGORITHMS = 256
_MARKER = np.arange(1, 65, dtype=np.uint32)


def discover() -> list[DeviceInfo]:
    found = [
        dataclasses.replace(info, spec=f"kompute:{index}", backend="kompute", driver=f"{info.driver}, kp")
        for index, info in enumerate(backends.discover("vulkan"))
    ]
    connect(found[0])  # refuses a build of kp that does not work with this NumPy
    return found


def connect(info: DeviceInfo) -> Driver:
    with _failures(f"opening {info.name}"):
        return KomputeDriver(info.handle)


@contextmanager
def _failures(doing: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        no_memory = isinstance(error, MemoryError) or "ErrorOutOf" in str(error)
        kind = OutOfMemoryError if no_memory else BackendError
        raise kind(f"Kompute failed while {doing}: {error}") from error


@dataclasses.dataclass(eq=False)
class _Tensor:
    """Device memory and its mirror on the host. kp copies between them only whole."""

    tensor: Any
    stale: bool = False  # whether a dispatch may have left the mirror behind


class KomputeDriver(BlockingDriver):
    def __init__(self, adapter: Any) -> None:
        limit = min(adapter.caps.max_binding_bytes, adapter.caps.max_allocation_bytes, 2**31) // 256 * 256
        self.caps = dataclasses.replace(
            adapter.caps,
            features=frozenset(),
            subgroup_size=0,
            matrix_tile=0,
            max_binding_bytes=limit,
            max_allocation_bytes=limit,
            max_allocations=adapter.caps.max_allocations // 2 - 1,  # mirrors and the marker count too
            alignment=0,
        )
        self._adapter = adapter
        self._manager = Manager(adapter.index)
        self._sequence = self._manager.sequence()
        self._allocations = 0
        # kp ties a pipeline to its buffers and its grid.
        self._algorithms: Recent[Any] = Recent(_CACHED_ALGORITHMS)
        self._marker = self._manager.tensor_t(_MARKER)
        if not np.array_equal(self._marker.data(), _MARKER):
            raise BackendError(
                f"this build of kp returns wrong data under NumPy {np.__version__}: "
                "`pip install 'numpy<2'`, or use backend='vulkan', which runs the same shaders"
            )
        self._sequence.eval(OpTensorSyncDevice([self._marker]))

    def allocate(self, nbytes: int) -> _Tensor:
        if self._allocations >= self.caps.max_allocations:
            raise OutOfMemoryError(f"all {self._allocations} buffers that Kompute can allocate are in use")
        with _failures(f"allocating {nbytes} bytes"):
            handle = _Tensor(self._manager.tensor_t(np.zeros(ceil_div(nbytes, 4), np.uint32)))
        self._allocations += 1
        return handle

    def free(self, handle: _Tensor) -> None:
        self._algorithms.remove(lambda key: handle in key[1])
        handle.tensor.destroy()
        self._allocations -= 1

    def _mirror(self, handle: _Tensor) -> np.ndarray:
        """The tensor's bytes as they are now."""
        if handle.stale:
            # kp ignores what the driver says of a submission. A lost device shows as a copy not made.
            self._marker.data()[:] = 0
            with _failures("copying from the device"):
                self._sequence.eval(OpTensorSyncLocal([handle.tensor, self._marker]))
            if not np.array_equal(self._marker.data(), _MARKER):
                raise BackendError("Kompute failed while copying from the device: the device is lost")
            handle.stale = False
        return handle.tensor.data().view(np.uint8)

    def write(self, handle: _Tensor, offset: int, data: np.ndarray) -> None:
        self._mirror(handle)[offset : offset + data.size] = data
        with _failures("copying to the device"):
            self._sequence.eval(OpTensorSyncDevice([handle.tensor]))

    def read(self, handle: _Tensor, offset: int, out: np.ndarray) -> None:
        out[:] = self._mirror(handle)[offset : offset + out.size]

    def compile(self, code: Code) -> Code:
        return code

    def prepare(self, dispatches: Sequence[Dispatch]) -> Sequence[Dispatch]:
        """Builds the pipelines now, so that a failed compile comes before any launch."""
        for dispatch in dispatches:
            self._algorithm(dispatch)
        return dispatches

    def _algorithm(self, dispatch: Dispatch) -> Any:
        code, bindings, push, groups, _ = dispatch
        handles = tuple(handle for handle, _, _ in bindings)

        def build() -> Any:
            tensors = [handle.tensor for handle in handles]
            constants, scalars = np.array(code.constants, np.int32), np.frombuffer(push, np.int32)
            with _failures(f"compiling {code.name}"):
                return self._manager.algorithm(tensors, code.body, (*groups, 1), constants, scalars)

        return self._algorithms.fetch((code, handles, groups), build)

    def _run(self, sequence: Any, dispatch: Dispatch) -> None:
        operation = OpAlgoDispatch(self._algorithm(dispatch), np.frombuffer(dispatch.push, np.int32))
        for handle, _, _ in dispatch.bindings:
            handle.stale = True
        with _failures(f"launching {dispatch.pipeline.name}"):
            sequence.eval(operation)

    def run(self, dispatch: Dispatch) -> None:
        self._run(self._sequence, dispatch)

    def time(self, dispatches: Sequence[Dispatch], each: bool) -> list[float]:
        seconds = []
        for dispatch in dispatches:
            with _failures("timing launches"):
                clock = self._manager.sequence(0, 1)  # kp never resets a sequence's timestamps
                self._run(clock, dispatch)
                seconds.append(self._adapter.seconds(*clock.get_timestamps()))
        return seconds if each else [sum(seconds)]
