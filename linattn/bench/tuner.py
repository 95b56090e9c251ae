"""Searches the tuning parameters of a device, one at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from linattn.bench import noise
from linattn.bench.timing import Bench
from linattn.bench.workloads import Workload
from linattn.errors import Error
from linattn.runtime.device import Device
from linattn.runtime.tuning import KNOBS, Knob, WatchedKnobs

# A candidate must be this much faster, twice, to replace the value in force; less is noise.
_GAIN = 0.97


class Trial(NamedTuple):
    knob: str
    value: int
    ratio: float | None  # its time over that of the value in force; None if it was rejected
    verdict: str
    noise: Sequence[str] = ()  # why the ratio should not be trusted


class WrongResultError(Error):
    """A candidate computed something else than the reference."""


def _checked(workload: Workload, device: Device) -> Bench:
    bench = Bench(workload, device)
    if not bench.ok:
        raise WrongResultError(f"the error is {bench.error:.1e} on {workload}; at most {workload.tolerance}")
    return bench


def _awkward(workload: Workload, seed: int) -> Workload:
    """The same kernels on new data, with lengths that end inside a tile."""
    tokens = workload.tokens if workload.tokens < 16 else workload.tokens * 5 // 8 | 3
    past = workload.past and workload.past * 5 // 8 | 3
    return dataclasses.replace(workload, tokens=tokens, past=past, seed=seed)


class Tuner:
    def __init__(self, device: Device, workloads: Mapping[str, Workload], seconds: float) -> None:
        self.device, self.workloads, self.seconds = device, workloads, seconds
        self.values: dict[str, int] = {}  # of the parameters searched so far
        self._reads: dict[str, set[str]] = {}
        self._seeds = itertools.count(1)
        self._noise: list[str] = []  # of the trial in hand

    def _time(self, names: Sequence[str], device: Device) -> float:
        """The geometric mean of the workloads' times. Raises if any result is wrong."""
        samples = {name: _checked(self.workloads[name], device).device_times(self.seconds) for name in names}
        self._noise += noise.of_samples(samples)
        return statistics.geometric_mean(map(statistics.median, samples.values()))

    def _variant(self, knob: Knob, value: int) -> Device:
        return self.device.variant(self.values | {knob.name: value})

    def _asked(self, name: str) -> set[str]:
        """The parameters that a workload's plans read, under the values in force."""
        if name not in self._reads:
            device = self.device.variant(self.values)
            watched = device.knobs = WatchedKnobs(device.knobs)
            with contextlib.suppress(Error):  # the workload's own result reports it
                Bench(self.workloads[name], device)
            self._reads[name] = watched.consulted
        return self._reads[name]

    def _try(self, knob: Knob, value: int, names: Sequence[str], best: float) -> tuple[float, bool]:
        """A candidate's time, and whether it wins."""
        candidate = self._variant(knob, value)
        seconds = self._time(names, candidate)
        if seconds > best * _GAIN:
            return seconds, False
        for name in names:
            _checked(_awkward(self.workloads[name], next(self._seeds)), candidate)
        if best == float("inf"):
            return seconds, True
        rival = self._time(names, self._variant(knob, self.values[knob.name]))
        seconds = self._time(names, candidate)
        return seconds, seconds <= rival * _GAIN

    def _search(self, knob: Knob, names: Sequence[str], report: Callable[[Trial], None]) -> None:
        if not any(knob.name in self._asked(name) for name in names):  # this device runs other kernels
            return
        start, self._noise = self.device.knob(knob), []
        try:
            best = self._time(names, self._variant(knob, start))
        except Error as error:
            best = float("inf")
            report(Trial(knob.name, start, None, f"rejected: {error}"))
        else:
            self.values[knob.name] = start
            report(Trial(knob.name, start, 1.0, "in force", self._noise))
        for value in knob.candidates:
            if value == start:
                continue
            self._noise = []
            try:
                seconds, wins = self._try(knob, value, names, best)
            except Error as error:
                report(Trial(knob.name, value, None, f"rejected: {error}"))
                continue
            report(Trial(knob.name, value, seconds / best, "faster" if wins else "not faster", self._noise))
            if wins:
                self.values[knob.name], best = value, seconds
                self._reads.clear()

    def run(self, report: Callable[[Trial], None]) -> dict[str, int]:
        """The best value of each parameter that affects the workloads on this device."""
        waiting = [knob for knob in KNOBS.values() if set(knob.needs.split()) <= self.device.caps.features]
        while waiting:
            before = self.device.variant(self.values)
            for knob in waiting:
                if names := [name for name in knob.workloads if name in self.workloads]:
                    self._search(knob, names, report)
            if all(before.knob(KNOBS[name]) == value for name, value in self.values.items()):
                break
            # A winner may have brought in other kernels, whose parameters had no effect until now.
            waiting = [knob for knob in waiting if knob.name not in self.values]
        return self.values
