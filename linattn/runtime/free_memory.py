"""How much memory a device and its host have left."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from linattn.backends.base import DeviceInfo
from linattn.runtime.device import Device
from linattn.runtime.selection import found


def is_discrete(info: DeviceInfo) -> bool:
    """Whether it is a GPU with memory of its own."""
    return info.kind == "gpu" and info.rank > 0


def reported_free(info: DeviceInfo) -> int | None:
    """The bytes that the driver says are free on a discrete GPU. OpenCL cannot tell, so Vulkan is asked."""
    if not is_discrete(info):
        return None
    twins = [info] if info.backend == "vulkan" else [x for x in found("vulkan") if x.name == info.name]
    return twins[0].handle.free_bytes(is_local=True) if len(twins) == 1 else None


def device_free(device: Device) -> int:
    """The bytes that a device can still give. If they are the host's, other programs do not count."""
    unused = max(0, (device.total_bytes() or 2**33) - device.memory_bytes())
    reported = reported_free(device.info)
    return unused if reported is None else min(unused, reported + device.runtime.pool.idle_bytes)


def host_free(device: Device) -> int:
    """The bytes of the host's memory that a discrete GPU can be given to read. They cannot be swapped out."""
    limits = [device.info.handle.free_bytes(is_local=False)]
    with contextlib.suppress(OSError):
        available = re.findall(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
        limits += [1024 * int(size) for size in available]
    with contextlib.suppress(OSError, ValueError):  # in a container
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
