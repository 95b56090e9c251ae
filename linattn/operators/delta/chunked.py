"""The chunked prefill on a GPU: three launches for a slab, however many chunks it has.

One prepares q, k and v, one solves every chunk's triangular system, and one scans the chunks with
S on chip. The last two come in float32 and for matrix units.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from linattn import dtypes
from linattn.integers import ceil_div, power_of_two, round_up
from linattn.operators import matrix
from linattn.operators.delta import prepare
from linattn.operators.delta.rule import Rule
from linattn.operators.slabs import Method, Slab, chunks
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tuning import Knob


def _solver(name: str, constants: str = "", **more: Any) -> Kernel:
    """Declares a kernel that includes solve.h."""
    return Kernel(
        name,
        reads="prepared factors g beta spans",
        writes="solved weights output_factors",
        ints="key_heads heads",
        floats="scale",
        constants=f"K V ALIGNED CHUNK DELTA {constants}",
        shared={"stage": ("uint4", "CHUNK * max(10, CHUNK // 2)"), "steps": ("float4", "GROUP")},
        **more,
    )


def _scanner(name: str, constants: str = "", ints: str = "", **more: Any) -> Kernel:
    return Kernel(
        name,
        reads="prepared solved weights output_factors skip initial spans",
        writes="result",
        updates="state",
        ints=f"key_heads heads fresh {ints}",
        constants=f"K V ALIGNED CHUNK COLUMNS {constants}",
        **more,
    )


_KEY_QUADS = "((K + 7) // 8 * 2)"
_ROWS = f"CHUNK * ({_KEY_QUADS} + 1)"
SOLVE = _solver("delta_solve")
SCAN = _scanner(
    "delta_scan",
    shared={
        "s": ("float4", f"{_KEY_QUADS} * COLUMNS"),
        "queries": ("float4", _ROWS),
        "keys": ("float4", _ROWS),
        "matrices": ("float4", "2 * CHUNK * (CHUNK // 4 + 1)"),
        "residuals": ("float4", "GROUP"),
        "written": ("float4", "2 * GROUP"),
    },
)
SOLVE_MATRIX = _solver("delta_solve_matrix", "KP VP LAYOUT", **matrix.features())
SCAN_MATRIX = _scanner(
    "delta_scan_matrix",
    "KP VP LAYOUT PARTS",
    "together last_chunk",
    switches="PARTS",
    shared={
        "queries": ("uint4", "CHUNK * (KP // 8 + 1)"),
        "keys": ("uint4", "CHUNK * (KP // 8 + 1)"),
        "matrices": ("uint4", "4 * CHUNK * (CHUNK // 8 + 1)"),
        "values": ("uint4", "CHUNK * (COLUMNS // 8 + 1)"),
        "token_weights": ("float4", "CHUNK + 1"),
        "exchange": ("float4", "ceil_div(CHUNK * TILE, 4 * SUBGROUP) * GROUP // 2 * (PARTS - 1)"),
        "staged": ("float4", "PARTS * CHUNK * (COLUMNS // 4 + 1)"),
        **matrix.OPERAND_TILES,
    },
    **matrix.features(),
)

_HALF = ("delta-prefill-f16", "delta-short-f16")
MATRIX_CHUNK = Knob("delta.matrix_chunk", 32, (16, 32), _HALF, needs="matrix")
# The most groups that a matrix scan may have for its subgroups to share columns: about one for each core.
MATRIX_SPREAD = Knob("delta.matrix_spread", 64, (0, 64, 128, 256), (*_HALF, "delta-hv48-f16"), needs="matrix")
MATRIX_SOLVE_GROUP = Knob("delta.matrix_solve_group", 64, (64, 128), _HALF, needs="matrix")
CHUNK = Knob("delta.chunk", 16, (8, 16, 32), ("delta-prefill-f32",))
COLUMNS = Knob("delta.scan_columns", 32, (16, 32, 64), ("delta-prefill-f32",))
SOLVE_GROUP = Knob("delta.solve_group", 64, (32, 64, 128), ("delta-prefill-f32",))

# A matrix scan takes short spans together, up to this many chunks, while it leaves this many groups.
_CHUNKS_TOGETHER = 32
_FEWEST_GROUPS = 256


class Variant(NamedTuple):
    """A pair of kernels with sizes that fit the device."""

    solve: Kernel
    solve_group: int
    scan: Kernel
    scan_group: int
    constants: dict[str, int]
    multiple: int = 1  # to which heads are padded

    def fits(self, device: Device, rule: Rule) -> bool:
        constants = rule.shape() | self.constants
        return (
            device.fits(self.solve, self.solve_group, **constants)
            and device.fits(self.scan, self.scan_group, **constants)
            and prepare.fits(device, rule, self.constants["CHUNK"], self.multiple)
        )


def portable(device: Device, rule: Rule) -> Variant:
    """The float32 kernels, with the largest tiles up to the tuned ones that fit."""
    chunk, columns = device.knob(CHUNK), min(device.knob(COLUMNS), max(4, power_of_two(rule.V)))
    while True:
        group = device.group_size(device.knob(SOLVE_GROUP))
        variant = Variant(SOLVE, group, SCAN, chunk * columns // 4, {"CHUNK": chunk, "COLUMNS": columns})
        if variant.fits(device, rule) or chunk == columns == 4:
            return variant
        chunk, columns = (chunk, columns // 2) if columns > chunk else (chunk // 2, columns)


def spreads(device: Device, rule: Rule, busy: float) -> bool:
    """Whether `busy` sequences leave so much of the device idle that subgroups should share columns."""
    return busy * rule.heads * ceil_div(rule.V, 2 * device.caps.matrix_tile) <= device.knob(MATRIX_SPREAD)


def on_matrix_units(device: Device, rule: Rule, spread: bool) -> Variant | None:
    """The matrix-unit kernels, if the device has such units and the activations have 16 bits."""
    if rule.dtype == dtypes.FLOAT32 or not rule.delta or not (layout := matrix.layout(device)):
        return None
    knob, tile, lanes = device.knob, device.caps.matrix_tile, device.caps.subgroup_size
    multiple = 2 * tile  # two subgroups share the rows of S
    if rule.K % multiple and (device.caps.vendor, device.caps.language) == ("nvidia", "spirv"):
        return None  # its driver 580 can take very long to compile a scan with padded keys
    padded = {"KP": round_up(rule.K, multiple), "VP": round_up(rule.V, multiple), "LAYOUT": layout}
    solve_group = max(knob(MATRIX_SOLVE_GROUP), 2 * lanes)
    widest = max(2 * tile, min(4 * tile, power_of_two(rule.V)))
    tilings = [(2, 2 * tile)] * spread + [(1, widest), (1, widest // 2)]
    for chunk, (parts, columns) in itertools.product((min(knob(MATRIX_CHUNK), 2 * tile), 16), tilings):
        constants = padded | {"CHUNK": chunk, "COLUMNS": columns, "PARTS": parts}
        group = parts**2 * columns // tile * lanes
        variant = Variant(SOLVE_MATRIX, solve_group, SCAN_MATRIX, group, constants, multiple)
        if variant.fits(device, rule):
            return variant
    return None


def chunking(device: Device, rule: Rule, variant: Variant) -> Method:
    chunk, columns = variant.constants["CHUNK"], variant.constants["COLUMNS"]
    halves = variant.multiple > 1

    def declared(kernel: Kernel, given: dict[str, Any]) -> dict[str, Any]:
        return given | {name: value for name, value in variant.constants.items() if name in kernel.constants}

    def add(graph: Graph, rule: Rule, slab: Slab) -> None:
        rows, factors = prepare.add_prepare(graph, rule, slab, chunk, variant.multiple)
        span_count, chunk_count = slab.sizes
        units = max(1, chunk_count) * rule.heads
        shared = rule.shape() | {
            "prepared": rows,
            "solved": graph.scratch(rows.dtype, units * (4 if halves else 2) * chunk * chunk),
            "weights": graph.scratch(dtypes.FLOAT32, units * 4 * (chunk + 1)),
            "output_factors": graph.scratch(dtypes.FLOAT32, units * chunk),
        }
        given = shared | rule.gating(slab) | {"factors": factors, "spans": slab.spans(1), "scale": rule.scale}
        work = 4.0 * units * chunk * chunk * (rule.K + chunk)
        groups = chunk_count * rule.key_heads
        graph.launch(variant.solve, groups, variant.solve_group, work, **declared(variant.solve, given))

        given = shared | rule.outputs(slab) | {"spans": slab.spans()}
        span_groups, together = rule.heads * ceil_div(rule.V, columns), 1
        if halves:
            most = _CHUNKS_TOGETHER * span_count // max(1, chunk_count) * (variant.constants["PARTS"] == 1)
            together = max(1, min(most, span_count * span_groups // _FEWEST_GROUPS))
            given |= {"together": together, "last_chunk": max(0, chunk_count - 1)}
        groups = ceil_div(span_count, together) * span_groups
        graph.launch(variant.scan, groups, variant.scan_group, slab.work, **declared(variant.scan, given))

    scratch = max(prepare.stride(rule, variant.multiple), 4 * chunk * rule.heads)
    loops = rule.K if halves else 4 * (rule.K + 8 * chunk) // min(chunk, 4)
    cost = rule.cost(device, scratch, loops=loops, chunk=chunk)
    return Method(cost, add, lambda spans: [spans, chunks(spans, chunk)], moves_conv_state=True)
