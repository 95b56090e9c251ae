"""The ops: their shapes, checks, choice of kernels and launches.

Importing a module here declares its ops, kernels and tuning parameters.
"""

from linattn.layers import attention, copy, matrix, probes  # noqa: F401
from linattn.layers.delta import stage_ops  # noqa: F401
