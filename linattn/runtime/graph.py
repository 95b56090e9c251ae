"""The graph of launches that an op builds for one call signature."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.errors import BackendError, InputError
from linattn.runtime.kernel import Kernel

if TYPE_CHECKING:
    from linattn.runtime.device import Device


class Var(NamedTuple):
    """A scalar or group count that is given each time the plan is launched."""

    name: str


@dataclass(frozen=True)
class Ref:
    """A run of elements in one of the graph's buffers. Slice it to bind less of the buffer."""

    name: str
    dtype: np.dtype
    size: int
    start: int = 0

    def __getitem__(self, span: slice) -> Ref:
        start, stop, _ = span.indices(self.size)
        return Ref(self.name, self.dtype, max(0, stop - start), self.start + start)

    def view(self, dtype: np.dtype) -> Ref:
        """The same bytes as another type."""
        old, new = self.dtype.itemsize, dtype.itemsize
        return replace(self, dtype=dtype, size=self.size * old // new, start=self.start * old // new)


class Launch(NamedTuple):
    kernel: Kernel
    constants: tuple[int, ...]  # the values of `kernel.all_constants`
    features: frozenset[str]
    refs: tuple[Ref | None, ...]
    scalars: tuple[Any, ...]
    groups: int | Var
    work: float | Var

    @property
    def form(self) -> tuple[Any, ...]:
        """What decides which code runs, sizes and types aside."""
        switches = (self.constants[self.kernel.all_constants.index(name)] for name in self.kernel.switches)
        return self.kernel, self.features, *switches


class Graph:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.caps = device.caps
        self.launches: list[Launch] = []
        self.scratch_bytes: dict[str, int] = {}
        self.tables: dict[str, np.ndarray] = {}

    def external(self, name: str, dtype: np.dtype, size: int) -> Ref:
        """A buffer that is given, under this name, each time the plan is launched."""
        return Ref(name, dtype, size)

    def scratch(self, dtype: np.dtype, size: int) -> Ref:
        """Memory that lives from the first launch that names it to the last."""
        name = f"<scratch {len(self.scratch_bytes)}>"
        self.scratch_bytes[name] = size * dtype.itemsize
        return Ref(name, dtype, size)

    def table(self, values: Any) -> Ref:
        """Constant int32 values, uploaded once with the plan."""
        name = f"<table {len(self.tables)}>"
        self.tables[name] = np.asarray(values, np.int32).ravel()
        return Ref(name, dtypes.INT32, self.tables[name].size)

    def capacity(self, dtype: np.dtype) -> int:
        """The most elements that one binding holds, wherever it starts."""
        nbytes = min(self.caps.max_binding_bytes, self.caps.max_allocation_bytes) - self.caps.alignment - 16
        return min(nbytes // dtype.itemsize, dtypes.MAX_ELEMENTS)

    def group_size(self, wanted: int) -> int:
        """`wanted`, a power of two, halved until the device allows it."""
        return min(wanted, 1 << self.caps.max_group_size.bit_length() - 1)

    def _features(self, kernel: Kernel, group: int) -> frozenset[str]:
        features = (kernel.needs | kernel.uses) & self.caps.features
        if "subgroup" in features and group % self.caps.subgroup_size:
            return features - {"subgroup"}
        return features

    def _constants(self, kernel: Kernel, group: int, given: dict[str, Any]) -> dict[str, int]:
        features = self._features(kernel, group)
        return {
            "GROUP": group,
            "SUBGROUP": self.caps.subgroup_size if "subgroup" in features else 0,
            "TILE": self.caps.matrix_tile if "matrix" in features else 0,
            "PIECE": int("{:02}{:02}{:02}".format(*self.caps.matrix_piece)) if "pieces" in features else 0,
            **{name: int(given[name]) for name in kernel.constants if name in given},
        }

    def _obstacle(self, kernel: Kernel, group: int, constants: dict[str, int]) -> str | None:
        caps = self.caps
        if lacking := kernel.needs - self._features(kernel, group):
            return f"the features {sorted(lacking)}"
        for what, needed, allowed in (
            ("invocations in a group", group, caps.max_group_size),
            ("bytes of shared memory", kernel.shared_bytes(constants), caps.max_shared_bytes),
            ("bytes of push constants", kernel.push.size, caps.max_push_bytes),
            ("buffers", len(kernel.buffers), caps.max_buffers),
        ):
            if needed > allowed:
                return f"{needed} {what}, where the device allows {allowed}"
        return None

    def fits(self, kernel: Kernel, group: int, **constants: Any) -> bool:
        """Whether the device can run the kernel. `constants` are those that size its shared arrays."""
        return self._obstacle(kernel, group, self._constants(kernel, group, constants)) is None

    def launch(
        self, kernel: Kernel, groups: int | Var, group: int, work: float | Var = 0, **given: Any
    ) -> None:
        """Adds a launch of `groups` work-groups of `group` invocations each.

        `given` names every scalar and constant, and every buffer that is present. `work` estimates
        the floating-point operations; keep it under `caps.max_work`, by which submissions are split.
        """
        if unknown := given.keys() - kernel.arguments:
            raise TypeError(f"{kernel.name} declares no {sorted(unknown)}")
        if missing := kernel.arguments - given.keys() - set(kernel.buffers):
            raise TypeError(f"{kernel.name} needs {sorted(missing)}")
        if groups == 0:
            return
        constants = self._constants(kernel, group, given)
        if obstacle := self._obstacle(kernel, group, constants):
            raise BackendError(f"{self.device.name} cannot run {kernel.name}, which needs {obstacle}")
        refs = tuple(given.get(name) for name in kernel.buffers)
        for name, ref in zip(kernel.buffers, refs, strict=True):
            if ref is not None and ref.size > self.capacity(ref.dtype):
                raise InputError(
                    f"{kernel.name} needs {ref.size * ref.dtype.itemsize} bytes of {name} at once, and "
                    f"{self.device.name} binds at most {self.caps.max_binding_bytes}: split the call"
                )
        types = [0 if ref is None else dtypes.CODES[ref.dtype] for ref in refs]
        values = (*constants.values(), *types, *kernel.shared_lengths(constants).values())
        scalars = tuple(given[name] for name in kernel.ints + kernel.floats)
        self.launches.append(
            Launch(kernel, values, self._features(kernel, group), refs, scalars, groups, work)
        )

    def launch_items(self, kernel: Kernel, items: int, work: float = 0, **given: Any) -> None:
        """Launches one invocation for each item. The kernel's scalar `items` gets their count."""
        group = self.group_size(128)
        self.launch(kernel, -(-items // group), group, work, items=items, **given)
