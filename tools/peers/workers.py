"""Each contender runs in a process of its own, so that a crash or a hang costs one figure."""

from __future__ import annotations

import gc
import importlib
import multiprocessing
import traceback
import warnings
from typing import Any

from linattn.bench.workloads import Workload
from peers.contender import Entry

# The module of each peer. Any other contender is a linattn device.
PEERS = {
    "onnxruntime": "ort",
    "pytorch": "torch_cpu",
    "fla": "fla_peer",
    "flash": "cuda",
    "cudnn": "cuda",
    "efficient": "cuda",
}


class WorkerError(Exception):
    """A contender raised, crashed or ran out of time."""


class _Server:
    """The requests that a worker's process answers."""

    def __init__(self, contender: str) -> None:
        self._contender = contender
        self._module = importlib.import_module(f"peers.{PEERS.get(contender, 'ours')}")
        self._entries: dict[Workload, Entry] = {}

    def call(self, function: str, *args: Any) -> Any:
        """Calls a function of the contender's module, if it has one of that name."""
        found = getattr(self._module, function, None)
        return found and found(self._contender, *args)

    def enter(self, workload: Workload) -> tuple[Any, float | None]:
        if workload not in self._entries:
            self._entries[workload] = self._module.enter(self._contender, workload)
        return self._entries[workload].samples, self._entries[workload].error

    def measure(self, workload: Workload, metric: str, seconds: float) -> dict[str, list[float]]:
        return self._entries[workload].measure(metric, seconds)

    def keep(self, workloads: set[Workload]) -> None:
        if not self._entries.keys() <= workloads:
            self._entries = {each: entry for each, entry in self._entries.items() if each in workloads}
            gc.collect()

    def study(self, name: str, *args: Any) -> tuple[float, str]:
        import linattn
        from peers import studies

        return getattr(studies, name)(linattn.device(self._contender), *args)


def _serve(connection: Any, contender: str) -> None:
    warnings.simplefilter("ignore")
    server = None
    while True:
        try:
            request, *args = connection.recv()
        except EOFError:
            return
        try:
            server = server or _Server(contender)
            connection.send((True, getattr(server, request)(*args)))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            connection.send((False, f"{type(error).__name__}: {error} ({place.name}:{place.lineno})"))


class Worker:
    """Starts its process when first asked, and again after a crash, but not after a second one."""

    def __init__(self, contender: str) -> None:
        self.contender = contender
        self._process: Any = None
        self._losses: list[str] = []

    @property
    def running(self) -> bool:
        return self._process is not None

    def send(self, *request: Any) -> None:
        if len(self._losses) > 1:
            return
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self.contender), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._connection.send(request)
        except OSError:  # `receive` finds it dead
            return

    def _lose(self, reason: str) -> WorkerError:
        self.stop()
        self._losses.append(reason)
        return WorkerError(reason)

    def receive(self, timeout: float) -> Any:
        if self._process is None:
            raise WorkerError(f"given up after: {'; '.join(self._losses)}")
        try:
            if not self._connection.poll(timeout):
                raise self._lose(f"no answer in {timeout:.0f} s")
            ok, answer = self._connection.recv()
        except (EOFError, OSError):
            self._process.join(5)
            raise self._lose(f"its process ended with status {self._process.exitcode}") from None
        if ok:
            return answer
        # After these, every later call on the same context fails too.
        if "CUDA error" in answer or "unusable until" in answer:
            raise self._lose(answer)
        raise WorkerError(answer)

    def ask(self, timeout: float, *request: Any) -> Any:
        self.send(*request)
        return self.receive(timeout)

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join(10)
            self._connection.close()
            self._process = None
