"""The chunked prefill on a GPU: three launches for a slab, however many chunks it has.

One prepares q, k and v, one solves every chunk's triangular system, and one scans the chunks with
S on chip. The last two come in float32 and for matrix units.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from linattn import dtypes
from linattn.executor.graph import Graph
from linattn.executor.kernel import Kernel
from linattn.executor.tuning import Knob
from linattn.layers import matrix
from linattn.layers.delta import prepare
from linattn.layers.delta.rule import Rule, power_of_two
from linattn.layers.slabs import Sequences, span_table


def _solver(name: str, constants: str, rows: tuple[str, str], **more: Any) -> Kernel:
    """Declares a kernel that includes solve.h."""
    return Kernel(
        name,
        reads="prepared factors g beta spans",
        writes="solved weights reach",
        ints="key_heads heads",
        floats="scale",
        constants=f"K V ALIGNED CHUNK {constants}",
        shared={"rows": rows, "gram": ("float", "2 * CHUNK * CHUNK"), "steps": ("float4", "GROUP")},
        **more,
    )


def _scanner(name: str, constants: str, **more: Any) -> Kernel:
    return Kernel(
        name,
        reads="prepared solved weights reach initial spans",
        writes="result",
        updates="state",
        ints="key_heads heads fresh",
        constants=f"K V ALIGNED CHUNK COLUMNS {constants}",
        **more,
    )


_ROWS = "CHUNK * ((K + 3) // 4 | 1)"
SOLVE = _solver("delta_solve", "", ("float4", f"2 * {_ROWS}"))
SCAN = _scanner(
    "delta_scan",
    "",
    shared={
        "s": ("float4", "(K + 3) // 4 * COLUMNS"),
        "queries": ("float4", _ROWS),
        "keys": ("float4", _ROWS),
        "matrices": ("float", "2 * CHUNK * CHUNK"),
        "residuals": ("float4", "GROUP"),
        "written": ("float4", "2 * GROUP"),
    },
)
SOLVE_MATRIX = _solver(
    "delta_solve_matrix", "KP VP LAYOUT", ("uint4", "2 * CHUNK * (KP // 8 + 1)"), needs="subgroup matrix"
)
SCAN_MATRIX = _scanner(
    "delta_scan_matrix",
    "KP VP LAYOUT",
    shared={
        "queries": ("uint4", "CHUNK * (KP // 8 + 1)"),
        "keys": ("uint4", "CHUNK * (KP // 8 + 1)"),
        "matrices": ("uint4", "4 * CHUNK * (CHUNK // 8 + 1)"),
        "values": ("uint4", "CHUNK * (COLUMNS // 8 + 1)"),
        "token_weights": ("float4", "CHUNK + 1"),
        "token_reach": ("float", "CHUNK"),
        "staged": ("float", "CHUNK * (COLUMNS + 4)"),
        **matrix.OPERAND_TILES,
    },
    needs="subgroup matrix",
)

_HALF = ("delta-prefill-f16", "delta-short-f16")
MATRIX_CHUNK = Knob("delta.matrix_chunk", 32, (16, 32), _HALF, needs="matrix")
MATRIX_COLUMNS = Knob("delta.matrix_columns", 64, (32, 64, 128), _HALF, needs="matrix")
MATRIX_SOLVE_GROUP = Knob("delta.matrix_solve_group", 64, (64, 128), _HALF, needs="matrix")
CHUNK = Knob("delta.chunk", 16, (8, 16, 32), ("delta-prefill-f32",))
COLUMNS = Knob("delta.scan_columns", 32, (16, 32, 64), ("delta-prefill-f32",))


class Variant(NamedTuple):
    """A pair of kernels with sizes that fit the device."""

    solve: Kernel
    solve_group: int
    scan: Kernel
    scan_group: int
    constants: dict[str, int]
    multiple: int = 1  # to which heads are padded

    def fits(self, graph: Graph, rule: Rule) -> bool:
        constants = rule.shape() | self.constants
        return (
            graph.fits(self.solve, self.solve_group, **constants)
            and graph.fits(self.scan, self.scan_group, **constants)
            and prepare.fits(graph, rule, self.constants["CHUNK"], self.multiple)
        )


def portable(graph: Graph, rule: Rule) -> Variant:
    """The float32 kernels, with the largest tiles up to the tuned ones that fit."""
    chunk, columns = graph.device.knob(CHUNK), min(graph.device.knob(COLUMNS), max(4, power_of_two(rule.V)))
    while True:
        variant = Variant(
            SOLVE, graph.group_size(128), SCAN, chunk * columns // 4, {"CHUNK": chunk, "COLUMNS": columns}
        )
        if variant.fits(graph, rule) or chunk == columns == 4:
            return variant
        chunk, columns = (chunk, columns // 2) if columns > chunk else (chunk // 2, columns)


def on_matrix_units(graph: Graph, rule: Rule) -> Variant | None:
    """The matrix-unit kernels, if the device has such units and the activations have 16 bits."""
    if (
        rule.result is None
        or rule.result.dtype == dtypes.FLOAT32
        or not (layout := matrix.layout(graph.device))
    ):
        return None
    knob, caps = graph.device.knob, graph.caps
    padded = {"KP": rule.K - rule.K % -16, "VP": rule.V - rule.V % -16, "LAYOUT": layout}
    widest = min(knob(MATRIX_COLUMNS), max(64, power_of_two(rule.V)))
    for chunk, columns in itertools.product(
        (min(knob(MATRIX_CHUNK), 2 * caps.matrix_tile), 16), (widest, widest // 2)
    ):
        group = columns // caps.matrix_tile * caps.subgroup_size
        constants = padded | {"CHUNK": chunk, "COLUMNS": columns}
        variant = Variant(
            SOLVE_MATRIX, max(knob(MATRIX_SOLVE_GROUP), caps.subgroup_size), SCAN_MATRIX, group, constants, 16
        )
        # One invocation fetches each token's weights, and one more the chunk's decay.
        if group > chunk and variant.fits(graph, rule):
            return variant
    return None


def add_chunked(graph: Graph, rule: Rule, sequences: Sequences, variant: Variant) -> None:
    chunk, columns = variant.constants["CHUNK"], variant.constants["COLUMNS"]
    halves = variant.multiple > 1
    scratch = max(prepare.stride(rule, variant.multiple), 4 * chunk * rule.heads)
    loops = 4 * (rule.K + 8 * chunk) // min(chunk, 4) if not halves else rule.K

    def declared(kernel: Kernel, given: dict[str, Any]) -> dict[str, Any]:
        return given | {name: value for name, value in variant.constants.items() if name in kernel.constants}

    for slab in sequences.slabs(graph, rule.cost(scratch, loops), chunk):
        prepared = prepare.add_prepare(graph, rule, slab, chunk, variant.multiple)
        units = prepared.count * rule.heads
        shared = rule.shape() | {
            "prepared": prepared.rows,
            "solved": graph.scratch(prepared.rows.dtype, units * (4 if halves else 2) * chunk * chunk),
            "weights": graph.scratch(dtypes.FLOAT32, units * 4 * (chunk + 1)),
            "reach": graph.scratch(dtypes.FLOAT32, units * chunk),
        }
        given = (
            shared
            | rule.gating(slab)
            | {"factors": prepared.factors, "spans": prepared.chunks, "scale": rule.scale}
        )
        work = 4.0 * units * chunk * chunk * (rule.K + chunk)
        graph.launch(
            variant.solve,
            prepared.count * rule.key_heads,
            variant.solve_group,
            work,
            **declared(variant.solve, given),
        )
        given = shared | rule.outputs(slab) | {"spans": span_table(graph, slab.spans)}
        groups = len(slab.spans) * rule.heads * -(-rule.V // columns)
        graph.launch(
            variant.scan, groups, variant.scan_group, rule.work(slab), **declared(variant.scan, given)
        )
