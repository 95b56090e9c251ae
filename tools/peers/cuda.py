"""Timing on a CUDA device, and PyTorch's attention kernels there."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from linattn.bench.timing import COLD_BYTES, copies, repeat, stopwatch
from linattn.bench.workloads import Attention, Workload
from peers.contender import Entry, attempt, sample
from peers.torch_common import Call, Maker, attention, attention_ways

DEVICE = "cuda"

_KERNELS = {
    "flash": ("PyTorch flash", SDPBackend.FLASH_ATTENTION),
    "cudnn": ("cuDNN", SDPBackend.CUDNN_ATTENTION),
    "efficient": ("PyTorch memory-efficient", SDPBackend.EFFICIENT_ATTENTION),
}


@functools.cache
def _sweep() -> Tensor:
    return torch.ones(COLD_BYTES // 4, device=DEVICE)


class _Graph:
    """Calls captured as one CUDA graph."""

    def __init__(self, calls: Sequence[Call]) -> None:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            calls[0]()
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=side):
            self._outputs = [call() for call in calls]
        self._calls = calls  # they own the graph's inputs

    def seconds(self) -> float:
        """One call's share of a replay that starts with a flushed L2 cache."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Reading leaves no dirty lines for the peer to write back. It also keeps the device busy
        # while the host launches the graph, so that the launch is not timed.
        for _ in range(4):
            _sweep().sum()
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / len(self._calls)


class CudaEntry(Entry):
    """Each way returns its first result and a maker of calls. All run inside `context`."""

    def __init__(
        self,
        workload: Workload,
        ways: Mapping[str, Callable[[], tuple[Tensor, Maker]]],
        context: Callable[[], Any] = contextlib.nullcontext,
    ) -> None:
        torch.set_grad_enabled(False)
        self._context, self._copies = context, copies(workload.nbytes)
        with context():
            working = attempt(ways)
        self.samples = [sample(out.cpu().numpy()) for out, _ in working.values()]
        self._makers = {name: make for name, (_, make) in working.items()}
        self._graphs: dict[str, _Graph] = {}

    def _captured(self, make: Maker, count: int) -> _Graph:
        return _Graph([make() for _ in range(count)])

    def measure(self, metric: str, seconds: float) -> dict[str, list[float]]:
        with self._context():
            if metric == "call":
                return {name: _wall_times(make(), seconds) for name, make in self._makers.items()}
            # Alone, a short call also pays for the events around it. In rotation it does not, as
            # linattn does not, so both are timed and the peer gets the better.
            self._graphs = self._graphs or attempt(
                {
                    f"{name}, {method}": functools.partial(self._captured, make, count)
                    for name, make in self._makers.items()
                    for method, count in (("alone", 1), ("rotated", self._copies))
                }
            )
        share = seconds / len(self._graphs)
        repeat(next(iter(self._graphs.values())).seconds, seconds / 4)  # brings the clocks up
        return {name: repeat(graph.seconds, share, least=7) for name, graph in self._graphs.items()}


def _wall_times(call: Call, seconds: float) -> list[float]:
    def waited() -> None:
        call()
        torch.cuda.synchronize()

    waited()
    return repeat(functools.partial(stopwatch, waited), seconds)


def enter(contender: str, workload: Workload) -> Entry:
    assert isinstance(workload, Attention)

    def started(way: str) -> tuple[Tensor, Maker]:
        make = attention(workload, way, DEVICE)
        return make()(), make

    ways = {way: functools.partial(started, way) for way in attention_ways(workload)}
    if contender == "efficient":  # it has no grouped heads
        del ways["grouped"]
    return CudaEntry(workload, ways, lambda: sdpa_kernel(_KERNELS[contender][1]))


def describe(contender: str) -> dict[str, object]:
    version = torch.backends.cudnn.version() if contender == "cudnn" else torch.__version__
    return {"name": _KERNELS[contender][0], "version": str(version), "device": torch.cuda.get_device_name()}
