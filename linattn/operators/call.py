"""A checked call, and how it becomes launches.

A call's launches are described in two parts. Its `Bucket` is what a program is built from, and is the
same for many lengths. Its table has the rest, such as offsets, slots and pages, and is data on the device.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from linattn import dtypes
from linattn.errors import InputError
from linattn.integers import bucket_size, power_of_four, power_of_two
from linattn.memory.layer import Layer, Ledger, OpenHolding, Unused
from linattn.memory.pages import Usage
from linattn.operators.base import Spec
from linattn.operators.choices import Choice
from linattn.operators.copy import add_view_copy, densified
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.program import Program
from linattn.runtime.tensor import Tensor

# An output goes by its name behind this prefix, since an input can have the same name.
OUTPUT = "output:"

Tensors = Mapping[str, Tensor]


class Bucket(Protocol):
    """Equal buckets add the same launches, and have tables of the same size."""

    def add(self, graph: Graph, tensors: Tensors, table: Tensor, stored: Sequence[Tensor]) -> None:
        """`tensors` are the inputs and outputs, and `stored` the buffers of the state's store."""


@dataclass(frozen=True, eq=False)
class Exact:
    """The bucket of a call whose launches serve only its own sizes."""

    launch: Callable[[Graph, Tensors], None]

    def add(self, graph: Graph, tensors: Tensors, table: Tensor, stored: Sequence[Tensor]) -> None:
        self.launch(graph, tensors)


class StepPlan(NamedTuple):
    """One step of a call. With a state, it also says what the state will be."""

    bucket: Bucket
    table: bytes = b""
    ledger: Ledger = Unused()
    taken: Usage | None = None  # if the step takes or frees pages: the store's usage during it
    kept: Usage | None = None  # and after it, unless that leaves a segment empty
    choices: Sequence[Choice] = ()  # the words of the table that depend on a `Signature`'s doubts


def bucket_work(work: float, max_work: float) -> float:
    """An estimate of work, rounded up to one of a few values. Small amounts hardly fill a submission."""
    units = math.ceil(work / max_work * 1024)
    rounded = max_work / 1024 * (power_of_two(units) if units < 64 else bucket_size(units))
    return rounded if work > max_work else min(rounded, max_work)


def room_for(sequences: int, tokens: int, room: int) -> int:
    """The sequences that launches with a `room` are sized for. Few sizes are told apart."""
    return min(room, power_of_two(max(sequences, 8)) if tokens == sequences else power_of_four(sequences))


class InputSpecs(Protocol):
    """As much of a `Signature` as every call needs."""

    @property
    def device(self) -> Device: ...

    @property
    def specs(self) -> Mapping[str, Spec]: ...


class Call:
    """It is kept by signature. Its buffers are those of `inputs`, then of `outputs`, then of the store."""

    def __init__(
        self, signature: InputSpecs, outputs: Mapping[str, Spec], planned: StepPlan | None = None
    ) -> None:
        for name, spec in outputs.items():
            if spec.size > dtypes.MAX_ELEMENTS:
                raise InputError(
                    f"{name} would have {spec.size} elements; the limit is {dtypes.MAX_ELEMENTS}"
                )
        self.device = signature.device
        self.inputs = {name: spec for name, spec in signature.specs.items() if name != "cu_seqlens"}
        self.outputs = [(name, spec.shape, spec.dtype, spec.nbytes) for name, spec in outputs.items()]
        if planned is not None:
            self.stateless_plan = planned  # a call with a state has none, and plans one for each step
        self.operands = self.inputs | {OUTPUT + name: spec for name, spec in outputs.items()}
        self._layout = repr(
            [
                (name, spec.dtype.num, spec.view, spec.format, spec.storage)
                for name, spec in self.operands.items()
            ]
        )
        self._last: tuple[Ledger | None, Usage | None, StepPlan | None] = (None, None, None)

    def screen(self, values: Mapping[str, Any]) -> None:
        """Refuses bad values among the inputs that are on the host."""

    def open(self, layer: Layer) -> OpenHolding:
        """What an unused layer starts from in this call."""
        raise NotImplementedError

    def plan(self, ledger: Ledger, usage: Usage | None, grows_ahead: bool = True) -> StepPlan | None:
        """The step from a ledger, which is left as it is. None if the step needs `stream`."""
        raise NotImplementedError

    def stream(self, buffers: Sequence[Buffer], copy: OpenHolding) -> None:
        """Takes a step that reads or writes a spill file, in many submissions. It advances `copy`."""
        raise NotImplementedError

    def advance(self, ledger: Ledger, usage: Usage | None) -> StepPlan | None:
        """As `plan`, but worked out only once for layers that are alike."""
        last = self._last
        if (last[0] is ledger or last[0] == ledger) and (last[1] is usage or last[1] == usage):
            return last[2]
        planned = self.plan(ledger, usage)
        self._last = (ledger, usage, planned)
        return planned

    def add(
        self, graph: Graph, bucket: Bucket, table: Tensor, places: Sequence[Tensor], stored: Sequence[Tensor]
    ) -> None:
        """Adds the call to a graph. `places` are where its inputs and outputs start."""
        tensors = {}
        for (name, spec), place in zip(self.operands.items(), places, strict=True):
            tensors[name] = spec.at(place) if spec.view is None else densified(graph, spec.at(place))
        bucket.add(graph, tensors, table, stored)

    def program(self, planned: StepPlan, buffers: int) -> Program:
        """The call as a program of its own, which calls of other lengths share."""
        key: Any = (self._layout, planned.bucket, buffers)
        if program := self.device.programs.get(key):
            return program
        graph, count = Graph(self.device), len(self.operands)
        externals = [graph.external(dtypes.INT32) for _ in range(buffers)]
        self.add(
            graph, planned.bucket, graph.table(len(planned.table) // 4), externals[:count], externals[count:]
        )
        return self.device.programs.put(key, Program(graph))


class CopyRequest(NamedTuple):
    device: Device
    specs: Mapping[str, Spec]  # of the source, and then the target


class Copy(Call):
    """Copies from one array to another of the same shape and type. Either may be a view."""

    def __init__(self, device: Device, source: Spec, target: Spec, may_overlap: bool) -> None:
        def launch(graph: Graph, tensors: Tensors) -> None:
            origin = densified(graph, tensors["source"]) if may_overlap else tensors["source"]
            add_view_copy(graph, tensors["target"], origin)

        super().__init__(
            CopyRequest(device, {"source": source, "target": target}), {}, StepPlan(Exact(launch))
        )

    def add(
        self, graph: Graph, bucket: Bucket, table: Tensor, places: Sequence[Tensor], stored: Sequence[Tensor]
    ) -> None:
        views = {
            name: spec.at(place) for (name, spec), place in zip(self.operands.items(), places, strict=True)
        }
        bucket.add(graph, views, table, stored)
