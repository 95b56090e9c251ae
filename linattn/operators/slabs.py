"""Shares the tokens of recurrent layers out among launches.

A call's B*T tokens lie end to end, so a batch is treated like packed sequences. A *span* is a run of one
sequence's tokens, and a row of the table that kernels read. A *slab* is as many spans as one launch can
take within the device's limits and with bounded scratch. A *bank* is as many slots as one binding holds.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.integers import bucket_size, ceil_div
from linattn.operators.call import bucket_work, room_for
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.tensor import Tensor

SPAN_WORDS = 12
LOOKBACK = 15  # the most tokens that a convolution reaches back


class Span(NamedTuple):
    """A row of the table, as kernels/include/spans.h describes it. The last four are filled in last."""

    first: int
    length: int
    before: int
    after: int
    chunk: int = 0
    left: int = 0
    sequence: int = 0
    unused: int = 0
    row: int = 0
    cursor: int = 0
    past_row: int = 0
    next_row: int = 0


class TokenSpan(NamedTuple):
    """Tokens `start` to `end` of the call. Their sequence has `before` and `after` more in it."""

    sequence: int
    start: int
    end: int
    before: int = 0
    after: int = 0


def whole_sequences(offsets: Sequence[int]) -> list[TokenSpan]:
    return [TokenSpan(sequence, *ends) for sequence, ends in enumerate(itertools.pairwise(offsets))]


def chunks(spans: Iterable[Span], size: int, empty: bool = False) -> list[Span]:
    """Spans cut into chunks. With `empty`, a span without tokens still gives one."""
    cut: list[Span] = []
    for first, length, before, after, _, _, sequence, *_ in spans:
        for done in range(0, max(length, empty), size):
            count = min(size, length - done)
            cut.append(
                Span(first + done, count, before + done, after + length - done - count, len(cut), 0, sequence)
            )
    return cut


class Cost(NamedTuple):
    """What bounds a slab."""

    token_elements: int  # the most that a token has in any one buffer
    work: float  # floating-point operations for each token
    loops: int = 0  # iterations for each token, in an invocation that goes through a whole span
    max_tokens: int = 4096
    max_spans: int = 2**30
    chunk: int = 1  # a sequence is cut only at multiples of this, to which scratch is padded
    exact: bool = False  # whether launches depend on just where the slab starts and ends


@dataclass(frozen=True, eq=False)
class Method:
    """One way to compute some tokens."""

    cost: Cost
    add: Callable[[Graph, Any, Slab], None]  # the launches for a slab, given the operands
    lists: Callable[[list[Span]], list[list[Span]]] = lambda spans: [spans]  # the spans that those read
    rounding: Callable[[int], int] = bucket_size  # of each list's length
    moves_conv_state: bool = False  # whether it also writes the next convolution state


class Slab(NamedTuple):
    """As far as launches depend on it, so that the slabs of similar calls are equal."""

    method: Method
    role: str  # tells the caller which operands to give
    start: int  # bindings begin at this token, and spans count from it
    size: int  # the tokens that they cover
    first_row: int  # likewise for slots
    row_count: int
    work: float
    at: int  # its first row in the table
    sizes: tuple[int, ...] = ()  # the rows of each of its lists, idle ones included
    table: Any = None  # once there is a graph

    def tokens(self, tensor: Tensor | None, stride: int) -> Any:
        """The slab's part of a tensor with `stride` elements for each token."""
        return tensor and tensor.window(self.start * stride, self.size * stride)

    def rows(self, tensor: Tensor | None, stride: int) -> Any:
        """The slab's part of a tensor with `stride` elements for each slot."""
        return tensor and tensor.window(self.first_row * stride, self.row_count * stride)

    def spans(self, index: int = 0, lists: int = 1) -> Tensor:
        """The rows of one list, or of several in a row."""
        first, count = self.at + sum(self.sizes[:index]), sum(self.sizes[index : index + lists])
        return self.table.window(first * SPAN_WORDS, count * SPAN_WORDS)

    def add(self, graph: Graph, operands: Any, table: Tensor) -> None:
        self.method.add(graph, operands, self._replace(table=table))


