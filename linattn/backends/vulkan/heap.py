"""Vulkan buffers. Small ones share allocations, since a device may allow only 4,096 of those."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import Any

import numpy as np

from linattn.backends.vulkan.adapters import Adapter
from linattn.backends.vulkan.calls import NULL, check, create, ffi, lib, vk
from linattn.errors import OutOfMemoryError
from linattn.integers import round_up

_SHARED_BLOCK = 32 * 2**20
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_MAPPABLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT


@dataclass(eq=False)
class _Block:
    """One `VkDeviceMemory` and its unused ranges, as sorted (start, end) pairs."""

    memory: Any
    size: int
    gaps: list[tuple[int, int]]

    def take(self, size: int, alignment: int) -> int | None:
        for index, (start, end) in enumerate(self.gaps):
            offset = round_up(start, alignment)
            if offset + size <= end:
                parts = [(start, offset), (offset + size, end)]
                self.gaps[index : index + 1] = [part for part in parts if part[0] < part[1]]
                return offset
        return None

    def give_back(self, start: int, end: int) -> None:
        index = bisect.bisect(self.gaps, (start, end))
        if index < len(self.gaps) and self.gaps[index][0] == end:
            end = self.gaps.pop(index)[1]
        if index and self.gaps[index - 1][1] == start:
            index -= 1
            start = self.gaps.pop(index)[0]
        self.gaps.insert(index, (start, end))


@dataclass(eq=False)
class Allocation:
    buffer: Any
    block: _Block
    offset: int
    size: int


class Heap:
    def __init__(self, adapter: Adapter, device: Any) -> None:
        self._device = device
        self._max_blocks = adapter.caps.max_allocations - 1  # one is the staging buffer's
        self._types = ffi.new("VkPhysicalDeviceMemoryProperties*")
        lib.vkGetPhysicalDeviceMemoryProperties(adapter.physical, self._types)
        self._blocks: list[_Block] = []

    def total_bytes(self) -> int:
        heaps = self._types.memoryHeaps[0 : self._types.memoryHeapCount]
        return max(
            (heap.size for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT), default=0
        )

    def _buffer(self, nbytes: int) -> tuple[Any, Any]:
        buffer = create("Buffer", self._device, vk.VkBufferCreateInfo(size=nbytes, usage=_USAGE))
        needs = ffi.new("VkMemoryRequirements*")
        lib.vkGetBufferMemoryRequirements(self._device, buffer, needs)
        return buffer, needs

    def _memory(self, nbytes: int, allowed: int, *preferences: int) -> Any:
        index = next(
            index
            for flags in preferences
            for index in range(self._types.memoryTypeCount)
            if allowed >> index & 1 and self._types.memoryTypes[index].propertyFlags & flags == flags
        )
        heap_size = self._types.memoryHeaps[self._types.memoryTypes[index].heapIndex].size
        if nbytes > heap_size:
            raise OutOfMemoryError(f"{nbytes} bytes were asked of a Vulkan heap of {heap_size}")
        info = vk.VkMemoryAllocateInfo(allocationSize=nbytes, memoryTypeIndex=index)
        memory = ffi.new("VkDeviceMemory*")
        result = lib.vkAllocateMemory(self._device, ffi.addressof(info), NULL, memory)
        check(result, f"allocating {nbytes} bytes")
        return memory[0]

    def _place(self, needs: Any) -> tuple[_Block, int]:
        for block in self._blocks:
            offset = block.take(needs.size, needs.alignment)
            if offset is not None:
                return block, offset
        if len(self._blocks) >= self._max_blocks:
            raise OutOfMemoryError(f"all {self._max_blocks + 1} allocations that Vulkan allows are in use")
        size = needs.size if needs.size > _SHARED_BLOCK // 4 else _SHARED_BLOCK
        memory = self._memory(size, needs.memoryTypeBits, vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0)
        self._blocks.append(_Block(memory, size, [(needs.size, size)] if needs.size < size else []))
        return self._blocks[-1], 0

    def allocate(self, nbytes: int) -> Allocation:
        """A buffer in device-local memory."""
        buffer, needs = self._buffer(nbytes)
        try:
            block, offset = self._place(needs)
        except BaseException:
            lib.vkDestroyBuffer(self._device, buffer, NULL)
            raise
        check(lib.vkBindBufferMemory(self._device, buffer, block.memory, offset), "binding memory")
        return Allocation(buffer, block, offset, needs.size)

    def free(self, allocation: Allocation) -> None:
        block = allocation.block
        lib.vkDestroyBuffer(self._device, allocation.buffer, NULL)
        block.give_back(allocation.offset, allocation.offset + allocation.size)
        if block.gaps == [(0, block.size)]:
            self._blocks.remove(block)
            lib.vkFreeMemory(self._device, block.memory, NULL)

    def staging(self, nbytes: int) -> tuple[Any, np.ndarray]:
        """A buffer that the host can read and write, and its bytes. It lives as long as the device."""
        buffer, needs = self._buffer(nbytes)
        cached = _MAPPABLE | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
        memory = self._memory(needs.size, needs.memoryTypeBits, cached, _MAPPABLE)
        check(lib.vkBindBufferMemory(self._device, buffer, memory, 0), "binding memory")
        pointer = ffi.new("void**")
        check(lib.vkMapMemory(self._device, memory, 0, nbytes, 0, pointer), "mapping memory")
        return buffer, np.frombuffer(ffi.buffer(pointer[0], nbytes), np.uint8)
