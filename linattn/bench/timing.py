"""Runs a workload on a device, checks it and times it."""

from __future__ import annotations

import math
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import linattn
from linattn.bench.workloads import Attention, Inputs, Workload
from linattn.memory.page_format import PAGE
from linattn.runtime.device import Device

# Several times any GPU's last cache: data touched this long ago comes from memory again.
COLD_BYTES = 256 * 2**20
_MOST_COPIES = 128
_SUBMISSION_SECONDS = 0.1


def copies(nbytes: int) -> int:
    """How many sets of inputs, states and outputs to rotate through, so that none is found cached."""
    if nbytes > 2 * COLD_BYTES:
        return 1
    return max(4, min(_MOST_COPIES, math.ceil(2 * COLD_BYTES / nbytes)))


def repeat(measure: Callable[[], float], seconds: float, least: int = 3, most: int = 200) -> list[float]:
    """Takes measurements until `seconds` have passed."""
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while len(samples) < least or (len(samples) < most and time.perf_counter() < end):
        samples.append(measure())
    return samples


def stopwatch(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def device_seconds(device: Device, action: Callable[[], Any]) -> float:
    """The time on the device's own clock of what `action` launches."""
    with device.runtime.profile(each=False) as profile:
        action()
    return profile.seconds


def upload(inputs: Mapping[str, Any], device: Device, **formats: str) -> dict[str, Any]:
    return {
        name: x if name == "cu_seqlens" else linattn.asarray(x, device, format=formats.get(name))
        for name, x in inputs.items()
    }


class Instance:
    """One set of a workload's inputs, with its own state if it has a past."""

    def __init__(
        self, workload: Workload, device: Device, inputs: Mapping[str, Any], past: Mapping[str, Any]
    ) -> None:
        self.workload, self.device, self.inputs = workload, device, inputs
        self.state: Any = workload.new_state() if past else None
        if past:
            workload.run(past, device, self.state)

    def call(self) -> Any:
        return self.workload.run(self.inputs, self.device, self.state)

    def undo(self, calls: int = 1) -> None:
        """Takes the calls' keys out of a cache again, so that every call sees the same number."""
        if self.state is not None and isinstance(self.workload, Attention):
            self.state.rewind(calls * self.workload.tokens)

    def wall_seconds(self, calls: int = 1) -> float:
        """The mean time of a call from Python and the wait for it."""
        start = time.perf_counter()
        for _ in range(calls):
            self.call()
            self.device.synchronize()
        seconds = time.perf_counter() - start
        self.undo(calls)
        return seconds / calls


class Bench:
    """A workload that has run once on a device. `out` and `error` are those of that call."""

    def __init__(self, workload: Workload, device: Device, resident: bool = True) -> None:
        self.workload, self.device = workload, device
        self._resident = resident
        self._host: Inputs = workload.inputs()
        self._past = upload(workload.past_inputs(), device) if workload.past else {}
        self.first = self._instance(resident)
        self.out = self._first_result()
        finite = np.isfinite(self.out).all()
        self.error = workload.error(self._host, self.out, self.first.state) if finite else math.inf
        self.first.undo()
        self._rotation: list[Instance] = []

    @property
    def ok(self) -> bool:
        return self.error <= self.workload.tolerance

    @property
    def _steps_to_checkpoint(self) -> int:
        return getattr(self.workload, "history", 0) // self.workload.tokens

    def _instance(self, resident: bool = True) -> Instance:
        formats = self.workload.formats  # a NumPy array cannot say its format, so these are always resident
        moved = {name: x for name, x in self._host.items() if resident or name in formats}
        inputs = {**self._host, **upload(moved, self.device, **formats)}
        return Instance(self.workload, self.device, inputs, self._past)

    def _first_result(self) -> np.ndarray:
        if not self._resident:
            return self.first.call()
        # The pool hands out used memory, which may hold a right answer from other kernels. So the
        # call is made twice, and the second time into memory that holds NaN.
        snapshot = self.first.state and self.first.state.snapshot()
        with linattn.record() as recording:
            out = self.first.call()
        out.write(np.full(out.shape, np.nan, out.dtype))
        if snapshot:
            self.first.state.restore(snapshot)
        recording.replay()
        return out.numpy()

    def _record(self) -> None:
        once = min(self.first.wall_seconds() for _ in range(3))
        count = min(copies(self.workload.nbytes), math.ceil(_SUBMISSION_SECONDS / once))
        self._rotation = [self.first if self._resident else self._instance()]
        self._rotation += [self._instance() for _ in range(count - 1)]
        with linattn.record() as self._recording:
            # Dropped outputs would share scratch memory, which stays cached.
            self._outputs = [instance.call() for instance in self._rotation]
        self._undo()

    def _undo(self) -> None:
        for instance in self._rotation:
            instance.undo()

    def _step(self) -> float:
        seconds = device_seconds(self.device, self._recording.replay)
        self._undo()
        return seconds / len(self._rotation)

    def device_times(self, seconds: float) -> list[float]:
        """Samples of one call's device time, each the mean of a submission that rotates through copies.

        A state with a history takes a checkpoint now and then, so there a sample spans that many steps.
        """
        if not self._rotation:
            self._record()
        steps = max(1, self._steps_to_checkpoint)
        repeat(self._step, seconds / 4, least=0)  # brings the clocks up
        return repeat(lambda: statistics.fmean(self._step() for _ in range(steps)), seconds)

    def wall_times(self, seconds: float) -> list[float]:
        """Samples of the time to call from Python and wait.

        A sample of a cache's decode spans a page of steps, since a new page is planned for.
        """
        steps = max(self.workload.steps, self._steps_to_checkpoint)
        if isinstance(self.workload, Attention) and self.workload.past:
            steps = max(1, min(PAGE, self.workload.past // PAGE) // self.workload.tokens)
        return repeat(lambda: self.first.wall_seconds(steps), seconds)

    def kernel_times(self) -> dict[str, float]:
        """Each kernel's device time in one call. Timing them apart adds a little to each."""
        if not self._rotation:
            self._record()
        with self.device.runtime.profile() as profile:
            self._recording.replay()
        self._undo()
        totals: Counter[str] = Counter()
        for name, seconds in profile.times:
            totals.update({name: seconds / len(self._rotation)})
        return dict(totals)


def resident_bytes() -> int:
    """This process's memory, on Linux."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
