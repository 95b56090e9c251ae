"""The ops: their shapes, checks, choice of kernels and launches.

Importing this package declares every op, kernel and tuning parameter.
"""

import importlib

for _module in (
    "attention",
    "recurrent.ops",
    "backward.ops",
    "linear.ops",
    "norm.op",
    "norm.layer_norm",
    "rope.op",
    "activation.ops",
    "experts.op",
    "experts.head_linear",
    "sample.op",
    "sample.penalize",
    "sample.logprobs",
    "sample.accept",
    "choices",
    "probes",
):
    importlib.import_module(f"{__name__}.{_module}")
