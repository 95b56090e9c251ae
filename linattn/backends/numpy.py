"""The host as a device: memory is NumPy arrays and a launch calls the kernel's host function."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from linattn.backends.base import BlockingDriver, Capabilities, Code, DeviceInfo, Dispatch, Driver
from linattn.errors import OutOfMemoryError


def discover() -> list[DeviceInfo]:
    return [DeviceInfo("numpy", "numpy", "NumPy", "cpu", f"NumPy {np.__version__}")]


def connect(info: DeviceInfo) -> Driver:
    return NumpyDriver()


@dataclass
class _Block:
    """Lets `free` drop the bytes while a prepared batch still names the block."""

    data: Any


class NumpyDriver(BlockingDriver):
    shares_host_memory = True
    caps = Capabilities(
        "host",
        max_groups=2**31 - 1,
        max_group_size=1024,
        max_shared_bytes=2**30,
        max_binding_bytes=2**40,
        max_allocation_bytes=2**40,
        max_allocations=2**31 - 1,
        max_push_bytes=1024,
        max_buffers=64,
        alignment=16,
        max_work=1e15,
    )

    def allocate(self, nbytes: int) -> _Block:
        try:
            return _Block(np.empty(nbytes, np.uint8))
        except MemoryError as error:
            raise OutOfMemoryError(f"the host has no room for {nbytes} more bytes") from error

    def free(self, handle: _Block) -> None:
        handle.data = None

    def wrap(self, data: np.ndarray, writable: bool) -> _Block:
        return _Block(data)

    def write(self, handle: _Block, offset: int, data: np.ndarray) -> None:
        handle.data[offset : offset + data.size] = data

    def read(self, handle: _Block, offset: int, out: np.ndarray) -> None:
        if handle.data is not out:
            out[:] = handle.data[offset : offset + out.size]

    def compile(self, code: Code) -> Any:
        return code.body

    def run(self, dispatch: Dispatch) -> None:
        function, bindings, push, _, _ = dispatch
        # Devices overflow and underflow without a warning; the host does likewise.
        with np.errstate(all="ignore"):
            function([block.data[at : at + size] for block, at, size in bindings], push)

    def time(self, dispatches: Sequence[Dispatch], each: bool) -> list[float]:
        seconds = []
        for dispatch in dispatches:
            start = time.perf_counter()
            self.run(dispatch)
            seconds.append(time.perf_counter() - start)
        return seconds if each else [sum(seconds)]
