"""The memory of a cache of experts. `operators/experts/cache.py` has the launches that use it."""

from __future__ import annotations

from linattn import dtypes
from linattn.api.arrays import Array
from linattn.operators.experts.cache import COUNTERS, empty_directory, map_word
from linattn.operators.linear.storage import CacheShape, Part
from linattn.runtime.buffers import JoinedBuffer
from linattn.runtime.device import Device


class ExpertCache:
    """Slots of `expert_bytes` on a device. They must fit one binding."""

    def __init__(self, device: Device, shape: CacheShape, expert_bytes: int) -> None:
        self.shape = shape
        self.expert_bytes = expert_bytes
        self._runtime = device.runtime
        with self._runtime.lock:
            self._slots = self._runtime.pool.take(shape.slots * expert_bytes, exact=True)
            self._directory = self._runtime.upload(empty_directory(shape), exact=True)

    def serving(self, index: int, matrix: Array) -> Array:
        """A matrix in the host's memory, as that one of the cache's, which only the op `experts` can take."""
        assert matrix.storage is not None and isinstance(matrix.buffer, JoinedBuffer)
        own = self._directory.after(4 * map_word(self.shape, index))
        parts = matrix.buffer.parts | {
            Part.CACHE: self._slots,
            Part.DIRECTORY: self._directory,
            Part.MAP: own,
        }
        storage = matrix.storage._replace(cache=self.shape)
        return Array(
            matrix.device, JoinedBuffer(parts), matrix.shape, matrix.dtype, None, matrix.format, storage
        )

    def counts(self) -> tuple[int, int]:
        """The experts that products have needed so far, and how many were fetched. Both wrap at 2^32."""
        _, needed, fetched, _ = self._runtime.read(self._directory, (COUNTERS,), dtypes.INT32).tolist()
        return needed % 2**32, fetched % 2**32
