"""Chooses a kernel for a product, and fits its tiles to the device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from linattn.integers import ceil_div, power_of_two, round_up
from linattn.operators import matrix
from linattn.operators.linear.kernels import (
    CPU,
    CPU_DOTS,
    CPU_FLOATS,
    CPU_ROWS,
    DIRECT,
    DOTS,
    FEW,
    FEW_DOTS,
    FEW_MATRIX,
    MATRIX,
    PACKED,
    ROWS,
    TILED,
)
from linattn.operators.linear.matrix import Matrix
from linattn.runtime.device import Device
from linattn.runtime.kernel import Kernel
from linattn.runtime.tuning import Knob

_ONE = ("linear-1-q4_k", "linear-1-f16")
_FEW = ("linear-32-q4_k",)
_MANY = ("linear-many-q4_k", "linear-many-f16")
# The work-groups of matrix tiles that the device runs at once. A product with fewer takes smaller tiles.
CORES = Knob("linear_cores", 64, (16, 32, 48, 64, 84, 108, 132), _FEW + _MANY)
# For one row: the work-groups that share the columns, their size, and their KiB of x in shared memory.
ROWS_GROUPS = Knob("linear_rows_groups", 256, (64, 132, 256, 512, 1024), _ONE)
ROWS_GROUP = Knob("linear_rows_group", 256, (128, 256, 512), _ONE)
ROWS_SHARED = Knob("linear_rows_shared", 16, (8, 16, 32), _ONE)
ROWS_OWN = Knob("linear_rows_columns", 4, (1, 2, 4), _ONE)  # the most that an invocation takes at once
# Up to so many MiB of quantised weights, a group is twice as large and an invocation takes one column.
# That code is shorter, which counts where a driver does not fetch instructions ahead.
ROWS_LEAN = Knob("linear_rows_lean_mib", 0, (0, 64), _ONE, "dot")
FEW_ROWS = Knob("linear_few_rows", 8, (4, 8), ("linear-8-q4_k",))  # the most in a tile of linear_few
# To save registers, it loads weights of over 4 bits late, and floats a column at a time.
FEW_LEAN = Knob("linear_few_lean", 0, (0, 1), ("linear-8-f16",))
TILED_SIDE = Knob("linear_tiled_side", 64, (64, 128), ("linear-many-f32",))
# Without matrix units: the rows of a tile of float16 products, or 0 to multiply in float32.
PACKED_ROWS = Knob("linear_packed_rows", 64, (0, 16, 32, 64), _FEW + _MANY, "half")
# Whether weights go straight to matrix units, where their layout allows it.
USES_DIRECT = Knob("linear_direct", 1, (0, 1), _FEW + _MANY, "matrix")

MOST_HEADS = 64  # of a norm that a kernel applies to x on its way
STRETCH = 256  # a depth is split at multiples of this
_CPU_TILE = 192
_MOST_CPU_FLOATS = 32  # rows, as are the next two
_MOST_CPU_DOTS = 64
_MOST_CPU_ROWS = 12
_CPU_RUN = 256  # the weights that linear_cpu_dots takes at a time
_DIRECT_SHAPES = ((8, 2, 1, 8, 1), (4, 2, 1, 8, 1), (4, 2, 1, 4, 2), (4, 1, 1, 4, 2), (2, 1, 1, 4, 4))
_RESIDENT = 512  # invocations of linear_few on a core
_MOST_IN_TEAMS = 8  # rows, where there are matrix units
_MOST_WITH_DOTS = 24
_FEWEST_PACKED = 13
_PACKED_RESIDENT = 6  # groups of linear_packed on a core
_FEWEST_PREPARED = 128  # for weights that are given units in each call
_FEWEST_TILED = 17


class TeamShape(NamedTuple):
    """How a team of linear_few.cl takes its columns."""

    own: int
    sets: int
    batches: int


class Tiling(NamedTuple):
    kernel: Kernel
    group: int
    rows: int
    columns: int
    constants: dict[str, int]
    loops: int = 0  # iterations for each unit of depth, if the kernel can split that
    splits: int = 1  # of the depth, to fill the device
    shared_words: int = 0  # of a codebook, if it goes to shared memory

    def fits(self, device: Device) -> bool:
        sizes = {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "HEADS": MOST_HEADS,
            "SHARED_WORDS": self.shared_words,
        }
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
    """A row at a time."""
    items = ceil_div(weights.depth, 32)
    groups, size, kib = device.knob(ROWS_GROUPS), device.knob(ROWS_GROUP), device.knob(ROWS_SHARED)
    most_own = min(_most_columns(weights), device.knob(ROWS_OWN))
    if weights.layout.has_codebook:
        if size > 256:  # a core needs more invocations to hide the look-ups
            groups, size, kib = 3 * groups, size // 2, kib // 2
    elif kernel is DOTS and rows * columns * weights.depth * weights.bits <= 2**23 * device.knob(ROWS_LEAN):
        size, most_own = 2 * size, 1
    wanted = min(ceil_div(rows * columns, groups), 512)  # columns of a group
    item_bytes = 80 if kernel is DOTS else 128
    for group, shared in (
        (device.group_size(size), 1024 * kib),
        (device.group_size(128), 8192),
        (32, 4096),
        (32, 1024),
    ):
        staged = max(1, min(shared // item_bytes, group))  # items
        along = min(32, power_of_two(items), 1 << staged.bit_length() - 1)
        # A batch of columns must fit the group.
        own = most_own if along >= 4 else 1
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
        if width := min(round_up(wanted, unit), 4 * group // unit * unit):
            yield Tiling(kernel, group, 1, width, {"ALONG": along, "OWN": own, "STAGE": stage})


def teams(device: Device, kernel: Kernel, weights: Matrix, rows: int, shape: TeamShape, deep: int) -> Tiling:
    """`deep` teams of linear_few.cl."""
    lanes = device.caps.subgroup_size if "subgroup" in device.caps.features else 1
    columns = 8 * shape.own * shape.sets * shape.batches
    is_early = shape.sets == 1 and (weights.bits <= 4 or not device.knob(FEW_LEAN))
    constants = {"OWN": shape.own, "SETS": shape.sets, "EARLY": int(is_early), "MAX_REGISTERS": 128}
    # A team's area holds a round of x, and in the end its sums and squares.
    if kernel is FEW_MATRIX:
        staged = 16 * 9 + round_up(columns, 32) // 4
        constants["LAYOUT"] = matrix.layout(device)
    elif kernel is FEW_DOTS:
        staged = 20 * rows
    else:
        staged = (36 if weights.layout.low else 32) * rows
    sums = rows * (1 if lanes >= 4 else 4) * (columns // 4 + 1)
    squares = ceil_div(round_up(rows, 2) * ceil_div(16, lanes), 4)
    constants["AREA_QUADS"] = max(staged, sums + squares)
    return Tiling(kernel, 32 * deep, rows, columns, constants)


def _team_shapes(device: Device, rows: int, weights: Matrix, kernel: Kernel) -> list[TeamShape]:
    """Those whose weights and sums fit an invocation's registers."""
    if kernel is FEW_MATRIX:
        if weights.bits >= 8:
            return [TeamShape(own=2, sets=1, batches=batches) for batches in (1, 2, 3, 4, 6)]
        # Three sets of the smallest items fit.
        sets_and_batches = [(3, 1), (3, 2)] if weights.bits <= 4 else [(1, 3), (2, 3)]
        return [TeamShape(2, sets, batches) for sets, batches in [(1, 1), (1, 2), (2, 2), *sets_and_batches]]
    own = min(_most_columns(weights), device.knob(ROWS_OWN))
    if kernel is FEW and rows > (4 if weights.bits <= 4 else 2):
        own = min(own, 2)
    if rows >= 7 and device.caps.vendor == "amd":  # RDNA2 would spill
        own = min(own, 2)
    if not weights.layout.low and device.knob(FEW_LEAN):
        own = 1
    most = 4 if own == 4 or rows <= 4 else 2  # columns whose sums an invocation holds
    return [TeamShape(own, sets=1, batches=batches) for batches in (1, 2, 4) if own * batches <= most]


