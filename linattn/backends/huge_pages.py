"""Asks Linux for huge pages under a CPU device's buffers, from which weights then stream faster.

All of it is advice: no byte changes, and a refusal leaves the memory as it was.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
from pathlib import Path

_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_MADV_HUGEPAGE = 14
_MADV_POPULATE_WRITE = 23
_MADV_COLLAPSE = 25  # since Linux 6.1
_HUGE_PAGE = 2**21
_SMALLEST = 2**18  # bytes of a buffer that is worth the calls
_LARGE = 4 * _HUGE_PAGE


@functools.cache
def _are_offered() -> bool:
    try:
        is_off = "[never]" in (_SETTINGS / "enabled").read_text()
        return not is_off and int((_SETTINGS / "hpage_pmd_size").read_text()) == _HUGE_PAGE
    except (OSError, ValueError):
        return False


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _madvise(address: int, nbytes: int, advice: int) -> None:
    _libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), advice)


def would_help(nbytes: int) -> bool:
    return nbytes >= _SMALLEST and _are_offered()


def request(address: int, nbytes: int) -> None:
    """A large buffer gets huge pages as it is touched. Smaller ones share theirs, and get them at once."""
    start, end = address - address % mmap.PAGESIZE, address + nbytes
    if nbytes >= _LARGE:
        _madvise(start, end - start, _MADV_HUGEPAGE)
        return
    # A huge page that reaches past the memory mapped so far is refused, until a neighbour asks again.
    for page in range(start - start % _HUGE_PAGE, end, _HUGE_PAGE):
        _madvise(max(page, start), mmap.PAGESIZE, _MADV_POPULATE_WRITE)  # Linux collapses no empty range
        _madvise(page, _HUGE_PAGE, _MADV_COLLAPSE)
