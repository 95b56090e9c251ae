"""Runs planned calls as one submission, and records them to be run again."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from linattn.errors import InputError
from linattn.operators.base import Call
from linattn.runtime.buffers import Buffer
from linattn.runtime.runtime import Runtime

BoundCall = tuple[Call, dict[str, Buffer], Any]


class _Active(threading.local):
    recording: Recording | None = None


_active = _Active()


class Recording:
    """The calls made inside `linattn.record()`."""

    def __init__(self) -> None:
        self._runtime: Runtime | None = None
        self._calls: list[BoundCall] = []

    def replay(self) -> None:
        """Runs the calls again in one submission, and returns without waiting.

        They read the same input arrays, as those are now, overwrite the same output arrays, and
        advance the same states from where those are now.
        """
        if self._runtime is not None:
            with self._runtime.lock:
                execute(self._runtime, tuple(self._calls))


@contextmanager
def record() -> Iterator[Recording]:
    """Records this thread's `run` calls on device arrays. They also run, as they would otherwise."""
    if _active.recording is not None:
        raise InputError("record() is already active on this thread; recordings do not nest")
    _active.recording = Recording()
    try:
        yield _active.recording
    finally:
        _active.recording = None


def refuse_host_call() -> None:
    if _active.recording is not None:
        raise InputError("inputs holds no Array, so the call cannot be recorded: use linattn.asarray")


def execute(runtime: Runtime, calls: Sequence[BoundCall]) -> None:
    """Submits calls together, under the runtime's lock. If one raises, no state moves."""
    recording = _active.recording
    if recording is not None and recording._runtime not in (None, runtime):
        raise InputError(
            "backend differs from that of the recording's first call; a recording has one device"
        )
    before = []
    try:
        for call, buffers, state in calls:
            if state is not None:
                before.append((state, state._data))
            call.execute(buffers.copy(), state)
        runtime.flush()
    except BaseException:
        runtime.pending = []
        for state, data in reversed(before):
            state._data = data
        raise
    if recording is not None:
        recording._runtime = runtime
        recording._calls += calls
