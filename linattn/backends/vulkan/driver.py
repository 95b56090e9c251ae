"""The Vulkan driver: staged copies and recorded command buffers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from linattn.backends.base import Code, DeviceInfo, Dispatch, Driver
from linattn.backends.vulkan import pipelines
from linattn.backends.vulkan.calls import NULL, check, create, ffi, lib, vk
from linattn.backends.vulkan.heap import Allocation, Heap
from linattn.backends.vulkan.queue import Queue, compute_barrier, full_barrier, host_barrier, submission
from linattn.backends.vulkan.threads import side_by_side
from linattn.errors import BackendError
from linattn.integers import round_up
from linattn.interrupts import Action

_STAGING_BYTES = 16 * 2**20
_COMPUTE = vk.VK_PIPELINE_BIND_POINT_COMPUTE


class _Batch(NamedTuple):
    commands: Any
    descriptors: list[tuple[pipelines.PipelineLayout, Any]]
    alone: Any  # its `submission`


class VulkanDriver(Driver):
    reads_across_bus = True

    def __init__(self, info: DeviceInfo) -> None:
        self._adapter = info.handle
        self.caps = self._adapter.caps
        self._device = self._adapter.open()
        self._heap = Heap(self._adapter, self._device)
        self._queue = Queue(self._device, self._adapter.family, polls=info.kind == "gpu")
        self._layouts: dict[tuple[int, int], pipelines.PipelineLayout] = {}
        self._staging, self._staged_bytes = self._heap.staging(_STAGING_BYTES + 4)
        # A wait on a lost device may report success, so each read also has the device write this word.
        self._receipt = self._staged_bytes[_STAGING_BYTES:].view(np.uint32)
        self._staged = 0  # bytes of the staging buffer that queued copies still use
        # The source, target and region of each copy that goes with the next submission. One leaves the
        # list only as it is submitted, so that an interrupt loses none.
        self._copies: list[tuple[Any, Any, Any]] = []

    def allocate(self, nbytes: int) -> Allocation:
        self._queue.poll()
        return self._heap.allocate(nbytes)

    def allocate_on_host(self, nbytes: int) -> Allocation:
        self._queue.poll()
        return self._heap.allocate(nbytes, on_host=self._adapter.is_discrete)

    def free(self, handle: Allocation) -> None:
        self.submit(())
        self._queue.poll()
        self._queue.after(functools.partial(self._heap.free, handle))

    def _stage(self, nbytes: int) -> int:
        """Reserves staging bytes for one more copy and returns their offset."""
        if self._staged + nbytes > _STAGING_BYTES:
            self.synchronize()
        start = self._staged
        self._staged += round_up(nbytes, 64)
        return start

    def write(self, handle: Allocation, offset: int, data: np.ndarray) -> None:
        for done in range(0, data.size, _STAGING_BYTES):
            part = data[done : done + _STAGING_BYTES]
            start = self._stage(part.size)
            self._staged_bytes[start : start + part.size] = part
            region = ffi.new("VkBufferCopy*", (start, offset + done, part.size))
            self._copies.append((self._staging, handle.buffer, region))

    def read(self, handle: Allocation, offset: int, out: np.ndarray) -> None:
        for done in range(0, out.size, _STAGING_BYTES):
            part = out[done : done + _STAGING_BYTES]
            start = self._stage(part.size)
            region = ffi.new("VkBufferCopy*", (offset + done, start, part.size))
            self._receipt[0] = 0
            self._copies.append((handle.buffer, self._staging, region))
            self.synchronize()
            if not self._receipt[0]:
                self._queue.check(vk.VK_ERROR_DEVICE_LOST, "copying from the device")
            part[:] = self._staged_bytes[start : start + part.size]

    def read_later(self, handle: Allocation, offset: int, out: np.ndarray) -> Callable[[], object]:
        start, arrived = self._stage(out.size), list[None]()
        self._copies.append(
            (handle.buffer, self._staging, ffi.new("VkBufferCopy*", (offset, start, out.size)))
        )
        self._staged_bytes[start : start + out.size] = 0xFF  # what a lost device leaves there
        self.submit(())

        def arrive() -> None:
            out[:] = self._staged_bytes[start : start + out.size]
            arrived.append(None)

        self._queue.after(arrive)
        return lambda: self._queue.wait(until=arrived)

    def total_bytes(self) -> int:
        return self._heap.total_bytes()

    def _layout(self, code: Code) -> pipelines.PipelineLayout:
        shape = (code.buffers, code.push_bytes)
        if shape not in self._layouts:
            self._layouts[shape] = pipelines.PipelineLayout(self._device, *shape)
        return self._layouts[shape]

    def compile(self, code: Code) -> pipelines.Pipeline:
        return pipelines.build(self._adapter, self._device, self._layout(code), code)

    def compile_all(self, codes: Sequence[Code]) -> list[pipelines.Pipeline]:
        for code in codes:  # first, so that no two threads make the same layout
            self._layout(code)
        return side_by_side(self.compile, codes)

    def _record(self, dispatches: Sequence[Dispatch], clock: Any = None, each: bool = False) -> _Batch:
        commands = self._queue.begin()
        batch = _Batch(commands, [], submission(commands))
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

    def _record_copies(self) -> Any:
        commands = self._queue.begin()
        for index, (source, target, region) in enumerate(self._copies):
            if index:
                full_barrier(commands)
            lib.vkCmdCopyBuffer(commands, source, target, 1, region)
            if target is self._staging:
                lib.vkCmdFillBuffer(commands, self._staging, _STAGING_BYTES, 4, 1)
                host_barrier(commands)
        check(lib.vkEndCommandBuffer(commands), "recording copies")
        return commands

    def submit(self, batches: Sequence[_Batch], then: Sequence[Action] = ()) -> None:
        submissions = [batch.alone for batch in batches]
        if not self._copies:
            return self._queue.submit(submissions, then)
        copies = self._record_copies()
        submissions[:1] = [submission(copies, batches[0].commands) if batches else submission(copies)]
        self._queue.submit(submissions, (Action(self._copies.clear), *then))
        self._queue.after(functools.partial(self._queue.spare_commands.append, copies))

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
        self.submit([batch])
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
        if self._copies:
            self.submit(())
        self._queue.wait()
        self._staged = 0
