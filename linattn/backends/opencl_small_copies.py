"""The few bytes that go to and from a GPU between two passes: a table there, and the tokens back.

NVIDIA's OpenCL stages an ordinary copy on the host, and hands it to another engine of the GPU. Either
leaves the device idle for longer than a layer of a small model takes.
"""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from linattn.backends.base import Dispatch
from linattn.backends.opencl_launch import Launcher, Pipeline, cl

_WORDS = 1000  # that a launch carries in its arguments
_MOST_LAUNCHES = 4
_GROUP = 128
_ARGUMENTS = struct.Struct(f"II{4 * _WORDS}s")
_WRITE_WORDS = f"""typedef struct {{ uint first, count, words[{_WORDS}]; }} Words;
__kernel void write_words(__global uint* target, const Words given) {{
    for (uint i = get_local_id(0); i < given.count; i += {_GROUP}) target[given.first + i] = given.words[i];
}}"""
_PINNED_BYTES = 2**16


class SmallCopies:
    def __init__(self, queue: Any, launcher: Launcher) -> None:
        self._queue = queue
        self._launcher = launcher
        self._pipeline: Pipeline | None = None
        self._idle_pinned: list[np.ndarray] = []

    def can_write(self, offset: int, nbytes: int) -> bool:
        is_aligned = offset % 4 == 0 and nbytes % 4 == 0
        return is_aligned and nbytes <= 4 * _WORDS * _MOST_LAUNCHES and offset + nbytes < 2**34

    def write(self, handle: Any, offset: int, data: np.ndarray) -> None:
        """The bytes travel as the arguments of a kernel."""
        self._pipeline = self._pipeline or Pipeline(self._queue, _WRITE_WORDS, "write_words", _GROUP)
        for done in range(0, data.size, 4 * _WORDS):
            part = data[done : done + 4 * _WORDS].tobytes()
            arguments = _ARGUMENTS.pack((offset + done) // 4, len(part) // 4, part)
            dispatch = Dispatch(self._pipeline, [(handle, 0, handle.size)], arguments, (1, 1), True)
            batch = self._launcher.prepare([dispatch])
            self._launcher.enqueue([batch])
            self._launcher.discard(batch)

    def can_read(self, nbytes: int) -> bool:
        return nbytes <= _PINNED_BYTES

    def _new_pinned(self) -> np.ndarray:
        buffer = cl.Buffer(self._queue.context, cl.mem_flags.ALLOC_HOST_PTR, _PINNED_BYTES)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        mapping: Any = cl.enqueue_map_buffer(
            self._queue, buffer, access, 0, (_PINNED_BYTES,), np.dtype(np.uint8)
        )
        return mapping[0]

    def read_later(self, handle: Any, offset: int, out: np.ndarray) -> Callable[[], None]:
        """The bytes arrive in pinned memory, which the GPU writes by itself."""
        pinned = self._idle_pinned.pop() if self._idle_pinned else self._new_pinned()
        event = cl.enqueue_copy(self._queue, pinned[: out.size], handle, src_offset=offset, is_blocking=False)
        self._queue.flush()

        def wait() -> None:
            event.wait()
            out[:] = pinned[: out.size]

        weakref.finalize(wait, self._idle_pinned.append, pinned).atexit = False
        return wait