def _most_columns(weights: Matrix) -> int:
    """That an invocation multiplies at once without matrix units."""
    return 4 if weights.bits < 8 else 2 if weights.bits <= 16 else 1


def _in_teams(device: Device, rows: int, columns: int, weights: Matrix, kernel: Kernel) -> list[Tiling]:
    """The fastest comes first."""
    most_rows = device.knob(FEW_ROWS)
    if device.caps.vendor == "intel" and kernel is FEW:  # Xe2 would spill
        most_rows = 4
    tile_rows = ceil_div(rows, ceil_div(rows, most_rows))

    def cost(tiling: Tiling) -> float:
        """In the time that a team takes for a round of one column. Staging a row takes as long as two."""
        resident = _RESIDENT // tiling.group
        if device.caps.language == "spirv":  # where a core has little more shared memory than one group may
            shared_bytes = 16 * tiling.constants["AREA_QUADS"] * tiling.group // 32 + weights.codebook.nbytes
            resident = max(1, min(resident, device.caps.max_shared_bytes // shared_bytes))
        on_a_core = ceil_div(tiling.groups(rows, columns), device.knob(CORES))
        # Matrix units wait for loads, so any wave takes as long as a full one. Other kernels are busy.
        waves = ceil_div(on_a_core, resident) if kernel is FEW_MATRIX else max(0.75, on_a_core / resident)
        rounds = ceil_div(weights.depth, 4 * tiling.group)
        return waves * (rounds * (tiling.columns + 2 * tile_rows + 8) + 32)

    # On AMD's older GPUs, a group of 16 teams leaves each invocation too few registers for more rows.
    depths = (8, 4) if device.caps.subgroup_size >= 64 and tile_rows > 4 else (16, 8, 4)
    options = [
        teams(device, kernel, weights, tile_rows, shape, deep)
        for shape in _team_shapes(device, tile_rows, weights, kernel)
        for deep in depths
    ]
    return sorted(options, key=cost)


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
    tiles = ceil_div(columns, 16 * cores)  # of columns, for each core
    own_rows = ceil_div(rows, 16)
    own_rows = min(own_rows, ceil_div(own_rows * ceil_div(columns, 16), cores))  # idle cores take some rows
    # Shared memory bounds the slices of the depth, so long rows are also split among groups.
    splits = 4 if tiles <= 2 and weights.depth >= (8192 if own_rows <= 2 else 4096) else 1
    own_columns = 2 if tiles * splits >= (4 if own_rows == 1 else 9) else 1
    # One subgroup takes all the rows of its columns, as far as that leaves a core enough subgroups.
    most_rows = 64 if tiles == 1 else 96 if tiles * splits >= 8 else 80
    if rows > most_rows:
        options = [direct(layout, *shape, splits) for shape in _DIRECT_SHAPES for splits in (1, 2, 3, 4)]
        yield from sorted(options, key=lambda tiling: _cost(tiling, rows, columns, weights.depth, cores))
        return
    across = min(8, ceil_div(tiles * splits, own_columns))
    # The more tiles of sums a subgroup has, the fewer subgroups leave it enough registers.
    subgroups = 8 if own_rows * own_columns > 8 else 12 if own_rows > 3 else 16
    most = min(10 // own_rows, subgroups // across, ceil_div(weights.depth, 256))
    deep = 1 << most.bit_length() - 1
    if weights.layout.low and own_rows <= 4:
        yield direct(layout, own_rows, own_columns, 1, across, deep, splits, phase=128)
    yield direct(layout, own_rows, own_columns, 1, across, deep, splits)


def _on_matrix_units(device: Device, rows: int, columns: int, layout: int) -> Iterator[Tiling]:
    tile = device.caps.matrix_tile

    def tiling(*, down: int, own_rows: int, own_columns: int, depth: int) -> Tiling:
        """Of `down` x 4 subgroups."""
        constants = {"DEPTH": depth, "OWN_ROWS": own_rows, "OWN_COLUMNS": own_columns, "LAYOUT": layout}
        group = down * 4 * device.caps.subgroup_size
        sides = down * own_rows * tile, 4 * own_columns * tile
        return Tiling(MATRIX, group, *sides, constants, 2).filling(device, rows, columns)

    large = tiling(down=2, own_rows=4, own_columns=2, depth=64)
    if rows > 4 * tile and 2 * large.groups(rows, columns) > device.knob(CORES):
        yield large
        yield tiling(down=2, own_rows=4, own_columns=2, depth=32)
    own_rows = min(4, power_of_two(ceil_div(rows, tile)))
    for depth in (128, 64, 32) if own_rows < 4 else (64, 32):
        yield tiling(down=1, own_rows=own_rows, own_columns=1, depth=depth)


def _in_float32(device: Device, rows: int, columns: int) -> Iterator[Tiling]:
    large = Tiling(TILED, 256, 128, 128, {"OWN_QUADS": 2}, 12)
    if device.knob(TILED_SIDE) == 128 and rows > 64 and large.groups(rows, columns) >= device.knob(CORES):
        yield large
    if rows > 32:
        yield Tiling(TILED, 128, 64, 64, {"OWN_QUADS": 1}, 12).filling(device, rows, columns)
    yield Tiling(TILED, 128, 32, 64, {"OWN_QUADS": 1}, 8).filling(device, rows, columns)


def _in_float16(device: Device, rows: int, columns: int, weights: Matrix) -> Iterator[Tiling]:
    can_prepare = rows >= _FEWEST_PREPARED and weights.stride == weights.depth and not weights.cache
    if (weights.has_units or can_prepare) and (most := device.knob(PACKED_ROWS)):
        tile_rows = round_up(ceil_div(rows, ceil_div(rows, most)), 8)
        tiling = Tiling(PACKED, 128, tile_rows, 64, {}, 4)
        yield tiling._replace(splits=device.knob(CORES) * _PACKED_RESIDENT // tiling.groups(rows, columns))


def _on_a_cpu(rows: int, columns: int, weights: Matrix, may_round: bool) -> Tiling:
    whole: dict[str, int] = {"WHOLE": weights.depth % 32 == 0}
    own_rows = ceil_div(rows, ceil_div(rows, 8))
    own_columns = 128 if columns > 2048 else 32
    if not weights.layout.low and rows <= _MOST_CPU_FLOATS:
        return Tiling(CPU_FLOATS, 1, own_rows, own_columns, whole)
    if weights.layout.low and may_round and weights.depth >= _CPU_RUN and rows <= _MOST_CPU_DOTS:
        # Each tile rounds x anew, so it is wider.
        return Tiling(CPU_DOTS, 1, own_rows, max(own_columns, 64), whole)
    if rows <= _MOST_CPU_ROWS:
        return Tiling(CPU_ROWS, 1, min(power_of_two(rows), 4), own_columns, whole)
    return Tiling(CPU, 1, _CPU_TILE, 32, whole)


def choose(device: Device, rows: int, columns: int, weights: Matrix, may_round: bool) -> Tiling:
    """For `rows` of x that share weights. With `may_round` x may become float16 or 16-bit integers."""
    features = device.caps.features
    if device.caps.language == "host":
        return Tiling(ROWS, 32, 8 if rows > 1 else 1, 4, {"ALONG": 8, "OWN": 1, "STAGE": 256})
    if "cpu" in features:
        return _on_a_cpu(rows, columns, weights, may_round)
    families: list[Iterable[Tiling]] = []
    if may_round and rows > 1 and (layout := matrix.layout(device)):
        is_ready = weights.has_units or weights.is_plain_halves
        if matrix.is_like_ptx(device) and is_ready and weights.bits <= 16 and device.knob(USES_DIRECT):
            if rows <= _MOST_IN_TEAMS and weights.depth % 8 == 0:
                families.append(_in_teams(device, rows, columns, weights, FEW_MATRIX))
            families.append(_straight_to_matrix_units(device, rows, columns, weights))
        if rows > _MOST_IN_TEAMS:
            families.append(_on_matrix_units(device, rows, columns, layout))
    uses_dots = may_round and weights.layout.low and {"dot", "subgroup"} <= features
    if uses_dots and 1 < rows <= _MOST_WITH_DOTS:
        families.append(_in_teams(device, rows, columns, weights, FEW_DOTS))
    if may_round and rows >= _FEWEST_PACKED and "half" in features:
        families.append(_in_float16(device, rows, columns, weights))
    if rows >= _FEWEST_TILED:
        families.append(_in_float32(device, rows, columns))
    if rows > 1:
        families.append(_in_teams(device, rows, columns, weights, FEW))
    if uses_dots:
        families.append(_in_registers(device, rows, columns, weights, DOTS))
    families.append(_in_registers(device, rows, columns, weights, ROWS))
    for family in families:
        tilings = list(family)
        for words in dict.fromkeys((weights.codebook.size, 0)):
            for tiling in tilings:
                if tiling._replace(shared_words=words).fits(device):
                    return tiling._replace(shared_words=words)
    raise AssertionError("the last tiling fits every device")
