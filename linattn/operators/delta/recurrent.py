"""The GPU kernels that go token by token: one launch for a decode step, and a prefill in registers."""

from __future__ import annotations

from typing import Any

from linattn.operators.conv.launches import INPUT_BUFFERS, INPUT_CONSTANTS, INPUT_INTS
from linattn.operators.delta import host, prepare, staged
from linattn.operators.delta.rule import Rule, power_of_two
from linattn.operators.slabs import Sequences, Slab, span_table
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tuning import Knob

STEP = Kernel(
    "delta_step",
    reads=f"{INPUT_BUFFERS} conv_weight conv_bias k v g beta initial cursor",
    writes="result next_state journal next_cursor",
    updates="state",
    ints=f"{INPUT_INTS} key_heads heads fresh slots journal_stride",
    floats="scale",
    constants=f"{INPUT_CONSTANTS} K V NORM GATES COLUMNS",
    shared={
        "qkv": ("float", "2 * K + COLUMNS"),
        "partial": ("float4", "2 * GROUP + 4 * GROUP // COLUMNS"),
        "totals": ("float4", "COLUMNS // 2 + 1"),
    },
)
RECURRENT = Kernel(
    "delta_recurrent",
    reads="q k v g beta initial spans cursor",
    writes="result journal",
    updates="state",
    ints="key_heads heads key_stride value_stride gate_stride padded_chunk fresh slots journal_stride",
    floats="scale",
    constants="K V ALIGNED GATES LANES DEPTH OWN TOKENS UNROLLED JOURNALS",
    shared={
        "queries": ("float4", "TOKENS * DEPTH * LANES"),
        "keys": ("float4", "TOKENS * DEPTH * LANES"),
        "row_decays": ("float4", "2 * TOKENS * DEPTH * LANES * (GATES > 1)"),
        "gates": ("float4", "TOKENS"),
        "values": ("float", "TOKENS * GROUP // LANES * OWN"),
        "outputs": ("float", "TOKENS * GROUP // LANES * OWN"),
        "written": ("float", "TOKENS * GROUP // LANES * OWN * JOURNALS"),
        "exchange": ("float", "0 if SUBGROUP else 2 * OWN * GROUP"),
    },
    uses="subgroup",
    host=host.delta_recurrent,
)

# A decode's work-group: its size and its columns of S, for few heads in all and for many.
STEP_GROUP = Knob("delta.step_group", 128, (64, 128, 256), ("delta-decode",))
STEP_COLUMNS = Knob("delta.step_columns", 16, (16, 32, 64), ("delta-decode",))
BATCH_GROUP = Knob("delta.batch_step_group", 128, (128, 256, 512), ("delta-decode-64",))
BATCH_COLUMNS = Knob("delta.batch_step_columns", 64, (32, 64, 128), ("delta-decode-64",))
_MANY_HEADS = 256

_PREFILL = ("delta-prefill-f32",)
GROUP = Knob("delta.recurrent_group", 128, (64, 128, 256), _PREFILL)
DEPTH = Knob("delta.recurrent_depth", 4, (1, 2, 4, 8), _PREFILL)  # quads of rows in an invocation
OWN = Knob("delta.recurrent_columns", 2, (1, 2, 4), _PREFILL)  # columns in an invocation
TOKENS = Knob("delta.recurrent_tokens", 16, (8, 16, 32), _PREFILL)  # in shared memory at once
UNROLLED = Knob("delta.recurrent_unroll", 2, (2, 4, 8), _PREFILL)

_PREPARED_CHUNK = 16


def add_step(graph: Graph, rule: Rule, sequences: Sequences) -> None:
    many = len(sequences.parts) * rule.heads >= _MANY_HEADS
    columns = min(graph.device.knob(BATCH_COLUMNS if many else STEP_COLUMNS), max(4, power_of_two(rule.V)))
    wanted = min(graph.device.knob(BATCH_GROUP if many else STEP_GROUP), columns // 4 * power_of_two(rule.K))
    group = graph.group_size(wanted)
    while not graph.fits(STEP, group, K=rule.K, COLUMNS=columns) and group > columns // 4:
        group //= 2
    for slab in sequences.slabs(graph, rule.cost()):
        graph.launch(
            STEP,
            slab.size * rule.heads * -(-rule.V // columns),
            group,
            rule.work(slab),
            next_state=rule.front.next_rows(slab),
            next_cursor=rule.journal and slab.rows(rule.journal.next_cursor, 1),
            COLUMNS=columns,
            **rule.inputs(slab),
            **rule.recurrence(slab),
        )


def _geometry(graph: Graph, rule: Rule) -> tuple[int, dict[str, int]]:
    knob, quads = graph.device.knob, -(-rule.K // 4)
    width = graph.caps.subgroup_size if "subgroup" in graph.caps.features else 16
    lanes, own = min(power_of_two(-(-quads // knob(DEPTH))), width, 16), knob(OWN)
    group = graph.group_size(
        max(32, width, min(knob(GROUP), lanes * power_of_two(max(4, -(-rule.V // own)))))
    )
    shape = {"LANES": lanes, "DEPTH": -(-quads // lanes), "OWN": own, "TOKENS": knob(TOKENS)}
    shape |= {"JOURNALS": rule.journal is not None}
    while shape["TOKENS"] > 2 and not graph.fits(RECURRENT, group, GATES=rule.gates, **shape):
        shape["TOKENS"] //= 2
    return group, shape | {"UNROLLED": min(knob(UNROLLED), shape["TOKENS"])}


def _sources(graph: Graph, rule: Rule, slab: Slab) -> dict[str, Any]:
    """q, k and v, convolved and normalised if need be, with their strides."""
    if graph.caps.language == "host" or not (rule.convolves or rule.norm):
        return staged.add_front(graph, rule, slab) | {"padded_chunk": 0}
    rows = prepare.add_prepare(graph, rule, slab, _PREPARED_CHUNK).rows
    keys, stride = rule.key_heads * rule.K, prepare.stride(rule)
    parts = {"q": rows, "k": rows[keys:], "v": rows[2 * keys :], "padded_chunk": _PREPARED_CHUNK}
    return rule.strides | parts | {"key_stride": stride, "value_stride": stride}


def add_recurrent(graph: Graph, rule: Rule, sequences: Sequences) -> None:
    group, shape = _geometry(graph, rule)
    columns = group // shape["LANES"] * shape["OWN"]
    # The drivers that count iterations also count those of loops that they fail to unroll.
    loops = 4 * (shape["OWN"] + 1) * (shape["DEPTH"] + shape["LANES"] + 4)
    for slab in sequences.slabs(graph, rule.cost(loops=loops), _PREPARED_CHUNK):
        given = _sources(graph, rule, slab) | rule.shape() | rule.recurrence(slab) | shape
        groups = len(slab.spans) * rule.heads * -(-rule.V // columns)
        graph.launch(RECURRENT, groups, group, rule.work(slab), spans=span_table(graph, slab.spans), **given)
