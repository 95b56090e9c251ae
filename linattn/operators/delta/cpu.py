"""The delta layer on CPU OpenCL: one launch, with the convolution and the norm inside it."""

from __future__ import annotations

from linattn.operators.conv.launches import INPUT_BUFFERS, INPUT_CONSTANTS, INPUT_INTS
from linattn.operators.delta.rule import Rule
from linattn.operators.journal import JOURNAL_INTS
from linattn.operators.slabs import Method, Slab
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel

TOKENS, CHUNKS = (
    Kernel(
        name,
        reads=f"{INPUT_BUFFERS} conv_weight conv_bias k v g beta skip initial spans",
        writes="result next_state journal",
        updates="state",
        ints=f"{INPUT_INTS} key_heads heads key_stride value_stride fresh {JOURNAL_INTS}",
        floats="scale",
        constants=f"{INPUT_CONSTANTS} K V NORM GATES DELTA HEADS",
        needs="cpu",
    )
    for name in ("delta_cpu_tokens", "delta_cpu_chunks")
)

# A work-item keeps its heads' states on its stack.
_MAX_STATE_ELEMENTS = 2**16


def on_cpu(device: Device, rule: Rule, kernel: Kernel) -> Method:
    sharing = rule.heads // rule.key_heads
    most = min(4, max(1, _MAX_STATE_ELEMENTS // (rule.K * rule.V)))
    heads = max(count for count in range(1, most + 1) if sharing % count == 0)

    def add(graph: Graph, rule: Rule, slab: Slab) -> None:
        given = rule.strides | rule.inputs(slab) | rule.recurrence(slab)
        graph.launch(kernel, slab.sizes[0] * rule.heads // heads, 1, slab.work, HEADS=heads, **given)

    return Method(rule.cost(device, max_tokens=2**16), add, moves_conv_state=True)
