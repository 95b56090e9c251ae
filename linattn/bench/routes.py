"""Gives the reference path of a model with experts the routes that the timed path took.

Rounding can tip a close choice of experts the other way. With random weights that changes a layer's
output by far more than any rounding, so two right paths would drift apart.

Routes can also be planted, since those of random weights say nothing about a cache of experts.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from linattn import dtypes
from linattn.api.arrays import Array
from linattn.api.sequence_table import SequenceTable
from linattn.models.decoder import Decoder, PassInput, PassOutput
from linattn.models.forward import Precision
from linattn.models.network import Network
from linattn.models.tracer import Tracer, empty_array
from linattn.operators.call import Copy
from linattn.runtime.device import Device


class _Routing(Tracer):
    def __init__(self, owner: Routed) -> None:
        super().__init__(owner.device, owner.precision)
        self._owner = owner

    def run(
        self, op: str, inputs: Mapping[str, Array | None], state: int | None = None, **params: Any
    ) -> dict[str, Array]:
        logits, owner = inputs.get("router_logits"), self._owner
        if logits is not None:
            if self.layer not in owner.kept:
                shape = (owner.most_rows, logits.shape[1])
                owner.kept[self.layer] = empty_array(self.device, shape, dtypes.FLOAT32)
            kept = owner.kept[self.layer][: logits.shape[0]]
            if owner.follows:
                inputs = {**inputs, "router_logits": kept}
            else:
                self.note(Copy(self.device, logits.spec, kept.spec, may_overlap=False), [logits, kept])
        return super().run(op, inputs, state, **params)


class Routed(Decoder):
    """Notes in `routes` the router logits of the last sequence's tokens, or `follows` those."""

    follows = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.kept: dict[int | None, Array] = {}  # of a pass, by layer
        self.routes: dict[int | None, list[np.ndarray]] = {}

    def tracer(self) -> Tracer:
        return _Routing(self)

    def forward(
        self,
        table: SequenceTable,
        inputs: Sequence[PassInput],
        keeps_hidden: bool = False,
        verifies: bool = False,
    ) -> PassOutput:
        end, count = sum(each.size for each in inputs), inputs[-1].size
        if self.follows:  # making the table has traced a pass, which allocates `kept`
            for layer, rows in self.routes.items():
                self.kept[layer][:count].write(np.stack(rows[:count]))
                del rows[:count]
        output = super().forward(table, inputs, keeps_hidden, verifies)
        if not self.follows:
            for layer, logits in self.kept.items():
                self.routes.setdefault(layer, []).extend(logits[end - count : end].numpy())
        return output


class _Planting(Tracer):
    def __init__(self, owner: Planted) -> None:
        super().__init__(owner.device, owner.precision)
        self._owner = owner

    def run(
        self, op: str, inputs: Mapping[str, Array | None], state: int | None = None, **params: Any
    ) -> dict[str, Array]:
        if op == "experts":
            index = self._owner.layers.index(self.layer)
            inputs = {**inputs, "router_logits": self._owner.planted[index : index + 1]}
        return super().run(op, inputs, state, **params)


class Planted(Decoder):
    """For passes of one token. It chooses experts at random, and notes their logits in `routes`.

    With `hits` above the share of the experts that is cached, a few of each layer are chosen so much more
    often that about that share of the choices find their expert in the cache.
    """

    def __init__(self, network: Network, device: Device, precision: Precision, hits: float) -> None:
        super().__init__(network, device, precision)
        mixtures = [each for each in network.body if each.node.op == "experts"]
        self.layers = [each.layer for each in mixtures]
        self._top, count = mixtures[0].node.params["top_k"], mixtures[0].node.value("router_logits").width
        self.planted = empty_array(device, (len(mixtures), count), dtypes.FLOAT32)
        self.routes: dict[int | None, list[np.ndarray]] = {}
        self._rng = np.random.default_rng(0)
        slots = sum(cache.shape.slots for cache in network.caches)
        cached = slots / max(1, sum(cache.shape.matrices for cache in network.caches))
        by_chance = max(0, cached - self._top) / max(1, count - self._top)
        self._favoured = max(0, hits - by_chance) / (1 - by_chance)  # the chance of each of the first `top`

    def tracer(self) -> Tracer:
        return _Planting(self)

    def forward(
        self,
        table: SequenceTable,
        inputs: Sequence[PassInput],
        keeps_hidden: bool = False,
        verifies: bool = False,
    ) -> PassOutput:
        logits = self._rng.random(self.planted.shape, np.float32)
        if self._favoured:
            logits[:, : self._top] = np.where(logits[:, : self._top] < self._favoured, 1, -1)
        self.planted.write(logits)
        for layer, own in zip(self.layers, logits, strict=True):
            self.routes.setdefault(layer, []).append(own)
        return super().forward(table, inputs, keeps_hidden, verifies)
