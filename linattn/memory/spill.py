"""The file that holds the pages which a KV cache has no memory for."""

from __future__ import annotations

import contextlib
import io
import os
import tempfile
import weakref
from collections.abc import Iterator

import numpy as np

from linattn.errors import StateError


def _remove(file: io.FileIO, path: str, owner: int) -> None:
    file.close()
    if os.getpid() == owner:  # a forked child must leave its parent's file
        with contextlib.suppress(OSError):
            os.unlink(path)


@contextlib.contextmanager
def _reported(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StateError(f"cannot {doing}: {error.strerror or error}; the cache is unchanged") from None


class SpillFile:
    """Slots of one page each. The file is removed with this object, or when the process exits."""

    def __init__(self, directory: str | None, page_bytes: int) -> None:
        with _reported(f"create a file under spill_dir {directory or tempfile.gettempdir()!r}"):
            if directory is not None:
                os.makedirs(directory, exist_ok=True)
            descriptor, self.path = tempfile.mkstemp(".kv", "linattn-", directory)
        self._file = io.FileIO(descriptor, "r+")
        weakref.finalize(self, _remove, self._file, self.path, os.getpid())
        self._page_bytes = page_bytes
        self._slots = 0
        self.free: list[int] = []

    def put(self, page: np.ndarray) -> int:
        """Writes a page's bytes and returns their slot."""
        if self.free:
            slot = self.free.pop()
        else:
            slot, self._slots = self._slots, self._slots + 1
        try:
            with _reported(f"write to {self.path!r} under spill_dir"):
                self._file.seek(slot * self._page_bytes)
                rest = page.data
                while rest:
                    rest = rest[self._file.write(rest) :]
        except StateError:
            self.free.append(slot)
            raise
        return slot

    def get(self, slot: int, out: np.ndarray) -> None:
        with _reported(f"read {self.path!r} under spill_dir"):
            self._file.seek(slot * self._page_bytes)
            if self._file.readinto(out.data) != out.size:
                raise OSError("something else has shortened the file")
