"""The host side of `kernels/include/team.h`, and the cutting of rows into launches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from linattn import dtypes
from linattn.integers import ceil_div
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor

TEAM_VALUES = {"team_values": ("float2", "2 * GROUP")}


def whole_team(device: Device, wanted: int) -> int:
    """The size of a work-group that is one team."""
    return 1 if "cpu" in device.caps.features else device.group_size(wanted)


def launch_teams(graph: Graph, kernel: Kernel, rows: int, length: int, **given: Any) -> None:
    """Launches a team for each row of `length` elements. The kernel's scalar `rows` gets their count."""
    team = whole_team(graph.device, 32 if length <= 128 else 64 if length <= 512 else 256)
    group = max(team, whole_team(graph.device, 128))
    graph.launch(
        kernel, ceil_div(rows * team, group), group, 8.0 * rows * length, rows=rows, TEAM=team, **given
    )


def row_runs(device: Device, rows: int, width: int, most: int = dtypes.MAX_ELEMENTS) -> Iterator[slice]:
    """Runs of rows of `width` float32 that a binding holds."""
    step = max(1, min(most, device.capacity(dtypes.FLOAT32) // max(1, width)))
    return (slice(first, min(rows, first + step)) for first in range(0, rows, step))


def rows_of(tensor: Tensor | None, run: slice, width: int) -> Any:
    """Some rows of a dense tensor, or None if it is absent."""
    return tensor and tensor.window(run.start * width, (run.stop - run.start) * width)
