"""A model's files, whatever their kind: settings under transformers' names, and mapped tensors."""

from __future__ import annotations

import json
import math
import mmap
import os
import stat
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from linattn.errors import InputError
from linattn.models.text.chat import Chat
from linattn.models.text.tokenizer import Tokenizer

_NEEDED: Any = object()
_LFS_POINTER = b"version https://git-lfs"


def mapped(path: Path) -> mmap.mmap:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is not a regular file")
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
            if start == _LFS_POINTER:
                raise InputError(f"{path} is a git-LFS pointer and not the file itself: run `git lfs pull`")
            if not start:
                raise InputError(f"{path} is empty, as after a download that was cut short")
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError:
        link = f": it is a link to {os.readlink(path)}, which is not there" if path.is_symlink() else ""
        raise InputError(f"{path} is missing{link}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


class Settings:
    """Values from a file. Each is checked as it is asked for; `None` counts as absent."""

    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        self.path, self.values = path, values

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> Settings:
        if optional and not os.path.lexists(path):
            return cls(path, {})
        try:
            values = json.loads(mapped(path)[:])
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise InputError(f"{path} holds a {type(values).__name__}; expected a JSON object")
        return cls(path, values)

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def spelling(self, *names: str) -> str:
        """Of a setting that has several names: the first that is there, or else the first."""
        return next((name for name in names if name in self), names[0])

    def require(self, name: str, *allowed: Any) -> None:
        """Refuses a setting that is there with any other value."""
        self.get(name, None, allowed.__contains__, " or ".join(map(json.dumps, allowed)))

    def refuse(self, cause: str) -> NoReturn:
        raise InputError(f"{self.path}: {cause}")

    def get(self, name: str, default: Any, is_valid: Callable[[Any], bool], expected: str) -> Any:
        value = self.values.get(name)
        if value is None:
            return self.refuse(f"it lacks {name}") if default is _NEEDED else default
        return value if is_valid(value) else self.refuse(f"{name} is {repr(value)[:80]}; expected {expected}")

    def count(self, name: str, default: Any = _NEEDED, least: int = 1, most: int = 2**31 - 1) -> int:
        expected = f"an integer from {least} to {most}"
        return self.get(name, default, lambda x: type(x) is int and least <= x <= most, expected)

    def number(self, name: str, default: Any = _NEEDED) -> float:
        return self.get(
            name, default, lambda x: type(x) in (int, float) and 0 < x < 1e30, "a positive number"
        )

    def flag(self, name: str, default: bool = False) -> bool:
        return self.get(name, default, lambda x: type(x) is bool, "true or false")

    def text(self, name: str, default: Any = _NEEDED) -> str:
        return self.get(name, default, lambda x: type(x) is str, "a string")

    def items(self, name: str, kind: type, default: Any = _NEEDED) -> list[Any]:
        """A list, or one item as a list."""
        expected = f"a list of {kind.__name__}"
        found = self.get(
            name, default, lambda x: set(map(type, x if type(x) is list else [x])) <= {kind}, expected
        )
        return [found] if type(found) is kind else found

    def section(self, name: str) -> Settings:
        return Settings(self.path, self.get(name, {}, lambda x: type(x) is dict, "an object"))


class WeightsFile:
    """A file that is held open, so that it can be read again after it has been moved, replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._stamp = self._present_stamp()

    def _present_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def has_changed(self) -> bool:
        return self._present_stamp() != self._stamp


class Stored(NamedTuple):
    """A tensor in a mapped file."""

    file: WeightsFile
    offset: int
    name: str
    format: str  # ggml's name in lower case
    shape: tuple[int, ...]
    data: np.ndarray  # bytes

    @property
    def path(self) -> Path:
        return self.file.path

    def rows(self) -> np.ndarray:
        return self.data.reshape(math.prod(self.shape[:-1]), -1)

    def split(self, counts: Sequence[int]) -> list[Stored]:
        """Cuts it along its first axis, into parts of these lengths."""
        parts, start = [], 0
        for count in counts:
            end = start + count * (self.data.size // self.shape[0])
            shape = (count, *self.shape[1:])
            parts.append(self._replace(offset=self.offset + start, shape=shape, data=self.data[start:end]))
            start = end
        return parts


@dataclass
class ModelFiles:
    path: Path
    config: Settings
    defining_settings: dict[str, Any]  # those that can change what it computes, by the file's own names
    generation: Settings  # defaults for sampling; `eos_token_id` has every id that the files name as an end
    tokenizer: Tokenizer
    chat: Chat
    tensors: dict[str, Stored]  # by the file's own names
    own_name: Callable[[str], str]  # of a tensor that transformers names thus
    is_gguf: bool
    # Finds the files that may hold its layer for multi-token prediction, the likeliest first.
    predictor_files: Callable[[], Iterable[Path]] = tuple
