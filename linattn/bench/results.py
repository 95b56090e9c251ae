"""One workload's figures on one device, as the fields of `linattn-bench --json`."""

from __future__ import annotations

import math
import statistics
from typing import Any

from linattn.bench import noise
from linattn.bench.limits import Limits
from linattn.bench.timing import Bench
from linattn.bench.workloads import Workload
from linattn.errors import Error
from linattn.runtime.device import Device


def measure(
    name: str, workload: Workload, device: Device, limits: Limits, seconds: float, kernels: bool
) -> dict[str, Any]:
    """A result that is wrong, or could not be computed, has a `failure` and no times."""
    result: dict[str, Any] = {"workload": name, "op": workload.op, "device": device.spec}
    result |= {"shape": str(workload), "ok": False, "error": None, "tolerance": workload.tolerance}
    try:
        bench = Bench(workload, device)
        result["error"] = bench.error if math.isfinite(bench.error) else None
        if not bench.ok:
            return result | {"failure": f"wrong result: the error is {bench.error:.1e}; run linattn-check"}
        samples = {"device ms": bench.device_times(seconds), "call ms": bench.wall_times(seconds / 2)}
        if kernels:
            result["kernels_ms"] = {kernel: 1e3 * each for kernel, each in bench.kernel_times().items()}
    except Error as error:
        return result | {"failure": str(error)}
    on_device, wall = map(statistics.median, samples.values())
    share, bound = limits.share(workload, on_device)
    return result | {
        "ok": True,
        "device_ms": 1e3 * on_device,
        "call_ms": 1e3 * wall,
        "gb_per_s": workload.nbytes / on_device / 1e9,
        "gflop_per_s": workload.flops / on_device / 1e9,
        "share": share,
        "bound": bound,
        "noise": noise.of_samples(samples) + noise.of_shares({"device ms": share}),
    }
