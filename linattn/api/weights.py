"""Moves matrices of weights between a file's format and a device, a few rows at a time."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from linattn import dtypes
from linattn.errors import InputError
from linattn.operators.linear.formats import FORMATS
from linattn.runtime.buffers import Buffer
from linattn.runtime.runtime import Runtime

Reader = Callable[[slice], np.ndarray]  # gives rows as bytes; it is called on several threads

_AT_ONCE = 2**21  # weights
_THREADS = min(12, os.cpu_count() or 1)


def shape_of(blocks: np.ndarray, format: str) -> tuple[int, int]:
    """The shape of the matrix that these bytes hold."""
    if not isinstance(format, str) or format not in FORMATS:
        raise InputError(f"format is {format!r}; expected one of {', '.join(FORMATS)}")
    block, nbytes, *_ = FORMATS[format]
    if blocks.dtype != dtypes.UINT8 or blocks.ndim != 2 or not blocks.shape[1] or blocks.shape[1] % nbytes:
        raise InputError(
            f"x is {blocks.dtype} {list(blocks.shape)}; with format={format!r}, expected uint8 [N, "
            "bytes in a row] "
            f"with {nbytes} bytes for every {block} weights"
        )
    return blocks.shape[0], blocks.shape[1] // nbytes * block


def _runs(rows: int, depth: int) -> list[slice]:
    step = max(1, _AT_ONCE // depth)
    return [slice(first, min(rows, first + step)) for first in range(0, rows, step)]


def upload(runtime: Runtime, format: str, rows: int, depth: int, read: Reader) -> Buffer:
    """NumPy rearranges rows on other threads, while this one writes those that are ready."""
    own, runs = FORMATS[format], _runs(rows, depth)
    row_bytes = own.layout.row_bytes(depth)
    with runtime.lock:
        buffer = runtime.pool.take(rows * row_bytes, exact=True)
    with ThreadPoolExecutor(_THREADS) as workers:
        waiting: deque[tuple[int, Future[np.ndarray]]] = deque()
        for run in runs:
            waiting.append((run.start, workers.submit(lambda run: own.pack(read(run)), run)))
            while len(waiting) > (_THREADS if run.stop < rows else 0):
                first, packed = waiting.popleft()
                runtime.write(buffer, packed.result(), first * row_bytes)
    return buffer


def download(runtime: Runtime, buffer: Buffer, format: str, rows: int, depth: int) -> np.ndarray:
    layout, values = FORMATS[format].layout, np.empty((rows, depth), np.float32)
    row_bytes = layout.row_bytes(depth)
    for run in _runs(rows, depth):
        packed = runtime.read(buffer, (run.stop - run.start, row_bytes), dtypes.UINT8, run.start * row_bytes)
        values[run] = layout.decode(packed, depth)
    return values
