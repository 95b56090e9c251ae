"""The convolution kernels and their launches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from linattn.operators import journal as journals
from linattn.operators.conv import host
from linattn.operators.journal import Journal
from linattn.operators.slabs import Cost, Sequences, Slab, span_table
from linattn.runtime.graph import Graph, Ref
from linattn.runtime.kernel import Kernel

# What include/conv_input.h needs of a kernel.
INPUT_BUFFERS = "x conv_state"
INPUT_INTS = "channels lead tokens"
INPUT_CONSTANTS = "W GATED CHANNELS_FIRST ALIGNED"

CONV_SILU, SHORT_CONV = (
    Kernel(
        function.__name__,
        reads=f"{INPUT_BUFFERS} conv_weight conv_bias spans",
        writes="result",
        ints=f"items {INPUT_INTS}",
        constants=f"{INPUT_CONSTANTS} RUN",
        host=function,
    )
    for function in (host.conv_silu, host.short_conv)
)
CONV_STATE_UPDATE = Kernel(
    "conv_state_update",
    reads=f"{INPUT_BUFFERS} spans cursor",
    writes="next_state journal",
    ints=f"items {INPUT_INTS} slots journal_stride",
    constants=INPUT_CONSTANTS,
    host=host.conv_state_update,
)
CONV_STATE_RECALL = Kernel(
    "conv_state_recall",
    reads="journal cursor known",
    writes="next_state next_cursor",
    ints="items channels past slots journal_stride",
    host=host.conv_state_recall,
)


@dataclass(frozen=True)
class Conv:
    """A convolution's operands. The default, with no weight, passes `x` through."""

    x: Ref | None
    channels: int
    width: int = 1
    weight: Ref | None = None
    bias: Ref | None = None
    state: Ref | None = None
    next_state: Ref | None = None
    gated: bool = False
    row_tokens: int = 0  # T, where x is [B, channels, T]

    @property
    def stride(self) -> int:
        return self.channels * (3 if self.gated else 1)

    def cost(self, journal: Journal | None = None) -> Cost:
        row = max(self.channels * self.width, self.stride * self.row_tokens, journals.row_elements(journal))
        return Cost(self.stride, row, self.channels * (2 * self.width + 20), max_tokens=2**16)

    def input_arguments(self, slab: Slab, aligned: bool = True) -> dict[str, Any]:
        """What include/conv_input.h needs of a launch."""
        start, end = max(0, slab.start - self.width + 1), slab.start + slab.size
        if self.row_tokens:
            start, end = slab.start - slab.start % self.row_tokens, end - end % -self.row_tokens
            if slab.spans[0].before:  # an empty last span of a row starts where the next row does
                start = min(start, (slab.start - 1) // self.row_tokens * self.row_tokens)
        return {
            "x": self.x and self.x[start * self.stride : end * self.stride],
            "conv_state": slab.rows(self.state, self.channels * (self.width - 1)),
            "channels": self.channels,
            "lead": slab.start - start,
            "tokens": self.row_tokens or 1,
            "W": self.width,
            "GATED": self.gated,
            "CHANNELS_FIRST": self.row_tokens > 0,
            "ALIGNED": aligned and self.channels % 4 == 0,
        }

    def arguments(self, slab: Slab, aligned: bool = True) -> dict[str, Any]:
        return self.input_arguments(slab, aligned) | {"conv_weight": self.weight, "conv_bias": self.bias}

    def next_rows(self, slab: Slab) -> Ref | None:
        return slab.rows(self.next_state, self.channels * (self.width - 1))


def add_slab_conv(graph: Graph, conv: Conv, slab: Slab, result: Ref) -> None:
    """Convolves one slab: `short_conv` if it is gated, else `conv_silu`."""
    run = 2**16 if graph.caps.language == "host" else 8
    runs = slab.chunks(run)
    graph.launch_items(
        SHORT_CONV if conv.gated else CONV_SILU,
        len(runs) * -(-conv.channels // 4),
        slab.size * conv.cost().work,
        spans=span_table(graph, runs),
        result=result,
        RUN=run,
        **conv.arguments(slab),
    )


def add_conv(graph: Graph, conv: Conv, sequences: Sequences, result: Ref) -> None:
    for slab in sequences.slabs(graph, conv.cost()):
        add_slab_conv(graph, conv, slab, slab.tokens(result, conv.channels))


def add_conv_state_update(
    graph: Graph, conv: Conv, sequences: Sequences, journal: Journal | None = None
) -> None:
    if conv.width == 1:
        return
    # Only a sequence's last tokens matter.
    kept = journal.slots if journal else 0
    tails = Sequences(
        sequences.offsets, tuple((max(start, end - kept), end) for start, end in sequences.parts)
    )
    for slab in tails.slabs(graph, conv.cost(journal)._replace(loops=1)):
        graph.launch_items(
            CONV_STATE_UPDATE,
            len(slab.spans) * conv.channels,
            spans=span_table(graph, slab.spans),
            next_state=conv.next_rows(slab),
            **conv.input_arguments(slab, aligned=False),
            **journals.arguments(journal, slab),
        )


def add_conv_state_recall(graph: Graph, conv: Conv, journal: Journal, lengths: tuple[int, ...]) -> None:
    """Rebuilds the convolution state of sequences that have `lengths` tokens, and copies the cursor."""
    known = graph.table([min(length, conv.width) for length in lengths])
    for slab in Sequences(tuple(range(len(lengths) + 1))).slabs(graph, conv.cost(journal)):
        graph.launch_items(
            CONV_STATE_RECALL,
            len(slab.spans) * conv.channels * (conv.width - 1),
            known=slab.rows(known, 1),
            next_cursor=slab.rows(journal.next_cursor, 1),
            next_state=conv.next_rows(slab),
            channels=conv.channels,
            past=conv.width - 1,
            **journals.arguments(journal, slab),
        )
