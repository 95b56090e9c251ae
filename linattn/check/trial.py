"""Runs one case on one device and judges it."""

from __future__ import annotations

import math
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from linattn import dtypes
from linattn.accuracy import relative_error
from linattn.check.case import Arrays, Case
from linattn.check.guards import GuardedRuntime
from linattn.check.trace import TracingRuntime, worst_index
from linattn.check.variants import NATIVE, launches
from linattn.errors import Error
from linattn.operators.base import OPS
from linattn.runtime.device import Device


@dataclass
class Result:
    """One row of the report. `status` is "ok", "mismatch" or, if the case could not run, "error"."""

    op: str
    device: str
    case: str
    error: float | None = None  # None if the output is not finite, or there is none
    tolerance: float | None = None
    ok: bool = False
    status: str = "error"
    kernels: list[str] = field(default_factory=list)
    message: str = ""
    stage: str | None = None
    output: str | None = None
    index: list[int] | None = None
    command: str | None = None


def label(case: Case, variant: str) -> str:
    return case.name if variant == NATIVE else f"{case.name}/{variant}"


def announce(case: Case, variant: str, device: Device) -> Result:
    """What is known of a case before it runs, and all that will be if the driver crashes."""
    result = Result(case.op, device.spec, label(case, variant))
    inputs = case.inputs()
    first = next(inputs[name] for name in OPS[case.op].inputs if name in inputs)
    dtype = dtypes.FLOAT16 if case.params.get("round_x") else first.dtype
    result.tolerance = dtypes.TOLERANCES.get(dtype, dtypes.TOLERANCES[dtypes.FLOAT32])
    try:
        result.kernels = list(dict.fromkeys(x.kernel.name for x in launches(case, inputs, device)))
    except Error as error:
        result.message = str(error)
    return result


def _compare(result: Result, case: Case, outputs: Arrays, expected: Arrays) -> list[str]:
    """Notes the error of the output that is nearest its tolerance. Returns the faults."""
    assert result.tolerance is not None
    tolerances = dict.fromkeys(outputs, result.tolerance) | case.tolerances()
    errors = {name: relative_error(outputs[name], expected[name]) for name in outputs}
    name = max(errors, key=lambda name: errors[name] / tolerances[name])
    result.error = errors[name] if math.isfinite(errors[name]) else None
    result.tolerance = tolerances[name]
    if errors[name] <= tolerances[name]:
        return []
    got, want = outputs[name], np.asarray(expected[name])
    if got.shape != want.shape:
        return [f"{name} has shape {list(got.shape)}, not {list(want.shape)}"]
    at = worst_index(got, want)
    result.output, result.index = name, list(at)
    fault = f"{name}{result.index} is {float(got[at]):g}, not {float(want[at]):g}"
    return [fault + " (unwritten, or computed from memory that was)" * math.isnan(got[at])]


def _judge(result: Result, case: Case, device: Device) -> None:
    inputs, tolerance = case.inputs(), result.tolerance
    assert tolerance is not None
    with closing(GuardedRuntime(device)) as runtime:
        outputs = case.run(inputs, runtime.device)
        damage = runtime.damage()
    with np.errstate(all="ignore"):
        expected = case.expected(inputs, outputs)
    if not all(np.isfinite(np.asarray(expected[name], float)).all() for name in outputs):
        result.message = "the reference is not finite for these inputs, so there is nothing to compare"
        return
    faults = _compare(result, case, outputs, expected)
    if damage:
        faults.append(f"a guard was overwritten {damage} of a buffer")
    # Only a case that kept within its guards is given the user's own path, where memory has none.
    if not faults:
        again = case.run(inputs, device)
        differing = [name for name in outputs if again[name].tobytes() != outputs[name].tobytes()]
        if differing:
            faults = [f"a second run gave other bits in {', '.join(differing)}"]
            faults += _compare(result, case, again, expected)
    if faults:
        with closing(TracingRuntime(device, tolerance)) as tracer:
            case.run(inputs, tracer.device)
            result.stage, detail = tracer.divergence()
        faults += [f"{result.stage}: {detail}"] * bool(detail)
    result.ok, result.status, result.message = not faults, "mismatch" if faults else "ok", "; ".join(faults)


def judge(result: Result, case: Case, device: Device) -> Result:
    """Runs an announced case and completes its result."""
    try:
        _judge(result, case, device)
    except Error as error:
        result.message = str(error)
    return result


def check(case: Case, device: Device) -> Result:
    """Runs a case on a device, in this process."""
    return judge(announce(case, NATIVE, device), case, device)
