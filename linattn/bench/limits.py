"""Measures the memory bandwidth and the arithmetic rates that bound every workload on a device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.bench import noise
from linattn.bench.timing import COLD_BYTES, device_seconds, repeat, stopwatch
from linattn.bench.workloads import Workload
from linattn.operators.probes import PROBE_COPY, PROBE_FMA, PROBE_MATRIX
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.program import Program

_MOST_ROUNDS = 4096
_LAUNCH_SECONDS = 0.004


class Limits(NamedTuple):
    copy: float  # bytes read and written per second
    fma: float  # float32 operations per second
    matrix: float | None  # 16-bit operations per second on matrix units
    noise: Sequence[str] = ()  # why they should not be trusted

    def share(self, workload: Workload, seconds: float) -> tuple[float, str]:
        """The least time that the device's limits allow, over `seconds`, and which limit sets it."""
        rate = max(self.fma, self.matrix or 0) if workload.dtype.itemsize == 2 else self.fma
        floor, bound = max((workload.nbytes / self.copy, "memory"), (workload.flops / rate, "arithmetic"))
        return floor / seconds, bound


def _rates(amount: float, measure: Callable[[], float]) -> list[float]:
    return [amount / seconds for seconds in repeat(measure, 0.1)]


def _limits(copy: list[float], fma: list[float], matrix: list[float]) -> Limits:
    """A limit is the best of its samples."""
    doubts = noise.of_samples({"copy": copy, "float32": fma, "matrix units": matrix})
    return Limits(max(copy), max(fma), max(matrix, default=None), doubts)


def _launch(device: Device, program: Program, *buffers: Buffer) -> float:
    return device_seconds(device, lambda: device.runtime.run(program, buffers))


def _copy_rates(device: Device, words: np.ndarray) -> list[float]:
    graph = Graph(device)
    run = 256 if device.kind == "cpu" else 1
    words = words[: device.capacity(dtypes.INT32) // (4 * run) * (4 * run)]
    source, target = (graph.external(dtypes.INT32, words.size) for _ in range(2))
    graph.launch_items(PROBE_COPY, words.size // (4 * run), source=source, target=target, RUN=run)
    program, first = Program(graph), device.runtime.upload(words, exact=True)
    # A CPU also reads the memory that it writes, so there a state updated in place moves faster.
    ways = (
        _rates(2 * words.nbytes, functools.partial(_launch, device, program, first, second))
        for second in (device.runtime.pool.take(words.nbytes, exact=True), first)
    )
    return max(ways, key=max)


def _loop_rates(device: Device, kernel: Kernel, flops: float, **given: Any) -> list[float]:
    """Of a kernel that does `flops` per invocation and round. The rounds grow to fill a launch."""
    items = 2**19 if device.kind == "gpu" else 2**12
    result = device.runtime.pool.take(4 * items)

    def launcher(rounds: int) -> Callable[[], float]:
        graph = Graph(device)
        graph.launch_items(
            kernel, items, result=graph.external(dtypes.FLOAT32, items), rounds=rounds, **given
        )
        return functools.partial(_launch, device, Program(graph), result)

    rounds, launch = 4, launcher(4)
    launch()  # some drivers compile at the first launch
    while rounds < _MOST_ROUNDS and min(launch(), launch()) < _LAUNCH_SECONDS:
        rounds *= 2
        launch = launcher(rounds)
    return _rates(flops * items * rounds, launch)


def _host_limits(words: np.ndarray) -> Limits:
    target, square = np.empty_like(words), np.random.default_rng(0).random((1024, 1024), np.float32)
    copy = _rates(2 * words.nbytes, lambda: stopwatch(lambda: np.copyto(target, words)))
    return _limits(copy, _rates(2 * 1024**3, lambda: stopwatch(lambda: square @ square)), [])


def measure(device: Device) -> Limits:
    caps = device.caps
    nbytes = COLD_BYTES if device.kind == "gpu" else COLD_BYTES // 2
    words = np.resize(np.random.default_rng(0).integers(2**31, size=2**16 + 1, dtype=np.int32), nbytes // 4)
    if caps.language == "host":
        return _host_limits(words)
    # How many chains fill the pipelines without spilling depends on the register file.
    lanes, counts = (16, (6, 12)) if "cpu" in caps.features else (4, (3, 8))
    ways = (
        _loop_rates(device, PROBE_FMA, 16.0 * lanes * chains, factor=0.999, step=0.37, CHAINS=chains)
        for chains in counts
    )
    fma, matrix = max(ways, key=max), []
    if device.fits(PROBE_MATRIX, 128, CHAINS=4, LAYOUT=0):
        flops = 4 * 2.0 * caps.matrix_tile**3 / caps.subgroup_size
        matrix = _loop_rates(device, PROBE_MATRIX, flops, CHAINS=4, LAYOUT=0)
    return _limits(_copy_rates(device, words), fma, matrix)
