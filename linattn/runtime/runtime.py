"""Everything that one opened device keeps: memory, pipelines and recorded batches."""

from __future__ import annotations

import functools
import itertools
import operator
import threading
from collections import OrderedDict
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from linattn.backends.base import Capabilities, Dispatch, Driver
from linattn.runtime import sources
from linattn.runtime.buffers import Buffer, Pool
from linattn.runtime.graph import Launch
from linattn.runtime.program import Plan, submissions
from linattn.runtime.window import Window

_RECORDED_BATCHES = 1024
_NO_VALUES: Mapping[str, Any] = {}
_key = operator.attrgetter("key")


@dataclass
class Profile:
    """Device time, as (kernel name, seconds) for each launch or for each submission."""

    each: bool
    times: list[tuple[str, float]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.times)


class Template(NamedTuple):
    """A queued launch without its scratch memory and without the buffers that differ from call to call."""

    plan: Plan
    bound: list[Any]
    holes: list[tuple[int, str]]  # those buffers' places in `bound`, and their names
    values: tuple[Any, ...]


def as_bytes(data: np.ndarray) -> np.ndarray:
    return data.reshape(-1).view(np.uint8)


def launches_key(pending: list[Any]) -> tuple[Any, ...]:
    """Equal for launches that become the same dispatches."""
    parts = []
    for plan, bound, values in pending:
        parts.append((plan.serial, values, *map(_key, bound)))
    return tuple(parts)


