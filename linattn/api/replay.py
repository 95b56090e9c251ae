"""The calls of a recording as one program, which goes plan, reserve, submit as in `step.py`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.api import edits
from linattn.api.step import check_device, take_on_drafts
from linattn.errors import Error, HalfDoneError, OutOfMemoryError
from linattn.interrupts import Action, assign_each
from linattn.memory.layer import Holding, Layer
from linattn.memory.page_store import PageStore
from linattn.memory.pages import Usage
from linattn.operators.call import Batch, Call, Copy
from linattn.recent import Recent
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.program import Program
from linattn.runtime.runtime import Commands
from linattn.runtime.tensor import Tensor

_PROGRAMS = 32  # that a recording keeps
_HELD, _STORE, _LEDGER, _USAGE, _IDENTITY, _KEY, _UNSETTLED = map(
    operator.attrgetter, ("held", "store", "ledger", "usage", "identity", "key", "unsettled")
)


@dataclass(eq=False)
class Output:
    """An output of a recorded call. If the caller has dropped it, a replay keeps it in scratch memory."""

    buffer: Callable[[], Buffer | None]  # a weak reference
    nbytes: int


class Place(NamedTuple):
    output: Output
    offset: int


class Recorded(NamedTuple):
    """A call with a state may stand for one that is chosen at each step, and its `layer` for an index."""

    call: Any
    operands: tuple[Buffer | Place, ...]
    layer: Any


# A value that changes whenever the function's results do, and the call that a recorded one means for a layer.
Resolver = tuple[Hashable, Callable[[Any, Layer], Call]]
_AS_RECORDED: Resolver = (None, lambda call, layer: call)


class _Lane(NamedTuple):
    """Layers that get the same calls and have equal ledgers. They are planned once, and share a table."""

    calls: tuple[Any, ...]
    members: tuple[int, ...]
    is_alone: bool  # whether nothing else in the step uses a member's store

    def of(self, items: Sequence[Any]) -> list[Any]:
        return list(map(items.__getitem__, self.members))


class _Outcome(NamedTuple):
    """As in a `Batch`, for all the calls of a lane."""

    ledger: Any
    taken: Usage | None
    kept: Usage | None


class _Plan(NamedTuple):
    key: tuple[Any, ...]  # of its program
    batches: list[list[tuple[Call, Batch]]]  # by lane
    table: bytes
    outcomes: list[_Outcome]
    program: Program | None  # if it was built before


class Replay:
    """Recorded calls. Python code runs for each lane, and only loops written in C for each layer."""

    def __init__(self, calls: Sequence[Recorded], device: Device) -> None:
        self.calls = [each._replace(operands=tuple(map(_resolved, each.operands))) for each in calls]
        self._device = device
        self._runtime = self._device.runtime
        operands = (operand for each in self.calls for operand in each.operands)
        self._buffers = list(dict.fromkeys(x for x in operands if isinstance(x, Buffer)))
        # Only the buffers of a caller's own queue have no key.
        self._lent = [buffer for buffer in self._buffers if buffer.key is None]
        targets = (each.operands[-1] for each in self.calls if isinstance(each.call, Copy))
        self._lent_targets = [x for x in targets if isinstance(x, Buffer) and x.key is None]
        self._calls_of: dict[Any, list[Any]] = {}
        for call, _, layer in self.calls:
            if layer is not None:
                self._calls_of.setdefault(layer, []).append(call)
        self._keys = list(self._calls_of)
        self._lanes: tuple[_Lane, ...] = ()
        self._grouped: list[object] = []  # the identities of the stores for which the lanes were made
        self._ahead: tuple[Any, _Plan | None] = (None, None)
        self._programs: Recent[Program] = Recent(_PROGRAMS)
        self._token = object()
        weakref.finalize(self, self._runtime.obsolete.append, self._token).atexit = False

    def take(
        self, then: Sequence[Action] = (), layers: list[Layer] | None = None, resolve: Resolver = _AS_RECORDED
    ) -> None:
        """Hold the runtime's lock.

        `layers` take the place of the recorded ones, in the order of their first calls.
        """
        layers = self._keys if layers is None else layers
        try:
            prepared = self._prepare(layers, resolve, grows_ahead=True)
        except OutOfMemoryError:
            prepared = self._prepare(layers, resolve, grows_ahead=False)
        if prepared is None:
            take_on_drafts(self._in_memory(layers, resolve), then)
        else:
            try:
                self._runtime.submit(prepared[0], [*prepared[1], *then], self._lent)
            except HalfDoneError:
                edits.lose(layers)
                raise
        for buffer in self._lent_targets:
            self._runtime.note_written(buffer)
        if prepared is not None:
            with contextlib.suppress(Error):  # the next step will meet it again
                # While the device works.
                self._plan(layers, resolve, *self._holdings(layers, resolve), grows_ahead=True)

    def _holdings(self, layers: list[Layer], resolve: Resolver) -> tuple[list[Holding], list[Any]]:
        """Each layer's holding and its settled store."""
        holdings = list(map(_HELD, layers))
        stores = list(map(_STORE, holdings))
        if None in stores:
            for index, (layer, calls) in enumerate(zip(layers, self._calls_of.values(), strict=True)):
                holdings[index] = layer.held if layer.held.store else resolve[1](calls[0], layer).open(layer)
            stores = list(map(_STORE, holdings))
        if list(map(_IDENTITY, stores)) != self._grouped:
            for store in stores:
                check_device(store.device, self._device)
        for store in list(filter(_UNSETTLED, stores)):
            store.settle()
        return holdings, stores

    def _prepare(
        self, layers: list[Layer], resolve: Resolver, grows_ahead: bool
    ) -> tuple[Commands, list[Action]] | None:
        """The commands, and the actions that go with their submit. None if a spill file is needed."""
        runtime, (holdings, stores) = self._runtime, self._holdings(layers, resolve)
        plan = self._plan(layers, resolve, holdings, stores, grows_ahead)
        if plan is None:
            return None
        commits = [Action(any, map(setattr, layers, itertools.repeat("held"), holdings))]
        for lane, (ledger, taken, kept) in zip(self._lanes, plan.outcomes, strict=True):
            commits.append(assign_each(lane.of(holdings), "ledger", ledger))
            if taken is not None:
                PageStore.reserve(lane.of(stores), taken)
            if kept is not None:
                commits += PageStore.commit(lane.of(stores), kept)
        program = plan.program or self._programs.fetch(plan.key, lambda: self._program(plan, stores))
        key = (self._token, program.serial, *map(_KEY, stores))
        commands = runtime.recall(key)
        if commands is None:
            stored = [buffer for store in stores for buffer in store.buffers]
            commands = runtime.record(program, self._buffers + stored, key)
        runtime.write_table(program, plan.table)
        return commands, commits

    def _group(self, layers: list[Layer], ledgers: list[Any], stores: list[Any]) -> tuple[_Lane, ...]:
        users, members = Counter(stores), dict[Any, list[int]]()
        for index, (calls, ledger, store) in enumerate(
            zip(self._calls_of.values(), ledgers, stores, strict=True)
        ):
            apart = index if users[store] > 1 else None
            members.setdefault((tuple(calls), apart, ledger, store.usage, layers[index].settings), []).append(
                index
            )
        return tuple(
            _Lane(calls, tuple(indices), len(calls) == 1 and apart is None)
            for (calls, apart, *_), indices in members.items()
        )

    def _plan(
        self,
        layers: list[Layer],
        resolve: Resolver,
        holdings: list[Holding],
        stores: list[Any],
        grows_ahead: bool,
    ) -> _Plan | None:
        ledgers, usages = list(map(_LEDGER, holdings)), list(map(_USAGE, stores))
        identities = list(map(_IDENTITY, stores))
        start = (ledgers, usages, identities, grows_ahead, resolve[0])
        if start == self._ahead[0]:
            return self._ahead[1]
        if identities != self._grouped or not all(
            _are_equal(lane.of(ledgers)) and _are_equal(lane.of(usages)) for lane in self._lanes
        ):
            self._ahead = (None, None)
            self._lanes = self._group(layers, ledgers, stores)
            self._grouped = identities
        batches: list[list[tuple[Call, Batch]]] = []
        outcomes, sizes, grown = [], [], dict[Any, Usage]()
        for lane in self._lanes:
            ledger, store = ledgers[lane.members[0]], stores[lane.members[0]]
            batches.append([])
            for recorded in lane.calls:
                call = resolve[1](recorded, layers[lane.members[0]])
                usage = grown.get(store, store.usage)
                batch = call.advance(ledger, usage) if grows_ahead else call.plan(ledger, usage, False)
                if batch is None:
                    return None
                if batch.taken is not None:
                    grown[store] = batch.taken
                kept = batch.kept if lane.is_alone else None
                ledger = batch.ledger
                batches[-1].append((call, batch))
            outcomes.append(_Outcome(ledger, grown.get(store), kept))
            sizes.append(len(grown[store].segments if store in grown else store.buffers))
        flat = [batch for own in batches for _, batch in own]
        key = (self._lanes, *sizes, *[batch.bucket for batch in flat])
        plan = _Plan(
            key, batches, b"".join([batch.table for batch in flat]), outcomes, self._programs.get(key)
        )
        self._ahead = (start, plan)
        return plan

    def _program(self, plan: _Plan, stores: list[Any]) -> Program:
        graph = Graph(self._device)
        places: dict[Any, Tensor] = {buffer: graph.external(dtypes.UINT8) for buffer in self._buffers}
        stored = [[graph.external(dtypes.INT32) for _ in store.buffers] for store in stores]
        turns: dict[Any, Any] = {}
        for lane, batches in zip(self._lanes, plan.batches, strict=True):
            tables = [(call, batch.bucket, graph.table(len(batch.table) // 4)) for call, batch in batches]
            turns |= {self._keys[index]: (iter(tables), stored[index]) for index in lane.members}
        stateless = dict.fromkeys(each.call for each in self.calls if each.layer is None)
        constants = {call: graph.constant(np.frombuffer(call.batch.table, np.int32)) for call in stateless}
        places |= {output: graph.scratch(dtypes.UINT8, output.nbytes) for output in self._dropped()}
        repeats: dict[Hashable, Callable[[Sequence[int]], None]] = {}  # a model's layers make the same calls
        for call, operands, layer in self.calls:
            own = [
                places[x.output].window(x.offset, 0) if isinstance(x, Place) else places[x] for x in operands
            ]
            if layer is None:
                bucket, table, buffers = call.batch.bucket, constants[call], []
            else:
                remaining, buffers = turns[layer]
                call, bucket, table = next(remaining)
            ids = [x.buffer for x in (*own, *buffers)]
            key = (call, table.buffer, *[x.start for x in own], *map(ids.index, ids))
            if key in repeats:
                repeats[key](ids)
            else:
                add = functools.partial(call.add, graph, bucket, table, own, buffers)
                repeats[key] = graph.repeating(add, ids)
        return Program(graph)

    def _dropped(self) -> Iterable[Output]:
        return dict.fromkeys(x.output for each in self.calls for x in each.operands if isinstance(x, Place))

    def _in_memory(
        self, layers: list[Layer], resolve: Resolver
    ) -> list[tuple[Call, list[Buffer], Layer | None]]:
        """The calls, with a new buffer for each dropped output."""
        new = {output: self._runtime.pool.take(output.nbytes) for output in self._dropped()}
        own = dict(zip(self._keys, layers, strict=True))
        return [
            (
                call if key is None else resolve[1](call, own[key]),
                [new[x.output].after(x.offset) if isinstance(x, Place) else x for x in operands],
                own.get(key),
            )
            for call, operands, key in self.calls
        ]


def _resolved(operand: Buffer | Place) -> Buffer | Place:
    if isinstance(operand, Place) and (buffer := operand.output.buffer()) is not None:
        return buffer.after(operand.offset)
    return operand


def _are_equal(items: list[Any]) -> bool:
    return items.count(items[0]) == len(items)
