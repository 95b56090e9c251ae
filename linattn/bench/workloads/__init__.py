"""A benchmark workload for each layer: its inputs, its cost and the check of its result."""

from linattn.bench.workloads.attention import Attention
from linattn.bench.workloads.base import Inputs, Workload, reference
from linattn.bench.workloads.linear import Linear
from linattn.bench.workloads.recurrent import DeltaLayer, DeltaRule, DeltaTraining, Mamba2, ShortConv

__all__ = [
    "Attention",
    "DeltaLayer",
    "DeltaRule",
    "DeltaTraining",
    "Inputs",
    "Linear",
    "Mamba2",
    "ShortConv",
    "Workload",
    "reference",
]
