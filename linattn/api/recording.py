"""`record`: remembers calls, to run them again as one step."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from linattn.api.replay import Output, Place, Recorded, Replay
from linattn.api.step import take_call
from linattn.errors import InputError
from linattn.interrupts import Action
from linattn.memory.layer import Layer
from linattn.operators.call import Call
from linattn.runtime.buffers import Buffer


class Notes:
    """What a `record()` block has seen so far."""

    def __init__(self) -> None:
        self.calls: list[Recorded] = []
        self._outputs: dict[int, Output] = {}  # by the id of their buffer

    def adding(self, calls: Sequence[Recorded]) -> list[Action]:
        if self.calls and self.calls[0].call.device.runtime is not calls[0].call.device.runtime:
            raise InputError(
                "backend differs from that of the recording's first call; a recording has one device"
            )
        return [Action(self.calls.extend, calls)]

    def recorded(self, call: Call, buffers: Sequence[Buffer], layer: Layer | None) -> Recorded:
        for buffer in buffers[len(call.inputs) :]:
            if buffer.key is not None:  # a pyopencl array outlives its `Buffer`, so that is kept
                self._outputs[id(buffer)] = Output(weakref.ref(buffer), buffer.nbytes)
        return Recorded(call, tuple(map(self._operand, buffers)), layer)

    def drop_outputs(self) -> None:
        """Makes scratch of every output so far, whatever still refers to it."""
        for output in self._outputs.values():
            output.buffer = lambda: None

    def _operand(self, buffer: Buffer) -> Buffer | Place:
        whole = buffer.whole or buffer
        output = self._outputs.get(id(whole))
        return Place(output, buffer.offset - whole.offset) if output and output.buffer() is whole else buffer


class _Active(threading.local):
    notes: Notes | None = None


_active = _Active()


class Recording:
    """What `with linattn.record() as recording` gives. It keeps its calls' inputs and states alive."""

    def __init__(self, calls: list[Recorded]) -> None:
        self._calls = calls
        self._replay: Replay | None = None

    def replay(self) -> None:
        """Runs the recorded calls again as one program, and returns None without waiting.

        They read the same input arrays, as those are now, overwrite the same output arrays, and advance the
        same states from where those are now. Host inputs and parameters keep their recorded values.

        Raises `StateError` if a state now has other shapes, another number of sequences or another device;
        `InputError` if a call no longer fits, as when a cache outgrows its mask; and `BackendError` if the
        device is full or failing. No state has then advanced.
        """
        if not self._calls:
            return
        with self._calls[0].call.device.runtime.lock:
            if self._replay is None or len(self._replay.calls) != len(self._calls):
                self._replay = Replay(self._calls, self._calls[0].call.device)
            notes = _active.notes
            self._replay.take(notes.adding(self._replay.calls) if notes else ())


@contextmanager
def record() -> Iterator[Recording]:
    """A context manager that gives a `Recording`, whose `replay()` runs the block's calls as one program.

        with linattn.record() as step:
            out = linattn.run("attention", inputs, state=cache)["out"]
        step.replay()  # reads `inputs` again, advances `cache` and overwrites `out`

    Three things are recorded, and also run as usual. They are this thread's `run` calls that have an input on
    the device, its `Array.write`s from an `Array` on that device, and its replays of other recordings.

    These raise `InputError` inside the block: a `run` with only host inputs; a call on a second device; a
    write from another device or a pyopencl array; a state's `rewind`, `select`, `extend`, `restore` and
    `reset`; a pass of a `Model` or an `Engine`; and a nested `record()`.

    All else happens once, with no error, and is not replayed. That includes calls from other threads, your
    own kernels, a write from host data, `asarray`, `numpy`, `copy.copy`, `fork` and `snapshot`. A replay
    therefore does not update a value that went through one of those.
    """
    if _active.notes is not None:
        raise InputError("record() is already active on this thread; recordings do not nest")
    try:
        _active.notes = notes = Notes()
        yield Recording(notes.calls)
    finally:
        _active.notes = None


def refuse(message: str) -> None:
    """Raises if this thread is recording."""
    if _active.notes is not None:
        raise InputError(message)


def take(call: Call, buffers: list[Buffer], layer: Layer | None) -> None:
    """Runs a call, and adds it to this thread's recording if there is one. Hold the runtime's lock."""
    notes = _active.notes
    take_call(call, buffers, layer, notes.adding([notes.recorded(call, buffers, layer)]) if notes else ())
