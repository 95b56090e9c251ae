"""Vulkan buffers. Small ones share allocations, since a device may allow only 4,096 of those."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import Any

import numpy as np

from linattn.backends import headroom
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
_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_ORDINARY = _LOCAL | _MAPPABLE | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT  # other kinds need a feature


@dataclass(eq=False)
class _Block:
    """One `VkDeviceMemory` and its unused ranges, as sorted (start, end) pairs."""

    memory: Any
    size: int
    gaps: list[tuple[int, int]]
    heap: int
    on_host: bool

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
        self._is_cpu = adapter.is_cpu
        self._max_blocks = adapter.caps.max_allocations - 1  # one is the staging buffer's
        self._types = ffi.new("VkPhysicalDeviceMemoryProperties*")
        lib.vkGetPhysicalDeviceMemoryProperties(adapter.physical, self._types)
        self._blocks: list[_Block] = []
        # An integrated GPU's own heap can be as small as 256 MB, and the host's memory serves it as well.
        self._kinds = (_LOCAL,) if adapter.is_discrete else (_LOCAL, 0)

    def total_bytes(self) -> int:
        heaps = self._types.memoryHeaps[0 : self._types.memoryHeapCount]
        own = [heap.size for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT]
        return sum(heap.size for heap in heaps) if 0 in self._kinds else max(own, default=0)

    def _buffer(self, nbytes: int) -> tuple[Any, Any]:
        buffer = create("Buffer", self._device, vk.VkBufferCreateInfo(size=nbytes, usage=_USAGE))
        needs = ffi.new("VkMemoryRequirements*")
        lib.vkGetBufferMemoryRequirements(self._device, buffer, needs)
        return buffer, needs

    def _memory(self, nbytes: int, allowed: int, *preferences: int, without: int = 0) -> tuple[Any, int]:
        """Memory of the first type that has room, and its heap."""
        types, by_heap = self._types.memoryTypes[0 : self._types.memoryTypeCount], dict[int, int]()
        for flags in preferences:
            for index, kind in enumerate(types):
                if allowed >> index & 1 and kind.propertyFlags & (flags | without | ~_ORDINARY) == flags:
                    by_heap.setdefault(kind.heapIndex, index)
        refusal = OutOfMemoryError(f"{nbytes} bytes were asked of Vulkan, and no heap has that much left")
        for heap, index in by_heap.items():
            used = sum(block.size for block in self._blocks if block.heap == heap)
            # Another heap is better than a driver's paging. The last is left to the driver.
            if nbytes + used * (heap != list(by_heap)[-1]) > self._types.memoryHeaps[heap].size:
                continue
            info = vk.VkMemoryAllocateInfo(allocationSize=nbytes, memoryTypeIndex=index)
            memory = ffi.new("VkDeviceMemory*")
            try:
                result = lib.vkAllocateMemory(self._device, ffi.addressof(info), NULL, memory)
                check(result, f"allocating {nbytes} bytes")
            except OutOfMemoryError as error:
                refusal = error
            else:
                return memory[0], heap
        raise refusal

    def _place(self, needs: Any, on_host: bool) -> tuple[_Block, int]:
        for block in self._blocks:
            offset = block.take(needs.size, needs.alignment) if block.on_host == on_host else None
            if offset is not None:
                return block, offset
        if len(self._blocks) >= self._max_blocks:
            raise OutOfMemoryError(f"all {self._max_blocks + 1} allocations that Vulkan allows are in use")
        size = needs.size if needs.size > _SHARED_BLOCK // 4 else _SHARED_BLOCK
        if self._is_cpu:
            headroom.for_buffer(size)
        if on_host:
            memory, heap = self._memory(size, needs.memoryTypeBits, _MAPPABLE, without=_LOCAL)
        else:
            memory, heap = self._memory(size, needs.memoryTypeBits, *self._kinds)
        gaps = [(needs.size, size)] if needs.size < size else []
        self._blocks.append(_Block(memory, size, gaps, heap, on_host))
        return self._blocks[-1], 0

    def allocate(self, nbytes: int, on_host: bool = False) -> Allocation:
        """A buffer in the device's own memory, unless it is to be `on_host`."""
        buffer, needs = self._buffer(nbytes)
        try:
            block, offset = self._place(needs, on_host)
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
        memory, _ = self._memory(needs.size, needs.memoryTypeBits, cached, _MAPPABLE)
        check(lib.vkBindBufferMemory(self._device, buffer, memory, 0), "binding memory")
        pointer = ffi.new("void**")
        check(lib.vkMapMemory(self._device, memory, 0, nbytes, 0, pointer), "mapping memory")
        return buffer, np.frombuffer(ffi.buffer(pointer[0], nbytes), np.uint8)
