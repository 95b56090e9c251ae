"""The Vulkan driver: staged copies and recorded command buffers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from linattn.backends.base import DeviceInfo, Dispatch, Driver, Program
from linattn.backends.vulkan import pipelines
from linattn.backends.vulkan.calls import NULL, check, create, ffi, lib, vk
from linattn.backends.vulkan.heap import Allocation, Heap
from linattn.backends.vulkan.queue import Queue, compute_barrier, full_barrier, host_barrier
from linattn.errors import BackendError

_STAGING_BYTES = 16 * 2**20
_COMPUTE = vk.VK_PIPELINE_BIND_POINT_COMPUTE


class _Batch(NamedTuple):
    commands: Any
    descriptors: list[tuple[pipelines.Layout, Any]]


class VulkanDriver(Driver):
    def __init__(self, info: DeviceInfo) -> None:
        self._adapter = info.handle
        self.caps = self._adapter.caps
        self._device = self._adapter.open()
        self._heap = Heap(self._adapter, self._device)
        self._queue = Queue(self._device, self._adapter.family, polls=info.kind == "gpu")
        self._layouts: dict[tuple[int, int], pipelines.Layout] = {}
        self._staging, self._staged_bytes = self._heap.staging(_STAGING_BYTES + 4)
        # A wait on a lost device may report success, so each read also has the device write this word.
        self._receipt = self._staged_bytes[_STAGING_BYTES:].view(np.uint32)
        self._staged = 0  # bytes of the staging buffer that queued copies still use
        self._copies: Any = None  # the command buffer of copies that go with the next submission

    def allocate(self, nbytes: int) -> Allocation:
        self._queue.poll()
        return self._heap.allocate(nbytes)

    def free(self, handle: Allocation) -> None:
        self._send()
        self._queue.poll()
        self._queue.after(functools.partial(self._heap.free, handle))

    def _stage(self, nbytes: int) -> int:
        """Reserves staging bytes for one more copy and returns their offset."""
        if self._staged + nbytes > _STAGING_BYTES:
            self.synchronize()
        if self._copies is None:
            self._copies = self._queue.begin()
        else:
            full_barrier(self._copies)
        start = self._staged
        self._staged += -(-nbytes // 64) * 64
        return start

    def write(self, handle: Allocation, offset: int, data: np.ndarray) -> None:
        for done in range(0, data.size, _STAGING_BYTES):
            part = data[done : done + _STAGING_BYTES]
            start = self._stage(part.size)
            self._staged_bytes[start : start + part.size] = part
            region = ffi.new("VkBufferCopy*", (start, offset + done, part.size))
            lib.vkCmdCopyBuffer(self._copies, self._staging, handle.buffer, 1, region)

    def read(self, handle: Allocation, offset: int, out: np.ndarray) -> None:
        for done in range(0, out.size, _STAGING_BYTES):
            part = out[done : done + _STAGING_BYTES]
            start = self._stage(part.size)
            region = ffi.new("VkBufferCopy*", (offset + done, start, part.size))
            lib.vkCmdCopyBuffer(self._copies, handle.buffer, self._staging, 1, region)
            self._receipt[0] = 0
            lib.vkCmdFillBuffer(self._copies, self._staging, _STAGING_BYTES, 4, 1)
            host_barrier(self._copies)
            self.synchronize()
            if not self._receipt[0]:
                self._queue.check(vk.VK_ERROR_DEVICE_LOST, "copying from the device")
            part[:] = self._staged_bytes[start : start + part.size]

    def compile(self, program: Program) -> pipelines.Pipeline:
        shape = (program.buffers, program.push_bytes)
        if shape not in self._layouts:
            self._layouts[shape] = pipelines.Layout(self._device, *shape)
        return pipelines.build(self._adapter, self._device, self._layouts[shape], program)

    def _record(self, dispatches: Sequence[Dispatch], clock: Any = None, each: bool = False) -> _Batch:
        commands = self._queue.begin()
        batch = _Batch(commands, [])
        stamps = itertools.count()

        def stamp() -> None:
            lib.vkCmdWriteTimestamp(commands, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, clock, next(stamps))

        if clock is not None:
            lib.vkCmdResetQueryPool(commands, clock, 0, len(dispatches) + 1)
            stamp()
        for (pipeline, layout), bindings, push, (across, down), barrier in dispatches:
            if barrier or each:
                compute_barrier(commands)
            descriptors = layout.bind(bindings)
            batch.descriptors.append((layout, descriptors))
            lib.vkCmdBindPipeline(commands, _COMPUTE, pipeline)
            lib.vkCmdBindDescriptorSets(commands, _COMPUTE, layout.handle, 0, 1, [descriptors], 0, NULL)
            lib.vkCmdPushConstants(
                commands, layout.handle, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(push), push
            )
            lib.vkCmdDispatch(commands, across, down, 1)
            if each:
                stamp()
        if clock is not None and not each:
            stamp()
        check(lib.vkEndCommandBuffer(commands), "recording commands")
        return batch

    def prepare(self, dispatches: Sequence[Dispatch]) -> _Batch:
        return self._record(dispatches)

    def _send(self, *commands: Any) -> None:
        """Submits the waiting copies, if any, and then `commands`."""
        copies, self._copies = self._copies, None
        if copies is not None:
            check(lib.vkEndCommandBuffer(copies), "recording copies")
            self._queue.submit(copies, *commands)
            self.discard(_Batch(copies, []))
        elif commands:
            self._queue.submit(*commands)

    def submit(self, batch: _Batch) -> None:
        self._send(batch.commands)

    def discard(self, batch: _Batch) -> None:
        def recycle() -> None:
            self._queue.spare_commands.append(batch.commands)
            for layout, descriptors in batch.descriptors:
                layout.spare_sets.append(descriptors)

        self._queue.after(recycle)

    def time(self, dispatches: Sequence[Dispatch], each: bool) -> list[float]:
        if not self._adapter.timestamp_bits:
            raise BackendError("this Vulkan device has no timestamps on its compute queue")
        info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=len(dispatches) + 1)
        clock = create("QueryPool", self._device, info)
        batch = self._record(dispatches, clock, each)
        self.submit(batch)
        self.discard(batch)
        self.synchronize()
        count = len(dispatches) + 1 if each else 2
        ticks = ffi.new("uint64_t[]", count)
        flags = vk.VK_QUERY_RESULT_64_BIT
        result = lib.vkGetQueryPoolResults(self._device, clock, 0, count, 8 * count, ticks, 8, flags)
        lib.vkDestroyQueryPool(self._device, clock, NULL)
        check(result, "reading timestamps")
        return [self._adapter.seconds(start, end) for start, end in itertools.pairwise(ticks)]

    def synchronize(self) -> None:
        if self._copies is not None:
            self._send()
        self._queue.wait()
        self._staged = 0
