"""The chunked prefill on a GPU: three launches for a slab, however many chunks it has.

One prepares q and k, one solves every chunk's triangular system, and one scans the chunks with S on chip.
They come in float32 and for matrix units. kernels/delta/solved.h has the formulas and the buffers.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from linattn import dtypes
from linattn.integers import ceil_div, power_of_two, round_up
from linattn.operators import matrix
from linattn.operators.conv.launches import INPUT_BUFFERS, INPUT_CONSTANTS, INPUT_INTS, Conv
from linattn.operators.delta import prepare
from linattn.operators.delta.rule import Rule
from linattn.operators.journal import JOURNAL_INTS, journal_arguments
from linattn.operators.slabs import Method, Slab, chunks
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tuning import Knob

_CONSTANTS = "K V KP CHUNK BLOCK BY_ROW DELTA"


def _blocks(taken: str) -> str:
    """The quads of `stage` that solve.h needs for so many value heads."""
    return f"max(6 + DELTA * {taken}, 3 * DELTA * {taken}) * CHUNK // 2 * ceil_div(CHUNK, 8)"


def _solver(name: str, shared: dict[str, tuple[str, str]], constants: str = "", **more: Any) -> Kernel:
    """Declares a kernel that includes solve.h."""
    return Kernel(
        name,
        reads="prepared factors g beta spans",
        writes="solved weights faded journal",
        ints=f"key_heads heads sharing batches stride {JOURNAL_INTS}",
        floats="scale",
        constants=f"{_CONSTANTS} ALIGNED {constants}",
        shared=shared | {"steps": ("float4", "GROUP"), "passed": ("float", "GROUP")},
        **more,
    )


def _scanner(name: str, reads: str, writes: str, ints: str, constants: str, **more: Any) -> Kernel:
    return Kernel(
        name,
        reads=f"prepared solved weights skip initial spans {reads}",
        writes=f"result journal {writes}",
        updates="state",
        ints=f"key_heads heads fresh {JOURNAL_INTS} {ints}",
        constants=f"{_CONSTANTS} COLUMNS {constants}",
        **more,
    )


_SLICE = "(18 if GROUP > CHUNK else 10) * CHUNK"  # the quads of `stage` that solve_slices.h needs
_SLICES = {"stage": ("uint4", f"max({_SLICE}, {_blocks('GROUP // CHUNK')})")}
SOLVE = _solver("delta_solve", _SLICES)
SOLVE_MATRIX = _solver("delta_solve_matrix", _SLICES, "LAYOUT", **matrix.features())
SOLVE_ROWS = _solver("delta_solve_rows", {"stage": ("uint4", _blocks("1")), "rows": ("float4", "24 * CHUNK")})

_KEY_QUADS = "((K + 7) // 8 * 2)"
_ROWS = f"CHUNK * ({_KEY_QUADS} + 1)"
SCAN = _scanner(
    "delta_scan",
    reads="faded",
    writes="",
    ints="",
    constants="ALIGNED LEAN",
    switches="BY_ROW LEAN",
    shared={
        "s": ("float4", f"{_KEY_QUADS} * COLUMNS"),
        "queries": ("float4", _ROWS),
        "keys": ("float4", f"{_ROWS} * (1 + BY_ROW)"),
        "matrices": ("float4", "2 * CHUNK * (CHUNK // 4 + 1)"),
        "residuals": ("float4", "GROUP"),
        "written": ("float4", "GROUP"),
    },
)
SCAN_MATRIX = _scanner(
    "delta_scan_matrix",
    reads=f"{INPUT_BUFFERS} conv_weight conv_bias",
    writes="next_state",
    ints=f"{INPUT_INTS} together chunks_at",
    constants=f"{INPUT_CONSTANTS} LAYOUT PARTS SPLIT_ROLES MOVERS RUN",
    switches="PARTS SPLIT_ROLES BY_ROW DELTA",
    shared={
        "rows": ("uint4", "CHUNK * (KP // 8 + 1) * (2 + 3 * BY_ROW)"),
        "matrices": ("uint4", "TILE * ((1 + 2 * DELTA) * CHUNK * (CHUNK // TILE + 1) // 16 | 1)"),
        "taps": ("float4", "(W + 1) * COLUMNS // 4"),
        "token_weights": ("float4", "CHUNK + 1 + KP // 4 * BY_ROW"),
        "exchange": (
            "float4",
            "ceil_div(CHUNK * TILE, 4 * SUBGROUP) * (GROUP - MOVERS) * DELTA * (PARTS - 1)",
        ),
        "staged": ("float4", "(2 * PARTS - 1) * CHUNK * (COLUMNS // 4 + 1)"),
        **matrix.OPERAND_TILES,
    },
    **matrix.features(),
)

_HALF = ("delta-prefill-f16", "delta-short-f16")
MATRIX_CHUNK = Knob("delta.matrix_chunk", 32, (16, 32), _HALF, needs="matrix")
# The most groups that a matrix scan may have for its subgroups to share columns: about one for each core.
MATRIX_SPREAD = Knob("delta.matrix_spread", 64, (0, 64, 128, 256), (*_HALF, "delta-hv48-f16"), needs="matrix")
# Whether data is moved by subgroups of its own also where columns are not shared.
MATRIX_MOVERS = Knob("delta.matrix_movers", 0, (0, 1), ("delta-hv48-f16",), needs="matrix")
# The fewest value heads that the matrix solver's groups have room for. With 1, more groups fit a core.
MATRIX_SOLVE_HEADS = Knob("delta.matrix_solve_heads", 2, (1, 2), ("delta-hv16-f16",), needs="matrix")
CHUNK = 16  # tokens, in float32
COLUMNS = 32  # of S, in a work-group of the float32 scan
# Whether the float32 scan gives up speed to need fewer registers.
LEAN = Knob("delta.scan_lean", 0, (0, 1), ("delta-prefill-f32",))
SOLVE_GROUP = 64
# The most value heads in a group of the matrix solver. With no system to solve, most of its work is
# q k^T, which they share.
_SOLVED_HEADS, _UNSOLVED_HEADS = 4, 8
_HELD_WIDTH = 128

# With a gate for each row, a chunk's products cost too much in longer chunks.
_ROWS_CHUNK = 16
# A matrix scan takes short spans together, up to this many chunks, while it leaves this many groups.
_CHUNKS_TOGETHER = 32
_FEWEST_GROUPS = 256


class Variant(NamedTuple):
    """A solver and a scan, with their sizes."""

    solve: Kernel
    solve_group: int
    scan: Kernel
    scan_group: int
    constants: dict[str, int]
    multiple: int = 1  # to which keys are padded

    def fits(self, device: Device, rule: Rule) -> bool:
        constants = rule.shape() | self.constants | {"W": rule.front.width}
        return (
            device.fits(self.solve, self.solve_group, **constants)
            and device.fits(self.scan, self.scan_group, **constants)
            and prepare.fits(device, rule, self.constants["CHUNK"], self.multiple)
        )


def _variant(rule: Rule, *fields: Any) -> Variant:
    """A `Variant`, completed for the rule. Gates for each row have a solver of their own."""
    variant = Variant(*fields)
    constants = {"KP": round_up(rule.K, variant.multiple), "BY_ROW": rule.gates > 1, "DELTA": rule.delta}
    variant = variant._replace(constants=variant.constants | constants)
    if rule.gates > 1:
        return variant._replace(solve=SOLVE_ROWS, solve_group=4 * variant.constants["CHUNK"])
    return variant


def _longest_chunk(rule: Rule, tuned: int) -> int:
    return min(tuned, _ROWS_CHUNK) if rule.gates > 1 else tuned


def portable(device: Device, rule: Rule) -> Variant:
    """The float32 kernels, with the largest tiles up to the tuned ones that fit."""
    chunk = _longest_chunk(rule, CHUNK)
    columns = min(COLUMNS, max(4, power_of_two(rule.V)))
    while True:
        group = device.group_size(SOLVE_GROUP)
        sizes = {"CHUNK": chunk, "COLUMNS": columns, "BLOCK": 0, "LEAN": device.knob(LEAN)}
        variant = _variant(rule, SOLVE, group, SCAN, chunk * columns // 4, sizes)
        if variant.fits(device, rule) or chunk == columns == 4:
            return variant
        chunk, columns = (chunk, columns // 2) if columns > chunk else (chunk // 2, columns)


def spread(device: Device, rule: Rule, busy: float) -> int:
    """A group's tiles of columns if its subgroups share them, or 0 if `busy` sequences fill the device."""
    tiles, most = busy * rule.heads * ceil_div(rule.V, device.caps.matrix_tile), device.knob(MATRIX_SPREAD)
    return 1 if tiles <= most else 2 if tiles <= 2 * most else 0


