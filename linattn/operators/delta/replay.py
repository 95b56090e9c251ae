"""Replays a journal: to rewind from a checkpoint, to move that on, or to apply tentative tokens."""

from __future__ import annotations

import functools
from typing import NamedTuple

from linattn.integers import ceil_div, power_of_four
from linattn.memory.slots import SlotFormat
from linattn.operators.delta import host
from linattn.operators.journal import JOURNAL_INTS, Journal, journal_arguments
from linattn.operators.slabs import Cost, Method, Slab
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor

REPLAY = Kernel(
    "delta_replay",
    reads="journal initial spans",
    updates="conv_state state",
    ints=f"key_heads heads channels fresh state_groups span_groups {JOURNAL_INTS}",
    constants="K V W GATES ALIGNED",
    uses="cpu",
    host=host.delta_replay,
)
_CPU_CHANNELS = 1024  # of the convolution state, for each work-item


class Replaying(NamedTuple):
    format: SlotFormat
    journal: Tensor
    state: Tensor
    initial: Tensor | None = None  # from which to start, if not from `state`
    conv_state: Tensor | None = None  # which is rebuilt too, if given


def _add(graph: Graph, operands: Replaying, slab: Slab) -> None:
    format = operands.format
    channels, width, key_heads, heads, K, V = format.shape
    conv_state = operands.conv_state if format.sizes["conv"] else None
    if "cpu" in graph.caps.features:
        group, state_groups, conv_groups = 1, heads, ceil_div(channels, _CPU_CHANNELS)
    else:
        group = graph.device.group_size(128)
        state_groups, conv_groups = (
            ceil_div(heads * ceil_div(K, 4) * ceil_div(V, 4), group),
            ceil_div(channels, group),
        )
    span_groups = state_groups + conv_groups * (conv_state is not None)
    if span_groups:
        graph.launch(
            REPLAY,
            slab.sizes[0] * span_groups,
            group,
            slab.work,
            spans=slab.spans(),
            initial=slab.rows(operands.initial, format.sizes["state"]),
            state=slab.rows(operands.state, format.sizes["state"]),
            conv_state=slab.rows(conv_state, format.sizes["conv"]),
            fresh=operands.initial is not None,
            state_groups=state_groups,
            span_groups=span_groups,
            key_heads=key_heads or 1,
            heads=heads,
            channels=channels,
            K=K or 1,
            V=V or 1,
            W=width,
            GATES=format.gates or 1,
            ALIGNED=K % 4 == 0 and V % 4 == 0,
            **journal_arguments(Journal(operands.journal, format.ring, format.entry_size), slab),
        )


@functools.cache
def replaying(format: SlotFormat) -> Method:
    """A span's `cursor` is the entry of its sequence's first token."""
    cost = Cost(0, 2.0 * format.sizes["state"] + 1, loops=32, max_tokens=2**30)
    # How many sequences replay differs from step to step, so few sizes are told apart.
    return Method(cost, _add, rounding=power_of_four)
