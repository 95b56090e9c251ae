"""Calls that were captured once, and run as one program: those of a recording, or of a model's pass."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from linattn import dtypes
from linattn.api.single_call import BoundCall
from linattn.api.step import Advance, LayerGroup
from linattn.memory.layer import Layer, Store
from linattn.operators.call import Bucket, Call, StepPlan
from linattn.operators.choices import Choice, add_choices, choice_table, choice_words
from linattn.operators.experts.overlap import overlapped
from linattn.recent import Recent
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.program import Program
from linattn.runtime.runtime import Commands
from linattn.runtime.tensor import Tensor

MOST_VERDICTS = 256  # places in their buffer
_PROGRAMS = 32  # that a capture keeps

Members = tuple[tuple[int, ...], ...]  # for each group of a step, the numbers of its layers


@dataclass(eq=False)
class Temporary:
    """An output that only later calls read. It lives in scratch memory."""

    nbytes: int


class InTemporary(NamedTuple):
    temporary: Temporary
    offset: int


class CapturedCall(NamedTuple):
    call: Call  # with a state, each step may replace it by one for other lengths
    operands: tuple[Buffer | InTemporary, ...]
    layer: int | None  # the number of the layer that it advances


class Verdicts(NamedTuple):
    """Where the device has counted the accepted drafts of a step's sequences."""

    buffer: Buffer
    places: Sequence[int]  # by sequence; any for one that has no drafts in doubt


def _choice_table(plans: Sequence[StepPlan], verdicts: Verdicts) -> bytes:
    """For the plans' tables, end to end."""
    choices, first = [], 0
    for planned in plans:
        choices += [Choice(first + word, verdicts.places[s], values) for word, s, values in planned.choices]
        first += len(planned.table) // 4
    return choice_table(choices, choice_words(len(choices))).tobytes()


class Capture:
    """It keeps a program for each set of buckets that its steps have had. Hold the runtime's lock."""

    def __init__(self, calls: Sequence[CapturedCall], device: Device) -> None:
        self.calls = calls
        self.device = device
        operands = [operand for each in calls for operand in each.operands]
        self.buffers = list(dict.fromkeys(x for x in operands if isinstance(x, Buffer)))
        self._temporaries = list(dict.fromkeys(x.temporary for x in operands if isinstance(x, InTemporary)))
        self._programs: Recent[Program] = Recent(_PROGRAMS)
        self._token = object()  # starts the keys of its recorded commands
        weakref.finalize(self, device.runtime.obsolete.append, self._token).atexit = False

    def bind(
        self,
        members: Members = (),
        groups: Sequence[LayerGroup] = (),
        advances: Sequence[Advance] = (),
        verdicts: Verdicts | None = None,
    ) -> Commands:
        """The commands of a step whose pages have been reserved, with its table written."""
        runtime = self.device.runtime
        plans = [planned for advance in advances for planned in advance.plans]
        choices = _choice_table(plans, verdicts) if verdicts else b""
        segments = [len(group.stores[0].buffers) for group in groups]
        key: tuple[Hashable, ...] = (members, len(choices), *segments, *[planned.bucket for planned in plans])
        program = self._programs.get(key)
        if program is None:
            program = self._programs.put(key, self._program(members, groups, advances, len(choices) // 4))
        stores = [store for group in groups for store in group.stores]
        counts = [verdicts.buffer] if verdicts else []
        key = (self._token, program.serial, *[store.key for store in stores], *[x.key for x in counts])
        commands = runtime.recall(key)
        if commands is None:
            stored = [buffer for store in stores for buffer in store.buffers]
            commands = runtime.record(program, self.buffers + stored + counts, key)
        runtime.write_table(program, b"".join([planned.table for planned in plans]) + choices)
        return commands

    def _program(
        self, members: Members, groups: Sequence[LayerGroup], advances: Sequence[Advance], choices: int
    ) -> Program:
        """Its table ends in so many words of `choices`."""
        graph = Graph(self.device)
        buffers = {buffer: graph.external(dtypes.UINT8) for buffer in self.buffers}
        temporaries = {each: graph.scratch(dtypes.UINT8, each.nbytes) for each in self._temporaries}
        words = sum(len(planned.table) // 4 for advance in advances for planned in advance.plans)
        whole_table, first = graph.table(words + choices), 0
        stored: dict[int, list[Tensor]] = {}
        turns: dict[int, Iterator[tuple[Call, Bucket, Tensor]]] = {}
        for layers, group, advance in zip(members, groups, advances, strict=True):
            tables = []
            for planned in advance.plans:
                tables.append(whole_table.window(first, len(planned.table) // 4))
                first += tables[-1].size
            buckets = [planned.bucket for planned in advance.plans]
            for layer, store in zip(layers, group.stores, strict=True):
                stored[layer] = _externals(graph, store)
                turns[layer] = zip(group.calls, buckets, tables, strict=True)
        if choices:
            add_choices(graph, whole_table, words, graph.external(dtypes.INT32, MOST_VERDICTS))
        stateless = dict.fromkeys(each.call for each in self.calls if each.layer is None)
        constants = {x: graph.constant(np.frombuffer(x.stateless_plan.table, np.int32)) for x in stateless}

        repeats: dict[Hashable, Callable[[Sequence[int]], None]] = {}  # a model's layers make the same calls
        for call, operands, number in self.calls:
            places = [
                temporaries[x.temporary].window(x.offset, 0) if isinstance(x, InTemporary) else buffers[x]
                for x in operands
            ]
            if number is None:
                bucket, table, state = call.stateless_plan.bucket, constants[call], []
            else:
                call, bucket, table = next(turns[number])
                state = stored[number]
            ids = [tensor.buffer for tensor in (*places, *state)]
            key = (call, table.buffer, table.start, *[place.start for place in places], *map(ids.index, ids))
            if key in repeats:
                repeats[key](ids)
            else:
                add = functools.partial(call.add, graph, bucket, table, places, state)
                repeats[key] = graph.repeating(add, ids)
        graph.launches = overlapped(graph.launches)
        return Program(graph)

    def call_by_call(
        self, layers: Sequence[Layer], members: Members, groups: Sequence[LayerGroup]
    ) -> list[BoundCall]:
        """The calls of a step that cannot be one program, with a new buffer for each temporary."""
        pool = self.device.runtime.pool
        memory = {each: pool.take(each.nbytes) for each in self._temporaries}
        turns = {
            layer: iter(group.calls) for own, group in zip(members, groups, strict=True) for layer in own
        }
        bound: list[BoundCall] = []
        for call, operands, number in self.calls:
            buffers = [
                memory[x.temporary].after(x.offset) if isinstance(x, InTemporary) else x for x in operands
            ]
            if number is None:
                bound.append((call, buffers, None))
            else:
                bound.append((next(turns[number]), buffers, layers[number]))
        return bound


def _externals(graph: Graph, store: Store) -> list[Tensor]:
    return [graph.external(dtypes.INT32) for _ in store.buffers]
