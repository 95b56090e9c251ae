"""Declares the kernels of `linear`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from linattn.operators import matrix
from linattn.operators.linear import host
from linattn.operators.linear.matrix import WEIGHT_CONSTANTS, WEIGHT_INTS, WEIGHT_SHARED
from linattn.operators.teams import TEAM_VALUES
from linattn.runtime.kernel import Kernel

# Of kernels that include operand.h.
_OPERAND_CONSTANTS = "HEADS HEAD INTERLEAVE SIGMOID"
_HEAD_SQUARES = {"head_squares": ("float2", "8 * HEADS * (HEADS > 1)")}


def _kernel(
    name: str,
    constants: str = "",
    reads: str = "",
    host: Any = host.linear,
    shared: Mapping[str, tuple[str, str]] | None = None,
    **more: Any,
) -> Kernel:
    """Declares a kernel that includes linear.h."""
    return Kernel(
        name,
        reads=f"x weight codebook bias residual rates routes slots {reads}",
        writes="result g beta",
        ints=f"{WEIGHT_INTS} rows first columns x_stride width cut1 cut2 cut3 heads tiles splits stretch "
        "share first_expert experts",
        floats="eps",
        constants=f"{WEIGHT_CONSTANTS} PAIRS SECTIONS WHOLE_QUADS STRENGTH ROWS COLUMNS {constants}",
        shared={**(shared or {}), **WEIGHT_SHARED},
        host=host,
        **more,
    )


def _in_registers(name: str, staged: str, **features: str) -> Kernel:
    shared = {
        "stage": ("uint4", staged),
        "sums": ("float", "COLUMNS * (ALONG // max(1, min(ALONG, SUBGROUP)) | 1)"),
        "row_squares": ("float", "GROUP // max(1, SUBGROUP)"),
    }
    constants = f"ALONG OWN STAGE {_OPERAND_CONSTANTS}"
    return _kernel(name, constants, "norm_weight gate", shared=shared | _HEAD_SQUARES, **features)


def _in_teams(name: str, constants: str = "", **features: str) -> Kernel:
    return _kernel(
        name,
        f"OWN SETS EARLY AREA_QUADS MAX_REGISTERS {_OPERAND_CONSTANTS} {constants}",
        "norm_weight gate",
        shared={"stage": ("uint4", "GROUP // 32 * AREA_QUADS")},
        **features,
    )


def _on_matrix_units(name: str, constants: str, operands: str, slices: str = "1", **more: str) -> Kernel:
    strip = f"(ROWS + COLUMNS) // 4 + {slices} * ROWS // OWN_ROWS * (COLUMNS // 4 + 1)"
    return _kernel(
        name,
        f"{constants} OWN_ROWS OWN_COLUMNS X_UNITS WEIGHT_UNITS LAYOUT",
        shared={"stage": ("uint4", f"max({operands}, {strip})")},
        **matrix.features() | more,
    )


ROWS = _in_registers("linear_rows", "STAGE // 4 + 8", uses="subgroup")
DOTS = _in_registers("linear_dots", "5 * (STAGE // 32 + 2)", needs="subgroup dot")
FEW = _in_teams("linear_few", uses="subgroup")
FEW_DOTS = _in_teams("linear_few_dots", needs="subgroup dot")
FEW_MATRIX = _in_teams("linear_few_matrix", "X_UNITS WEIGHT_UNITS LAYOUT", needs="subgroup matrix")
IN_TEAMS = (FEW, FEW_DOTS, FEW_MATRIX)
TILED = _kernel("linear_tiled", "OWN_QUADS", shared={"stage": ("float4", "(ROWS + COLUMNS) * 9")})
PACKED = _kernel(
    "linear_packed", "X_UNITS WEIGHT_UNITS", shared={"stage": ("uint4", "(ROWS + COLUMNS) * 5")}, needs="half"
)
MATRIX = _on_matrix_units("linear_matrix", "DEPTH", "(ROWS + COLUMNS) * (DEPTH // 8 + 1)")
DIRECT = _on_matrix_units(
    "linear_direct", "DEEP PHASE", "2 * ROWS * (PHASE // 8 * DEEP + 1)", "DEEP", uses="", switches="OWN_ROWS"
)
CPU = _kernel("linear_cpu", "WHOLE", needs="cpu")
CPU_ROWS = _kernel("linear_cpu_rows", "WHOLE", "norm_weight", needs="cpu")
CPU_DOTS = _kernel("linear_cpu_dots", "WHOLE", "norm_weight", needs="cpu")
CPU_FLOATS = _kernel("linear_cpu_floats", "WHOLE", "norm_weight", needs="cpu")
CPU_FEW = (CPU_ROWS, CPU_DOTS, CPU_FLOATS)
FINISH = _kernel("linear_finish", host=host.linear_finish)
PREPARE = Kernel(
    "linear_prepare",
    reads="x norm_weight gate",
    writes="result",
    ints="depth width",
    floats="eps",
    constants=f"ALIGNED TEAM SPREAD {_OPERAND_CONSTANTS}",
    shared=TEAM_VALUES | _HEAD_SQUARES,
    host=host.linear_prepare,
)
