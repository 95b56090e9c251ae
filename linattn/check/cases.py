"""The cases of `linattn-check`.

Each distinct head size and type compiles its kernels again, so the default cases share a few. They
are small, but every one crosses a tile, chunk or block boundary and ends inside another.
"""

from __future__ import annotations

from linattn.check.case import Case

CASES: list[Case] = []
