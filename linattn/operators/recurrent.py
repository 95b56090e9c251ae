"""A call of one of the three recurrent layers, with or without a `RecurrentState`."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

from linattn import dtypes
from linattn.errors import InputError
from linattn.memory.slots import Contents, Layout
from linattn.operators import history
from linattn.operators.base import OUTPUT, Call, Request, Spec, refs
from linattn.operators.conv.launches import Conv, add_conv, add_conv_state_update
from linattn.operators.copy import add_copy
from linattn.operators.delta import choice
from linattn.operators.delta.rule import Rule
from linattn.operators.journal import Journal
from linattn.operators.slabs import Sequences
from linattn.runtime.buffers import Buffer
from linattn.runtime.graph import Graph, Ref
from linattn.runtime.program import Plan


class RecurrentCall(Call):
    """`conv` alone is `short_conv`, `rule` alone `gated_delta_rule`, and both `linear_attention`."""

    def __init__(
        self, request: Request, out: Spec, sequences: Sequences, conv: Conv | None, rule: Rule | None
    ) -> None:
        self._sequences, self._conv, self._rule = sequences, conv, rule
        self._mode = request.params.get("mode", "auto")
        self._counts = tuple(end - start for start, end in sequences.parts)
        self._longest = sequences.longest
        self._result = Ref(OUTPUT + "out", out.dtype, out.size)
        self._layout = Layout(
            len(self._counts),
            *((conv.channels, conv.width) if conv else (0, 1)),
            *((rule.key_heads, rule.heads, rule.K, rule.V) if rule else (0, 0, 0, 0)),
        )
        self._gates = rule.gates if rule else 0
        self._plans: dict[int, Plan] = {}  # by the state's `history`
        graph = Graph(request.device)
        self._steps_cursor = rule is not None and choice.fuses_step(graph, sequences, self._mode)

        if request.stateful:
            for name in sorted({"conv_state", "initial_state"} & request.specs.keys()):
                raise InputError(f"{name} is given together with state=, which holds its own")
            super().__init__(request.device, {"out": out})
            return
        outputs = {"out": out}
        if conv:
            outputs["conv_state"] = Spec(self._layout.conv_shape, dtypes.FLOAT32)
        if rule:
            outputs["final_state"] = Spec(self._layout.state_shape, dtypes.FLOAT32)
        given = refs(outputs, OUTPUT)
        conv = conv and replace(conv, next_state=given["conv_state"])
        self._add(graph, conv, rule and replace(rule, state=given["final_state"], fresh=True))
        super().__init__(request.device, outputs, graph)

    def _add(
        self,
        graph: Graph,
        conv: Conv | None,
        rule: Rule | None,
        journal: Journal | None = None,
        reach: int = 0,
    ) -> None:
        """Adds the layer's launches. The journal must cover each sequence's last `reach` tokens."""
        sequences, mode = self._sequences, self._mode
        if rule is None:
            assert conv is not None
            add_conv(graph, conv, sequences, self._result)
            add_conv_state_update(graph, conv, sequences, journal)
            return
        fused = self._steps_cursor if journal else choice.moves_conv_state(graph, sequences, mode)
        if conv:
            rule = replace(rule, front=conv if fused else replace(conv, next_state=None))
        rule = replace(rule, result=self._result)
        if journal and self._longest > reach:
            # Only the last tokens can be rewound, so the others take the fast kernels, and the
            # state between the two becomes the checkpoint.
            cuts = [(start, max(start, end - reach), end) for start, end in sequences.parts]
            choice.add_rule(graph, rule, Sequences(sequences.offsets, tuple(cut[:2] for cut in cuts)), mode)
            assert rule.state is not None
            checkpoint = replace(rule.state, name="checkpoint")
            for row, (start, middle, _) in enumerate(cuts):
                if middle > start:
                    part = slice(row * rule.state_elements, (row + 1) * rule.state_elements)
                    add_copy(graph, checkpoint[part], rule.state[part])
            sequences = Sequences(sequences.offsets, tuple(cut[1:] for cut in cuts))
        choice.add_rule(graph, replace(rule, journal=journal), sequences, mode)
        if conv and not fused:
            add_conv_state_update(graph, conv, self._sequences, journal)

    def _stateful_plan(self, reach: int) -> Plan:
        graph, layout = Graph(self.device), self._layout
        conv = self._conv and replace(
            self._conv, state=layout.conv_ref("conv"), next_state=layout.conv_ref("spare")
        )
        rule = self._rule and replace(self._rule, state=layout.state_ref("state"))
        journal = history.Ring(layout, reach, self._gates).journal(self._steps_cursor) if reach else None
        self._add(graph, conv, rule, journal, reach)
        self._plans[reach] = Plan(graph)
        return self._plans[reach]

    def execute(self, buffers: dict[str, Buffer], state: Any) -> None:
        if state is None:
            return super().execute(buffers, state)
        reach, data = state.history, state._data
        if data is not None and data.layout != self._layout:
            raise data.layout.mismatch(self._layout)
        plan = self._plans.get(reach) or self._stateful_plan(reach)
        if data is None:
            data = Contents.zeros(self.device, self._layout)
            if reach:
                data = history.begin(data, history.Ring(self._layout, reach, self._gates))
        device, layout, lengths, conv, spare, recurrent, past = data
        buffers["conv"], buffers["spare"], buffers["state"] = conv, spare, recurrent
        grown = tuple(map(operator.add, lengths, self._counts))
        if past is not None:
            past = history.advance(data, grown, self._longest, self._gates, self._steps_cursor, buffers)
        self.device.runtime.launch(plan, buffers)
        state._data = Contents(device, layout, grown, spare, conv, recurrent, past)
