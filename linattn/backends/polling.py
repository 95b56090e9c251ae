"""Waits briefly for a CPU device without sleeping: waking a thread takes about as long as a decode step."""

from __future__ import annotations

import os
from collections.abc import Callable
from time import perf_counter

_SECONDS = 4e-4
# On a busy machine a yield gives a whole time slice away. Polling then rests for this many times as long.
_SLICE, _REST, _LONGEST_REST = 1.5e-3, 50, 1.0


class Poller:
    def __init__(self) -> None:
        self._rests_until = 0.0

    def poll(self, is_running: Callable[[], bool]) -> None:
        """Returns when the work has ended, or sooner: the caller still has to wait for it."""
        now = start = perf_counter()
        if start < self._rests_until or not hasattr(os, "sched_yield"):
            return
        while now - start < _SECONDS and is_running():
            os.sched_yield()  # the driver's threads may need this core
            now = perf_counter()
        if now - start > _SLICE:
            self._rests_until = now + min(_REST * (now - start), _LONGEST_REST)
