"""The host side of `kernels/include/matrix.h`: where a device keeps each element of a tile."""

from __future__ import annotations

from typing import Any

import numpy as np

from linattn import dtypes
from linattn.backends.base import DeviceInfo
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.program import Program

SAME_OPERAND = 1 << 24
PTX_LAYOUT = SAME_OPERAND | 0o17652430  # fixed by the instruction set
PTX_BY_ROWS = SAME_OPERAND | 0o27651430  # the same, with a lane's second and third pairs swapped

# The shared array of kernels that include matrix_operand.h.
OPERAND_TILES = {"operand_tiles": ("uint4", "0 if LAYOUT >> 24 else GROUP // SUBGROUP * TILE * TILE // 8")}

# Set to 0 among a device's knobs, this makes accumulators operands through shared memory, as they must be
# where their layouts differ. It is for tests, and no `Knob`: it is never faster, and NVIDIA's Vulkan
# driver 580 does not finish compiling delta_scan_matrix that way.
IN_REGISTERS = "matrix_in_registers"


def features(more: str = "") -> dict[str, Any]:
    """What a kernel that includes matrix.h declares."""
    return {"needs": f"subgroup matrix {more}", "uses": "pieces"}


_TILE = ("uint4", "TILE * TILE // 8")
MATRIX_PROBE = Kernel(
    "matrix_probe",
    writes="places",
    constants="LAYOUT",
    shared={"numbered": _TILE, "identity": _TILE},
    **features(),
)

PROBED: dict[tuple[DeviceInfo, tuple[int, int, int]], int] = {}


def encode(summed: np.ndarray, operand: np.ndarray) -> int:
    """The LAYOUT under which position i holds `summed[i]`, as 16 * row + column; 0 if there is none."""
    bits = range(summed.size.bit_length() - 1)
    # The rows and columns of a tile of 8 have no fourth bit, and its positions no eighth.
    digits = [next((bit for bit in bits if summed[1 << bit] == 1 << i), 7) for i in range(8)]
    positions = np.arange(summed.size)
    places = sum((positions >> digit & 1) << i for i, digit in enumerate(digits))
    if not np.array_equal(summed, places) or len(set(summed.tolist())) != summed.size:
        return 0
    same = SAME_OPERAND if np.array_equal(summed, operand) else 0
    return same | sum(digit << 3 * i for i, digit in enumerate(digits))


def probe(device: Device) -> int:
    """Runs one product on the device and reads its LAYOUT off the result."""
    runtime, size = device.runtime, device.caps.matrix_tile**2
    graph = Graph(device)
    places = graph.external(dtypes.FLOAT32, 2 * size)
    graph.launch(MATRIX_PROBE, 1, device.caps.subgroup_size, places=places, LAYOUT=0)
    with runtime.lock:
        buffer = runtime.pool.take(8 * size)
        runtime.run(Program(graph), [buffer])
        return encode(*runtime.read(buffer, (2, size), dtypes.FLOAT32))


def layout(device: Device) -> int:
    """The constant LAYOUT for this device, or 0 if matrix kernels cannot run on it."""
    caps = device.caps
    rows, columns, depth = (side or caps.matrix_tile for side in caps.matrix_piece)
    if not {"subgroup", "matrix"} <= caps.features or rows * min(columns, depth) < caps.subgroup_size:
        return 0
    key = (device.info, caps.matrix_piece)
    if key not in PROBED:
        PROBED[key] = PTX_LAYOUT if caps.language == "opencl" else probe(device)
    found = PROBED[key]
    return found if device.knobs.get(IN_REGISTERS, 1) else found & ~SAME_OPERAND


def is_like_ptx(device: Device) -> bool:
    """Whether each lane has the elements that it has in NVIDIA's mma.sync."""
    return layout(device) in (PTX_LAYOUT, PTX_BY_ROWS) and "pieces" not in device.caps.features
