"""Moves matrices of weights between a file's format and a device, a few rows at a time."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable

import numpy as np

from linattn import dtypes
from linattn.errors import InputError
from linattn.integers import power_of_two
from linattn.operators.linear.formats import FORMATS, Format
from linattn.operators.linear.packing import add_packing
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.program import Program
from linattn.runtime.runtime import Runtime

Reader = Callable[[slice], np.ndarray]  # gives rows as bytes; it is called on several threads

_AT_ONCE = 2**22  # weights
_THREADS = min(6, os.cpu_count() or 1)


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


def _runs(rows: int, depth: int, most: int = _AT_ONCE) -> list[slice]:
    step = max(1, min(most, _AT_ONCE // depth))
    return [slice(first, min(rows, first + step)) for first in range(0, rows, step)]


def _place(device: Device, format: Format, depth: int, data: np.ndarray, target: Buffer) -> None:
    """Takes some of a file's rows to the start of `target`."""
    runtime, row_bytes = device.runtime, format.layout.row_bytes(depth)
    if not format.layout.has_units and data.shape[1] == row_bytes:
        runtime.write(target, data)
        return
    graph = Graph(device)
    blocks = graph.external(dtypes.UINT8, data.size)
    add_packing(graph, format, depth, blocks, graph.external(dtypes.INT32, len(data), row_bytes // 4), None)
    with runtime.lock:
        source = runtime.pool.take(power_of_two(data.nbytes))  # so that few sizes are left idle
        runtime.write(source, data)
        runtime.submit(runtime.record(Program(graph), [source, target], None))


def upload(device: Device, format: str, rows: int, depth: int, read: Reader) -> Buffer:
    """Other threads read rows ahead, while this one gives the device those that are there."""
    from concurrent.futures import Future, ThreadPoolExecutor  # slow to import, and only weights need it

    own, waiting = FORMATS[format], deque[tuple[int, Future[np.ndarray]]]()
    row_bytes = own.layout.row_bytes(depth)
    with device.runtime.lock:
        buffer = device.runtime.pool.take(rows * row_bytes, exact=True)
    with ThreadPoolExecutor(_THREADS) as workers:
        for run in _runs(rows, depth, device.capacity(dtypes.UINT8) // row_bytes):
            waiting.append((run.start, workers.submit(read, run)))
            while len(waiting) > (_THREADS if run.stop < rows else 0):
                first, data = waiting.popleft()
                _place(
                    device, own, depth, np.ascontiguousarray(data.result()), buffer.after(first * row_bytes)
                )
    return buffer


def download(runtime: Runtime, buffer: Buffer, format: str, rows: int, depth: int) -> np.ndarray:
    layout, values = FORMATS[format].layout, np.empty((rows, depth), np.float32)
    row_bytes = layout.row_bytes(depth)
    for run in _runs(rows, depth):
        packed = runtime.read(buffer, (run.stop - run.start, row_bytes), dtypes.UINT8, run.start * row_bytes)
        values[run] = layout.decode(packed, depth)
    return values
