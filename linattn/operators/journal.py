"""The journal that lets a recurrent state rewind, as a graph sees it. See kernels/include/journal.h."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from linattn.operators.slabs import Slab, Span, host_row
from linattn.runtime.graph import Ref


@dataclass(frozen=True)
class Journal:
    ring: Ref
    cursor: Ref
    slots: int
    stride: int
    next_cursor: Ref | None = None


def row_elements(journal: Journal | None) -> int:
    return journal.slots * journal.stride if journal else 0


def arguments(journal: Journal | None, slab: Slab) -> dict[str, Any]:
    """What include/journal.h needs of a launch."""
    if journal is None:
        return {"slots": 1, "journal_stride": 1}
    return {
        "journal": slab.rows(journal.ring, row_elements(journal)),
        "cursor": slab.rows(journal.cursor, 1),
        "slots": journal.slots,
        "journal_stride": journal.stride,
    }


def host_slots(a: Any, span: Span) -> tuple[np.ndarray, np.ndarray]:
    """On the host: the span's ring [slots, stride], and the slot of each of its tokens."""
    slots = (a.cursor[span.row] + span.before + np.arange(span.length)) % a.slots
    return host_row(a.journal, span, a.slots, a.journal_stride)[0], slots
