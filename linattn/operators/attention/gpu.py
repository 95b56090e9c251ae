"""Chooses a GPU-tuned kernel for an attention call, and fits its tiles to the device."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from linattn import dtypes
from linattn.integers import ceil_div, power_of_two
from linattn.memory.page_format import PAGE
from linattn.operators import matrix
from linattn.operators.attention import nvidia
from linattn.operators.attention.gpu_tiles import (
    CORES,
    DECODE,
    DECODE_16,
    FEW_ROWS,
    GROUPS,
    PREFILL_16,
    PREFILL_32,
    ROW_LIST,
    SPLIT_GROUPS,
    halvings,
    head_width,
    most_rows,
    spread,
)
from linattn.operators.attention.tiling import Problem, Tiling, attention_kernel, shape_constants
from linattn.runtime.device import Device
from linattn.runtime.kernel import Kernel
from linattn.runtime.tuning import Knob

# Without matrix units, a call with fewer rows than this gets the portable kernel, which compiles sooner.
TUNED_FROM = Knob("attention_tuned_from", 1, (1, 1024, 2**31), PREFILL_16 + PREFILL_32 + DECODE)
# The next three are for heads of 128. Narrower heads get more keys, and wider ones fewer of each.
MATRIX_SUBGROUPS = Knob("attention_matrix_subgroups", 4, (2, 4, 8), PREFILL_16, needs="matrix")
MATRIX_ROW_TILES = Knob("attention_matrix_row_tiles", 1, (1, 2), PREFILL_16, needs="matrix")
MATRIX_KEY_TILES = Knob("attention_matrix_key_tiles", 2, (1, 2, 4), PREFILL_16, needs="matrix")
# A second block of keys in shared memory saves a barrier, and leaves room for fewer groups.
MATRIX_BUFFERS = Knob("attention_matrix_buffers", 2, (1, 2), PREFILL_16 + DECODE_16, needs="matrix")
# The fewest such blocks for many rows of heads wider than 128.
MATRIX_WIDE_BUFFERS = Knob("attention_matrix_wide_buffers", 1, (1, 2), ("attention-d256-f16",), "matrix")
# The widest heads whose queries stay in registers. Those of wider ones are read from shared memory.
MATRIX_HELD = Knob("attention_matrix_held_width", 256, (0, 128, 256), ("attention-d256-f16",), needs="matrix")
# Whether many rows without a cache read k and v where they are, and not from pages that last for the call.
MATRIX_IN_PLACE = Knob("attention_matrix_in_place", 0, (0, 1), PREFILL_16, needs="matrix")
# The same as those above for few rows, where one subgroup computes and the others only load.
FEW_SUBGROUPS = Knob("attention_few_subgroups", 4, (1, 2, 4), DECODE_16, needs="matrix")
FEW_KEY_TILES = Knob("attention_few_key_tiles", 2, (1, 2), DECODE_16, needs="matrix")
# Whether matrix units take calls of several queries, and of one, which leaves most of a tile empty.
MATRIX_PREFILL = Knob("attention_matrix_prefill", 1, (0, 1), PREFILL_16, needs="matrix")
# The widest heads that a decode takes to matrix units. Wider ones make some compilers spill.
MATRIX_DECODE_WIDTH = Knob(
    "attention_matrix_decode_width", 256, (128, 256), ("attention-decode-d256-f16",), needs="matrix"
)
MATRIX_DECODE = Knob("attention_matrix_decode", 1, (0, 1), DECODE_16, needs="matrix")
# Whether they take float32 queries, as six products of bfloat16. Few GPUs' units are that much faster.
MATRIX_THIRDS = Knob("attention_matrix_thirds", 0, (0, 1), PREFILL_32, needs="matrix bfloat")

TILED_ROWS = Knob("attention_tiled_rows", 64, (16, 32, 64), PREFILL_32)
# The same for an int8 or fp8 cache, whose decoding takes registers.
TILED_CODE_ROWS = Knob("attention_tiled_code_rows", 64, (16, 32, 64), ("attention-prefill-int8",))
TILED_LANES = 16  # invocations that share a row
TILED_SUMS = Knob("attention_tiled_sums", 64, (16, 32, 64), PREFILL_32)  # the most that an invocation keeps
TILED_GROUP = 128

SPLIT_KEYS = Knob("attention_split_keys", 4, (1, 2, 4, 8), DECODE)  # that an invocation loads at once
SPLIT_TILE = Knob("attention_split_rows", 8, (2, 4, 8), DECODE)  # more rows of a KV head take several tiles

_SPLIT_ROWS = 8
_THIRDS_SUBGROUPS = 8
_STAGED_ELEMENTS = 2**14  # of queries or outputs, in shared memory at a time

_K_STRIDE, _V_STRIDE = "((D + 15) // 16 * 2 + 1)", "((DV + 15) // 16 * 2 + 1)"


def _matrix_kernel(name: str, needs: str = "") -> Kernel:
    blocks = f"BUFFERS * KEYS * ({_K_STRIDE} + {_V_STRIDE})"
    stage = f"max({blocks}, REREADS * {blocks} + STAGED * {_K_STRIDE}, STAGED * {_V_STRIDE})"
    shared = {"stage": ("uint4", stage), "sources": ("uint4", "64"), **ROW_LIST, **matrix.OPERAND_TILES}
    return attention_kernel(
        name, "SOFTCAP KEYS ROW_TILES BUFFERS STAGED REREADS LAYOUT", shared=shared, **matrix.features(needs)
    )


_MATRIX = {
    dtypes.FLOAT16: _matrix_kernel("attention_matrix"),
    dtypes.BFLOAT16: _matrix_kernel("attention_matrix_bfloat", "bfloat"),
}

_THIRDS = attention_kernel(
    "attention_thirds",
    "SOFTCAP LAYOUT",
    shared={
        "stage": ("uint4", f"max(3 * TILE * ({_K_STRIDE} + {_V_STRIDE}), ROWS * {_K_STRIDE})"),
        **ROW_LIST,
        **matrix.OPERAND_TILES,
    },
    needs="subgroup matrix bfloat",
)


def _tiled_kernel(name: str, key_quads: str, needs: str = "", **more: tuple[str, str]) -> Kernel:
    shared = {
        "stage": ("uint4", f"max({key_quads}, VALUE_KEYS * ceil_div(DV, 4 * LANES) * LANES)"),
        "weights": ("float4", "ROWS * 17"),
        "by_lane": ("float4", "ROWS * LANES // 4"),
    }
    return attention_kernel(
        name, "SOFTCAP LANES DEPTH VALUE_KEYS", shared=shared | ROW_LIST | more, needs=needs
    )


_CODE_STRIDE = "((D + 15) // 16 + 1)"
_TILED = _tiled_kernel("attention_tiled", "(ROWS + 64) * (DEPTH // 4 + 1)")
_TILED_DOTS = _tiled_kernel(
    "attention_tiled_dots", f"64 * {_CODE_STRIDE}", "dot", query_codes=("uint4", f"ROWS * {_CODE_STRIDE}")
)

_SPLIT_SHARED = {
    "products": ("float", "KEYS * ROWS * (LANES + 1) if LANES > SUBGROUP else 0"),
    "sums": ("float", "KEYS * ROWS"),
    "stream_stats": ("float2", "GROUP // LANES"),
    "stream_acc": ("float4", "2 * GROUP"),
    **ROW_LIST,
}
_SPLIT = attention_kernel("attention_split", "SOFTCAP KEYS LANES", shared=_SPLIT_SHARED, uses="subgroup")
_SPLIT_DOTS = attention_kernel(
    "attention_split_dots", "SOFTCAP KEYS LANES", shared=_SPLIT_SHARED, needs="subgroup dot"
)


def _search_loops(problem: Problem, rows: int, group: int) -> int:
    """The iterations that `must_drop` may spend on a page of values that are not finite."""
    return rows * ceil_div(PAGE * head_width(problem), 8 * group)


def _matrix_tilings(device: Device, problem: Problem) -> Iterator[Tiling]:
    tile, width = device.caps.matrix_tile, head_width(problem)
    kernel = _MATRIX.get(problem.q_type)
    # Rounding keys or values to a float type other than their own would cost range or precision.
    stored = {problem.k_type, problem.v_type}
    exact = all(kind == problem.q_type or kind.itemsize == 1 for kind in stored - {dtypes.FLOAT16})
    if kernel is None or not kernel.needs <= device.caps.features or not exact or width > 256:
        return
    if not (layout := matrix.layout(device)):
        return
    lanes, few = device.caps.subgroup_size, most_rows(problem) <= FEW_ROWS
    subgroups = max(device.knob(FEW_SUBGROUPS if few else MATRIX_SUBGROUPS), width // 8 // lanes)
    if few:  # with fewer to share the loads of a wide head, those would spill
        subgroups = max(subgroups, width // 2 // lanes)
    # Masks and conversions need the registers that a second tile of rows would take.
    plain = problem.mask_type is None and stored == {problem.q_type}
    roomy = width * (1 if plain else 2) <= 128 and most_rows(problem) > subgroups * tile
    row_tiles = device.knob(MATRIX_ROW_TILES) if roomy else 1
    most_keys = tile * min(4, max(1, device.knob(FEW_KEY_TILES if few else MATRIX_KEY_TILES) * 128 // width))
    buffers = max(device.knob(MATRIX_BUFFERS), 1 if few or width <= 128 else device.knob(MATRIX_WIDE_BUFFERS))
    for count, keys in itertools.product(halvings(subgroups, 1), halvings(most_keys, tile)):
        group, rows = count * lanes, count * row_tiles * tile
        rows = min(rows, FEW_ROWS) if few else rows
        if group >= width // 8:
            products = PAGE // tile * row_tiles * (width // tile * (tile + 4) + 16 * tile)
            loops = products + _search_loops(problem, rows, group)
            sizes = {"KEYS": keys, "ROW_TILES": row_tiles, "BUFFERS": buffers}
            sizes["REREADS"] = width > device.knob(MATRIX_HELD)
            staged = rows if sizes["REREADS"] else max(row_tiles * tile, _STAGED_ELEMENTS // width)
            sizes["STAGED"] = min(rows, staged)
            groups = device.knob(GROUPS if few else SPLIT_GROUPS)
            tiling = spread(problem, groups, kernel, group, rows, loops, LAYOUT=layout, **sizes)
            if not few and device.knob(MATRIX_IN_PLACE):
                tiling = tiling._replace(reads_in_place=True)
            yield tiling


def _thirds_tilings(device: Device, problem: Problem) -> Iterator[Tiling]:
    tile, width = device.caps.matrix_tile, head_width(problem)
    is_suited = problem.q_type == dtypes.FLOAT32 and width <= 128 and most_rows(problem) > FEW_ROWS
    if not (is_suited and _THIRDS.needs <= device.caps.features and device.knob(MATRIX_THIRDS)):
        return
    if layout := matrix.layout(device):
        for count in halvings(_THIRDS_SUBGROUPS, 2):
            group, rows = count * device.caps.subgroup_size, count * tile
            loops = PAGE // tile * (width // tile * (tile + 16) + 16 * tile) + _search_loops(
                problem, rows, group
            )
            yield spread(problem, device.knob(CORES), _THIRDS, group, rows, loops, LAYOUT=layout)


def _takes_dots(device: Device, problem: Problem) -> bool:
    return problem.q_int8 and _SPLIT_DOTS.needs <= device.caps.features


def _tiled_tilings(device: Device, problem: Problem) -> Iterator[Tiling]:
    width, kernel = head_width(problem), _TILED_DOTS if _takes_dots(device, problem) else _TILED
    group = device.group_size(TILED_GROUP)
    lanes = min(TILED_LANES, max(8, power_of_two(problem.dv) // 4))
    rows_knob = TILED_CODE_ROWS if problem.v_type.itemsize == 1 else TILED_ROWS
    most = min(
        FEW_ROWS if most_rows(problem) <= FEW_ROWS else device.knob(rows_knob),
        device.knob(TILED_SUMS) * group // width,
    )
    depths = (32, 16) if ceil_div(problem.d, 16) % 2 == 0 else (16,)
    if group < max(width // 8, PAGE * (kernel is _TILED_DOTS)):
        return
    for rows, depth in itertools.product(halvings(max(most, group // lanes), group // lanes), depths):
        value_keys = min(PAGE, (64 if kernel is _TILED_DOTS else 128) * depth // width)
        loops = rows * PAGE * width * 3 // (2 * group) + 8 * width + _search_loops(problem, rows, group)
        yield spread(
            problem,
            device.knob(SPLIT_GROUPS),
            kernel,
            group,
            rows,
            loops,
            LANES=lanes,
            DEPTH=depth,
            VALUE_KEYS=value_keys,
        )


def _split_tilings(device: Device, problem: Problem) -> Iterator[Tiling]:
    group, lanes = device.group_size(128), head_width(problem) // 8
    kernel = _SPLIT_DOTS if _takes_dots(device, problem) else _SPLIT
    rows = min(problem.share, device.knob(SPLIT_TILE))
    if group < lanes:
        return
    streams = group // lanes
    # Many rows of a wide head leave too few registers for that many float32 keys.
    own_keys = ceil_div(device.knob(SPLIT_KEYS), 2 if rows * lanes * problem.k_type.itemsize > 512 else 1)
    for keys in halvings(min(PAGE, streams * own_keys), streams):
        loops = PAGE // streams * (24 * rows + 16) + PAGE // keys * lanes
        yield spread(problem, device.knob(SPLIT_GROUPS), kernel, group, rows, loops, KEYS=keys, LANES=lanes)


def choose(device: Device, problem: Problem) -> Tiling | None:
    """The fastest kernel that the device can run on this problem, or None for the portable one."""
    rows, knob = most_rows(problem), device.knob
    if not rows:
        return None
    is_decode = max(problem.queries) == 1 and problem.share <= _SPLIT_ROWS
    on_matrix_units = knob(MATRIX_DECODE if is_decode else MATRIX_PREFILL)
    if is_decode and head_width(problem) > knob(MATRIX_DECODE_WIDTH):
        on_matrix_units = 0
    families = [nvidia.direct_tilings if is_decode else nvidia.warpgroup_tilings] if on_matrix_units else []
    families += [_matrix_tilings, _thirds_tilings] if on_matrix_units else []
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
