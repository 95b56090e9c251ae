"""A kernel's declaration, from which its interface in every language derives."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from linattn.backends.base import WARPGROUP_SHARED_BYTES, Capabilities
from linattn.integers import ceil_div, round_up

# Every declared kernel, by name.
KERNELS: dict[str, Kernel] = {}

_HELPERS = {"ceil_div": ceil_div}  # for the lengths of shared arrays
_SHARED_BYTES = {"float": 4, "int": 4, "uint": 4, "float2": 8, "uint2": 8, "float4": 16, "uint4": 16}


class Fit(NamedTuple):
    """A kernel with given sizes on a given device."""

    features: frozenset[str]  # those in force
    constants: tuple[int, ...]
    shared_lengths: tuple[int, ...]
    obstacle: str | None  # what it needs that the device lacks


class Kernel:
    """Declares `kernels/<op>/<name>.cl`. Lists of names are strings split on spaces.

    reads, writes, updates: buffers that are only read, only written, or both.
    ints, floats: run-time scalars, which the source reads as `p.<name>`.
    constants: compile-time integers. Every kernel also has GROUP, its work-group size; SUBGROUP,
        the device's subgroup width or 0; TILE, its matrix tile's side or 0; PIECE, the sides of
        `Capabilities.matrix_piece` as two decimal digits each; `<buffer>_type`;
        and MAY_TRUNCATE, for vulkan.glsl. One named MAX_REGISTERS limits an invocation's on NVIDIA's OpenCL.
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
            "MAY_TRUNCATE",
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

    def fit(self, caps: Capabilities, group: int, given: Mapping[str, Any]) -> Fit:
        constants = tuple((name, int(given[name])) for name in self.constants if name in given)
        return _fit(self, caps, group, constants)


@functools.lru_cache(4096)
def _fit(kernel: Kernel, caps: Capabilities, group: int, given: tuple[tuple[str, int], ...]) -> Fit:
    features = (kernel.needs | kernel.uses) & caps.features
    if "subgroup" in features and group % caps.subgroup_size:
        features -= {"subgroup"}
    constants = {
        "MAY_TRUNCATE": int(caps.language == "spirv" and caps.vendor != "nvidia"),
        "GROUP": group,
        "SUBGROUP": caps.subgroup_size if "subgroup" in features else 0,
        "TILE": caps.matrix_tile if "matrix" in features else 0,
        "PIECE": int("{:02}{:02}{:02}".format(*caps.matrix_piece)) if "pieces" in features else 0,
        **dict(given),
    }
    # Both languages require an array to have an element.
    arrays = [
        (kind, max(1, int(eval(length, _HELPERS, constants)))) for kind, length in kernel.shared.values()
    ]
    shared_bytes = sum(round_up(_SHARED_BYTES[kind] * length, 16) for kind, length in arrays)
    most_shared = WARPGROUP_SHARED_BYTES if "warpgroup" in features else caps.max_shared_bytes
    obstacles = [f"the features {sorted(kernel.needs - features)}"] * (not kernel.needs <= features)
    obstacles += [
        f"{needed} {what}, where the device allows {allowed}"
        for what, needed, allowed in (
            ("invocations in a group", group, caps.max_group_size),
            ("bytes of shared memory", shared_bytes, most_shared),
            ("bytes of push constants", kernel.push.size, caps.max_push_bytes),
            ("buffers", len(kernel.buffers), caps.max_buffers),
        )
        if needed > allowed
    ]
    lengths = tuple(length for _, length in arrays)
    return Fit(features, tuple(constants.values()), lengths, next(iter(obstacles), None))
