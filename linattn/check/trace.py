"""Runs a failing case again, one launch at a time, to find the first that goes wrong."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from linattn import dtypes
from linattn.accuracy import relative_error
from linattn.backends.base import Dispatch
from linattn.backends.numpy import NumpyDriver
from linattn.check.guards import GuardedRuntime
from linattn.errors import BackendError
from linattn.runtime import sources
from linattn.runtime.device import Device
from linattn.runtime.graph import Launch
from linattn.runtime.program import Submission

# Two right quantisers may round a tie differently.
_CODE_TOLERANCE = 2e-2
_NOISE = 1e-6


class Divergence(NamedTuple):
    stage: str
    detail: str


def worst_index(result: np.ndarray, reference: np.ndarray) -> tuple[int, ...]:
    """Where two arrays differ most. A NaN counts as the largest difference."""
    with np.errstate(all="ignore"):
        distance = np.abs(result.astype(np.float64) - reference.astype(np.float64))
    return tuple(int(i) for i in np.unravel_index(np.argmax(distance), distance.shape))


class TracingRuntime(GuardedRuntime):
    """Holds each launch to its guards and, given the same inputs, to its kernel's NumPy form."""

    def __init__(self, device: Device, tolerance: float) -> None:
        super().__init__(device)
        self._tolerance = tolerance
        self._first: Divergence | None = None
        self._uncompared: list[str] = []
        self.watcher = self._watch

    def divergence(self) -> Divergence:
        """The first launch seen to be wrong; failing that, the kernels that could not be compared."""
        if self._first:
            return self._first
        if self._uncompared:
            return Divergence(" or ".join(dict.fromkeys(self._uncompared)), "")
        return Divergence("unknown", "each launch is right when it runs alone")

    def _watch(self, submission: Submission) -> None:
        for launch, dispatch in zip(*submission, strict=True):
            self._step(launch, dispatch)

    def _contents(self, dispatch: Dispatch) -> list[np.ndarray]:
        """Host copies of the bindings. Those that share memory on the device share it here."""
        copies: dict[int, np.ndarray] = {}
        for handle, _, _ in dispatch.bindings:
            if id(handle) not in copies:
                copies[id(handle)] = np.empty(self.pool.blocks[id(handle)].nbytes, np.uint8)
                self.driver.read(handle, 0, copies[id(handle)])
        return [copies[id(handle)][base : base + size] for handle, base, size in dispatch.bindings]

    def _step(self, launch: Launch, dispatch: Dispatch) -> None:
        before = [] if self._first else self._contents(dispatch)
        batch = self.driver.prepare([dispatch])
        self.driver.submit([batch])
        self.driver.discard(batch)
        if before and (fault := self._overrun(launch, dispatch) or self._mismatch(launch, dispatch, before)):
            self._first = Divergence(launch.kernel.name, fault)

    def _overrun(self, launch: Launch, dispatch: Dispatch) -> str | None:
        for name, (handle, _, _) in zip(launch.kernel.buffers, dispatch.bindings, strict=True):
            if damage := self.pool.damage(self.pool.blocks[id(handle)]):
                return f"it wrote {damage} of its buffer {name}"
        return None

    def _mismatch(self, launch: Launch, dispatch: Dispatch, expected: list[np.ndarray]) -> str | None:
        kernel = launch.kernel
        before = [memory.copy() for memory in expected]
        try:
            with np.errstate(all="ignore"):
                code = sources.code(kernel, NumpyDriver.caps, launch.constants, launch.features)
                code.body(expected, dispatch.push)
        except (BackendError, NotImplementedError):  # there is no NumPy form, or none for this launch
            self._uncompared.append(kernel.name)
            return None
        scalars = dict(zip(kernel.int_fields, kernel.push.unpack(dispatch.push), strict=False))
        buffers = zip(kernel.buffers, launch.tensors, before, expected, self._contents(dispatch), strict=True)
        outputs = []
        for name, tensor, *memories in buffers:
            if tensor is not None and name not in kernel.reads:
                old, want, got = (memory.view(tensor.dtype)[scalars[f"{name}_at"] :] for memory in memories)
                # Only what the NumPy form wrote counts: a kernel may also fill padding that nothing reads.
                bits = f"u{tensor.dtype.itemsize}"
                written = np.flatnonzero(
                    (old.view(bits) != want.view(bits)) & np.isfinite(want.astype(float))
                )
                outputs.append(
                    (name, tensor.dtype, written, got[written].astype(float), want[written].astype(float))
                )
        largest = max(
            (np.linalg.norm(want) for _, kind, _, _, want in outputs if kind in dtypes.FLOATS), default=0
        )
        for name, kind, written, got, want in outputs:
            tolerance = max(self._tolerance, dtypes.TOLERANCES.get(kind, _CODE_TOLERANCE))
            # One output may hold what rounding left out of another, and is then noise itself.
            if relative_error(got, want) > tolerance and not np.linalg.norm(got - want) < _NOISE * largest:
                at = worst_index(got, want)
                return f"element {written[at]} of its buffer {name} is {got[at]:g}, not {want[at]:g}"
        return None
