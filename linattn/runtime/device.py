"""An opened device."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from linattn import dtypes
from linattn.backends.base import Capabilities, DeviceInfo
from linattn.recent import Recent
from linattn.runtime.kernel import Kernel
from linattn.runtime.program import Program
from linattn.runtime.runtime import Runtime
from linattn.runtime.tuning import Knob

_KEPT = 256


class Device:
    """An opened device, from `linattn.device`. Pass it as `backend=`. Threads may share it, and take turns.

    spec: a string that names it as `backend=`, such as "vulkan:0".
    backend: "opencl", "vulkan", "kompute" or "numpy".
    name: as its driver gives it.
    kind: "gpu" or "cpu".

    Those and `synchronize()`, `memory_bytes()` and `trim()` are public. The other members are internal.
    """

    def __init__(
        self, info: DeviceInfo, runtime: Runtime, caps: Capabilities, knobs: Mapping[str, int]
    ) -> None:
        self.spec, self.backend, self.name, self.kind = info.spec, info.backend, info.name, info.kind
        self.info = info
        self.runtime = runtime
        self.caps = caps
        self.knobs = dict(knobs)
        self.calls: Recent[Any] = Recent(_KEPT)  # checked calls, by signature
        self.programs: Recent[Program] = Recent(_KEPT)  # by bucket
        self.choices: Recent[Any] = Recent(_KEPT)  # the kernels chosen for a layer's sizes
        self.tables: Recent[Any] = Recent(_KEPT)  # those of rewinds, which recur

    def __repr__(self) -> str:
        return f"Device({self.spec!r}, {self.name!r})"

    def synchronize(self) -> None:
        """Waits for the device's queued work. Raises `BackendError` if the driver reports a failure."""
        self.runtime.synchronize()

    def memory_bytes(self) -> int:
        """The bytes in use by arrays, states, programs and scratch, without those pooled for reuse."""
        return self.runtime.used_bytes()

    def total_bytes(self) -> int:
        """A GPU's memory, or else the machine's. It is 0 where neither the driver nor the system says."""
        if self.kind == "gpu" or not hasattr(os, "sysconf"):
            return self.runtime.driver.total_bytes()
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def trim(self) -> None:
        """Returns scratch and pooled memory to the driver. Arrays and states are untouched."""
        with self.runtime.lock:
            self.calls.remove()
            self.programs.remove()
            self.runtime.trim()

    def capacity(self, dtype: np.dtype) -> int:
        """The most elements that one binding holds, wherever it starts."""
        caps = self.caps
        nbytes = min(caps.max_binding_bytes, caps.max_allocation_bytes) - caps.alignment - 16
        return min(nbytes // dtype.itemsize, dtypes.MAX_ELEMENTS)

    def group_size(self, wanted: int) -> int:
        """`wanted`, a power of two, halved until the device allows it."""
        return min(wanted, 1 << self.caps.max_group_size.bit_length() - 1)

    def fits(self, kernel: Kernel, group: int, **constants: Any) -> bool:
        """Whether the device can run the kernel. `constants` are those that size its shared arrays."""
        return kernel.fit(self.caps, group, constants).obstacle is None

    def knob(self, knob: Knob) -> int:
        return self.knobs.get(knob.name, knob.default)

    def variant(self, knobs: Mapping[str, int] | None = None, **caps: Any) -> Device:
        """The same device and memory, planned for with other tuning values or fewer capabilities."""
        changed = dataclasses.replace(self.caps, **caps)
        return Device(self.info, self.runtime, changed, self.knobs | dict(knobs or {}))
