"""The GPU kernels that go token by token: for a decode step, for drafts, and for a prefill."""

from __future__ import annotations

from typing import Any

from linattn.integers import ceil_div, power_of_two
from linattn.memory.slots import MOST_TENTATIVE
from linattn.operators.conv.launches import INPUT_BUFFERS, INPUT_CONSTANTS, INPUT_INTS, run_tokens
from linattn.operators.delta import host, prepare, staged
from linattn.operators.delta.rule import Rule
from linattn.operators.journal import JOURNAL_INTS
from linattn.operators.slabs import Method, Slab, chunks
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tuning import Knob

_STEP_SUMS = {
    "partial": ("float4", "2 * GROUP + 4 * GROUP // COLUMNS"),
    "totals": ("float4", "COLUMNS // 2 + 1"),
}
STEP = Kernel(
    "delta_step",
    reads=f"{INPUT_BUFFERS} conv_weight conv_bias k v g beta skip initial spans",
    writes="result next_state journal",
    updates="state",
    ints=f"{INPUT_INTS} key_heads heads fresh sides side {JOURNAL_INTS}",
    floats="scale",
    constants=f"{INPUT_CONSTANTS} K V NORM GATES DELTA COLUMNS",
    shared={"qkv": ("float", "2 * K + COLUMNS"), **_STEP_SUMS, "sizes": ("uint", "2")},
)
VERIFY = Kernel(
    "delta_verify",
    reads=f"{INPUT_BUFFERS} conv_weight conv_bias g beta skip spans",
    writes="result next_state",
    updates="state journal",
    ints=f"{INPUT_INTS} key_heads heads {JOURNAL_INTS}",
    floats="scale",
    constants=f"{INPUT_CONSTANTS} K V NORM GATES DELTA COLUMNS TOKENS",
    shared={
        "qkv": ("float", "TOKENS * (2 * K + COLUMNS)"),
        **_STEP_SUMS,
        "gates": ("float2", "TOKENS"),
        "sizes": ("uint", "2 * TOKENS"),
    },
)
RECURRENT = Kernel(
    "delta_recurrent",
    reads="q k v g beta skip initial spans",
    writes="result journal",
    updates="state",
    ints=f"key_heads heads key_stride value_stride padded_chunk fresh {JOURNAL_INTS}",
    floats="scale",
    constants="K V ALIGNED GATES DELTA LANES DEPTH OWN TOKENS UNROLLED JOURNALS",
    shared={
        "queries": ("float4", "TOKENS * DEPTH * LANES"),
        "keys": ("float4", "TOKENS * DEPTH * LANES"),
        "row_decays": ("float4", "3 * TOKENS * DEPTH * LANES * (GATES > 1)"),
        "gates": ("float4", "TOKENS"),
        "values": ("float", "TOKENS * GROUP // LANES * OWN"),
        "outputs": ("float", "TOKENS * GROUP // LANES * OWN"),
        "written": ("float", "TOKENS * GROUP // LANES * OWN * JOURNALS"),
        "exchange": ("float", "0 if SUBGROUP else 2 * OWN * GROUP"),
    },
    uses="subgroup",
    host=host.delta_recurrent,
)

GROUP = 128
# The columns of S that a decode's work-group has, for few heads in all and for many.
STEP_COLUMNS = 16
BATCH_COLUMNS = Knob("delta.batch_step_columns", 64, (32, 64, 128), ("delta-decode-64",))
_MANY_HEADS = 256

_PREFILL = ("delta-prefill-f32",)
DEPTH = Knob("delta.recurrent_depth", 4, (1, 2, 4, 8), _PREFILL)  # quads of rows in an invocation
OWN = Knob("delta.recurrent_columns", 2, (1, 2, 4), _PREFILL)  # columns in an invocation
TOKENS = Knob("delta.recurrent_tokens", 16, (8, 16, 32), _PREFILL)  # in shared memory at once
UNROLLED = 2  # tokens of the loop

_PREPARED_CHUNK = 16


