"""Sums up a profile by kernel, and sets each sum against the device's limits."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from linattn.bench.limits import Limits
from linattn.bench.workloads import Workload
from linattn.runtime import sources
from linattn.runtime.graph import Launch
from linattn.runtime.runtime import Profile

_MIXERS = {"attention": "attention", "delta": "recurrent", "conv": "recurrent"}  # by their kernels' folder


def _described(launch: Launch, limits: Limits) -> tuple[str, float]:
    """A label, which for a product has its sizes, and the least time that the limits allow."""
    kernel = launch.kernel
    scalars = dict(zip(kernel.ints + kernel.floats, launch.scalars, strict=True))
    sizes = {name: x.nbytes for name, x in zip(kernel.buffers, launch.tensors, strict=True) if x is not None}
    label, flops = kernel.name, launch.work
    if "weight" in sizes and "ids" in sizes:  # only some rows are read
        sizes["weight"] = 0
    elif "weight" in sizes and "columns" in scalars:
        rows, columns, depth, experts = (scalars[name] for name in ("rows", "columns", "depth", "experts"))
        label += (
            f" {rows} x {depth} x {columns}, {8 * sizes['weight'] / (experts * columns * depth):.1f} bits"
        )
        flops = 2.0 * rows * columns * depth
        sizes["weight"] *= 1 - (1 - 1 / experts) ** rows  # the share of experts that get a row
    rate = limits.matrix if "matrix" in launch.features and limits.matrix else limits.fma
    return label, max(sum(sizes.values()) / limits.copy, flops / rate)


def _mixer_of(launch: Launch) -> str | None:
    return _MIXERS.get(sources.source_path(launch.kernel).parent.name)


def by_kernel(profile: Profile, limits: Limits, mixers: Sequence[Workload]) -> list[dict[str, Any]]:
    """The slowest comes first. The kernels of one kind of mixer share the least time of its workloads."""
    least, taken = defaultdict[Any, float](float), defaultdict[Any, float](float)
    for workload in mixers:
        least["attention" if workload.op == "attention" else "recurrent"] += limits.share(workload, 1)[0]
    groups: dict[tuple[str, str], list[float]] = {}
    for launch, (_, seconds) in zip(profile.launches, profile.times, strict=True):
        mixer = _mixer_of(launch)
        label, floor = (launch.kernel.name, 0.0) if mixer else _described(launch, limits)
        groups.setdefault((label, mixer or label), []).append(seconds)
        least[label] += floor
        taken[mixer or label] += seconds
    rows = [
        {"kernel": label, "launches": len(own), "ms": 1e3 * sum(own), "share": sum(own) / profile.seconds}
        | {"of_limit": least[bound] / max(taken[bound], 1e-9)}
        for (label, bound), own in groups.items()
    ]
    return sorted(rows, key=operator.itemgetter("share"), reverse=True)
