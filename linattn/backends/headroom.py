"""Keeps host memory free for drivers, which abort the process when their own allocations fail.

That happens under a limit on the address space, such as `ulimit -v`, or where memory is not overcommitted.
"""

from __future__ import annotations

import mmap

from linattn.errors import OutOfMemoryError

_MIB = 2**20
_FOR_COMPILING = 192 * _MIB  # PoCL's first compile takes about 130 MiB
_FOR_LAUNCHING = 16 * _MIB  # it generates code at a kernel's first launch, which takes about 10


def _require(nbytes: int, purpose: str) -> None:
    """Mapping memory without touching it asks the system, and costs microseconds."""
    try:
        mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise OutOfMemoryError(f"the host has no room {purpose}") from None


def for_buffer(nbytes: int) -> None:
    """A large buffer must also leave room for the small ones, such as tables, that later steps take."""
    spare = _FOR_LAUNCHING * (2 if nbytes >= _MIB else 1)
    _require(nbytes + spare, f"for {nbytes} more bytes, with {spare // _MIB} MiB left for the driver")


def for_compiling(kernel: str) -> None:
    _require(_FOR_COMPILING, f"to compile {kernel}, which may take {_FOR_COMPILING // _MIB} MiB")
