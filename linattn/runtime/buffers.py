"""Device memory: buffers that free themselves, and a pool that hands them out again."""

from __future__ import annotations

import functools
import itertools
import threading
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from linattn.backends.base import Driver
from linattn.errors import OutOfMemoryError

_serials = itertools.count(1)


class Memory(NamedTuple):
    """One allocation of a driver."""

    handle: Any
    nbytes: int
    serial: int  # never reused, so it can key recorded commands; negative for memory used once

    @classmethod
    def new(cls, handle: Any, nbytes: int, once: bool = False) -> Memory:
        return cls(handle, nbytes, -next(_serials) if once else next(_serials))


class Buffer:
    """`nbytes` of a `Memory` from `offset` on. Dropping the last reference gives it back to `pool`."""

    __slots__ = ("__weakref__", "key", "memory", "nbytes", "offset", "pool", "reuse")

    def __init__(self, memory: Memory, offset: int, nbytes: int, pool: Pool | None, reuse: bool) -> None:
        self.memory = memory
        self.offset = offset
        self.nbytes = nbytes
        self.pool = pool
        self.reuse = reuse
        self.key = (memory.serial, offset) if offset else memory.serial

    def __del__(self) -> None:
        if self.pool is not None:
            self.pool.returned.append((self.memory, self.reuse))


@functools.lru_cache(1024)
def _size_class(nbytes: int) -> int:
    """Rounds up by at most an eighth, so that similar sizes share allocations."""
    step = max(256, 1 << max(nbytes.bit_length() - 4, 0))
    return max(256, -(-nbytes // step) * step)


class Pool:
    """Hands out buffers. Reuse needs no waiting, because a device runs its work in order."""

    idle_limit = 2**29  # bytes kept for reuse

    def __init__(self, driver: Driver, lock: Any = None) -> None:
        self.driver = driver
        self.borrows = driver.shares_host_memory  # whether kernels may use the host's memory in place
        self.allocated_bytes = 0  # held from the driver, in use or idle
        self.idle_bytes = 0
        self.allocations = 0  # made so far
        self._lock = lock or threading.RLock()
        self._idle: dict[int, list[Memory]] = {}
        # Buffers die at any moment, on any thread, so they queue here for `collect`.
        self.returned: deque[tuple[Memory, bool]] = deque()

    def collect(self) -> None:
        """Takes in the buffers that were dropped."""
        with self._lock:
            while self.returned:
                memory, reuse = self.returned.popleft()
                if not reuse or memory.nbytes > self.idle_limit:
                    self._free(memory)
                    continue
                if self.idle_bytes + memory.nbytes > self.idle_limit:
                    self._free_idle()
                self._idle.setdefault(memory.nbytes, []).append(memory)
                self.idle_bytes += memory.nbytes

    def _free(self, memory: Memory) -> None:
        self.allocated_bytes -= memory.nbytes
        self.driver.free(memory.handle)

    def _free_idle(self) -> None:
        idle, self._idle, self.idle_bytes = self._idle, {}, 0
        for memory in itertools.chain.from_iterable(idle.values()):
            self._free(memory)

    def trim(self) -> None:
        """Returns all unused memory to the driver."""
        with self._lock:
            self.collect()
            self._free_idle()
            self.driver.synchronize()

    def used_bytes(self) -> int:
        """The bytes of all live buffers."""
        with self._lock:
            self.collect()
            return self.allocated_bytes - self.idle_bytes

    def take(self, nbytes: int, reuse: bool = True) -> Buffer:
        """An uninitialised buffer. Without `reuse` it goes back to the driver when dropped."""
        with self._lock:
            limit = self.driver.caps.max_allocation_bytes
            if nbytes > limit:
                raise OutOfMemoryError(f"{nbytes} bytes are needed at once; the device allows {limit}")
            size = _size_class(nbytes) if reuse else max(256, -(-nbytes // 256) * 256)
            if reuse and size > limit:
                size = limit
            if returned := self.returned:
                memory, reusable = returned[0]
                if reuse and reusable and len(returned) == 1 and memory.nbytes == size:
                    returned.popleft()  # a decode loop's last output
                    return Buffer(memory, 0, nbytes, self, True)
                self.collect()
            if reuse and (idle := self._idle.get(size)):
                self.idle_bytes -= size
                return Buffer(idle.pop(), 0, nbytes, self, True)
            try:
                handle = self.driver.allocate(size)
            except OutOfMemoryError:
                self.trim()
                handle = self.driver.allocate(size)
            self.allocated_bytes += size
            self.allocations += 1
            return Buffer(Memory.new(handle, size), 0, nbytes, self, reuse)

    def borrow(self, data: np.ndarray, writable: bool) -> Buffer | None:
        """Host bytes as a buffer, without a copy; None where the device cannot address them."""
        if not self.borrows or not data.size or data.ctypes.data % 16:
            return None
        with self._lock:
            memory = Memory.new(self.driver.wrap(data, writable), data.size, once=True)
        return Buffer(memory, 0, data.size, None, False)
