"""What the compilers share: how one is started, and what it says of a kernel."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple, cast

from linattn.backends.base import Capabilities, DeviceInfo
from linattn.runtime import tuning
from linattn.runtime.device import Device


class Usage(NamedTuple):
    """In the compiler's own units; None where it does not say."""

    registers: int | None = None
    spills: int | None = None
    occupancy: int | None = None


def under(root: Path) -> list[str]:
    """The start of a command that runs a program under the C library in `root`."""
    libraries = root / "usr/lib/x86_64-linux-gnu"
    return [
        str(libraries / "ld-linux-x86-64.so.2"),
        "--library-path",
        f"{libraries}:{libraries}/intel-opencl",
    ]


def imagined(name: str, driver: str, caps: Capabilities) -> Device:
    """A GPU to plan for, with its vendor's tuning table."""
    caps = dataclasses.replace(caps, max_allocation_bytes=2**33)
    info, no_runtime = DeviceInfo(name, "vulkan", name, "gpu", driver), cast(Any, None)
    return Device(info, no_runtime, caps, tuning.load(info, caps))