class Runtime:
    """Launches wait in `pending` until `flush` submits them together. Hold `lock` across both."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.lock = threading.RLock()
        self.pool = Pool(driver, self.lock)
        self.serials = itertools.count()
        self.pending: list[tuple[Plan, list[Buffer], tuple[Any, ...]]] = []
        self.pipelines: dict[tuple[Any, ...], Any] = {}
        self.submitted = 0  # submissions so far
        self._scratch: dict[int, Buffer | None] = {}
        self._absent = self.pool.take(256, reuse=False)
        self._recorded: OrderedDict[tuple[Any, ...], list[Any]] = OrderedDict()
        self._profile: Profile | None = None

    @functools.cached_property
    def window(self) -> Window | None:
        return Window(self.driver) if self.pool.borrows else None

    def pipeline(self, launch: Launch, caps: Capabilities) -> Any:
        key = (launch.kernel, launch.constants, launch.features)
        with self.lock:
            if key not in self.pipelines:
                program = sources.program(launch.kernel, caps, launch.constants, launch.features)
                self.pipelines[key] = self.driver.compile(program)
            return self.pipelines[key]

    def upload(self, data: np.ndarray, reuse: bool = True) -> Buffer:
        """A new buffer that holds a copy of a contiguous array."""
        with self.lock:
            buffer = self.pool.take(data.nbytes, reuse)
            if data.size:
                self.driver.write(buffer.memory.handle, buffer.offset, as_bytes(data))
            return buffer

    def write(self, buffer: Buffer, data: np.ndarray, offset: int = 0) -> None:
        """Copies a contiguous array into a buffer, after all launches so far."""
        with self.lock:
            self.flush()
            if data.size:
                self.driver.write(buffer.memory.handle, buffer.offset + offset, as_bytes(data))

    def read(self, buffer: Buffer, shape: tuple[int, ...], dtype: np.dtype, offset: int = 0) -> np.ndarray:
        """A host copy of a buffer from a byte offset on, after all launches so far."""
        out = np.empty(shape, dtype)
        self.read_into(buffer, as_bytes(out), offset)
        return out

    def read_into(self, buffer: Buffer, out: np.ndarray, offset: int = 0) -> None:
        with self.lock:
            self.flush()
            if out.size:
                self.driver.read(buffer.memory.handle, buffer.offset + offset, out)

    def launch(
        self, plan: Plan, buffers: Mapping[str, Buffer], values: Mapping[str, Any] = _NO_VALUES
    ) -> None:
        """Queues a plan with its external buffers and the values of its `Var`s."""
        bound = [buffers[name] for name in plan.externals]
        if plan.scratch_sizes:
            bound += map(self._scratch_slot, itertools.count(), plan.scratch_sizes)
        given = tuple([values[name] for name in plan.variables]) if plan.variables else ()
        self.pending.append((plan, bound, given))

    def templates(self, first: int, varying: Container[str]) -> list[Template]:
        """The pending launches from number `first` on, for `relaunch`."""
        return [
            Template(
                plan,
                [None if name in varying else x for name, x in zip(plan.externals, bound, strict=False)],
                [(index, name) for index, name in enumerate(plan.externals) if name in varying],
                values,
            )
            for plan, bound, values in self.pending[first:]
        ]

    def relaunch(self, templates: list[Template], buffers: Mapping[str, Buffer]) -> None:
        """Queues the same launches again, which costs less than `launch`."""
        for plan, bound, holes, values in templates:
            bound = bound.copy()
            for index, name in holes:
                bound[index] = buffers[name]
            if plan.scratch_sizes:
                bound += map(self._scratch_slot, itertools.count(), plan.scratch_sizes)
            self.pending.append((plan, bound, values))

    def _scratch_slot(self, slot: int, nbytes: int) -> Buffer:
        """All plans share the scratch slots, which only grow, so that recorded batches stay valid."""
        buffer = self._scratch.get(slot)
        if buffer is None or buffer.nbytes < nbytes:
            buffer = self._scratch[slot] = None
            buffer = self._scratch[slot] = self.pool.take(nbytes, reuse=False)
        return buffer

    @property
    def scratch_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._scratch.values() if buffer)

    def _submissions(self, pending: list[Any]) -> list[tuple[list[str], list[Dispatch]]]:
        steps = (
            step for plan, bound, values in pending for step in plan.dispatches(bound, values, self._absent)
        )
        return submissions(steps, min(plan.caps.max_work for plan, _, _ in pending))

    def flush(self) -> None:
        """Submits the pending launches, from recorded batches if the same ones ran before."""
        pending = self.pending
        if not pending:
            return
        self.pending = []
        driver = self.driver
        if self._profile is not None:
            for names, dispatches in self._submissions(pending):
                # Independent launches could overlap, and then look faster than one is alone.
                dispatches = [dispatch._replace(barrier=True) for dispatch in dispatches]
                labels = names if self._profile.each else [" ".join(dict.fromkeys(names))]
                self._profile.times += zip(labels, driver.time(dispatches, self._profile.each), strict=True)
            return
        key = launches_key(pending)
        batches = self._recorded.get(key)
        if batches is not None:
            self._recorded.move_to_end(key)
            self._submit(batches)
            return
        batches = [driver.prepare(dispatches) for _, dispatches in self._submissions(pending)]
        self._recorded[key] = batches
        try:
            self._submit(batches)
        finally:
            if any(buffer.memory.serial < 0 for _, bound, _ in pending for buffer in bound):
                self._forget(key)
            elif len(self._recorded) > _RECORDED_BATCHES:
                self._forget(next(iter(self._recorded)))

    def _submit(self, batches: list[Any]) -> None:
        for batch in batches:
            self.driver.submit(batch)
        self.submitted += len(batches)

    def _forget(self, key: tuple[Any, ...]) -> None:
        for batch in self._recorded.pop(key):
            self.driver.discard(batch)

    def synchronize(self) -> None:
        with self.lock:
            self.flush()
            self.driver.synchronize()
            self.pool.collect()

    def trim(self) -> None:
        """Returns scratch memory, idle buffers and recorded batches to the driver."""
        with self.lock:
            self.flush()
            self._scratch = {}
            for key in list(self._recorded):
                self._forget(key)
            self.pool.trim()

    @contextmanager
    def profile(self, each: bool = True) -> Iterator[Profile]:
        """Within the block every submission is timed on the device, and waited for."""
        with self.lock:
            self._profile = Profile(each)
            try:
                yield self._profile
            finally:
                self._profile = None
