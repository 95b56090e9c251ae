"""How the NumPy forms of the recurrent kernels find their spans in flat buffers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from linattn.operators.slabs import SPAN_WORDS, Span


def read_spans(a: Any) -> list[Span]:
    """The rows of a launch's table that are not idle."""
    count = Span(*a.spans[:SPAN_WORDS]).left
    return [Span(*row) for row in a.spans[: count * SPAN_WORDS].reshape(-1, SPAN_WORDS).tolist()]


def host_tokens(buffer: np.ndarray | None, span: Span, *shape: int, stride: int = 0) -> Any:
    """A span's part of a buffer as a view [1, length, *shape], or None if the buffer is absent."""
    if buffer is None:
        return None
    size = math.prod(shape)
    if not span.length:
        return np.empty((1, 0, *shape), buffer.dtype)
    stride = stride or size
    rows = np.lib.stride_tricks.sliding_window_view(
        buffer.view(f"u{buffer.itemsize}")[span.first * stride :], size, writeable=buffer.flags.writeable
    )
    return rows[::stride][: span.length].view(buffer.dtype).reshape(1, span.length, *shape)


def host_row(buffer: np.ndarray | None, row: int, *shape: int) -> Any:
    """A row of a buffer as a view [1, *shape], or None if the buffer is absent."""
    size = math.prod(shape)
    return None if buffer is None else buffer[row * size : (row + 1) * size].reshape(1, *shape)


def host_journal(a: Any, span: Span) -> tuple[np.ndarray, np.ndarray]:
    """A span's journal [ring, entry], and the entry of each of its tokens."""
    entries = (span.cursor + span.before + np.arange(span.length)) % a.ring
    return host_row(a.journal, span.row, a.ring, a.entry_size)[0], entries
