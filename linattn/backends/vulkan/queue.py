"""One Vulkan queue: command buffers, submissions and what must wait for them to end."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from linattn.backends.vulkan.calls import NULL, check, create, ffi, lib, vk
from linattn.errors import BackendError, HalfDoneError
from linattn.interrupts import Action, perform

_MAX_IN_FLIGHT = 32
# Submissions are bounded to a few seconds, so one that takes this long has hung.
_TIMEOUT_SECONDS = 300
# A thread that sleeps on a fence wakes late, so a GPU's is first polled for this long.
_POLL_SECONDS = 0.002

_DEVICE_STAGES = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_WRITES = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_READS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT


def _barrier(before: int, written: int, after: int, accessed: int) -> Callable[[Any], None]:
    memory = ffi.new("VkMemoryBarrier*", (vk.VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, written, accessed))
    return lambda commands: lib.vkCmdPipelineBarrier(commands, before, after, 0, 1, memory, 0, NULL, 0, NULL)


full_barrier = _barrier(_DEVICE_STAGES, _WRITES, _DEVICE_STAGES, _READS | _WRITES)
compute_barrier = _barrier(
    vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
    vk.VK_ACCESS_SHADER_WRITE_BIT,
    vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
    vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT,
)
host_barrier = _barrier(_DEVICE_STAGES, _WRITES, vk.VK_PIPELINE_STAGE_HOST_BIT, vk.VK_ACCESS_HOST_READ_BIT)


def submission(*commands: Any) -> tuple[Any, Any]:
    """A `VkSubmitInfo` of recorded command buffers, and the array of them that it points to."""
    listed = ffi.new("VkCommandBuffer[]", commands)
    info = ffi.new(
        "VkSubmitInfo*", (vk.VK_STRUCTURE_TYPE_SUBMIT_INFO, NULL, 0, NULL, NULL, len(listed), listed)
    )
    return info, listed


class Queue:
    def __init__(self, device: Any, family: int, polls: bool) -> None:
        self._polls = polls
        self._device = device
        handle = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(device, family, 0, handle)
        self._queue = handle[0]
        pool = vk.VkCommandPoolCreateInfo(
            flags=vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, queueFamilyIndex=family
        )
        self._allocation = vk.VkCommandBufferAllocateInfo(
            commandPool=create("CommandPool", device, pool), commandBufferCount=1
        )
        self._begin = vk.VkCommandBufferBeginInfo(flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
        self.spare_commands: list[Any] = []
        self._spare_fences: list[Any] = []
        self._in_flight: deque[tuple[Any, list[Callable[[], None]]]] = deque()
        self._failure: str | None = None

    def begin(self) -> Any:
        """A command buffer being recorded, ordered after all earlier submissions."""
        if self.spare_commands:
            commands = self.spare_commands.pop()
        else:
            handle = ffi.new("VkCommandBuffer*")
            result = lib.vkAllocateCommandBuffers(self._device, ffi.addressof(self._allocation), handle)
            check(result, "allocating a command buffer")
            commands = handle[0]
        check(lib.vkBeginCommandBuffer(commands, ffi.addressof(self._begin)), "recording commands")
        full_barrier(commands)
        return commands

    def check(self, result: int, doing: str) -> None:
        """A lost or hung device never recovers, so later calls fail at once instead of waiting."""
        try:
            check(result, doing)
        except BackendError as error:
            if result in (vk.VK_ERROR_DEVICE_LOST, vk.VK_TIMEOUT):
                self._failure = f"{error}; the device is unusable until the process restarts"
            raise

    def submit(self, submissions: Sequence[Any], then: Sequence[Action] = ()) -> None:
        """Submits what `submission` made, each with a fence, and performs `then` in the same loop."""
        if self._failure:
            raise BackendError(self._failure)
        while len(self._in_flight) >= _MAX_IN_FLIGHT:
            self._retire()
        actions, before = [], len(self._in_flight)
        for info, _ in submissions:
            fence = self._spare_fences.pop() if self._spare_fences else self._new_fence()
            actions.append(Action(lib.vkQueueSubmit, self._queue, 1, info, fence[0]))
            actions.append(Action(self._in_flight.append, (fence, [])))
        if result := perform((*actions, *then)):
            try:
                self.check(result, "submitting work")
            except BackendError as error:
                if len(self._in_flight) > before:
                    raise HalfDoneError(error) from error
                raise

    def _new_fence(self) -> Any:
        return ffi.new("VkFence[]", [create("Fence", self._device, vk.VkFenceCreateInfo())])

    def after(self, action: Callable[[], None]) -> None:
        """Runs `action` once everything submitted so far has ended."""
        if self._in_flight:
            self._in_flight[-1][1].append(action)
        else:
            action()

    def _retire(self) -> None:
        fence, actions = self._in_flight[0]
        if self._polls:
            end = time.perf_counter() + _POLL_SECONDS
            while (
                lib.vkGetFenceStatus(self._device, fence[0]) == vk.VK_NOT_READY and time.perf_counter() < end
            ):
                pass
        if result := lib.vkWaitForFences(self._device, 1, fence, 1, _TIMEOUT_SECONDS * 10**9):
            self.check(result, "waiting for the device")
        self._in_flight.popleft()
        if result := lib.vkResetFences(self._device, 1, fence):
            self.check(result, "resetting a fence")
        self._spare_fences.append(fence)
        for action in actions:
            action()

    def poll(self) -> None:
        """Retires the submissions that have ended, without waiting."""
        while self._in_flight and lib.vkGetFenceStatus(self._device, self._in_flight[0][0][0]) == 0:
            self._retire()

    def wait(self, until: Sequence[object] = ()) -> None:
        """Waits for all submissions, or until one of their actions adds to a list."""
        if self._failure:
            raise BackendError(self._failure)
        while self._in_flight and not until:
            self._retire()