def _step_shape(device: Device, rule: Rule, kernel: Kernel, sequences: int) -> tuple[int, int]:
    """The size of a work-group, and its columns."""
    if kernel is VERIFY:  # in a large group an invocation takes one channel, which makes the code far shorter
        columns = device.knob(BATCH_COLUMNS)
        largest = 8 * columns
    elif sequences * rule.heads >= _MANY_HEADS:
        columns = device.knob(BATCH_COLUMNS)
        largest = 4 * columns
    else:
        columns = STEP_COLUMNS
        largest = GROUP
    columns = min(columns, max(4, power_of_two(rule.V)))
    group = device.group_size(min(largest, max(MOST_TENTATIVE, columns // 4 * power_of_two(rule.K))))
    while not _fits(device, rule, kernel, group, columns) and group > max(MOST_TENTATIVE, columns // 4):
        group //= 2
    return group, columns


def _fits(device: Device, rule: Rule, kernel: Kernel, group: int, columns: int) -> bool:
    return device.fits(kernel, group, K=rule.K, COLUMNS=columns, TOKENS=MOST_TENTATIVE)


def _add_steps(graph: Graph, kernel: Kernel, rule: Rule, slab: Slab, **more: int) -> None:
    group, columns = _step_shape(graph.device, rule, kernel, slab.sizes[0])
    given = rule.inputs(slab) | rule.recurrence(slab) | more
    declared = {name: value for name, value in given.items() if name in kernel.arguments}
    groups = slab.sizes[0] * rule.heads * ceil_div(rule.V, columns)
    graph.launch(kernel, groups, group, slab.work, COLUMNS=columns, **declared)


def stepping(device: Device, rule: Rule, side: int = -1) -> Method:
    """For sequences of one token. With a `side`, sequence i has token i, slot i and that side."""

    def add(graph: Graph, rule: Rule, slab: Slab) -> None:
        _add_steps(graph, STEP, rule, slab, sides=rule.front.sides, side=side)

    return Method(rule.cost(device, exact=side >= 0), add, moves_conv_state=True)


def verifying(device: Device, rule: Rule) -> Method | None:
    """For tentative tokens, if a work-group has room for them."""

    def add(graph: Graph, rule: Rule, slab: Slab) -> None:
        _add_steps(graph, VERIFY, rule, slab, TOKENS=MOST_TENTATIVE)

    if not _fits(device, rule, VERIFY, *_step_shape(device, rule, VERIFY, _MANY_HEADS)):
        return None
    return Method(rule.cost(device, chunk=MOST_TENTATIVE), add, moves_conv_state=True)


def _geometry(device: Device, rule: Rule, journals: bool) -> tuple[int, dict[str, int]]:
    knob, quads = device.knob, ceil_div(rule.K, 4)
    width = device.caps.subgroup_size if "subgroup" in device.caps.features else 16
    lanes, own = min(power_of_two(ceil_div(quads, knob(DEPTH))), width, 16), knob(OWN)
    wanted = min(GROUP, lanes * power_of_two(max(4, ceil_div(rule.V, own))))
    group = device.group_size(max(32, width, wanted))
    shape = {"LANES": lanes, "DEPTH": ceil_div(quads, lanes), "OWN": own, "TOKENS": knob(TOKENS)}
    shape |= {"JOURNALS": journals}
    while shape["TOKENS"] > 2 and not device.fits(RECURRENT, group, GATES=rule.gates, **shape):
        shape["TOKENS"] //= 2
    return group, shape | {"UNROLLED": min(UNROLLED, shape["TOKENS"])}


def recurring(device: Device, rule: Rule, journals: bool) -> Method:
    group, shape = _geometry(device, rule, journals)
    on_host = device.caps.language == "host"
    prepares = not on_host and (rule.convolves or rule.norm)

    def sources(graph: Graph, rule: Rule, slab: Slab) -> dict[str, Any]:
        """q, k and v, convolved and normalised if need be, with their strides."""
        if not prepares:
            return staged.add_front(graph, rule, slab, 1) | {"padded_chunk": 0}
        rows, _ = prepare.add_prepare(graph, rule, slab, _PREPARED_CHUNK)
        keys, stride = rule.key_heads * rule.K, prepare.stride(rule)
        parts = {"q": rows, "k": rows[keys:], "v": rows[2 * keys :], "padded_chunk": _PREPARED_CHUNK}
        return parts | {"key_stride": stride, "value_stride": stride}

    def add(graph: Graph, rule: Rule, slab: Slab) -> None:
        given = sources(graph, rule, slab) | rule.shape() | rule.recurrence(slab) | shape
        groups = slab.sizes[0] * rule.heads * ceil_div(rule.V, group // shape["LANES"] * shape["OWN"])
        graph.launch(RECURRENT, groups, group, slab.work, **given)

    # The drivers that count iterations also count those of loops that they fail to unroll.
    loops = 4 * (shape["OWN"] + 1) * (shape["DEPTH"] + shape["LANES"] + 4)
    cost = rule.cost(device, loops=loops, chunk=_PREPARED_CHUNK, exact=on_host)
    chunk = _PREPARED_CHUNK if prepares else run_tokens(device) if on_host else cost.max_tokens
    return Method(cost, add, lambda spans: [spans, chunks(spans, chunk)], moves_conv_state=prepares)
