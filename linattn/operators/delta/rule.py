"""The operands of a delta rule, which every way of computing it takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from linattn.operators import journal as journals
from linattn.operators.conv.launches import Conv
from linattn.operators.journal import Journal
from linattn.operators.slabs import Cost, Slab
from linattn.runtime.graph import Ref


@dataclass(frozen=True)
class Rule:
    """Without `g` nothing decays, and without `beta` each token adds k ⊗ v."""

    key_heads: int
    heads: int
    K: int
    V: int
    front: Conv  # with weights, its x holds q, k and v; without, its x is q
    k: Ref | None = None
    v: Ref | None = None
    g: Ref | None = None
    beta: Ref | None = None
    gates: int = 1  # for each head: 1, or K
    norm: bool = False
    scale: float = 1.0
    result: Ref | None = None
    state: Ref | None = None
    fresh: bool = False  # whether sequences start from `initial`, or zeros, and not from `state`
    initial: Ref | None = None
    journal: Journal | None = None
    stride: int = 0  # between the tokens of k, v and g, if they are interleaved

    @property
    def convolves(self) -> bool:
        return self.front.weight is not None

    @property
    def aligned(self) -> bool:
        return self.K % 4 == 0 and self.V % 4 == 0

    @property
    def state_elements(self) -> int:
        return self.heads * self.K * self.V

    @property
    def strides(self) -> dict[str, int]:
        return {
            "key_stride": self.stride or self.key_heads * self.K,
            "value_stride": self.stride or self.heads * self.V,
            "gate_stride": self.stride or self.heads * self.gates,
        }

    def cost(self, scratch: int = 0, loops: int = 0, max_tokens: int = 4096) -> Cost:
        """`scratch` is the most elements that a token has in any one scratch buffer."""
        token = max(2 * self.key_heads * self.K + self.heads * self.V, *self.strides.values(), scratch)
        row = max(self.state_elements, self.front.cost(self.journal).row_elements)
        return Cost(token, row, 8.0 * self.state_elements, loops, max_tokens)

    def work(self, slab: Slab) -> float:
        return self.cost().work * sum(span.length for span in slab.spans)

    def shape(self) -> dict[str, Any]:
        return {
            "key_heads": self.key_heads,
            "heads": self.heads,
            "K": self.K,
            "V": self.V,
            "ALIGNED": self.aligned,
        }

    def keys_and_values(self, slab: Slab) -> dict[str, Any]:
        strides = self.strides
        return {
            "k": slab.tokens(self.k, strides["key_stride"]),
            "v": slab.tokens(self.v, strides["value_stride"]),
        }

    def inputs(self, slab: Slab) -> dict[str, Any]:
        """For a kernel that makes q, k and v itself."""
        front = self.front.arguments(slab, self.aligned)
        return front | self.keys_and_values(slab) | self.shape() | {"NORM": self.norm}

    def gating(self, slab: Slab) -> dict[str, Any]:
        return {
            "g": slab.tokens(self.g, self.strides["gate_stride"]),
            "beta": slab.tokens(self.beta, self.heads),
        }

    def states(self, slab: Slab) -> dict[str, Any]:
        """What include/state_source.h needs of a launch."""
        return {
            "initial": slab.rows(self.initial, self.state_elements),
            "state": slab.rows(self.state, self.state_elements),
            "fresh": self.fresh,
        }

    def outputs(self, slab: Slab) -> dict[str, Any]:
        return self.states(slab) | {"result": slab.tokens(self.result, self.heads * self.V)}

    def recurrence(self, slab: Slab) -> dict[str, Any]:
        """For a kernel that goes token by token."""
        scalars = {"scale": self.scale, "GATES": self.gates}
        return self.gating(slab) | self.outputs(slab) | journals.arguments(self.journal, slab) | scalars


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
