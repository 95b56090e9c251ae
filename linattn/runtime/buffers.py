"""Device memory: buffers, and a pool that takes them back when they are dropped."""

from __future__ import annotations

import functools
import heapq
import itertools
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from linattn.backends.base import Driver
from linattn.errors import OutOfMemoryError
from linattn.integers import round_up

PART_BYTES = 2**40

_serials = itertools.count(1)


class Memory(NamedTuple):
    """One allocation of a driver."""

    handle: Any
    nbytes: int
    serial: int  # never reused, so it can key recorded commands
    on_host: bool = False  # whether it is the host's, for kernels to read across the bus

    @classmethod
    def new(cls, handle: Any, nbytes: int, on_host: bool = False) -> Memory:
        return cls(handle, nbytes, next(_serials), on_host)


class Buffer:
    """`nbytes` of a `Memory` from `offset` on.

    Buffers with the same `key` can use the same recorded commands. That of memory which will not come
    again is None.
    """

    __slots__ = ("__weakref__", "key", "memory", "nbytes", "offset", "whole")

    def __init__(self, memory: Memory, offset: int, nbytes: int, recurs: bool = True) -> None:
        self.memory = memory
        self.offset = offset
        self.nbytes = nbytes
        self.key = ((memory.serial, offset) if offset else memory.serial) if recurs else None
        self.whole: Buffer | None = None  # the buffer that this one is part of, and keeps alive

    def after(self, offset: int) -> Buffer:
        """The part from a byte offset on."""
        if not offset:
            return self
        part = Buffer(self.memory, self.offset + offset, self.nbytes - offset, self.key is not None)
        part.whole = self.whole or self
        return part


class JoinedBuffer(Buffer):
    """Several buffers as one operand. Part i starts at byte i * `PART_BYTES`, and no binding spans two."""

    __slots__ = ("parts",)

    def __init__(self, parts: Mapping[int, Buffer]) -> None:
        nbytes = sum(part.nbytes for part in parts.values())
        super().__init__(Memory.new(None, nbytes), 0, nbytes)
        self.parts = dict(parts)


def as_bytes(data: np.ndarray) -> np.ndarray:
    return data.reshape(-1).view(np.uint8)


@functools.lru_cache(1024)
def _size_class(nbytes: int) -> int:
    """Rounds up by at most an eighth, so that similar sizes share allocations."""
    return round_up(nbytes, max(256, 1 << max(nbytes.bit_length() - 4, 0)))


class Pool:
    """Hands out buffers. Reuse needs no waiting, because a device runs its work in order.

    Hold the runtime's lock. An interrupt can at worst leave memory neither leased nor idle, until `trim`.
    """

    idle_limit = 2**29  # bytes kept for reuse

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.borrows = driver.shares_host_memory  # whether kernels may use the host's memory in place
        self.idle_bytes = 0
        self.allocations = 0  # made so far
        self._memories: dict[int, Memory] = {}  # all that the driver has given, by serial
        self._leases: dict[weakref.ref[Buffer], Memory] = {}
        # Serials by size. The oldest goes first, so that a loop gets the same memory in each round.
        self._idle: dict[int, list[int]] = {}
        # Buffers die at any moment and on any thread, so their leases queue here. No Python code runs
        # then, which would swallow an interrupt.
        self._ended: deque[weakref.ref[Buffer]] = deque()
        self._end = self._ended.append

    @property
    def allocated_bytes(self) -> int:
        """The bytes held from the driver, in use or idle."""
        return sum(memory.nbytes for memory in self._memories.values())

    def used_bytes(self) -> int:
        """The bytes of all live buffers, but for those in the host's memory."""
        self.collect()
        return sum(x.nbytes for lease, x in self._leases.items() if lease() is not None and not x.on_host)

    def collect(self) -> None:
        """Takes in the buffers that were dropped."""
        while self._ended:
            lease = self._ended.popleft()
            memory = self._leases.get(lease)
            if memory is None:
                continue
            is_reusable = memory.nbytes <= self.idle_limit and not memory.on_host
            if is_reusable and self.idle_bytes + memory.nbytes > self.idle_limit:
                self._free_idle()
            del self._leases[lease]
            if not is_reusable:
                self._free(memory.serial)
                continue
            heapq.heappush(self._idle.setdefault(memory.nbytes, []), memory.serial)
            self.idle_bytes += memory.nbytes

    def _free(self, serial: int) -> None:
        self.driver.free(self._memories.pop(serial).handle)

    def _free_idle(self) -> None:
        self._idle, self.idle_bytes = {}, 0
        for serial in self._memories.keys() - {memory.serial for memory in self._leases.values()}:
            self._free(serial)

    def trim(self) -> None:
        """Returns all unused memory to the driver."""
        self._leases = {lease: memory for lease, memory in self._leases.items() if lease() is not None}
        self._free_idle()
        self.driver.synchronize()

    def take(self, nbytes: int, exact: bool = False, on_host: bool = False) -> Buffer:
        """An uninitialised buffer. An `exact` one wastes no memory, but only one of its size can reuse it."""
        limit = self.driver.caps.max_allocation_bytes
        if nbytes > limit:
            raise OutOfMemoryError(f"{nbytes} bytes are needed at once; the device allows {limit}")
        size = (round_up(nbytes, 256) if exact else min(_size_class(nbytes), limit)) or 256
        if self._ended:
            self.collect()
        if not on_host and (idle := self._idle.get(size)):
            memory = self._memories[heapq.heappop(idle)]
            self.idle_bytes -= size
        else:
            memory = self._allocate(size, on_host)
        buffer = Buffer(memory, 0, nbytes)
        self._leases[weakref.ref(buffer, self._end)] = memory
        return buffer

    def _allocate(self, size: int, on_host: bool) -> Memory:
        allocate = self.driver.allocate_on_host if on_host else self.driver.allocate
        try:
            handle = allocate(size)
        except OutOfMemoryError:
            self.trim()
            handle = allocate(size)
        memory = Memory.new(handle, size, on_host)
        self._memories[memory.serial] = memory
        self.allocations += 1
        return memory

    def borrow(self, data: np.ndarray, writable: bool) -> Buffer | None:
        """Host bytes as a buffer, without a copy; None where the device cannot address them."""
        if not self.borrows or not data.size or data.ctypes.data % 16:
            return None
        return Buffer(Memory.new(self.driver.wrap(data, writable), data.size), 0, data.size, recurs=False)
