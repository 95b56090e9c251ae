"""Paths as users give them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from linattn.errors import InputError


def user_path(name: str, given: Any, expected: str) -> Path:
    """The argument `name` as a path, with a leading `~` or `~user` expanded as a shell would."""
    if not isinstance(given, str | bytes | os.PathLike) or "\0" in os.fsdecode(given):
        raise InputError(f"{name} is {given!r}; expected {expected}")
    expanded = os.path.expanduser(os.fsdecode(given))
    if expanded == "~" or expanded.startswith(("~/", "~" + os.sep)):
        raise InputError(f"{name} is {given!r}, and this user has no home folder: set HOME")
    return Path(expanded)
