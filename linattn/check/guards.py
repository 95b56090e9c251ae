"""Device memory that shows what a kernel left unwritten and where it wrote out of bounds."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from linattn.backends.base import Dispatch, Driver
from linattn.runtime.buffers import Buffer, Pool, as_bytes
from linattn.runtime.device import Device
from linattn.runtime.program import Program, Submission
from linattn.runtime.runtime import Runtime

GUARD_BYTES = 4096


def poison(buffer: Buffer, start: int, stop: int) -> np.ndarray:
    """The bytes that a buffer's memory first holds between two offsets.

    They read as NaN in all three float types. The payload differs from one buffer to the next, since
    arithmetic passes it on: a value computed from one guard must not look like another.
    """
    half = 0x7FC1 + buffer.memory.serial % 63
    return as_bytes(np.full(stop // 2 - start // 2 + 1, half, np.uint16))[start % 2 :][: stop - start]


class GuardedPool(Pool):
    """Hands out poisoned buffers with a guard on each side, and reuses none."""

    def __init__(self, driver: Driver) -> None:
        super().__init__(driver)
        self.borrows = False  # host memory has no guards
        self.blocks: dict[int, Buffer] = {}  # each buffer with its guards, by the identity of its handle

    def take(self, nbytes: int, exact: bool = False, on_host: bool = False) -> Buffer:
        block = super().take(nbytes + 2 * GUARD_BYTES, True, on_host)
        self.driver.write(block.memory.handle, 0, poison(block, 0, block.nbytes))
        self.blocks[id(block.memory.handle)] = block
        return Buffer(block.memory, GUARD_BYTES, nbytes, recurs=False)

    def damage(self, block: Buffer) -> str | None:
        """Where a block's guards were overwritten, if they were."""
        for start in (block.nbytes - GUARD_BYTES, 0):
            guard = np.empty(GUARD_BYTES, np.uint8)
            self.driver.read(block.memory.handle, start, guard)
            changed = np.flatnonzero(guard != poison(block, start, start + GUARD_BYTES))
            if changed.size and start:
                return f"up to {changed[-1] + 1} bytes past the end"
            if changed.size:
                return f"up to {GUARD_BYTES - changed[0]} bytes before the start"
        return None


class GuardedRuntime(Runtime):
    """A second runtime on an opened device's driver. It serves one case, and is then closed."""

    pool: GuardedPool

    def __init__(self, device: Device) -> None:
        super().__init__(device.runtime.driver)
        self._plain_pool: Pool = self.pool
        self.lock = device.runtime.lock
        self.pipelines = device.runtime.pipelines
        self.pool = GuardedPool(self.driver)
        self.absent = self.pool.take(256)
        self.device = Device(device.info, self, device.caps, device.knobs)

    def widened(self, dispatch: Dispatch) -> Dispatch:
        """The dispatch with its bindings reaching into the guards.

        Many Vulkan drivers drop a write outside the binding, which would hide it.
        """
        if self.driver.caps.language == "host":  # NumPy refuses such a write itself
            return dispatch
        limit = self.device.caps.max_binding_bytes
        bindings = [
            (handle, base, min(size + GUARD_BYTES, self.pool.blocks[id(handle)].nbytes - base, limit))
            for handle, base, size in dispatch.bindings
        ]
        return dispatch._replace(bindings=bindings)

    def submissions(self, program: Program, buffers: Sequence[Buffer]) -> list[Submission]:
        plain = super().submissions(program, buffers)
        return [Submission(launches, list(map(self.widened, dispatches))) for launches, dispatches in plain]

    def damage(self) -> str | None:
        """Where any guard was overwritten, if one was."""
        return next(filter(None, map(self.pool.damage, self.pool.blocks.values())), None)

    def close(self) -> None:
        """Returns all memory to the driver."""
        self.pool.blocks.clear()
        self.device.trim()
        self._plain_pool.trim()
