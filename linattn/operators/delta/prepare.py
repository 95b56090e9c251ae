"""The pass that convolves and normalises q, k and v for the GPU prefill kernels."""

from __future__ import annotations

from typing import NamedTuple

from linattn import dtypes
from linattn.operators.conv.launches import INPUT_BUFFERS, INPUT_CONSTANTS, INPUT_INTS
from linattn.operators.delta.rule import Rule, power_of_two
from linattn.operators.slabs import Slab, span_table
from linattn.runtime.graph import Graph, Ref
from linattn.runtime.kernel import Kernel
from linattn.runtime.tuning import Knob

PREPARE = Kernel(
    "delta_prepare",
    reads=f"{INPUT_BUFFERS} conv_weight conv_bias k v spans",
    writes="prepared factors next_state",
    ints=f"{INPUT_INTS} key_heads heads",
    constants=f"{INPUT_CONSTANTS} K V KP VP NORM CHUNK LANES RUN",
    shared={"partial": ("float2", "CHUNK * (LANES + 1)"), "multipliers": ("float", "CHUNK")},
)

# Tokens that an invocation convolves: more re-read fewer inputs, and take more registers.
RUN = Knob("delta.prepare_run", 8, (4, 8, 16), ("delta-prefill-f32", "delta-prefill-f16"))


class Prepared(NamedTuple):
    rows: Ref
    factors: Ref | None
    chunks: Ref  # the table of spans, one for each chunk
    chunk_count: int


def stride(rule: Rule, multiple: int = 1) -> int:
    """The elements of one prepared token, when each head is padded to a multiple."""
    return 2 * rule.key_heads * (rule.K - rule.K % -multiple) + rule.heads * (rule.V - rule.V % -multiple)


def _geometry(graph: Graph, rule: Rule, chunk: int, multiple: int) -> tuple[int, dict[str, int]]:
    padded_key, padded_value = (width - width % -multiple for width in (rule.K, rule.V))
    lanes = power_of_two(-(-max(padded_key, padded_value) // 4))
    group = max(chunk, lanes, graph.group_size(max(1, chunk * lanes // graph.device.knob(RUN))))
    shape = {
        "KP": padded_key,
        "VP": padded_value,
        "CHUNK": chunk,
        "LANES": lanes,
        "RUN": chunk * lanes // group,
    }
    return group, shape


def fits(graph: Graph, rule: Rule, chunk: int, multiple: int = 1) -> bool:
    group, shape = _geometry(graph, rule, chunk, multiple)
    return graph.fits(PREPARE, group, **shape)


def add_prepare(graph: Graph, rule: Rule, slab: Slab, chunk: int, multiple: int = 1) -> Prepared:
    """With a `multiple`, the rows are for matrix units: padded, in float16, with factors."""
    chunks = slab.chunks(chunk)
    all_heads, tokens = 2 * rule.key_heads + rule.heads, max(1, len(chunks)) * chunk
    rows = graph.scratch(dtypes.FLOAT16 if multiple > 1 else dtypes.FLOAT32, tokens * stride(rule, multiple))
    factors = graph.scratch(dtypes.FLOAT32, tokens * all_heads) if multiple > 1 else None
    table = span_table(graph, chunks)
    group, shape = _geometry(graph, rule, chunk, multiple)
    given = rule.inputs(slab) | shape
    graph.launch(
        PREPARE,
        len(chunks) * all_heads,
        group,
        30.0 * rows.size,
        spans=table,
        prepared=rows,
        factors=factors,
        next_state=rule.front.next_rows(slab),
        **given,
    )
    return Prepared(rows, factors, table, len(chunks))
