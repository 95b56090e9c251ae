"""The delta rule's backward pass in float32. kernels/backward/chunks.h has the formulas and the buffers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from linattn import dtypes
from linattn.integers import round_up
from linattn.operators.backward import delta_host
from linattn.operators.backward.delta_host import CHUNK
from linattn.operators.backward.delta_variant import Backward, Record, Stage, Variant, declare
from linattn.operators.teams import TEAM_VALUES, whole_team
from linattn.runtime.device import Device
from linattn.runtime.kernel import Kernel


def _kernel(name: str, host: Callable[[Any], None], reads: str, constants: str = "", **more: Any) -> Kernel:
    return declare(name, reads, f"BY_ROW {constants}", uses="cpu", host=host, **more)


PREPARE = _kernel(
    "prepare", delta_host.prepare, "q k g", "NORM TEAM", writes="rows factors decays", shared=TEAM_VALUES
)
SOLVE = _kernel(
    "solve",
    delta_host.solve,
    "rows decays v g beta d_out",
    writes="keys columns",
    floats="scale",
    shared={
        "shares": ("float", "512 * ceil_div(GROUP, 16)"),
        "pairs": ("float", "768"),
        "strengths": ("float", "16"),
    },
)
SCAN = _kernel(
    "scan",
    delta_host.scan,
    "keys initial d_final",
    "COLUMNS",
    writes="states d_initial",
    updates="columns before after",
    shared={
        "s": ("float4", "COLUMNS * (ceil_div(K, 16) * 4 + (4 if GROUP == 1 else 1))"),
        "written": ("float4", "8 * COLUMNS"),
    },
)
CHUNKS = _kernel(
    "chunks",
    delta_host.gradients,
    "rows decays beta columns states",
    writes="d_v d_g d_beta",
    updates="partial",
    switches="BY_ROW",
    shared={
        "pairs": ("float4", "132"),
        "strengths": ("float4", "4"),
        "gate_sums": ("float", "16 * (GROUP + 1)"),
    },
)
FINISH = _kernel(
    "finish", delta_host.finish, "rows factors partial", "NORM TEAM", writes="d_q d_k", shared=TEAM_VALUES
)


def _records(call: Backward) -> dict[str, Record]:
    keys, values = round_up(call.K, 16), round_up(call.V, 16)
    elements = {
        "rows": 2 * CHUNK * keys,
        "factors": 4 * CHUNK,
        "decays": call.sharing * CHUNK * (keys if call.by_row else 1),
        "keys": call.sharing * (5 * CHUNK + 2) * keys,
        "columns": call.sharing * 3 * values * CHUNK,
        "states": call.sharing * 2 * keys * values,
        "partial": call.sharing * (2 + call.by_row) * CHUNK * keys,
    }
    return {name: Record(dtypes.FLOAT32, count) for name, count in elements.items()}


def portable(device: Device, call: Backward) -> Variant:
    """The kernels that every device runs, for every call."""
    team = whole_team(device, 32)
    group = whole_team(device, 128)
    unit_group = whole_team(device, 64)
    row_groups = CHUNK * team // group
    values = round_up(call.V, 16)
    columns = next(
        n for n in (32, 16, 8) if values % n == 0 and device.fits(SCAN, group, K=call.K, COLUMNS=n)
    )
    return Variant(
        CHUNK,
        _records(call),
        solvers=[
            Stage(PREPARE, group, row_groups, 0.02, {"TEAM": team}),
            Stage(SOLVE, unit_group, call.sharing, 0.1),
        ],
        scan=Stage(SCAN, group, call.sharing * values // columns, 0.5, {"COLUMNS": columns}),
        gradients=[
            Stage(CHUNKS, unit_group, call.sharing, 0.36),
            Stage(FINISH, group, row_groups, 0.02, {"TEAM": team}),
        ],
    )
