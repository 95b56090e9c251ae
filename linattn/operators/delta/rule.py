"""The sizes and operands of a delta rule, which every way of computing it takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from linattn.operators.conv.launches import Conv
from linattn.operators.journal import Journal, journal_arguments
from linattn.operators.slabs import Cost, Slab
from linattn.runtime.device import Device
from linattn.runtime.tensor import Tensor


@dataclass(frozen=True)
class Rule:
    """It has tensors once there is a graph. Without `g` nothing decays, and without `beta` it is 1."""

    key_heads: int
    heads: int
    K: int
    V: int
    dtype: np.dtype  # of the result
    front: Conv  # if the rule `convolves`, its x holds q, k and v; if not, its x is q
    convolves: bool
    gates: int  # for each head: 1, or K
    norm: bool
    scale: float
    delta: bool  # if not, a token adds k ⊗ beta v, and `beta` is the op's dt
    k: Tensor | None = None
    v: Tensor | None = None
    g: Tensor | None = None
    beta: Tensor | None = None
    skip: Tensor | None = None
    result: Tensor | None = None
    state: Tensor | None = None
    fresh: bool = False  # whether sequences start from `initial`, or zeros, and not from `state`
    initial: Tensor | None = None
    journal: Journal | None = None

    @property
    def aligned(self) -> bool:
        return self.K % 4 == 0 and self.V % 4 == 0

    @property
    def state_elements(self) -> int:
        return self.heads * self.K * self.V

    @property
    def strides(self) -> dict[str, int]:
        return {"key_stride": self.key_heads * self.K, "value_stride": self.heads * self.V}

    def cost(self, device: Device, scratch: int = 0, **bounds: Any) -> Cost:
        """`scratch` is the most elements that a token has in any one scratch buffer."""
        token = max(2 * self.key_heads * self.K + self.heads * self.V, self.heads * self.gates, scratch)
        front = self.front.cost(device)
        cost = Cost(token, 8.0 * self.state_elements, max_spans=front.max_spans, **bounds)
        return cost._replace(exact=cost.exact or front.exact)

    def shape(self) -> dict[str, Any]:
        return {
            "key_heads": self.key_heads,
            "heads": self.heads,
            "K": self.K,
            "V": self.V,
            "ALIGNED": self.aligned,
        }

    def keys_and_values(self, slab: Slab) -> dict[str, Any]:
        return {
            "k": slab.tokens(self.k, self.key_heads * self.K),
            "v": slab.tokens(self.v, self.heads * self.V),
        }

    def inputs(self, slab: Slab) -> dict[str, Any]:
        """For a kernel that makes q, k and v itself, and so moves the convolution state on."""
        front = self.front.arguments(slab, self.aligned) | {"next_state": self.front.next_rows(slab)}
        return front | self.keys_and_values(slab) | self.shape() | {"NORM": self.norm}

    def gating(self, slab: Slab) -> dict[str, Any]:
        g, beta = slab.tokens(self.g, self.heads * self.gates), slab.tokens(self.beta, self.heads)
        return {"g": g, "beta": beta, "DELTA": self.delta}

    def outputs(self, slab: Slab) -> dict[str, Any]:
        """`result` and `skip`, and what state_source.h needs of a launch."""
        return {
            "result": slab.tokens(self.result, self.heads * self.V),
            "skip": self.skip,
            "initial": slab.rows(self.initial, self.state_elements),
            "state": slab.rows(self.state, self.state_elements),
            "fresh": self.fresh,
        }

    def recurrence(self, slab: Slab) -> dict[str, Any]:
        """For a kernel that goes token by token."""
        given = {"spans": slab.spans(), "scale": self.scale, "GATES": self.gates}
        return self.gating(slab) | self.outputs(slab) | journal_arguments(self.journal, slab) | given
