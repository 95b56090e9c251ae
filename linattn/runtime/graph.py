"""Launches over tensors. Ops add to a graph, and a `Program` is made from it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.errors import BackendError, InputError
from linattn.integers import ceil_div
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor

if TYPE_CHECKING:
    from linattn.runtime.device import Device


class Launch(NamedTuple):
    kernel: Kernel
    constants: tuple[int, ...]  # the values of `kernel.all_constants`
    features: frozenset[str]
    tensors: tuple[Tensor | None, ...]  # dense, one for each of `kernel.buffers`
    scalars: tuple[Any, ...]
    groups: int
    work: float
    waits: bool = False  # for all earlier launches, so that the next one need not, and runs beside it

    @property
    def form(self) -> tuple[Any, ...]:
        """What decides which code runs, sizes and types aside."""
        switches = (self.constants[self.kernel.all_constants.index(name)] for name in self.kernel.switches)
        return self.kernel, self.features, *switches


class BufferKind(enum.Enum):
    """Where one of a graph's buffers comes from."""

    EXTERNAL = enum.auto()
    SCRATCH = enum.auto()
    TABLE = enum.auto()
    CONSTANT = enum.auto()


class Graph:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.caps = device.caps
        self.launches: list[Launch] = []
        self.buffers: list[tuple[BufferKind, int]] = []  # each with its size in bytes
        self.constants: dict[int, np.ndarray] = {}
        self._constant_tensors: dict[bytes, Tensor] = {}

    def _buffer(self, source: BufferKind, dtype: np.dtype, shape: Sequence[int]) -> Tensor:
        tensor = Tensor.dense(len(self.buffers), dtype, shape)
        self.buffers.append((source, tensor.nbytes))
        return tensor

    def external(self, dtype: np.dtype, *shape: int) -> Tensor:
        """A buffer that is given each time the program runs, in the order of these calls."""
        return self._buffer(BufferKind.EXTERNAL, dtype, shape)

    def scratch(self, dtype: np.dtype, *shape: int) -> Tensor:
        """Memory that lives from the first launch that names it to the last."""
        return self._buffer(BufferKind.SCRATCH, dtype, shape)

    def table(self, words: int) -> Tensor:
        """The next int32 words of the table that is written each time the program runs; a multiple of 4."""
        return self._buffer(BufferKind.TABLE, dtypes.INT32, (words,))

    def constant(self, values: Any) -> Tensor:
        """int32 values that are uploaded once, with the program."""
        words = np.asarray(values, np.int32).ravel()
        key = words.tobytes()
        if key not in self._constant_tensors:
            tensor = self._constant_tensors[key] = self._buffer(
                BufferKind.CONSTANT, dtypes.INT32, words.shape
            )
            self.constants[tensor.buffer] = words
        return self._constant_tensors[key]

    def launch(self, kernel: Kernel, groups: int, group: int, work: float = 0, **given: Any) -> None:
        """Adds a launch of `groups` work-groups of `group` invocations each. With none it only compiles.

        `given` names every scalar and constant, and every buffer that is present. `work` estimates
        the floating-point operations; keep it under `caps.max_work`, by which submissions are split.
        """
        device = self.device
        if unknown := given.keys() - kernel.arguments:
            raise TypeError(f"{kernel.name} declares no {sorted(unknown)}")
        if missing := kernel.arguments - given.keys() - set(kernel.buffers):
            raise TypeError(f"{kernel.name} needs {sorted(missing)}")
        fit = kernel.fit(self.caps, group, given)
        if fit.obstacle:
            raise BackendError(f"{device.name} cannot run {kernel.name}, which needs {fit.obstacle}")
        tensors = tuple(map(given.get, kernel.buffers))
        for name, tensor in zip(kernel.buffers, tensors, strict=True):
            if tensor is not None and tensor.size > device.capacity(tensor.dtype):
                raise InputError(
                    f"{kernel.name} needs {tensor.nbytes} bytes of {name} at once, and "
                    f"{device.name} binds at most {self.caps.max_binding_bytes}: split the call"
                )
        types = [0 if tensor is None else dtypes.CODES[tensor.dtype] for tensor in tensors]
        constants = (*fit.constants, *types, *fit.shared_lengths)
        scalars = tuple(given[name] for name in kernel.ints + kernel.floats)
        self.launches.append(Launch(kernel, constants, fit.features, tensors, scalars, groups, work))

    def repeating(self, add: Callable[[], None], buffers: Sequence[int]) -> Callable[[Sequence[int]], None]:
        """Calls `add`. The result adds the same launches with other `buffers` and new scratch, far sooner."""
        first_launch, first_buffer = len(self.launches), len(self.buffers)
        add()
        launches, made = (
            self.launches[first_launch:],
            list(enumerate(self.buffers[first_buffer:], first_buffer)),
        )

        def repeat(others: Sequence[int]) -> None:
            new = dict(zip(buffers, others, strict=True))
            for index, buffer in made:
                if buffer[0] is BufferKind.SCRATCH:
                    new[index] = len(self.buffers)
                    self.buffers.append(buffer)
            for launch in launches:
                tensors = [
                    x and Tensor(new.get(x.buffer, x.buffer), x.dtype, x.shape, x.strides, x.start)
                    for x in launch.tensors
                ]
                self.launches.append(launch._replace(tensors=tuple(tensors)))

        return repeat

    def launch_items(self, kernel: Kernel, items: int, work: float = 0, **given: Any) -> None:
        """Launches one invocation for each item. The kernel's scalar `items` gets their count."""
        if items:
            group = self.device.group_size(128)
            self.launch(kernel, ceil_div(items, group), group, work, items=items, **given)
