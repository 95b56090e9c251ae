"""Declares the kernels of `linear`, and chooses one for a product and fits its tiles to the device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from linattn.integers import ceil_div, power_of_two
from linattn.operators import matrix
from linattn.operators.linear import host
from linattn.operators.linear.matrix import WEIGHT_CONSTANTS, WEIGHT_INTS, Matrix
from linattn.runtime.device import Device
from linattn.runtime.kernel import Kernel
from linattn.runtime.tuning import Knob


def _kernel(name: str, constants: str = "", host: Any = host.linear, **declared: Any) -> Kernel:
    return Kernel(
        name,
        reads="x weight bias residual norm_weight routes",
        writes="result",
        ints=f"{WEIGHT_INTS} rows columns x_stride result_stride tiles splits stretch share "
        "first_expert experts",
        floats="eps",
        constants=f"{WEIGHT_CONSTANTS} PAIRS ROWS COLUMNS {constants}",
        host=host,
        **declared,
    )


ROWS = _kernel(
    "linear_rows",
    shared={"sums": ("float", "ROWS * (COLUMNS + 1) * (GROUP // (32 if SUBGROUP >= 8 else 4) + 1)")},
    uses="subgroup",
)
TILED = _kernel("linear_tiled", "OWN_QUADS", shared={"stage": ("float4", "(ROWS + COLUMNS) * 9")})
_OPERANDS = "BUFFERS * (ROWS + COLUMNS) * (DEPTH // 8 + 1)"
_STRIP = "(ROWS + COLUMNS) // 4 + ROWS // OWN_ROWS * (COLUMNS // 4 + 2)"
MATRIX = _kernel(
    "linear_matrix",
    "DEPTH OWN_ROWS OWN_COLUMNS BUFFERS X_UNITS WEIGHT_UNITS LAYOUT",
    shared={"stage": ("uint4", f"max({_OPERANDS}, {_STRIP})")},
    **matrix.features(),
)
CPU = _kernel("linear_cpu", "WHOLE", needs="cpu")
FINISH = _kernel("linear_finish", host=host.linear_finish)

_ONE, _FEW, _MANY = (
    ("linear-1-q4_k", "linear-1-f16"),
    ("linear-32-q4_k",),
    ("linear-many-q4_k", "linear-many-f16"),
)
# The work-groups that fill the device. A product with fewer takes smaller tiles, or splits its depth.
ROWS_GROUPS = Knob("linear_rows_groups", 256, (64, 128, 256, 512, 1024), _ONE)
TILE_GROUPS = Knob("linear_tile_groups", 64, (32, 64, 128, 256), _FEW)
ROWS_GROUP = Knob("linear_rows_group", 128, (64, 128, 256), _ONE)
ROWS_COLUMNS = Knob("linear_rows_columns", 16, (8, 16, 32), _ONE)
TILED_SIDE = Knob("linear_tiled_side", 64, (64, 128), ("linear-many-f32",))
# The tile on matrix units, where those are 16 wide: for many rows, and then for few.
MATRIX_COLUMNS = Knob("linear_matrix_columns", 128, (128, 256), _MANY, "matrix")
MATRIX_SUBGROUPS = Knob("linear_matrix_subgroups", 8, (4, 8), _MANY, "matrix")
MATRIX_DEPTH = Knob("linear_matrix_depth", 64, (32, 64), _MANY, "matrix")
MATRIX_BUFFERS = Knob("linear_matrix_buffers", 1, (1, 2), _MANY, "matrix")
FEW_COLUMNS = Knob("linear_few_columns", 64, (64, 128), _FEW, "matrix")
FEW_DEPTH = Knob("linear_few_depth", 128, (64, 128, 256), _FEW, "matrix")

_CPU_ROWS = 192
_FEWEST_ON_MATRIX_UNITS = 4
_FEWEST_TILED = 17


class Tiling(NamedTuple):
    kernel: Kernel
    group: int
    rows: int
    columns: int
    constants: dict[str, int]
    loops: int = 0  # iterations for each unit of depth, if the kernel can split that

    def fits(self, device: Device) -> bool:
        return device.fits(self.kernel, self.group, ROWS=self.rows, COLUMNS=self.columns, **self.constants)

    def groups(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)


def _in_registers(device: Device, rows: int, columns: int, weights: Matrix) -> Iterator[Tiling]:
    rows, wanted = min(power_of_two(rows), 8), device.knob(ROWS_GROUPS)
    width = min(device.knob(ROWS_COLUMNS), 64 // rows)
    while width > 4 and columns < width * wanted:
        width //= 2
    is_long = weights.depth >= 2048 and columns < 2 * width * wanted
    group = device.group_size(device.knob(ROWS_GROUP) * (2 if is_long else 1))
    for size in (group, 64, 32):
        yield Tiling(ROWS, size, rows, width, {})


def _on_matrix_units(device: Device, rows: int, columns: int, layout: int) -> Iterator[Tiling]:
    knob, tile = device.knob, device.caps.matrix_tile

    def tiling(
        down: int, across: int, own_rows: int, own_columns: int, depth: int, buffers: int = 1
    ) -> Tiling:
        constants = {"DEPTH": depth, "OWN_ROWS": own_rows, "OWN_COLUMNS": own_columns, "BUFFERS": buffers}
        sides = down * own_rows * tile, across * own_columns * tile
        return Tiling(
            MATRIX, down * across * device.caps.subgroup_size, *sides, constants | {"LAYOUT": layout}, 2
        )

    across = knob(MATRIX_SUBGROUPS) // 2
    large = tiling(
        2, across, 4, knob(MATRIX_COLUMNS) // 16 // across, knob(MATRIX_DEPTH), knob(MATRIX_BUFFERS)
    )
    if rows > 4 * tile and 2 * large.groups(rows, columns) > knob(TILE_GROUPS):
        yield large
        yield tiling(2, 4, 4, 2, 32)
    own_rows = min(4, power_of_two(ceil_div(rows, tile)))
    for depth in (knob(FEW_DEPTH) if own_rows < 4 else 64, 64, 32):
        yield tiling(1, 4, own_rows, knob(FEW_COLUMNS) // 64, depth)


def _in_float32(device: Device, rows: int, columns: int) -> Iterator[Tiling]:
    large = Tiling(TILED, 256, 128, 128, {"OWN_QUADS": 2}, 12)
    if (
        device.knob(TILED_SIDE) == 128
        and rows > 64
        and large.groups(rows, columns) >= device.knob(TILE_GROUPS)
    ):
        yield large
    if rows > 32:
        yield Tiling(TILED, 128, 64, 64, {"OWN_QUADS": 1}, 12)
    yield Tiling(TILED, 128, 32, 64, {"OWN_QUADS": 1}, 8)


def choose(device: Device, rows: int, columns: int, weights: Matrix, may_round: bool) -> Tiling:
    """For `rows` of x that share weights. With `may_round` x may become float16, as matrix units need."""
    if device.caps.language == "host":
        return Tiling(ROWS, 32, 8 if rows > 1 else 1, 4, {})
    if "cpu" in device.caps.features:
        tile = _CPU_ROWS if rows > 12 else min(power_of_two(rows), 4)
        return Tiling(CPU, 1, tile, 32, {"WHOLE": weights.depth % 32 == 0})
    families = []
    if may_round and rows >= _FEWEST_ON_MATRIX_UNITS and (layout := matrix.layout(device)):
        families.append(_on_matrix_units(device, rows, columns, layout))
    if rows >= _FEWEST_TILED:
        families.append(_in_float32(device, rows, columns))
    families.append(_in_registers(device, rows, columns, weights))
    return next(tiling for family in families for tiling in family if tiling.fits(device))
