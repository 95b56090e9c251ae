"""Kernels that do nothing but reach one limit of a device, for `linattn-bench`."""

from __future__ import annotations

from linattn.operators import matrix
from linattn.runtime.kernel import Kernel

PROBE_COPY = Kernel("probe_copy", reads="source", writes="target", ints="items", constants="RUN")
PROBE_FMA = Kernel(
    "probe_fma", writes="result", ints="items rounds", floats="factor step", constants="CHAINS", uses="cpu"
)
PROBE_MATRIX = Kernel(
    "probe_matrix",
    writes="result",
    ints="items rounds",
    constants="CHAINS LAYOUT",
    shared={"operands": ("uint4", "TILE * TILE // 8")},
    **matrix.features(),
)
