"""The ops: their shapes, checks, choice of kernels and launches.

Importing a module here declares its ops, kernels and tuning parameters.
"""

from linattn.layers import copy, matrix, probes  # noqa: F401
