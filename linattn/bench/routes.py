"""Gives the reference path of a model with experts the routes that the timed path took.

Rounding can tip a close choice of experts the other way. With random weights that changes a layer's
output by far more than any rounding, so two right paths would drift apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from linattn import dtypes
from linattn.api.arrays import Array
from linattn.memory.layer import Layer
from linattn.models.decoder import Decoder, Part
from linattn.models.tracer import Tracer
from linattn.operators.call import Copy


class _Routing(Tracer):
    owner: Routed

    def run(
        self, op: str, inputs: dict[str, Any], has_state: bool = False, **params: Any
    ) -> dict[str, Array]:
        if op == "experts":
            logits, owner = inputs["router_logits"], self.owner
            if self.layer not in owner.kept:
                size = owner.most_rows * logits.shape[1]
                owner.kept[self.layer] = owner.array(size, dtypes.FLOAT32).reshape(owner.most_rows, -1)
            kept = owner.kept[self.layer][: logits.shape[0]]
            if owner.follows:
                inputs = inputs | {"router_logits": kept}
            else:
                copy = Copy(self.device, logits.spec, kept.spec, may_overlap=False)
                self.notes.calls.append(self.notes.recorded(copy, [logits.buffer, kept.buffer], None))
        return super().run(op, inputs, has_state, **params)


class Routed(Decoder):
    """Notes in `routes` the router logits of the last sequence's tokens, or `follows` those."""

    follows = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.kept: dict[Any, Array] = {}  # of a pass, by layer
        self.routes: dict[Any, list[np.ndarray]] = {}

    def tracer(self, positions: Array) -> Tracer:
        tracer = _Routing(self.device, self.precision, positions)
        tracer.owner = self
        return tracer

    def advance(self, layers: list[Layer], parts: Sequence[Part], ending: str = "drawn") -> list[int]:
        end, count = sum(part.size for part in parts), parts[-1].size
        if self.follows:
            self.formats(layers)  # traces a pass, which allocates the logits
            for layer, rows in self.routes.items():
                self.kept[layer][:count].write(np.stack(rows[:count]))
                del rows[:count]
        places = super().advance(layers, parts, ending)
        for layer, logits in () if self.follows else self.kept.items():
            self.routes.setdefault(layer, []).extend(logits[end - count : end].numpy())
        return places
