"""Gives each of PoCL's worker threads a CPU of its own.

Left alone, Linux often wakes two of them on one CPU, and a short kernel ends before it moves either.
PoCL's own `POCL_AFFINITY=1` disregards the process's CPU mask, and newer versions abort outside its cpuset.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Sequence
from typing import Any


def native_threads() -> set[int]:
    """The process's threads that Python did not start. Only Linux lists them."""
    try:
        listed = set(map(int, os.listdir("/proc/self/task")))
    except OSError:
        return set()
    return listed - {thread.native_id for thread in threading.enumerate()}


def pin_workers(devices: Sequence[Any], started: set[int]) -> None:
    """`started` are the threads that appeared while `devices` were found. Any doubt leaves them free."""
    if not started or "POCL_AFFINITY" in os.environ or not hasattr(os, "sched_setaffinity"):
        return
    cpus = sorted(os.sched_getaffinity(0))
    # With fewer workers than CPUs, every process would crowd onto the first few.
    fills_the_cpus = all(
        device.platform.name == "Portable Computing Language" and device.max_compute_units == len(cpus)
        for device in devices
    )
    if fills_the_cpus and len(started) == len(devices) * len(cpus):
        for thread, cpu in zip(sorted(started), itertools.cycle(cpus)):
            with contextlib.suppress(OSError):  # a sandbox may forbid it
                os.sched_setaffinity(thread, {cpu})
