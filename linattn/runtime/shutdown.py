"""Keeps other threads out of the drivers while the interpreter shuts down.

Python ends a daemon thread by unwinding its stack, which aborts the process if that passes through C++.
And a CPU driver's threads crash if the process exits under them.
"""

from __future__ import annotations

import atexit
import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from linattn.errors import BackendError
from linattn.runtime.runtime import Runtime

PATIENCE_SECONDS = 300  # for a call in another thread, which has hung if it takes longer


class _Last:
    """`atexit` drops its handlers once it has run them all, and that is when this acts."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work, self._is_exiting = work, False

    def note_exit(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:
            self._work()


def after_exit_handlers(work: Callable[[], None]) -> None:
    """A program's own handlers may still wait for a daemon thread's work, so they all come first."""
    atexit.register(_Last(work).note_exit)


class _Closed:
    """Takes the place of a device's lock. Another thread may finish its call, and waits for good at the next.

    The lock alone would not do: a thread that calls in a loop takes it back before a waiting one wakes.
    """

    def __init__(self, lock: Any, every_lock: Sequence[Any]) -> None:
        self._lock, self._every_lock, self._exiting = lock, every_lock, threading.get_ident()

    def __enter__(self) -> None:
        is_in_a_call = any(lock._is_owned() for lock in self._every_lock)  # noqa: SLF001
        if not is_in_a_call and threading.get_ident() != self._exiting:
            threading.Event().wait()
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def close(runtimes: Iterable[Runtime]) -> None:
    """Waits for calls in other threads and for queued work. Afterwards only this thread can use them."""
    ordered = sorted(set(runtimes), key=id)  # the order in which a call takes several locks
    locks = [runtime.lock for runtime in ordered]
    for runtime in ordered:
        runtime.lock = _Closed(runtime.lock, locks)
    for runtime, lock in zip(ordered, locks, strict=True):
        if lock.acquire(timeout=PATIENCE_SECONDS) and runtime.owns_queue:
            with contextlib.suppress(BackendError):
                runtime.driver.synchronize()
