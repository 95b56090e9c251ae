"""Where a matrix of weights lies, unless that is one allocation on its device."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple


class Part(enum.IntEnum):
    """Of such a matrix's buffer, which is a `JoinedBuffer`. The first three are there if it has a cache."""

    CACHE = 0
    DIRECTORY = 1
    MAP = 2
    FIRST_PIECE = 3


class CacheShape(NamedTuple):
    """A cache of experts on the device, which several layers' matrices share."""

    slots: int
    matrices: int
    experts: int  # of each
    fetches_early: bool  # whether it holds a whole matrix, and the layer before has another cache


class Storage(NamedTuple):
    """The rows lie in pieces, each of which is an allocation."""

    piece_rows: int
    first_row: int = 0  # of a range of the rows
    on_host: bool = False
    cache: CacheShape | None = None

    def pieces(self, rows: range) -> Iterator[tuple[range, int, int]]:
        """Cuts rows where pieces end. Each run comes with its part of the buffer, and its first row there."""
        first = rows.start
        while first < rows.stop:
            piece, row = divmod(self.first_row + first, self.piece_rows)
            end = min(rows.stop, first + self.piece_rows - row)
            yield range(first, end), Part.FIRST_PIECE + piece, row
            first = end
