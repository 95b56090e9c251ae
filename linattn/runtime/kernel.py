"""A kernel's declaration, from which its interface in every language derives."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Mapping
from typing import Any

# Every declared kernel, by name.
KERNELS: dict[str, Kernel] = {}

_SHARED_BYTES = {"float": 4, "int": 4, "uint": 4, "float2": 8, "uint2": 8, "float4": 16, "uint4": 16}


class Kernel:
    """Declares `kernels/<name>.cl`. Lists of names are strings split on spaces.

    reads, writes, updates: buffers that are only read, only written, or both.
    ints, floats: run-time scalars, which the source reads as `p.<name>`.
    constants: compile-time integers. Every kernel also has GROUP, its work-group size; SUBGROUP,
        the device's subgroup width or 0; TILE, its matrix tile's side or 0; PIECE, the sides of
        `Capabilities.matrix_piece` as two decimal digits each; and `<buffer>_type`.
    switches: those constants whose values select different code, so that the check runs each.
    shared: work-group arrays, as `name: (element type, length in terms of the constants)`.
    needs: device features without which it cannot run.
    uses: features it takes where present. Each feature in force defines `HAS_<FEATURE>`.
    host: the same computation in NumPy. It is called with one namespace that holds each buffer as
        a flat array (None if absent), each scalar and each constant.
    """

    def __init__(
        self,
        name: str,
        *,
        reads: str = "",
        writes: str = "",
        updates: str = "",
        ints: str = "",
        floats: str = "",
        constants: str = "",
        switches: str = "",
        shared: Mapping[str, tuple[str, str]] | None = None,
        needs: str = "",
        uses: str = "",
        host: Callable[[Any], None] | None = None,
    ) -> None:
        self.name = name
        self.reads, self.writes, self.updates = (tuple(names.split()) for names in (reads, writes, updates))
        self.buffers = self.reads + self.writes + self.updates
        self.ints, self.floats = tuple(ints.split()), tuple(floats.split())
        self.constants = tuple(constants.split())
        self.switches = tuple(switches.split())
        self.shared = dict(shared or {})
        self.needs, self.uses = frozenset(needs.split()), frozenset(uses.split())
        self.host = host
        self.arguments = frozenset(self.buffers + self.ints + self.floats + self.constants)
        # The scalar block: the group count, each buffer's first element, then the declared scalars.
        self.int_fields = ("groups", *(f"{buffer}_at" for buffer in self.buffers), *self.ints)
        self.push = struct.Struct(f"={len(self.int_fields)}i{len(self.floats)}f")
        self.all_constants = (
            "GROUP",
            "SUBGROUP",
            "TILE",
            "PIECE",
            *self.constants,
            *(f"{buffer}_type" for buffer in self.buffers),
            *(f"{array}_length" for array in self.shared),
        )
        KERNELS[name] = self

    def __repr__(self) -> str:
        return f"Kernel({self.name!r})"

    def shared_lengths(self, constants: Mapping[str, int]) -> dict[str, int]:
        """The element count of each work-group array; at least 1, as both languages require."""
        return {
            array: max(1, int(eval(_compiled(length), {}, constants)))
            for array, (_, length) in self.shared.items()
        }

    def shared_bytes(self, constants: Mapping[str, int]) -> int:
        lengths = self.shared_lengths(constants)
        return sum(
            -(-_SHARED_BYTES[kind] * lengths[name] // 16) * 16 for name, (kind, _) in self.shared.items()
        )


@functools.cache
def _compiled(expression: str) -> Any:
    return compile(expression, "<shared length>", "eval")
