"""The forms of a device on which cases run, so that every kernel it can select is reached."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from linattn.backends.base import BlockingDriver, Capabilities, Code, Dispatch
from linattn.check.case import Arrays, Case
from linattn.errors import Error
from linattn.operators import matrix
from linattn.runtime.device import Device
from linattn.runtime.graph import Launch
from linattn.runtime.runtime import Runtime
from linattn.runtime.tuning import KNOBS, WatchedKnobs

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
        families["no-matrix"] = device.variant(
            features=features - {"matrix", "bfloat", "pieces", "warpgroup"}
        )
    if features:
        families["portable"] = device.variant(features=frozenset())
    found = families | {"minimum-limits": minimum_limits(families.get("portable", device))}
    for family, base in families.items():
        for knob in KNOBS.values():
            if set(knob.needs.split()) <= base.caps.features:
                prefix = "" if family == NATIVE else f"{family},"
                found |= {
                    f"{prefix}{knob.name}={value}": base.variant({knob.name: value})
                    for value in knob.candidates
                }
    return found


class _IdleDriver(BlockingDriver):
    """Accepts everything and does nothing, so that a case can be planned without being compiled."""

    def __init__(self, caps: Capabilities) -> None:
        self.caps = caps

    def allocate(self, nbytes: int) -> None: ...
    def free(self, handle: Any) -> None: ...
    def write(self, handle: Any, offset: int, data: np.ndarray) -> None: ...
    def compile(self, code: Code) -> None: ...
    def run(self, dispatch: Dispatch) -> None: ...

    def read(self, handle: Any, offset: int, out: np.ndarray) -> None:
        out[:] = 0

    def time(self, dispatches: Sequence[Dispatch], each: bool) -> list[float]:
        raise NotImplementedError


class _PlanningRuntime(Runtime):
    """Notes the launches that calls would make."""

    def __init__(self, caps: Capabilities) -> None:
        super().__init__(_IdleDriver(caps))
        self.launches: list[Launch] = []
        self.watcher = lambda submission: self.launches.extend(submission.launches)

    def compiled(self, launches: Sequence[Launch], caps: Capabilities) -> list[Any]:
        return [None] * len(launches)


class Planner(Device):
    """Plans as a device does, and runs nothing."""

    runtime: _PlanningRuntime
    knobs: WatchedKnobs

    def __init__(self, device: Device) -> None:
        matrix.layout(device)  # measured once on the real device, since plans depend on it
        super().__init__(device.info, _PlanningRuntime(device.caps), device.caps, device.knobs)
        self.knobs = WatchedKnobs(device.knobs)


def launches(case: Case, inputs: Arrays, device: Device) -> list[Launch]:
    """What a case would launch on a device. None of it is compiled or run."""
    planner = Planner(device)
    case.run(inputs, planner)
    return planner.runtime.launches


def schedule(cases: Iterable[Case], device: Device, full: bool) -> Iterator[tuple[Case, str]]:
    """Each case with the name of a variant to run it on.

    Every case runs on the device as it is. Compiling is what takes the time, so a case runs on another
    variant only if it reaches a kernel there that none has before. With `full`, the default cases also
    run where their constants are new: on each variant, but only once for each tuning value.
    """
    inputs = {case: case.inputs() for case in cases}
    consulted: dict[tuple[Case, Capabilities], set[str]] = {}
    kernels: set[tuple[Any, ...]] = set()
    pipelines: set[tuple[Any, ...]] = set()
    for name, form in variants(device).items():
        retuned = {knob for knob, _ in form.knobs.items() - device.knobs.items()}
        wants_constants = full
        for case in inputs:
            if retuned and (case.full or not retuned & consulted[case, form.caps]):
                continue
            planner = Planner(form)
            try:
                case.run(inputs[case], planner)
                is_refused = False
            except Error:
                is_refused = not case.full  # running it reports why
            consulted.setdefault((case, form.caps), planner.knobs.consulted)
            reached = {x.form for x in planner.runtime.launches}
            compiled = {(x.kernel, x.features, x.constants) for x in planner.runtime.launches}
            has_new_constants = wants_constants and not case.full and compiled - pipelines
            if name == NATIVE or is_refused or reached - kernels or has_new_constants:
                kernels |= reached
                pipelines |= compiled
                wants_constants = full and not retuned
                yield case, name
