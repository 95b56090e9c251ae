"""The sizes of a call of `gated_delta_rule_backward`, and what a set of kernels for it consists of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from linattn.runtime.kernel import Kernel


@dataclass(frozen=True)
class Backward:
    """The sizes of a call."""

    key_heads: int
    sharing: int  # value heads for each
    K: int
    V: int
    by_row: bool
    norm: bool
    scale: float
    offsets: tuple[int, ...]

    @property
    def strides(self) -> dict[str, int]:
        """The elements that each of the call's arrays has for one token."""
        heads = self.key_heads * self.sharing
        strides = dict.fromkeys("qk", self.key_heads * self.K)
        strides |= {"v": heads * self.V, "g": heads * (self.K if self.by_row else 1), "beta": heads}
        return strides | {f"d_{name}": stride for name, stride in strides.items()} | {"d_out": heads * self.V}

    @property
    def state_elements(self) -> int:
        return self.key_heads * self.sharing * self.K * self.V


class Record(NamedTuple):
    """What a scratch buffer has for one key head of one chunk."""

    dtype: np.dtype
    elements: int


class Stage(NamedTuple):
    """A kernel with its sizes."""

    kernel: Kernel
    group: int
    groups: int  # for one key head: of a chunk, or in a scan of a span and a direction
    share: float  # of the work
    arguments: Mapping[str, int] = {}  # its own


class Variant(NamedTuple):
    """The kernels that take a slab, in their order."""

    chunk: int  # tokens
    records: Mapping[str, Record]
    solvers: list[Stage]
    scan: Stage
    gradients: list[Stage]


def declare(name: str, reads: str, constants: str, ints: str = "", **more: Any) -> Kernel:
    """Declares a kernel that includes kernels/backward/heads.h."""
    return Kernel(
        f"delta_back_{name}",
        reads=f"spans {reads}",
        ints=f"key_heads all_key_heads first_key_head sharing {ints}",
        constants=f"K V {constants}",
        **more,
    )