def bank_rows(device: Device, row_elements: int) -> int:
    return max(1, device.capacity(dtypes.FLOAT32) // max(1, row_elements))


class Schedule:
    """Slabs in the order of their launches, and their table but for the sequences' places."""

    def __init__(self, device: Device, bank_rows: int, banks: Sequence[int] = (), room: int = 0) -> None:
        """Launches are sized for up to `room` sequences.

        `banks` has the bank of each sequence, unless all are in the first.
        """
        self.slabs: list[Slab] = []
        self._device, self._bank_rows, self._banks, self._room = device, bank_rows, banks, room
        self._rows: list[tuple[int, ...]] = []
        self._table: np.ndarray | None = None

    def add(self, method: Method, parts: Sequence[TokenSpan], role: str = "") -> None:
        if not parts:
            return
        cost, caps, banks = method.cost, self._device.caps, self._banks
        chunk = cost.chunk
        # Bindings cover two windows of tokens, and padding can more than double a slab.
        fitting = self._device.capacity(dtypes.FLOAT32) // max(1, cost.token_elements) - LOOKBACK
        exact, window = cost.exact or fitting < 3 * chunk, max(1, fitting // 2)
        loops = caps.max_loop // cost.loops if cost.loops else fitting
        most = min(
            cost.max_tokens, fitting // (3 if chunk > 1 else 2), loops, int(caps.max_work / max(1, cost.work))
        )
        most = max(chunk, most // chunk * chunk)
        most_spans = min(cost.max_spans, most // chunk)
        if banks and not exact:
            parts = sorted(parts, key=lambda part: banks[part.sequence])

        spans: list[Span] = []
        start = bank = tokens = chunk_count = 0

        def close() -> None:
            size = spans[-1].first + spans[-1].length if exact else 2 * window
            lists, room, rows = method.lists(spans), tokens, self._bank_rows
            sizes = [len(listed) if exact else method.rounding(len(listed)) for listed in lists]
            if not exact and 0 < self._room <= most:
                count = max(len(spans), min(room_for(len(spans), tokens, self._room), most_spans))
                room = count if all(span.length == 1 for span in spans) else max(tokens, self._room)
                largest = [Span(0, room - count + 1, 0, 0), *[Span(0, 1, 0, 0)] * (count - 1)]
                sizes = list(map(len, method.lists(largest)))
            work = room * cost.work if exact else bucket_work(room * cost.work, caps.max_work)
            self._append(
                Slab(method, role, start, size, bank * rows, rows, work, len(self._rows), tuple(sizes)), lists
            )

        for sequence, first, end, before, after in parts:
            at, own_bank = first, banks[sequence] if banks else 0
            while True:
                room = start + most - at if exact else most - tokens
                is_near = own_bank == bank and (exact or at - at % window == start)
                if not (spans and is_near and len(spans) < most_spans and room >= min(chunk, end - at)):
                    if spans:
                        close()
                    start, bank = at if exact else at - at % window, own_bank
                    spans, tokens, chunk_count, room = [], 0, 0, most
                length = end - at if end - at <= room else room // chunk * chunk
                rest = after + end - at - length
                spans.append(Span(at - start, length, before + at - first, rest, chunk_count, 0, sequence))
                at, tokens, chunk_count = at + length, tokens + length, chunk_count + ceil_div(length, chunk)
                if at == end:
                    break
        close()

    def _append(self, slab: Slab, lists: list[list[Span]]) -> None:
        for listed, size in zip(lists, slab.sizes, strict=True):
            self._rows += [
                (*span[:5], len(listed) - index, span.sequence) for index, span in enumerate(listed)
            ]
            self._rows += [(0,) * 7] * (size - len(listed))
        self.slabs.append(slab)

    def rows_of(self, role: str) -> list[tuple[int, int]]:
        """The rows of the table in the first list of each slab with this role, each with its sequence."""
        slabs = (slab for slab in self.slabs if slab.role == role)
        rows = (row for slab in slabs for row in range(slab.at, slab.at + slab.sizes[0]))
        return [(row, self._rows[row][6]) for row in rows if self._rows[row][5]]

    def table(self, places: Sequence[tuple[int, int, int, int]]) -> bytes:
        """`places` has each sequence's `row`, `cursor`, `past_row` and `next_row`."""
        if not self._rows:
            return b""
        if self._table is None:
            table = np.zeros((len(self._rows), SPAN_WORDS), np.int32)
            table[:, :7] = self._rows
            self._table = table
        self._table[:, 8:] = np.array(places, np.int32).take(self._table[:, 6], axis=0)
        return self._table.tobytes()


def slabs_for(graph: Graph, method: Method, parts: Sequence[TokenSpan], row_elements: int) -> list[Slab]:
    """A method's slabs with a constant table, in which sequence i has row i."""
    rows = bank_rows(graph.device, row_elements)
    schedule = Schedule(graph.device, rows, [sequence // rows for sequence in range(len(parts))])
    schedule.add(method, parts)
    places = [(sequence % rows, 0, sequence % rows, sequence % rows) for sequence in range(len(parts))]
    table = graph.constant(np.frombuffer(schedule.table(places), np.int32))
    return [slab._replace(table=table) for slab in schedule.slabs]


def add_slabs(
    graph: Graph, method: Method, parts: Sequence[TokenSpan], operands: Any, row_elements: int = 0
) -> None:
    for slab in slabs_for(graph, method, parts, row_elements):
        method.add(graph, operands, slab)
