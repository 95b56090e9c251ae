"""The forms of a device on which cases run, so that every kernel it can select is reached."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from linattn.backends.base import Capabilities, Dispatch, Driver, Program
from linattn.check.case import Case
from linattn.errors import Error
from linattn.executor.device import Device
from linattn.executor.graph import Launch
from linattn.executor.runtime import Runtime
from linattn.executor.tuning import KNOBS
from linattn.layers import matrix

NATIVE = "native"
_LIMITS = [field.name for field in dataclasses.fields(Capabilities) if field.name.startswith("max_")]


def minimum_limits(device: Device) -> Device:
    """The device with every limit lowered to the least that the Vulkan specification allows."""
    caps, least = device.caps, Capabilities(device.caps.language)
    limits = {name: min(getattr(caps, name), getattr(least, name)) for name in _LIMITS}
    return device.variant(alignment=caps.alignment and least.alignment, **limits)


def variants(device: Device) -> dict[str, Device]:
    """By name: the device as it is, with fewer features, with the lowest limits, and retuned."""
    if device.caps.language == "host":
        return {NATIVE: device}
    features = device.caps.features
    families = {NATIVE: device}
    if "matrix" in features:
        families["no-matrix"] = device.variant(features=features - {"matrix", "bfloat"})
    if features:
        families["portable"] = device.variant(features=frozenset())
    found = families | {"minimum-limits": minimum_limits(families.get("portable", device))}
    for family, base in families.items():
        for knob in KNOBS.values():
            if set(knob.needs.split()) <= base.caps.features:
                prefix = "" if family == NATIVE else f"{family},"
                others = [value for value in knob.candidates if value != base.knob(knob)]
                found |= {
                    f"{prefix}{knob.name}={value}": base.variant({knob.name: value}) for value in others
                }
    return found


class _IdleDriver(Driver):
    """Accepts everything and does nothing, so that a case can be planned without being compiled."""

    def __init__(self, caps: Capabilities) -> None:
        self.caps = caps

    def allocate(self, nbytes: int) -> None: ...
    def free(self, handle: Any) -> None: ...
    def write(self, handle: Any, offset: int, data: np.ndarray) -> None: ...
    def compile(self, program: Program) -> None: ...
    def submit(self, batch: Any) -> None: ...
    def synchronize(self) -> None: ...

    def read(self, handle: Any, offset: int, out: np.ndarray) -> None:
        out[:] = 0

    def time(self, dispatches: Sequence[Dispatch], each: bool) -> list[float]:
        raise NotImplementedError


class _PlanningRuntime(Runtime):
    """Notes the launches that calls would make."""

    def __init__(self, caps: Capabilities) -> None:
        super().__init__(_IdleDriver(caps))
        self.launches: list[Launch] = []

    def pipeline(self, launch: Launch, caps: Capabilities) -> None: ...

    def flush(self) -> None:
        pending, self.pending = self.pending, []
        for plan, bound, values in pending:
            self.launches += [step[0] for step in plan.dispatches(bound, values, self._absent)]


def launches(case: Case, inputs: dict[str, np.ndarray], device: Device) -> list[Launch]:
    """What a case would launch on a device. None of it is compiled or run."""
    matrix.layout(device)  # measured once on the real device, since plans depend on it
    runtime = _PlanningRuntime(device.caps)
    case.run(inputs, Device(device.info, runtime, device.caps, device.knobs))
    return runtime.launches


def schedule(cases: Iterable[Case], device: Device, full: bool) -> Iterator[tuple[Case, str]]:
    """Each case with the name of a variant to run it on.

    Every case runs on the device as it is. Compiling is what takes the time, so a case runs on another
    variant only if it reaches a kernel there that none has before. With `full`, new constants are reason
    enough, though only once for each tuning value.
    """
    forms, cases = variants(device), list(cases)
    inputs = {case: case.inputs() for case in cases}
    kernels: set[tuple[Any, ...]] = set()
    pipelines: set[tuple[Any, ...]] = set()
    for name, form in forms.items():
        wants_constants = full
        for case in cases:
            if case.full and "=" in name:
                continue
            try:
                planned = launches(case, inputs[case], form)
            except Error:
                planned = None  # running the case reports why
            reached = {(x.kernel, x.features) for x in planned or ()}
            compiled = {(x.kernel, x.features, x.constants) for x in planned or ()}
            is_new = reached - kernels or (wants_constants and compiled - pipelines)
            if name == NATIVE or planned is None or is_new:
                kernels |= reached
                pipelines |= compiled
                wants_constants = full and "=" not in name
                yield case, name
