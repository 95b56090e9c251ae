"""Chooses a GPU-tuned kernel for an attention call, and fits its tiles to the device."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from linattn import dtypes
from linattn.integers import ceil_div, power_of_two
from linattn.memory.page_format import PAGE
from linattn.operators import matrix
from linattn.operators.attention.tiling import Problem, Tiling, attention_kernel, shape_constants
from linattn.runtime.device import Device
from linattn.runtime.kernel import Kernel
from linattn.runtime.tuning import Knob

_PREFILL_16, _PREFILL_32 = ("attention-prefill-f16",), ("attention-prefill-f32",)
_DECODE_16 = ("attention-decode-f16", "attention-decode-int8")
_DECODE = ("attention-decode-f32", *_DECODE_16)

# Without matrix units, a call with fewer rows than this gets the portable kernel, which compiles sooner.
TUNED_FROM = Knob("attention_tuned_from", 1, (1, 1024, 2**31), _PREFILL_16 + _PREFILL_32 + _DECODE)
# The work-groups that fill the device. A call with fewer tiles splits its keys to reach this many.
_COUNTS = (64, 128, 256, 264, 396, 528, 792, 1056)
GROUPS = Knob("attention_groups", 256, _COUNTS, _DECODE_16, needs="matrix")
SPLIT_GROUPS = Knob("attention_split_groups", 256, _COUNTS, _DECODE)  # without matrix units, or for many rows

# The next three are for heads of 128. Narrower heads get more keys, and wider ones fewer of each.
MATRIX_SUBGROUPS = Knob("attention_matrix_subgroups", 4, (2, 4, 8), _PREFILL_16, needs="matrix")
MATRIX_ROW_TILES = Knob("attention_matrix_row_tiles", 1, (1, 2), _PREFILL_16, needs="matrix")
MATRIX_KEY_TILES = Knob("attention_matrix_key_tiles", 2, (1, 2, 4), _PREFILL_16, needs="matrix")
# A second block of keys in shared memory saves a barrier, and leaves room for fewer groups.
MATRIX_BUFFERS = Knob("attention_matrix_buffers", 2, (1, 2), _PREFILL_16 + _DECODE_16, needs="matrix")
# The widest heads whose queries stay in registers. Those of wider ones are read from shared memory.
MATRIX_HELD = Knob("attention_matrix_held_width", 256, (0, 128, 256), ("attention-d256-f16",), needs="matrix")
# The same as those above for few rows, where one subgroup computes and the others only load.
FEW_SUBGROUPS = Knob("attention_few_subgroups", 4, (1, 2, 4), _DECODE_16, needs="matrix")
FEW_KEY_TILES = Knob("attention_few_key_tiles", 2, (1, 2), _DECODE_16, needs="matrix")
# Whether matrix units take calls of several queries, and of one, which leaves most of a tile empty.
MATRIX_PREFILL = Knob("attention_matrix_prefill", 1, (0, 1), _PREFILL_16, needs="matrix")
MATRIX_DECODE = Knob("attention_matrix_decode", 1, (0, 1), _DECODE_16, needs="matrix")
# The widest heads for which they take one.
MATRIX_DECODE_WIDTH = Knob(
    "attention_matrix_decode_width", 256, (128, 256), ("attention-decode-d256-f16",), "matrix"
)

TILED_ROWS = Knob("attention_tiled_rows", 64, (16, 32, 64), _PREFILL_32)
TILED_LANES = Knob("attention_tiled_lanes", 16, (8, 16), _PREFILL_32)  # invocations that share a row
TILED_SUMS = Knob("attention_tiled_sums", 64, (16, 32, 64), _PREFILL_32)  # the most that an invocation keeps
TILED_GROUP = Knob("attention_tiled_group", 128, (128, 256), _PREFILL_32)

SPLIT_KEYS = Knob("attention_split_keys", 4, (1, 2, 4, 8), _DECODE)  # that an invocation loads at once
SPLIT_TILE = Knob("attention_split_rows", 8, (2, 4, 8), _DECODE)  # more rows of a KV head take several tiles

# A tile's rows are a compile-time constant, so calls fall into few classes: one query, up to this many
# rows, and the rest.
_FEW_ROWS = 16
_SPLIT_ROWS = 8
_BATCH_SPLITS = 8
_STAGED_ELEMENTS = 2**14  # of queries or outputs, in shared memory at a time

_ROW_LIST = {"row_list": ("uint4", "ROWS"), "query_sizes": ("float", "ROWS * Q_INT8")}
_K_STRIDE, _V_STRIDE = "((D + 15) // 16 * 2 + 1)", "((DV + 15) // 16 * 2 + 1)"


def _matrix_kernel(name: str, needs: str = "") -> Kernel:
    blocks = f"BUFFERS * KEYS * ({_K_STRIDE} + {_V_STRIDE})"
    stage = f"max({blocks}, REREADS * {blocks} + STAGED * {_K_STRIDE}, STAGED * {_V_STRIDE})"
    shared = {"stage": ("uint4", stage), "sources": ("uint4", "64"), **_ROW_LIST, **matrix.OPERAND_TILES}
    return attention_kernel(
        name, "SOFTCAP KEYS ROW_TILES BUFFERS STAGED REREADS LAYOUT", shared=shared, **matrix.features(needs)
    )


_MATRIX = {
    dtypes.FLOAT16: _matrix_kernel("attention_matrix"),
    dtypes.BFLOAT16: _matrix_kernel("attention_matrix_bfloat", "bfloat"),
}

_TILED = attention_kernel(
    "attention_tiled",
    "SOFTCAP LANES DEPTH VALUE_KEYS",
    shared={
        "stage": (
            "float4",
            "max((ROWS + 64) * (DEPTH // 4 + 1), VALUE_KEYS * ceil_div(DV, 4 * LANES) * LANES)",
        ),
        "weights": ("float4", "ROWS * 17"),
        "by_lane": ("float4", "ROWS * LANES // 4"),
        **_ROW_LIST,
    },
)

_SPLIT = attention_kernel(
    "attention_split",
    "SOFTCAP KEYS LANES",
    shared={
        "products": ("float", "KEYS * ROWS * (LANES + 1) if LANES > SUBGROUP else 0"),
        "sums": ("float", "KEYS * ROWS"),
        "stream_stats": ("float2", "GROUP // LANES"),
        "stream_acc": ("float4", "2 * GROUP"),
        **_ROW_LIST,
    },
    uses="subgroup",
)


def _halvings(most: int, least: int) -> list[int]:
    return [most >> step for step in range(most.bit_length()) if most >> step >= least]


def _width(problem: Problem) -> int:
    """A power of two that holds a padded key or value."""
    return power_of_two(max(problem.d, problem.dv, 16))


def _most_rows(problem: Problem) -> int:
    return max(problem.queries, default=0) * problem.share


def _tiling(
    device: Device, problem: Problem, kernel: Kernel, group: int, rows: int, page_loops: int, **constants: int
) -> Tiling:
    tiles, live = problem.tiles(rows), min(rows, _most_rows(problem))
    groups = device.knob(GROUPS if "matrix" in kernel.needs and live <= _FEW_ROWS else SPLIT_GROUPS)
    splits = max(1, groups // tiles)
    # A split should read several times the bytes of the partial sums that it writes.
    split_keys = max(PAGE, 4 * live)
    if live <= _FEW_ROWS:
        # In a batch, one sequence may be much longer than the rest, so long ones are always split.
        splits = max(splits, min(_BATCH_SPLITS, 2 * _BATCH_SPLITS * groups // tiles))
        split_keys = min(16 * PAGE, max(split_keys, 4 * tiles))
    constants["SOFTCAP"] = problem.softcap
    return Tiling(kernel, group, rows, page_loops, tuple(constants.items()), splits, split_keys)


def _search_loops(problem: Problem, rows: int, group: int) -> int:
    """The iterations that `must_drop` may spend on a page of values that are not finite."""
    return 0 if problem.mask_type is None else rows * ceil_div(PAGE * _width(problem), 8 * group)


def _matrix_tilings(device: Device, problem: Problem) -> Iterator[Tiling]:
    tile, width = device.caps.matrix_tile, _width(problem)
    kernel = _MATRIX.get(problem.q_type)
    # Rounding keys or values to a float type other than their own would cost range or precision.
    stored = {problem.k_type, problem.v_type}
    exact = all(kind == problem.q_type or kind.itemsize == 1 for kind in stored - {dtypes.FLOAT16})
    if kernel is None or not kernel.needs <= device.caps.features or not exact or width > 256:
        return
    if not (layout := matrix.layout(device)):
        return
    lanes, few = device.caps.subgroup_size, _most_rows(problem) <= _FEW_ROWS
    subgroups = max(device.knob(FEW_SUBGROUPS if few else MATRIX_SUBGROUPS), width // 8 // lanes)
    # Masks and conversions need the registers that a second tile of rows would take.
    plain = problem.mask_type is None and stored == {problem.q_type}
    roomy = width * (1 if plain else 2) <= 128 and _most_rows(problem) > subgroups * tile
    row_tiles = device.knob(MATRIX_ROW_TILES) if roomy else 1
    most_keys = tile * min(4, max(1, device.knob(FEW_KEY_TILES if few else MATRIX_KEY_TILES) * 128 // width))
    for count, keys in itertools.product(_halvings(subgroups, 1), _halvings(most_keys, tile)):
        group, rows = count * lanes, count * row_tiles * tile
        rows = min(rows, _FEW_ROWS) if few else rows
        if group >= width // 8:
            products = PAGE // tile * row_tiles * (width // tile * (tile + 4) + 16 * tile)
            loops = products + _search_loops(problem, rows, group)
            sizes = {"KEYS": keys, "ROW_TILES": row_tiles, "BUFFERS": device.knob(MATRIX_BUFFERS)}
            sizes["REREADS"] = width > device.knob(MATRIX_HELD)
            staged = rows if sizes["REREADS"] else max(row_tiles * tile, _STAGED_ELEMENTS // width)
            sizes["STAGED"] = min(rows, staged)
            yield _tiling(device, problem, kernel, group, rows, loops, LAYOUT=layout, **sizes)


def _tiled_tilings(device: Device, problem: Problem) -> Iterator[Tiling]:
    width = _width(problem)
    group = device.group_size(device.knob(TILED_GROUP))
    lanes = min(device.knob(TILED_LANES), max(8, power_of_two(problem.dv) // 4))
    most = min(
        _FEW_ROWS if _most_rows(problem) <= _FEW_ROWS else device.knob(TILED_ROWS),
        device.knob(TILED_SUMS) * group // width,
    )
    depths = (32, 16) if ceil_div(problem.d, 16) % 2 == 0 else (16,)
    if group < width // 8:
        return
    for rows, depth in itertools.product(_halvings(max(most, group // lanes), group // lanes), depths):
        value_keys = min(PAGE, 128 * depth // width)
        loops = rows * PAGE * width * 3 // (2 * group) + 8 * width + _search_loops(problem, rows, group)
        yield _tiling(
            device, problem, _TILED, group, rows, loops, LANES=lanes, DEPTH=depth, VALUE_KEYS=value_keys
        )


def _split_tilings(device: Device, problem: Problem) -> Iterator[Tiling]:
    group, lanes = device.group_size(128), _width(problem) // 8
    rows = min(problem.share, device.knob(SPLIT_TILE))
    if group < lanes:
        return
    streams = group // lanes
    for keys in _halvings(min(PAGE, streams * device.knob(SPLIT_KEYS)), streams):
        loops = PAGE // streams * (24 * rows + 16) + PAGE // keys * lanes
        yield _tiling(device, problem, _SPLIT, group, rows, loops, KEYS=keys, LANES=lanes)


def choose(device: Device, problem: Problem) -> Tiling | None:
    """The fastest kernel that the device can run on this problem, or None for the portable one."""
    rows, knob = _most_rows(problem), device.knob
    if not rows:
        return None
    is_decode = max(problem.queries) == 1 and problem.share <= _SPLIT_ROWS
    on_matrix_units = knob(MATRIX_DECODE if is_decode else MATRIX_PREFILL)
    if is_decode and _width(problem) > 128:
        on_matrix_units &= _width(problem) <= knob(MATRIX_DECODE_WIDTH)
    families = [_matrix_tilings] if on_matrix_units else []
    if rows >= knob(TUNED_FROM):
        families.append(_split_tilings if is_decode else _tiled_tilings)
    for family in families:
        for tiling in family(device, problem):
            if device.fits(
                tiling.kernel,
                tiling.group,
                ROWS=tiling.rows,
                **shape_constants(problem),
                **dict(tiling.constants),
            ):
                return tiling
    return None
