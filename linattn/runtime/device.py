"""An opened device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from linattn.backends.base import Capabilities, DeviceInfo
from linattn.runtime.runtime import Runtime
from linattn.runtime.tuning import Knob

_PLANNED_CALLS = 256


class Device:
    """An opened device, from `linattn.device`.

    Public: `spec`, `backend`, `name`, `kind`, `synchronize()`, `memory_bytes()` and `trim()`.
    The other members belong to the executor.
    """

    def __init__(
        self, info: DeviceInfo, runtime: Runtime, caps: Capabilities, knobs: Mapping[str, int]
    ) -> None:
        self.spec, self.backend, self.name, self.kind = info.spec, info.backend, info.name, info.kind
        self.info = info
        self.runtime = runtime
        self.caps = caps
        self.knobs = dict(knobs)
        self.calls: dict[tuple[Any, ...], Any] = {}  # planned calls, by signature

    def __repr__(self) -> str:
        return f"Device({self.spec!r}, {self.name!r})"

    def synchronize(self) -> None:
        """Waits for the device's queued work."""
        self.runtime.synchronize()

    def memory_bytes(self) -> int:
        """The device memory in use by arrays, states, plans and scratch."""
        return self.runtime.pool.used_bytes()

    def trim(self) -> None:
        """Returns scratch and pooled memory to the driver. Arrays and states are untouched."""
        with self.runtime.lock:
            self.calls.clear()
            self.runtime.trim()

    def cached(self, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        """The planned call or plan under `key`, made now if it is not among the recent ones."""
        if key not in self.calls:
            made = make()
            if len(self.calls) >= _PLANNED_CALLS:
                del self.calls[next(iter(self.calls))]
            self.calls[key] = made
        return self.calls[key]

    def knob(self, knob: Knob) -> int:
        return self.knobs.get(knob.name, knob.default)

    def variant(self, knobs: Mapping[str, int] | None = None, **caps: Any) -> Device:
        """The same device and memory, planned for with other tuning values or fewer capabilities."""
        changed = dataclasses.replace(self.caps, **caps)
        return Device(self.info, self.runtime, changed, self.knobs | dict(knobs or {}))
