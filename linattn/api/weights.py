"""Moves matrices of weights between a file's format and a device, a few rows at a time."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from linattn import dtypes
from linattn.errors import InputError
from linattn.integers import ceil_div, power_of_two
from linattn.operators.copy import add_copy
from linattn.operators.linear.formats import FORMATS
from linattn.operators.linear.packing import add_packing
from linattn.operators.linear.storage import Part, Storage
from linattn.runtime.buffers import Buffer, JoinedBuffer
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.program import Program

Reader = Callable[[slice], np.ndarray]  # gives rows as bytes; it is called on several threads

_AT_ONCE = 2**22  # weights
_THREADS = min(6, os.cpu_count() or 1)
_LARGEST_PIECE = 2**32 - 256  # bytes, so that an int32 counts its 16-bit elements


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


def _piece_rows(rows: int, most: int, unit: int) -> int:
    """Pieces come in a power of two, so that they likely hold whole experts even if no `unit` says so."""
    if rows <= most:
        return rows
    units = ceil_div(rows, unit)
    return unit * ceil_div(units, power_of_two(ceil_div(units, max(1, most // unit))))


class DeviceMatrix(NamedTuple):
    """The memory of a matrix in a format."""

    device: Device
    format: str
    shape: tuple[int, int]
    buffer: Buffer
    storage: Storage | None

    @classmethod
    def empty(
        cls, device: Device, format: str, shape: tuple[int, int], on_host: bool = False, unit: int = 8
    ) -> DeviceMatrix:
        """If it is larger than an allocation, it is cut between runs of `unit` rows."""
        rows, row_bytes = shape[0], FORMATS[format].layout.row_bytes(shape[1])
        step = _piece_rows(rows, min(device.caps.max_allocation_bytes, _LARGEST_PIECE) // row_bytes, unit)
        with device.runtime.lock:
            take = device.runtime.pool.take
            if step == rows and not on_host:
                return cls(device, format, shape, take(rows * row_bytes, exact=True), None)
            pieces = [take(min(step, rows - at) * row_bytes, True, on_host) for at in range(0, rows, step)]
        buffer = JoinedBuffer(dict(enumerate(pieces, Part.FIRST_PIECE)))
        return cls(device, format, shape, buffer, Storage(step, on_host=on_host))

    @property
    def _row_bytes(self) -> int:
        return FORMATS[self.format].layout.row_bytes(self.shape[1])

    def runs(self, rows: slice = slice(None)) -> Iterator[tuple[slice, Buffer]]:
        """Some rows at a time, with the memory from their start on."""
        wanted = range(self.shape[0])[rows]
        step = max(1, min(self.device.capacity(dtypes.UINT8) // self._row_bytes, _AT_ONCE // self.shape[1]))
        pieces = [(wanted, self.buffer, wanted.start)]
        if self.storage and isinstance(self.buffer, JoinedBuffer):
            pieces = [(run, self.buffer.parts[part], row) for run, part, row in self.storage.pieces(wanted)]
        for run, buffer, row in pieces:
            for done in range(0, len(run), step):
                own = run[done : done + step]
                yield slice(own.start, own.stop), buffer.after((row + done) * self._row_bytes)

    def _place(self, data: np.ndarray, factors: np.ndarray | None, target: Buffer) -> None:
        """Takes some of a file's rows to the start of `target`."""
        format, runtime = FORMATS[self.format], self.device.runtime
        if not format.layout.has_units and data.shape[1] == self._row_bytes:
            runtime.write(target, data)
            return
        graph = Graph(self.device)
        blocks = graph.external(dtypes.UINT8, data.size)
        packed = result = graph.external(dtypes.INT32, len(data), self._row_bytes // 4)
        if self.storage and self.storage.on_host:  # which takes whole lines much sooner than single words
            packed = graph.scratch(dtypes.INT32, *result.shape)
        own_factors = None if factors is None else graph.constant(factors.view(np.int32)).view(dtypes.FLOAT32)
        add_packing(graph, format, self.shape[1], blocks, packed, own_factors)
        if packed is not result:
            add_copy(graph, result, packed)
        with runtime.lock:
            source = runtime.pool.take(power_of_two(data.nbytes))  # so that few sizes are left idle
            runtime.write(source, data)
            runtime.submit(runtime.record(Program(graph), [source, target], None))

    def fill(self, read: Reader, factors: np.ndarray | None = None) -> None:
        """Other threads read rows ahead, while this one gives the device those that are there.

        `factors` has a float32 for each row of NVFP4, which multiplies it.
        """
        from concurrent.futures import Future, ThreadPoolExecutor  # slow to import, and only weights need it

        waiting = deque[tuple[slice, Buffer, Future[np.ndarray]]]()
        with ThreadPoolExecutor(_THREADS) as workers:
            for run, target in self.runs():
                waiting.append((run, target, workers.submit(read, run)))
                while len(waiting) > (_THREADS if run.stop < self.shape[0] else 0):
                    rows, place, data = waiting.popleft()
                    own_factors = None if factors is None else factors[rows]
                    self._place(np.ascontiguousarray(data.result()), own_factors, place)

    def _read(self, rows: slice, buffer: Buffer) -> np.ndarray:
        return self.device.runtime.read(buffer, (rows.stop - rows.start, self._row_bytes), dtypes.UINT8)

    def decoded(self) -> np.ndarray:
        values = np.empty(self.shape, np.float32)
        for run, buffer in self.runs():
            values[run] = FORMATS[self.format].layout.decode(self._read(run, buffer), self.shape[1])
        return values

    def copied_to(self, device: Device) -> DeviceMatrix:
        copy = DeviceMatrix.empty(device, self.format, self.shape)
        for run, target in copy.runs():
            device.runtime.write(target, np.concatenate([self._read(*each) for each in self.runs(run)]))
        return copy
