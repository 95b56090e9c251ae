"""What a `RecurrentState` holds on its device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from linattn import dtypes
from linattn.errors import InputError, StateError
from linattn.operators.copy import copy
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device
from linattn.runtime.graph import Ref

if TYPE_CHECKING:
    from linattn.operators.history import History


class Layout(NamedTuple):
    """A state's sizes. A layer without a convolution has no channels, and one without a rule no heads."""

    sequences: int
    channels: int
    conv_width: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def conv_shape(self) -> tuple[int, ...]:
        return self.sequences, self.channels, self.conv_width - 1

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.sequences, self.value_heads, self.key_dim, self.value_dim

    def conv_ref(self, name: str) -> Ref:
        return Ref(name, dtypes.FLOAT32, math.prod(self.conv_shape))

    def state_ref(self, name: str) -> Ref:
        return Ref(name, dtypes.FLOAT32, math.prod(self.state_shape))

    def mismatch(self, call: Layout) -> StateError:
        differing = [(name, a, b) for name, a, b in zip(self._fields, self, call, strict=True) if a != b]
        ours, theirs = (", ".join(f"{item[0]}={item[side]}" for item in differing) for side in (1, 2))
        return StateError(f"state has {ours}; the call has {theirs}. Use another state, or reset() this one")


def allocate(device: Device, shape: Sequence[int], zeroed: bool = False) -> Buffer:
    """float32 memory that goes back to the driver with its state."""
    size = math.prod(shape)
    if size > dtypes.MAX_ELEMENTS:
        raise InputError(f"state would hold {size} elements in one array; the limit is {dtypes.MAX_ELEMENTS}")
    buffer = device.runtime.pool.take(4 * size, reuse=False)
    if zeroed:
        copy(device, buffer, None, [(0, 0, buffer.nbytes)])
    return buffer


def gather(device: Device, source: Buffer, count: int, rows: Sequence[int]) -> Buffer:
    """A copy of some of a buffer's `count` equal rows."""
    size = source.nbytes // count
    target = allocate(device, (len(rows), size // 4))
    spans: list[tuple[int, int, int]] = []
    for index, row in enumerate(rows):
        if index and row == rows[index - 1] + 1:
            spans[-1] = (*spans[-1][:2], spans[-1][2] + size)
        else:
            spans.append((index * size, row * size, size))
    copy(device, target, source, spans)
    return target


class Contents(NamedTuple):
    device: Device
    layout: Layout
    lengths: tuple[int, ...]
    conv: Buffer
    # Where a call writes the next convolution state: several work-groups still read the present one.
    spare: Buffer
    state: Buffer
    past: History | None = None

    @classmethod
    def zeros(cls, device: Device, layout: Layout) -> Contents:
        conv, state = (
            allocate(device, shape, zeroed=True) for shape in (layout.conv_shape, layout.state_shape)
        )
        return cls(device, layout, (0,) * layout.sequences, conv, allocate(device, layout.conv_shape), state)
