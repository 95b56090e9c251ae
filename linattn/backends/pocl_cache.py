"""PoCL compiles through files in its cache folder. If it cannot write there, it fails and names no cause."""

from __future__ import annotations

import os
import tempfile
from typing import Any


def _folder() -> str:
    """Where PoCL looks, in its order. It takes `~` literally."""
    if (own := os.environ.get("POCL_CACHE_DIR")) is not None:  # PoCL aborts if it is empty
        return own
    home = os.environ.get("HOME")
    caches = os.environ.get("XDG_CACHE_HOME") or (f"{home}/.cache" if home else "/tmp")
    return f"{caches}/pocl/{'uncached' if os.environ.get('POCL_KERNEL_CACHE') == '0' else 'kcache'}"


def obstacle(platform: Any) -> str | None:
    """Why this platform cannot compile, if it is PoCL and its folder is the cause."""
    if platform.name != "Portable Computing Language" or os.name != "posix":
        return None
    folder = _folder()
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return (
            f"PoCL cannot write to its cache folder {folder} ({error.strerror}): "
            "set POCL_CACHE_DIR or XDG_CACHE_HOME to a writable folder"
        )
    return None
