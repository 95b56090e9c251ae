"""Chooses a kernel for a product, and fits its tiles to the device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from linattn.integers import ceil_div, power_of_two, round_up
from linattn.operators import matrix
from linattn.operators.linear.kernels import CPU, CPU_ROWS, DIRECT, DOTS, MATRIX, PACKED, ROWS, TILED
from linattn.operators.linear.matrix import Matrix
from linattn.runtime.device import Device
from linattn.runtime.kernel import Kernel
from linattn.runtime.tuning import Knob

_ONE = ("linear-1-q4_k", "linear-1-f16")
_FEW = ("linear-32-q4_k",)
_MANY = ("linear-many-q4_k", "linear-many-f16")
# The work-groups of matrix tiles that the device runs at once. A product with fewer takes smaller tiles.
CORES = Knob("linear_cores", 64, (16, 32, 48, 64, 84, 108, 132), _FEW + _MANY)
# For a few rows: the work-groups that share the columns, their size, and their KiB of x in shared memory.
ROWS_GROUPS = Knob("linear_rows_groups", 256, (64, 132, 256, 512, 1024), _ONE)
ROWS_GROUP = Knob("linear_rows_group", 256, (128, 256, 512), _ONE)
ROWS_SHARED = Knob("linear_rows_shared", 16, (8, 16, 32), _ONE)
ROWS_OWN = Knob("linear_rows_columns", 4, (1, 2, 4), _ONE)  # the most that an invocation takes at once
TILED_SIDE = Knob("linear_tiled_side", 64, (64, 128), ("linear-many-f32",))
# Without matrix units: the rows of a tile of float16 products, or 0 to multiply in float32.
PACKED_ROWS = Knob("linear_packed_rows", 64, (0, 16, 32, 64), _FEW + _MANY, "half")
# Whether weights go straight to matrix units, where their layout allows it.
USES_DIRECT = Knob("linear_direct", 1, (0, 1), _FEW + _MANY, "matrix")
# Otherwise, the tile on matrix units that are 16 wide: for many rows, and then for few.
MATRIX_COLUMNS = Knob("linear_matrix_columns", 128, (128, 256), _MANY, "matrix")
MATRIX_SUBGROUPS = Knob("linear_matrix_subgroups", 8, (4, 8), _MANY, "matrix")
MATRIX_DEPTH = Knob("linear_matrix_depth", 64, (32, 64), _MANY, "matrix")
MATRIX_BUFFERS = Knob("linear_matrix_buffers", 1, (1, 2), _MANY, "matrix")
FEW_COLUMNS = Knob("linear_few_columns", 64, (64, 128), _FEW, "matrix")
FEW_DEPTH = Knob("linear_few_depth", 128, (64, 128, 256), _FEW, "matrix")

MOST_HEADS = 64  # of a norm that a kernel applies to x on its way
STRETCH = 256  # a depth is split at multiples of this
_CPU_TILE = 192
_DIRECT_SHAPES = ((8, 2, 1, 8, 1), (4, 2, 1, 8, 1), (4, 2, 1, 4, 2), (4, 1, 1, 4, 2), (2, 1, 1, 4, 4))
_FEWEST_ON_MATRIX_UNITS = 4
_FEWEST_PACKED = 13
_FEWEST_PREPARED = 128  # for weights that are given units in each call
_FEWEST_TILED = 17


class Tiling(NamedTuple):
    kernel: Kernel
    group: int
    rows: int
    columns: int
    constants: dict[str, int]
    loops: int = 0  # iterations for each unit of depth, if the kernel can split that
    splits: int = 1  # of the depth, to fill the device

    def fits(self, device: Device) -> bool:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "HEADS": MOST_HEADS}
        return device.fits(self.kernel, self.group, **sizes, **self.constants)

    def groups(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)

    def filling(self, device: Device, rows: int, columns: int) -> Tiling:
        """With its depth split until it fills the device, which runs more groups of fewer rows at once."""
        return self._replace(
            splits=device.knob(CORES) * max(1, 64 // self.rows) // self.groups(rows, columns)
        )


def _in_registers(
    device: Device, rows: int, columns: int, weights: Matrix, kernel: Kernel
) -> Iterator[Tiling]:
    tiles, items = ceil_div(rows, 3), ceil_div(weights.depth, 32)
    rows = ceil_div(rows, tiles)
    wanted = min(ceil_div(tiles * columns, device.knob(ROWS_GROUPS)), 512, 1024 // rows)  # columns of a group
    item_bytes = 80 if kernel is DOTS else 128
    for group, shared in (
        (device.group_size(device.knob(ROWS_GROUP)), 1024 * device.knob(ROWS_SHARED)),
        (device.group_size(128), 8192),
        (32, 4096),
        (32, 1024),
    ):
        staged = max(1, min(shared // (rows * item_bytes), group))  # items of a row
        along = min(32, power_of_two(items), 1 << staged.bit_length() - 1)
        own = 4 if weights.bits < 8 and rows <= 2 else 2 if weights.bits <= 16 else 1
        own = min(own, device.knob(ROWS_OWN) if along >= 4 else 1)  # a batch of columns must fit the group
        # A batch of columns shrinks while that brings a whole number of them nearer to what is wanted.
        shapes = [(along, own)]
        while group // along * own > 4 and (own > 1 or (along < items and 2 * along <= staged)):
            along, own = (2 * along, own) if along < items and 2 * along <= staged else (along, own // 2)
            shapes.append((along, own))
        along, own = min(shapes, key=lambda x: max(round_up(wanted, group // x[0] * x[1]), 1.15 * wanted))
        batch = group // along * own
        steps = ceil_div(items, along)
        stage = 32 * along * ceil_div(steps, ceil_div(steps, staged // along))
        unit = max(4, batch)
        if width := min(round_up(wanted, unit), 4 * group // rows // unit * unit):
            yield Tiling(kernel, group, rows, width, {"ALONG": along, "OWN": own, "STAGE": stage})


def direct(
    layout: int,
    own_rows: int,
    own_columns: int,
    down: int,
    across: int,
    deep: int,
    splits: int = 1,
    phase: int = 64,
) -> Tiling:
    """Subgroups of `own_rows` x `own_columns` tiles, `down` x `across` of them, in `deep` slices."""
    constants = {"OWN_ROWS": own_rows, "OWN_COLUMNS": own_columns, "DEEP": deep, "PHASE": phase}
    sides = 16 * down * own_rows, 16 * across * own_columns
    return Tiling(DIRECT, 32 * down * across * deep, *sides, constants | {"LAYOUT": layout}, 1, splits)


def _cost(tiling: Tiling, rows: int, columns: int, depth: int, cores: int) -> float:
    """The time of a product in multiply-adds of one core. The constants are fitted to an H100."""
    rounds = ceil_div(tiling.groups(rows, columns) * tiling.splits, cores)
    step = tiling.rows * tiling.columns + 72 * (
        tiling.rows + tiling.columns
    )  # the sides have to be loaded too
    adding_up = 8e6 + 900 * rows * columns * tiling.splits / cores if tiling.splits > 1 else 0
    return rounds * step * (depth / tiling.splits + 320) + adding_up


def _straight_to_matrix_units(device: Device, rows: int, columns: int, weights: Matrix) -> Iterator[Tiling]:
    cores, layout = device.knob(CORES), matrix.layout(device)
    if rows > 64:
        options = [direct(layout, *shape, splits) for shape in _DIRECT_SHAPES for splits in (1, 2, 3, 4)]
        yield from sorted(options, key=lambda tiling: _cost(tiling, rows, columns, weights.depth, cores))
        return
    own_rows, tiles = power_of_two(ceil_div(rows, 16)), ceil_div(columns, 16 * cores)
    own_rows = 1 if own_rows * ceil_div(columns, 16) <= cores else own_rows
    own_columns, subgroups = 2 if tiles >= 4 else 1, 12 if own_rows == 4 else 16
    # Shared memory bounds the slices of the depth, so long rows are also split among groups.
    splits = 4 if own_rows > 1 and tiles <= 2 and weights.depth >= 8192 else 1
    across = min(8, ceil_div(tiles, own_columns)) * splits
    most = min(8 // own_rows, subgroups // across, ceil_div(weights.depth, 256))
    for phase in (128, 64) if weights.layout.low else (64,):
        yield direct(layout, own_rows, own_columns, 1, across, 1 << most.bit_length() - 1, splits, phase)


def _on_matrix_units(device: Device, rows: int, columns: int, layout: int) -> Iterator[Tiling]:
    knob, tile = device.knob, device.caps.matrix_tile

    def tiling(
        down: int, across: int, own_rows: int, own_columns: int, depth: int, buffers: int = 1
    ) -> Tiling:
        constants = {"DEPTH": depth, "OWN_ROWS": own_rows, "OWN_COLUMNS": own_columns, "BUFFERS": buffers}
        sides, group = (
            (down * own_rows * tile, across * own_columns * tile),
            down * across * device.caps.subgroup_size,
        )
        return Tiling(MATRIX, group, *sides, constants | {"LAYOUT": layout}, 2).filling(device, rows, columns)

    across = knob(MATRIX_SUBGROUPS) // 2
    large = tiling(
        2, across, 4, knob(MATRIX_COLUMNS) // 16 // across, knob(MATRIX_DEPTH), knob(MATRIX_BUFFERS)
    )
    if rows > 4 * tile and 2 * large.groups(rows, columns) > knob(CORES):
        yield large
        yield tiling(2, 4, 4, 2, 32)
    own_rows = min(4, power_of_two(ceil_div(rows, tile)))
    for depth in (knob(FEW_DEPTH) if own_rows < 4 else 64, 64, 32):
        yield tiling(1, 4, own_rows, knob(FEW_COLUMNS) // 64, depth)


def _in_float32(device: Device, rows: int, columns: int) -> Iterator[Tiling]:
    large = Tiling(TILED, 256, 128, 128, {"OWN_QUADS": 2}, 12)
    if device.knob(TILED_SIDE) == 128 and rows > 64 and large.groups(rows, columns) >= device.knob(CORES):
        yield large
    if rows > 32:
        yield Tiling(TILED, 128, 64, 64, {"OWN_QUADS": 1}, 12).filling(device, rows, columns)
    yield Tiling(TILED, 128, 32, 64, {"OWN_QUADS": 1}, 8).filling(device, rows, columns)


def _in_float16(device: Device, rows: int, columns: int, weights: Matrix) -> Iterator[Tiling]:
    can_prepare = rows >= _FEWEST_PREPARED and weights.stride == weights.depth
    if (weights.has_units or can_prepare) and (most := device.knob(PACKED_ROWS)):
        yield Tiling(PACKED, 128, min(power_of_two(rows), most), 64, {}, 4).filling(device, rows, columns)


def choose(device: Device, rows: int, columns: int, weights: Matrix, may_round: bool) -> Tiling:
    """For `rows` of x that share weights. With `may_round` x may become float16 or 16-bit integers."""
    features = device.caps.features
    if device.caps.language == "host":
        return Tiling(ROWS, 32, 8 if rows > 1 else 1, 4, {"ALONG": 8, "OWN": 1, "STAGE": 256})
    if "cpu" in features:
        whole: dict[str, int] = {"WHOLE": weights.depth % 32 == 0}
        if rows > 12:
            return Tiling(CPU, 1, _CPU_TILE, 32, whole)
        return Tiling(CPU_ROWS, 1, min(power_of_two(rows), 4), 128 if columns > 2048 else 32, whole)
    families = []
    if may_round and rows >= _FEWEST_ON_MATRIX_UNITS and (layout := matrix.layout(device)):
        is_ready = weights.has_units or weights.is_plain_halves
        if matrix.is_like_ptx(device) and is_ready and weights.bits <= 16 and device.knob(USES_DIRECT):
            families.append(_straight_to_matrix_units(device, rows, columns, weights))
        families.append(_on_matrix_units(device, rows, columns, layout))
    if may_round and rows >= _FEWEST_PACKED and "half" in features:
        families.append(_in_float16(device, rows, columns, weights))
    if rows >= _FEWEST_TILED:
        families.append(_in_float32(device, rows, columns))
    if may_round and weights.layout.low and {"dot", "subgroup"} <= features:
        families.append(_in_registers(device, rows, columns, weights, DOTS))
    families.append(_in_registers(device, rows, columns, weights, ROWS))
    return next(tiling for family in families for tiling in family if tiling.fits(device))
