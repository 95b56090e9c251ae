"""Cuts a call's tokens into slabs, each small enough for the device's limits and for bounded scratch.

A batch is treated like packed sequences: B*T tokens end to end, with an offset for each sequence.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.runtime.graph import Graph, Ref


class Span(NamedTuple):
    """A run of one sequence's tokens. The fields are described in kernels/include/spans.h."""

    first: int
    length: int
    row: int
    before: int
    after: int
    chunk: int


_SPAN_WORDS = 8


def span_table(graph: Graph, spans: Sequence[Span]) -> Ref:
    table = np.zeros((len(spans), _SPAN_WORDS), np.int32)
    table[:, : len(Span._fields)] = np.reshape(spans, (-1, len(Span._fields)))
    return graph.table(table)


def read_spans(a: Any) -> list[Span]:
    """The table of a launch on the host. A binding's padding can only be shorter than a row."""
    rows = a.spans[: a.spans.size // _SPAN_WORDS * _SPAN_WORDS].reshape(-1, _SPAN_WORDS)
    return [Span(*row[: len(Span._fields)]) for row in rows.tolist()]


def host_tokens(buffer: np.ndarray | None, span: Span, *shape: int, stride: int = 0) -> Any:
    """A span's part of a flat host buffer as a view [1, length, *shape], or None if it is absent."""
    if buffer is None:
        return None
    size = int(np.prod(shape))
    if not span.length:
        return np.empty((1, 0, *shape), buffer.dtype)
    stride = stride or size
    rows = np.lib.stride_tricks.sliding_window_view(
        buffer.view(f"u{buffer.itemsize}")[span.first * stride :], size, writeable=buffer.flags.writeable
    )
    return rows[::stride][: span.length].view(buffer.dtype).reshape(1, span.length, *shape)


def host_row(buffer: np.ndarray | None, span: Span, *shape: int) -> Any:
    """A span's sequence's part of a flat host buffer as a view [1, *shape], or None if it is absent."""
    size = int(np.prod(shape))
    return None if buffer is None else buffer[span.row * size : (span.row + 1) * size].reshape(1, *shape)


@dataclass(frozen=True)
class Slab:
    start: int  # the first token
    first_row: int  # the first sequence
    spans: list[Span]  # one for each sequence that it touches

    @property
    def size(self) -> int:
        return self.spans[-1].first + self.spans[-1].length

    def tokens(self, ref: Ref | None, stride: int) -> Any:
        """The slab's part of a buffer with `stride` elements for each token."""
        return ref and ref[self.start * stride : (self.start + self.size) * stride]

    def rows(self, ref: Ref | None, stride: int) -> Any:
        """The slab's part of a buffer with `stride` elements for each sequence."""
        return ref and ref[self.first_row * stride : (self.first_row + len(self.spans)) * stride]

    def chunks(self, size: int, empty: bool = False) -> list[Span]:
        """The spans cut into chunks. With `empty`, a span without tokens still gives one."""
        parts = (
            (span, done, min(size, span.length - done))
            for span in self.spans
            for done in range(0, max(span.length, empty), size)
        )
        return [
            Span(
                span.first + done, n, span.row, span.before + done, span.after + span.length - done - n, index
            )
            for index, (span, done, n) in enumerate(parts)
        ]


class Cost(NamedTuple):
    """What bounds a slab."""

    token_elements: int  # the most that a token has in any one buffer
    row_elements: int  # likewise for a sequence
    work: float  # floating-point operations for each token
    loops: int = 0  # iterations for each token, in an invocation that goes through a whole span
    max_tokens: int = 4096


@dataclass(frozen=True)
class Sequences:
    """Sequence i has the tokens from `offsets[i]` to `offsets[i + 1]`; `ranges` narrows the work to parts."""

    offsets: tuple[int, ...]
    ranges: tuple[tuple[int, int], ...] | None = None

    @property
    def parts(self) -> tuple[tuple[int, int], ...]:
        return self.ranges or tuple(itertools.pairwise(self.offsets))

    @property
    def longest(self) -> int:
        return max((end - start for start, end in self.parts), default=0)

    @property
    def is_step(self) -> bool:
        """Whether every sequence has exactly one token."""
        return self.ranges is None and self.offsets == tuple(range(len(self.offsets)))

    def slabs(self, graph: Graph, cost: Cost, chunk: int = 1) -> Iterator[Slab]:
        """Slabs that cut a sequence only between chunks, and that can be padded to whole chunks."""
        caps, capacity = graph.caps, graph.capacity(dtypes.FLOAT32)
        # A convolution reaches up to 15 tokens back, and padding can double a slab.
        fitting = (capacity // max(1, cost.token_elements) - 15) // (2 if chunk > 1 else 1)
        loops = caps.max_loop // cost.loops if cost.loops else fitting
        tokens = min(cost.max_tokens, fitting, loops, int(caps.max_work / max(1.0, cost.work)))
        tokens = max(chunk, tokens // chunk * chunk)
        rows = max(1, min(capacity // max(1, cost.row_elements), tokens // chunk))

        slab, chunks = Slab(0, 0, []), 0
        for row, (at, end) in enumerate(self.parts):
            while True:
                room = slab.start + tokens - at
                if not slab.spans or len(slab.spans) >= rows or room < min(chunk, end - at):
                    if slab.spans:
                        yield slab
                    slab, chunks, room = Slab(at, row, []), 0, tokens
                length = end - at if end - at <= room else room // chunk * chunk
                before, after = at - self.offsets[row], self.offsets[row + 1] - at - length
                slab.spans.append(Span(at - slab.start, length, row - slab.first_row, before, after, chunks))
                at, chunks = at + length, chunks - (-length // chunk)
                if at == end:
                    break
        if slab.spans:
            yield slab
