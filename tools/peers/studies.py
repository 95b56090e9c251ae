"""Measurements of linattn's states and start-up. Each returns its figure and a note."""

from __future__ import annotations

import dataclasses
import gc
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import linattn
from linattn.bench.timing import Instance, resident_bytes, stopwatch, upload
from linattn.bench.workloads import Workload
from linattn.memory.page_format import PAGE

Finding = tuple[float, str]

_MIB = 2**20
_CACHES = (
    "XDG_CACHE_HOME",
    "LINATTN_CACHE_DIR",
    "POCL_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "MESA_SHADER_CACHE_DIR",
    "__GL_SHADER_DISK_CACHE_PATH",
)
_IMPORTS = "import numpy.random, linattn.bench.workloads"
_BINDINGS = {"opencl": "linattn.backends.opencl", "vulkan": "linattn.backends.vulkan.driver"}
_FIRST_RESULT = """
import pickle, sys, time
import linattn
workload = pickle.load(sys.stdin.buffer)
inputs = workload.inputs()
out = linattn.run(workload.op, inputs, sys.argv[1], **workload.params)["out"]
print(time.time(), workload.error(inputs, out, None))
"""


def _instance(device: linattn.Device, workload: Workload, **changes: Any) -> Instance:
    workload = dataclasses.replace(workload, **changes)
    past = upload(workload.past_inputs(), device) if workload.past else {}
    return Instance(workload, device, upload(workload.inputs(), device), past)


def _waited(device: linattn.Device, action: Any) -> float:
    device.synchronize()
    return stopwatch(action) + stopwatch(device.synchronize)


def first_result(device: linattn.Device, workload: Workload, earlier: int) -> Finding:
    """Seconds from starting Python to a result on the host. Compile caches hold only `earlier` such runs."""
    with tempfile.TemporaryDirectory() as empty:
        paths = [str(Path(linattn.__file__).parent.parent), *sys.path]
        environment = os.environ | dict.fromkeys(_CACHES, empty) | {"PYTHONPATH": os.pathsep.join(paths)}
        # An installed package has its bytecode, which a checkout may lack.
        environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{empty}/bytecode"}
        subprocess.run(
            [sys.executable, "-c", f"{_IMPORTS}, {_BINDINGS.get(device.backend, 'linattn')}"], env=environment
        )
        command = [sys.executable, "-c", _FIRST_RESULT, device.spec]
        for _ in range(earlier + 1):
            start = time.time()
            done = subprocess.run(command, input=pickle.dumps(workload), capture_output=True, env=environment)
    if done.returncode:
        raise RuntimeError(done.stderr.decode(errors="replace")[-300:])
    end, error = map(float, done.stdout.split()[-2:])
    if not error <= workload.tolerance:
        raise ValueError(f"wrong result: the error is {error:.1e}")
    return end - start, ""


def _peak_bytes(device: linattn.Device, workload: Workload, history: int) -> int:
    """The most memory that a state holds, over a prompt and then four times 64 steps."""
    step = _instance(device, workload, past=100, history=history)
    peak = device.memory_bytes()
    for _ in range(256):
        step.call()
        peak = max(peak, device.memory_bytes())
    step.state = None
    gc.collect()
    return peak - device.memory_bytes()


def history_memory(device: linattn.Device, workload: Workload) -> Finding:
    _peak_bytes(device, workload, 64)  # so that programs and scratch are there before the count starts
    kept, plain = (_peak_bytes(device, workload, history) for history in (64, 0))
    return kept / plain, f"{kept / _MIB:.2f} MiB against {plain / _MIB:.2f}"


def rewind(device: linattn.Device, workload: Workload) -> Finding:
    """Rewinding 8 tokens, at the worst distance from a checkpoint, over prefilling 128."""
    step = _instance(device, workload, past=100, history=64)
    prefill = _instance(device, workload, tokens=128, history=0)

    again = _instance(device, workload, tokens=8, past=0)
    again.state = step.state

    def rewound() -> float:
        seconds = _waited(device, lambda: step.state.rewind(8))
        again.call()
        return seconds

    costs = []
    for _ in range(64):
        step.call()
        pairs = [(rewound(), prefill.wall_seconds()) for _ in range(15)]
        costs.append([statistics.median(column) for column in zip(*pairs, strict=True)])
    worst, whole = max(costs, key=lambda pair: pair[0] / pair[1])
    return worst / whole, f"at worst {1e3 * worst:.3g} ms against {1e3 * whole:.3g}"


def fork(device: linattn.Device, workload: Workload) -> Finding:
    """The whole blocks' worth of memory that a fork of a cache adds."""
    step = _instance(device, workload)
    step.call()
    block = PAGE * workload.nbytes // (workload.past + 1)
    before = device.memory_bytes()
    forks = []
    seconds = _waited(device, lambda: forks.append(step.state.fork()))
    added = device.memory_bytes() - before
    return added // block, f"{added} bytes added in {1e3 * seconds:.3g} ms"


def append(device: linattn.Device, workload: Workload) -> Finding:
    """The mean time to append one token to a cache, over that at a tenth of its length."""
    steps = [_instance(device, workload, past=workload.past // part) for part in (1, 10)]

    def appended(step: Instance) -> float:
        token = {name: step.inputs[name] for name in "kv"}
        calls = (linattn.run("kv_cache_update", token, device, state=step.state) for _ in range(256))
        seconds = _waited(device, lambda: list(calls))
        step.state.rewind(256)
        return seconds / 256

    rounds = [[appended(step) for step in steps] for _ in range(7)]
    long, short = (statistics.median(column) for column in zip(*rounds, strict=True))
    return long / short, f"{1e3 * long:.3g} ms a token against {1e3 * short:.3g}"


def flat_memory(device: linattn.Device, workload: Workload, steps: int) -> Finding:
    """MiB of growth in device and host memory, from the first tenth of the steps to the last."""
    instances = [_instance(device, workload, history=history) for history in (0, 64)]
    peaks = []
    for _ in range(10):
        peak = 0
        for index in range(steps // 10):
            for instance in instances:
                instance.call()
            peak = max(peak, device.runtime.pool.allocated_bytes)
            if index % 64 == 0:
                device.synchronize()
        device.synchronize()
        peaks.append((peak, resident_bytes()))
    on_device, on_host = (
        max(0, last - first) / _MIB for first, last in zip(peaks[0], peaks[-1], strict=True)
    )
    return on_device + on_host, f"device +{on_device:.2f} MiB, host +{on_host:.2f} MiB"
