"""The journal from which a recurrent state rewinds, as launches see it. See kernels/include/journal.h."""

from __future__ import annotations

from typing import Any, NamedTuple

from linattn.operators.slabs import Slab
from linattn.runtime.tensor import Tensor

JOURNAL_INTS = "ring entry_size"


class Journal(NamedTuple):
    tensor: Tensor
    ring: int  # entries in a slot
    entry_size: int


def journal_arguments(journal: Journal | None, slab: Slab) -> dict[str, Any]:
    if journal is None:
        return {"ring": 1, "entry_size": 1}
    tensor, ring, entry_size = journal
    return {"journal": slab.rows(tensor, ring * entry_size), "ring": ring, "entry_size": entry_size}