def _matrix_solve_group(device: Device, rule: Rule, chunk: int) -> int:
    """An invocation for each token of some of a key head's value heads, so that few are idle."""
    sharing = rule.heads // rule.key_heads
    most = _SOLVED_HEADS if rule.delta else _UNSOLVED_HEADS
    # A group holds a chunk's rows in its registers, so wide keys take more invocations.
    fewest = max(device.knob(MATRIX_SOLVE_HEADS), ceil_div(rule.K, _HELD_WIDTH))
    heads = max(fewest, ceil_div(sharing, ceil_div(sharing, most)))
    return device.group_size(round_up(heads * chunk, max(chunk, device.caps.subgroup_size)))


def on_matrix_units(device: Device, rule: Rule, spread: int) -> Variant | None:
    """The matrix-unit kernels, if the device has such units and the activations have 16 bits."""
    if rule.dtype == dtypes.FLOAT32 or not (layout := matrix.layout(device)):
        return None
    knob, tile, lanes = device.knob, device.caps.matrix_tile, device.caps.subgroup_size
    multiple = 2 * tile  # two subgroups share the rows of S
    widest = max(2 * tile, min(4 * tile, power_of_two(rule.V)))
    tilings = [(2, spread * tile)] * (spread > 0) + [(1, widest), (1, widest // 2)]
    longest = _longest_chunk(rule, min(knob(MATRIX_CHUNK), 2 * tile))
    for chunk, (parts, columns) in itertools.product((longest, 16), tilings):
        computers = parts * columns // tile * lanes
        splits = parts > 1 or knob(MATRIX_MOVERS) > 0
        movers = 4 * lanes if splits else computers
        sizes = {"CHUNK": chunk, "COLUMNS": columns, "PARTS": parts, "BLOCK": tile, "LAYOUT": layout}
        sizes |= {"SPLIT_ROLES": splits, "MOVERS": movers, "RUN": ceil_div(chunk * columns, 4 * movers)}
        group = computers + movers * splits
        solve_group = _matrix_solve_group(device, rule, chunk)
        variant = _variant(rule, SOLVE_MATRIX, solve_group, SCAN_MATRIX, group, sizes, multiple)
        if variant.fits(device, rule):
            return variant
    return None


def _records(rule: Rule, variant: Variant) -> dict[str, int]:
    """The elements that each buffer of solved.h has for one value head of one chunk."""
    chunk, block, keys = (variant.constants[name] for name in ("CHUNK", "BLOCK", "KP"))
    by_row = rule.gates > 1
    outer_weights = 2 * chunk
    return {
        "solved": (1 + 2 * rule.delta) * chunk * (chunk + block) // 2 if block else 2 * chunk * chunk,
        "faded": (5 if block else 3) * chunk * keys * by_row,
        "weights": 4 * (chunk + 1) + 2 * round_up(keys, 4) * by_row + outer_weights,
    }


def _values(rule: Rule, slab: Slab) -> dict[str, Any]:
    """What scan_values.h needs of a launch."""
    front = rule.front if rule.convolves else Conv(rule.heads * rule.V, x=rule.v)
    return front.arguments(slab, rule.aligned) | {"next_state": front.next_rows(slab)}


def chunking(device: Device, rule: Rule, variant: Variant) -> Method:
    chunk, columns = variant.constants["CHUNK"], variant.constants["COLUMNS"]
    records, stride = _records(rule, variant), prepare.stride(rule, variant.multiple)

    def launch(graph: Graph, kernel: Kernel, groups: int, group: int, work: float, given: Any) -> None:
        given = {name: x for name, x in (given | variant.constants).items() if name in kernel.arguments}
        graph.launch(kernel, groups, group, work, **given)

    def add(graph: Graph, rule: Rule, slab: Slab) -> None:
        rows, factors = prepare.add_prepare(graph, rule, slab, chunk, variant.multiple)
        span_count, chunk_count = slab.sizes
        units = max(1, chunk_count) * rule.heads
        shared = rule.shape() | journal_arguments(rule.journal, slab) | {"prepared": rows, "stride": stride}
        for name, size in records.items():
            dtype = rows.dtype if name in ("solved", "faded") else dtypes.FLOAT32
            shared[name] = graph.scratch(dtype, units * size) if size else None

        given = shared | rule.gating(slab) | {"factors": factors, "spans": slab.spans(1), "scale": rule.scale}
        taken = 1 if rule.gates > 1 else variant.solve_group // chunk
        sharing = rule.heads // rule.key_heads
        batches = ceil_div(sharing, taken)
        given |= {"sharing": sharing, "batches": batches}
        groups = chunk_count * rule.key_heads * batches
        work = 6.0 * units * chunk * chunk * (rule.K + chunk)
        launch(graph, variant.solve, groups, variant.solve_group, work, given)

        given = shared | rule.outputs(slab) | {"spans": slab.spans()}
        span_groups, together = rule.heads * ceil_div(rule.V, columns), 1
        if variant.scan is SCAN_MATRIX:
            most = _CHUNKS_TOGETHER * span_count // max(1, chunk_count) * (variant.constants["PARTS"] == 1)
            together = max(1, min(most, span_count * span_groups // _FEWEST_GROUPS))
            given |= _values(rule, slab) | {"prepared": shared["faded"] or rows, "together": together}
            given |= {"spans": slab.spans(lists=2), "chunks_at": span_count}
        groups = ceil_div(span_count, together) * span_groups
        launch(graph, variant.scan, groups, variant.scan_group, slab.work, given)

    scratch = max(stride, ceil_div(max(records.values()) * rule.heads, chunk))
    loops = rule.K if variant.scan is SCAN_MATRIX else 4 * (rule.K + 8 * chunk) // min(chunk, 4)
    cost = rule.cost(device, scratch, loops=loops, chunk=chunk)
    return Method(cost, add, lambda spans: [spans, chunks(spans, chunk)], moves_conv_state=True)
