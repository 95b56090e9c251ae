"""Runs the rows: the contenders set up side by side, and are then timed in turn."""

from __future__ import annotations

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from linattn.accuracy import relative_error
from linattn.bench import noise
from linattn.bench.workloads import Workload
from peers.contender import cores
from peers.rows import Row
from peers.workers import Worker, WorkerError

_COMPILERS = 10
_COMPILE_SECONDS = 80
_TUNE_SECONDS = 300
_LARGEST_WARMED = 2**29
_IN_BYTES = ("scratch", "peak")


def _together(requests: Mapping[Worker, tuple[Any, ...]], timeout: float) -> dict[Worker, Any]:
    """Each worker's answer, or its `WorkerError`."""
    for worker, request in requests.items():
        worker.send(*request)
    return _answers(requests, time.monotonic() + timeout)


def _answers(workers: Iterable[Worker], end: float) -> dict[Worker, Any]:
    answers: dict[Worker, Any] = {}
    for worker in workers:
        try:
            answers[worker] = worker.receive(max(1, end - time.monotonic()))
        except WorkerError as error:
            answers[worker] = error
    return answers


def _workloads(row: Row) -> list[Workload]:
    return [row.workload] if row.against is None else [row.workload, row.against]


def _quotient(top: float, bottom: float) -> float | None:
    """Nothing over nothing has not grown."""
    return top / bottom if bottom else None if top else 1.0


class Contest:
    def __init__(self, devices: Sequence[str], rows: Sequence[Row], gpu: bool, seconds: float) -> None:
        self.devices, self._rows, self._gpu, self._seconds = list(devices), list(rows), gpu, seconds
        self._timeout = 45 if gpu else 600
        peers = dict.fromkeys(peer for row in rows for peer in row.peers)
        self._workers = {name: Worker(name) for name in [*devices, *peers]}

    def close(self) -> None:
        for worker in self._workers.values():
            worker.stop()

    def _entered(self, contender: str) -> list[Workload]:
        rows = [row for row in self._rows if contender in (*self.devices, *row.peers)]
        listed = dict.fromkeys(workload for row in rows for workload in _workloads(row))
        return [workload for workload in listed if workload.nbytes <= _LARGEST_WARMED]

    def start(self) -> dict[str, Any]:
        """Lets every contender compile and tune before anything is timed. Returns what each one is."""
        warming = {
            worker: ("call", "warm", [] if name == "fla" or not self._gpu else self._entered(name))
            for name, worker in self._workers.items()
        }
        fla = self._workers.get("fla")
        shares = min(_COMPILERS, cores() - len(self.devices) - 1) if fla else 0
        compilers = {
            Worker("fla"): ("call", "precompile", self._entered("fla"), share, shares)
            for share in range(shares if shares > 1 else 0)
        }
        for worker, request in compilers.items():
            worker.send(*request)
        end = time.monotonic() + _COMPILE_SECONDS
        _together(warming, _TUNE_SECONDS)
        for worker, answer in _answers(compilers, end).items():
            worker.stop()
            if isinstance(answer, WorkerError):
                print(f"compiling ahead for fla failed, so its tuning is slower: {answer}"[:300], flush=True)
        if fla:
            _together({fla: ("call", "warm", self._entered("fla"))}, _TUNE_SECONDS)  # a failure recurs later
        about = {}
        for name, worker in self._workers.items():
            answer = _together({worker: ("call", "describe")}, self._timeout)[worker]
            about[name] = {"failure": str(answer)} if isinstance(answer, WorkerError) else answer
        return about

    def _check(self, row: Row, figures: dict[str, dict[str, Any]]) -> None:
        """Sets the row up. linattn is held to the reference, and each peer to linattn."""
        for workload in _workloads(row):
            live = [self._workers[name] for name, figure in figures.items() if "failure" not in figure]
            ours = None
            for worker, answer in _together(dict.fromkeys(live, ("enter", workload)), self._timeout).items():
                figure = figures[worker.contender]
                if isinstance(answer, WorkerError):
                    figure["failure"] = str(answer)
                    continue
                samples, error = answer
                if error is not None:
                    figure["error"] = max(error, figure.get("error", 0))
                if ours is not None:
                    difference = max(relative_error(each, ours) for each in samples)
                    figure["difference"] = difference if math.isfinite(difference) else None
                    if difference > 2 * workload.tolerance:  # either may be off by the tolerance
                        figure["failure"] = f"its result differs from linattn's by {difference:.1e}"
                elif worker.contender in self.devices:
                    ours = samples[0]

    def _rounds(self, row: Row) -> int:
        """A shared CPU's speed drifts within seconds, so there the contenders take many turns."""
        if not self._seconds or row.metric in _IN_BYTES:
            return 1
        if row.workload.nbytes > _LARGEST_WARMED:
            return 1 if self._gpu else 8
        return 2 if self._gpu else 20

    def _time(self, row: Row, figures: dict[str, dict[str, Any]]) -> None:
        self._check(row, figures)
        samples: dict[Any, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for _ in range(self._rounds(row)):
            for name, figure in figures.items():
                for workload in _workloads(row) * ("failure" not in figure):
                    if not self._gpu:
                        time.sleep(0.1)  # the last contender's threads are still spinning
                    try:
                        request = ("measure", workload, row.metric, self._seconds)
                        for way, values in self._workers[name].ask(self._timeout, *request).items():
                            samples[name, workload][way] += values
                    except WorkerError as error:
                        figure["failure"] = str(error)
        scale, unit = (2**-20, "MiB") if row.metric in _IN_BYTES else (1e3, "ms")
        for name, figure in figures.items():
            if "failure" in figure:
                continue
            medians = [
                {way: scale * statistics.median(values) for way, values in samples[name, workload].items()}
                for workload in _workloads(row)
            ]
            best = [min(ways.values()) for ways in medians]
            figure["noise"] = [
                reason
                for workload, ways in zip(_workloads(row), medians, strict=True)
                for way in [min(ways, key=ways.__getitem__)]
                for reason in noise.of_samples({way: samples[name, workload][way]})
            ]
            if row.against is None:
                figure |= {"value": best[0], "ways": medians[0]}
                continue
            figure |= {"value": _quotient(*best), "note": f"{best[0]:.4g} {unit} against {best[1]:.4g}"}
            if figure["value"] is None:
                figure["failure"] = figure["note"]

    def _study(self, row: Row, figures: dict[str, dict[str, Any]]) -> None:
        function, *args = row.study
        for name, figure in figures.items():
            try:
                answer = self._workers[name].ask(self._timeout, "study", function, row.workload, *args)
                figure["value"], figure["note"] = answer
            except WorkerError as error:
                figure["failure"] = str(error)

    def run(self, row: Row) -> dict[str, Any]:
        """One row's record. Rows must be run in the order in which they were given."""
        start = time.monotonic()
        figures: dict[str, dict[str, Any]] = {name: {"value": None} for name in [*self.devices, *row.peers]}
        (self._study if row.study else self._time)(row, figures)
        later = self._rows[self._rows.index(row) + 1 :]
        needed = {workload for each in later if not each.study for workload in _workloads(each)}
        _together({w: ("keep", needed) for w in self._workers.values() if w.running}, self._timeout)
        return {
            "name": row.name,
            "work": row.work,
            "shape": str(row.workload),
            "metric": row.study[0] if row.study else row.metric,
            "unit": row.unit,
            "linattn": {name: figures[name] for name in self.devices},
            "peers": {name: figures[name] for name in row.peers},
            "seconds": round(time.monotonic() - start, 1),
        }
