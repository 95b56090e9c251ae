"""The files of an engine's `cache_dir`: private, checked, and together within a limit.

Each is a safetensors file whose metadata has a checksum of its name and its data. Any number of processes
may share a folder, since a file comes whole or not at all, and one that has gone is only a miss.
"""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import time
import warnings
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from linattn.errors import InputError, StateError
from linattn.safetensors_header import read_header

Tensors = Mapping[str, np.ndarray]  # of bytes

_HEADER = {"format": "linattn-prefix", "version": "1"}
_OURS = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}\.(?:pages|prefix)\.safetensors(?:\.\w+\.tmp)?")


def _checksum(name: str, tensors: Tensors) -> str:
    checksum = zlib.crc32(name.encode())
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].data, zlib.crc32(key.encode(), checksum))
    return f"{checksum:08x}"


class PrefixFiles:
    """It never touches a file that is not named as its own are, or that is another user's."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.limit = limit
        self._folder = folder.absolute()
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as probe:
                self._user = os.fstat(probe.fileno()).st_uid
        except OSError as error:
            raise InputError(f"cache_dir is {str(folder)!r}, where no file can be written: {error}") from None
        self._make_room(0)

    def names(self) -> list[str]:
        try:
            return os.listdir(self._folder)
        except OSError:
            return []

    def _status(self, name: str) -> os.stat_result | None:
        with contextlib.suppress(OSError):
            status = (self._folder / name).lstat()
            if status.st_uid == self._user:
                return status
        return None

    def has(self, name: str) -> bool:
        return self._status(name) is not None

    def remove(self, name: str) -> None:
        if self.has(name):
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()

    def touch(self, names: Iterable[str]) -> None:
        """Marks files as used, in this order."""
        for now, name in enumerate(names, time.time_ns()):
            with contextlib.suppress(OSError):
                os.utime(self._folder / name, ns=(now, now))

    def _make_room(self, nbytes: int) -> None:
        """The least recently used files go first."""
        files = {name: own for name in self.names() if _OURS.fullmatch(name) and (own := self._status(name))}
        excess = nbytes + sum(status.st_size for status in files.values()) - self.limit
        for name in sorted(files, key=lambda name: files[name].st_mtime_ns):
            if excess <= 0:
                return
            self.remove(name)
            excess -= files[name].st_size

    def write(self, name: str, tensors: Tensors) -> None:
        """A file that cannot be written gives a warning, since it would only have saved time."""
        data = safetensors.numpy.save(dict(tensors), _HEADER | {"checksum": _checksum(name, tensors)})
        if len(data) > self.limit:
            return
        self._make_room(len(data))
        temporary = None
        try:
            descriptor, temporary = tempfile.mkstemp(".tmp", f"{name}.", self._folder)
            with open(descriptor, "wb") as file:
                file.write(data)
            os.replace(temporary, self._folder / name)
        except OSError as error:
            if temporary:
                self.remove(Path(temporary).name)
            warnings.warn(f"a prefix was not saved in {self._folder}: {error.strerror}", stacklevel=1)
        self.touch([name])

    def peek(self, name: str, key: str) -> bytes | None:
        """One tensor of a file, unchecked. None if it cannot be read."""
        try:
            with safetensors.safe_open(self._folder / name, "numpy") as file:
                return bytes(file.get_tensor(key).tobytes()) if self.has(name) else None
        except (safetensors.SafetensorError, OSError, TypeError):
            return None

    def read(self, name: str) -> Tensors:
        """Raises `StateError` for a file that has gone or is damaged, and deletes that.

        The library would copy each tensor again, and hold up other threads meanwhile.
        """
        try:
            if not self.has(name):
                raise FileNotFoundError(name)
            data = np.fromfile(self._folder / name, np.uint8)
            header = read_header(data)
            tensors = {key: data[entry.start : entry.end] for key, entry in header.tensors.items()}
            if header.metadata != _HEADER | {"checksum": _checksum(name, tensors)}:
                raise ValueError("its checksum is wrong")
        except (OSError, ValueError, TypeError) as error:
            self.remove(name)
            raise StateError(f"{self._folder / name} cannot be used: {error}") from None
        return tensors
