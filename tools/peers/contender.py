"""What every contender, linattn or a peer, offers for one workload."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from linattn.bench.timing import repeat, resident_bytes, stopwatch

T = TypeVar("T")

_SAMPLE = 2**18


def sample(out: np.ndarray) -> np.ndarray:
    """Elements from all over a result, few enough to send to another process."""
    flat = out.reshape(-1)
    return flat[:: flat.size // _SAMPLE | 1].astype(np.float32)


class Entry(ABC):
    """A workload that is set up and has run once.

    A peer may have several ways to run it. All must agree with linattn, and the fastest counts.
    """

    samples: list[np.ndarray]  # of the first result, for each way
    error: float | None = None  # against the float64 reference

    @abstractmethod
    def measure(self, metric: str, seconds: float) -> dict[str, list[float]]:
        """Samples by way. `metric` is "device" or "call", in seconds, or "scratch" or "peak", in bytes."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def peak_bytes(call: Callable[[], Any]) -> float:
    """The most that a call adds to the process's resident memory, results included. It needs glibc."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
    before = resident_bytes()
    call()
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return max(0, 1024 * int(peak) - before)


def attempt(ways: Mapping[str, Callable[[], T]]) -> dict[str, T]:
    """The results of the ways that work. Raises only if none does."""
    results, failures = {}, []
    for name, way in ways.items():
        try:
            results[name] = way()
        except Exception as error:
            failures.append(f"{name}: {type(error).__name__}: {error}")
    if not results:
        raise RuntimeError("; ".join(failures))
    for failure in failures:
        print(f"left out, {failure[:200]}", file=sys.stderr)
    return results


class HostEntry(Entry):
    """A peer on the CPU. Each way sets the workload up and returns the call to time."""

    def __init__(self, ways: Mapping[str, Callable[[], Callable[[], Any]]]) -> None:
        def started(way: Callable[[], Callable[[], Any]]) -> tuple[Callable[[], Any], np.ndarray]:
            call = way()
            return call, sample(np.asarray(call()))

        working = attempt({name: functools.partial(started, way) for name, way in ways.items()})
        self._calls = {name: call for name, (call, _) in working.items()}
        self.samples = [first for _, first in working.values()]

    def measure(self, metric: str, seconds: float) -> dict[str, list[float]]:
        if metric == "peak":
            return {name: [peak_bytes(call)] for name, call in self._calls.items()}
        return {
            name: repeat(functools.partial(stopwatch, call), seconds) for name, call in self._calls.items()
        }
