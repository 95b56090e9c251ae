"""Replaces a file so that a crash at any moment leaves the old one or the new one."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file that, once the block has written it, takes the place of `path` in one step.

    A killed process leaves it as `.<the name's first 50 characters>.<12 hex digits>.tmp`. The digits keep
    two writers of one path apart.
    """
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    temporary = path.with_name(f".{path.name[:50]}.{os.urandom(6).hex()}.tmp")
    temporary.touch(exist_ok=False)
    try:
        yield temporary
        _sync(temporary, os.O_RDWR)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    with contextlib.suppress(OSError):  # not every system can sync a directory
        _sync(path.parent, os.O_RDONLY)
