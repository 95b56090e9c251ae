"""The ops: their shapes, checks, choice of kernels and launches.

Importing a module here declares its ops, kernels and tuning parameters.
"""

from linattn.operators import attention, copy, matrix, probes  # noqa: F401
from linattn.operators.recurrent import ops  # noqa: F401
