"""The delta layer on CPU OpenCL: one launch, with the convolution and the norm inside it."""

from __future__ import annotations

from linattn.operators.conv.launches import INPUT_BUFFERS, INPUT_CONSTANTS, INPUT_INTS
from linattn.operators.delta.rule import Rule
from linattn.operators.slabs import Sequences, span_table
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel

TOKENS, CHUNKS = (
    Kernel(
        name,
        reads=f"{INPUT_BUFFERS} conv_weight conv_bias k v g beta initial spans cursor",
        writes="result next_state journal next_cursor",
        updates="state",
        ints=f"{INPUT_INTS} key_heads heads key_stride value_stride gate_stride fresh slots journal_stride",
        floats="scale",
        constants=f"{INPUT_CONSTANTS} K V NORM GATES HEADS",
        needs="cpu",
    )
    for name in ("delta_cpu_tokens", "delta_cpu_chunks")
)

# A work-item keeps its heads' states on its stack.
_MAX_STATE_ELEMENTS = 2**16


def add_cpu(graph: Graph, rule: Rule, sequences: Sequences, kernel: Kernel) -> None:
    sharing = rule.heads // rule.key_heads
    most = min(4, max(1, _MAX_STATE_ELEMENTS // (rule.K * rule.V)))
    heads = max(count for count in range(1, most + 1) if sharing % count == 0)
    for slab in sequences.slabs(graph, rule.cost(max_tokens=2**16)):
        graph.launch(
            kernel,
            len(slab.spans) * rule.heads // heads,
            1,
            rule.work(slab),
            spans=span_table(graph, slab.spans),
            next_state=rule.front.next_rows(slab),
            next_cursor=rule.journal and slab.rows(rule.journal.next_cursor, 1),
            HEADS=heads,
            **rule.strides,
            **rule.inputs(slab),
            **rule.recurrence(slab),
        )
