"""Host memory that a CPU device keeps in view, through which small arrays pass."""

from __future__ import annotations

import functools
import math

import numpy as np

from linattn.backends.base import Driver
from linattn.runtime.buffers import Buffer, Memory

_BYTES = 2**20
_ALIGNMENT = 256
_LARGEST = 2**18  # beyond this, a copy costs more than wrapping the caller's array


class Window:
    """A copy to the same place lets a call reuse its recorded launches, which a new buffer would not."""

    def __init__(self, driver: Driver) -> None:
        raw = np.zeros(_BYTES + 4096, np.uint8)
        self._bytes = raw[-raw.ctypes.data % 4096 :][:_BYTES]
        self._memory = Memory.new(driver.wrap(self._bytes, True), _BYTES)
        self.place = functools.lru_cache(1024)(self._place)
        if not self._is_shared(driver):
            self._bytes = self._bytes[:0]

    def _is_shared(self, driver: Driver) -> bool:
        """OpenCL lets a driver work on a copy of wrapped memory. Such a driver gets no window."""
        seen = np.zeros(1, np.uint8)
        driver.write(self._memory.handle, 0, seen + 1)
        driver.synchronize()
        self._bytes[0] += 1
        driver.read(self._memory.handle, 0, seen)
        return seen[0] == 2

    def _place(
        self, start: int, shape: tuple[int, ...], dtype: np.dtype
    ) -> tuple[Buffer, np.ndarray, int] | None:
        """An array from the byte `start` on, for the device and the host, and the next start; if it fits."""
        nbytes = math.prod(shape) * dtype.itemsize
        if not 0 < nbytes <= min(_LARGEST, self._bytes.size - start):
            return None
        shown = self._bytes[start : start + nbytes].view(dtype).reshape(shape)
        return Buffer(self._memory, start, nbytes), shown, start + nbytes - nbytes % -_ALIGNMENT
