"""The delta rule's backward pass on matrix units. kernels/backward/matrix_chunks.h has the buffers."""

from __future__ import annotations

from collections.abc import Mapping

from linattn import dtypes
from linattn.integers import ceil_div
from linattn.operators import matrix
from linattn.operators.backward.delta_variant import Backward, Record, Stage, Variant, declare
from linattn.runtime.device import Device
from linattn.runtime.tensor import Tensor

_STEP, _CHUNK = 32, 64  # tokens
_SLICE = 32  # channels that kernels stage at a time
_SCAN_COLUMNS = 64  # of S, in a work-group
_WIDEST_KEYS = 128  # whose sums fit an invocation's registers
_TILE_ELEMENTS = (4, 8)  # of a lane: whole quads, and few enough for its registers

SOLVE = declare(
    "solve_matrix",
    "q k g beta",
    "NORM STEP LAYOUT",
    writes="rows factors matrices weights gates",
    floats="scale",
    shared={
        "stage": ("uint4", "2 * STEP * (STEP // 4 + 1)"),
        "row_factors": ("float", "2 * STEP"),
        "token_inputs": ("float4", "2 * STEP // 4"),
        "gate_sums": ("float2", "STEP"),
        "peaks": ("uint", "2"),
    },
    **matrix.features(),
)
SCAN = declare(
    "scan_matrix",
    "rows matrices weights v d_out initial d_final",
    "STEP LAYOUT",
    writes="columns states powers d_initial",
    updates="before after",
    shared={
        "step_rows": ("uint4", "2 * STEP * (K // 8 + 1)"),
        "step_matrices": ("uint4", "STEP * (STEP + TILE) // 4 + TILE"),
        "step_weights": ("float4", "STEP + 1"),
        "values": ("float4", "STEP * (GROUP // SUBGROUP * TILE // 8 + 1)"),
        "value_powers": ("float", "GROUP // SUBGROUP // 2"),
        **matrix.OPERAND_TILES,
    },
    **matrix.features(),
)
CHUNKS = declare(
    "chunks_matrix",
    "rows factors gates d_out columns states powers",
    "NORM STEP LAYOUT",
    writes="d_q d_k d_v d_g d_beta",
    updates="partial",
    ints="head",
    floats="scale",
    shared={
        "stage": ("uint4", "64 * (K // 4 + 1) + max(8 * (64 + TILE) + TILE, 64 * 13 - 32 * (K // 4 + 1))"),
        "gate_sums": ("float2", "64"),
        "strengths": ("float", "64"),
        "row_factors": ("float", "2 * 64"),
        "gate_terms": ("float", "4 * 64"),
        "column_terms": ("float", "64 * (64 // TILE + 1)"),
        "state_terms": ("float", "GROUP // SUBGROUP"),
        "along": ("float", "4 * 64"),
        "peaks": ("uint", "2"),
    },
    **matrix.features(),
)


def _records(call: Backward, tile: int) -> dict[str, Record]:
    steps = call.sharing * _CHUNK // _STEP
    records = {
        "rows": Record(dtypes.FLOAT16, 2 * _CHUNK * call.K),
        "factors": Record(dtypes.FLOAT32, 4 * _CHUNK),
        "matrices": Record(dtypes.FLOAT16, steps * 2 * _STEP * (_STEP + tile)),
        "weights": Record(dtypes.FLOAT32, steps * 8 * (_STEP + 1)),
        "gates": Record(dtypes.FLOAT32, steps * 4 * _STEP),
        "columns": Record(dtypes.FLOAT16, call.sharing * 2 * _CHUNK * call.V),
        "states": Record(dtypes.FLOAT16, call.sharing * 2 * call.K * call.V),
        "powers": Record(dtypes.FLOAT32, call.sharing * 8 * call.V // tile),
    }
    if call.sharing > 1:
        records["partial"] = Record(dtypes.FLOAT32, 2 * _CHUNK * call.K)
    return records


def on_matrix_units(device: Device, call: Backward, tensors: Mapping[str, Tensor]) -> Variant | None:
    """The matrix-unit kernels, if they suit the device and the call."""
    if any(tensors[name].dtype.itemsize != 2 for name in ("q", "k", "v", "d_out")):
        return None
    if call.by_row or call.K % _SLICE or call.V % _SLICE or call.K > _WIDEST_KEYS:
        return None
    tile, lanes = device.caps.matrix_tile, device.caps.subgroup_size
    layout = matrix.layout(device)
    if not layout or tile * tile // lanes not in _TILE_ELEMENTS:
        return None
    constants = {"STEP": _STEP, "LAYOUT": layout}
    solve = Stage(SOLVE, 2 * _STEP // tile * lanes, call.sharing * _CHUNK // _STEP, 0.1, constants)
    scan_groups = call.sharing * ceil_div(call.V, _SCAN_COLUMNS)
    scan = Stage(SCAN, 2 * _SCAN_COLUMNS // tile * lanes, scan_groups, 0.5, constants)
    chunks = Stage(CHUNKS, 2 * _CHUNK // tile * lanes, 1, 0.4 / call.sharing, constants)
    if not all(device.fits(x.kernel, x.group, K=call.K, **constants) for x in (solve, scan, chunks)):
        return None
    gradients = [chunks._replace(arguments=constants | {"head": head}) for head in range(call.sharing)]
    return Variant(_CHUNK, _records(call, tile), [solve], scan, gradients)
