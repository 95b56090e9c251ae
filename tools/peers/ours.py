"""linattn as a contender."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import linattn
from linattn.bench import limits
from linattn.bench.timing import Bench, Instance
from linattn.bench.workloads import Workload
from linattn.check.variants import variants
from peers.contender import Entry, peak_bytes, sample

if TYPE_CHECKING:
    from linattn.bench.model import ModelBench


class Ours(Entry):
    def __init__(self, spec: str, workload: Workload) -> None:
        self._device = linattn.device(spec)
        # On a CPU the peers take and return host arrays, so linattn does too.
        self._bench = bench = Bench(workload, self._device, resident=self._device.kind == "gpu")
        if not bench.ok:
            raise ValueError(f"wrong result: the error is {bench.error:.1e}; at most {workload.tolerance}")
        self.samples, self.error = [sample(bench.out)], bench.error

    def measure(self, metric: str, seconds: float) -> dict[str, list[float]]:
        if metric == "scratch":
            self._device.trim()
            out = self._bench.first.call()  # held, so that the pool's idle memory is what the call gave back
            self._device.synchronize()
            scratch = self._device.runtime.scratch_bytes + self._device.runtime.pool.idle_bytes
            del out
            return {"scratch": [scratch]}
        if metric == "peak":
            self._device.trim()
            return {"call": [peak_bytes(self._bench.first.call)]}
        if metric == "device":
            return {"rotated": self._bench.device_times(seconds)}
        return {"call": self._bench.wall_times(seconds)}


def enter(contender: str, workload: Workload) -> Entry:
    return Ours(contender, workload)


def describe(spec: str) -> dict[str, object]:
    device = linattn.device(spec)
    return {"name": device.name, "version": device.info.driver, "limits": limits.measure(device)._asdict()}


def warm(spec: str, workloads: list[Workload]) -> None:
    """Compiles the kernels. A failure is left for the workload's own row to report."""
    for workload in workloads:
        try:
            past = workload.past_inputs() if workload.past else {}
            Instance(workload, linattn.device(spec), workload.inputs(), past).call()
        except linattn.Error:
            continue


_models: dict[str, ModelBench] = {}


def time_model(spec: str, names: Sequence[str], seconds: float) -> dict[str, Any]:
    results = [_models[spec].measure(name, seconds, None) for name in names]
    if failures := [f"{each['workload']}: {each['failure']}" for each in results if not each["ok"]]:
        return {"failure": "; ".join(failures)}
    fields = {"rates": "tokens_per_s", "noise": "noise"}
    return {name: {each["workload"]: each[key] for each in results} for name, key in fields.items()}


def load_model(spec: str, source: str, names: Sequence[str], has_matrix_units: bool) -> dict[str, Any]:
    from linattn.bench.model import ModelBench, work_of

    device = linattn.device(spec)
    if not has_matrix_units:
        device = variants(device).get("no-matrix", device)
    _models[spec] = ModelBench(linattn.load_model(source, device))
    for name in names:
        _models[spec].rehearse(work_of(name, device.kind))
    return {"name": device.name, "version": device.info.driver}
