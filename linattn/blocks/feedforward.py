"""The blocks that work on each token by itself: an MLP, and a mixture of experts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from linattn.blocks.basic import Linear, check_width, sigmoid, silu
from linattn.models.graph import Inputs, Node, Value
from linattn.models.weights import Rows, Weights, alternating, joined
from linattn.operators.experts.cache import MAX_EXPERTS
from linattn.operators.experts.launches import MAX_TOP


def _require_silu(weights: Weights) -> None:
    if (activation := weights.config.text("hidden_act", "silu")) not in ("silu", "swish"):
        weights.config.refuse(f"its activation is {activation!r}; expected silu")


@dataclass
class GatedMLP:
    """down(silu(gate(x)) * up(x))"""

    gate: Linear
    up: Linear
    down: Linear

    @classmethod
    def read(
        cls,
        weights: Weights,
        module: str,
        inner: int,
        has_bias: bool = False,
        names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> GatedMLP:
        """The three layers `names` of `module` in `weights`, `inner` wide, with biases if `has_bias`."""
        _require_silu(weights)
        width = weights.config.count("hidden_size")
        gate, up, down = (f"{module}.{name}" for name in names)
        return cls(
            Linear.read(weights, gate, inner, width, has_bias),
            Linear.read(weights, up, inner, width, has_bias),
            Linear.read(weights, down, width, inner, has_bias),
        )

    @classmethod
    def read_joined(cls, weights: Weights, gate_up: str, down: str, inner: int) -> GatedMLP:
        """From the layer `gate_up` of `weights`, with `inner` rows of each in turn, and the layer `down`."""
        _require_silu(weights)
        width = weights.config.count("hidden_size")
        both = Linear.read(weights, gate_up, 2 * inner, width)
        return cls(
            both.select(slice(inner)),
            both.select(slice(inner, None)),
            Linear.read(weights, down, width, inner),
        )

    def __call__(self, x: Value) -> Value:
        return self.down(silu(self.gate(x)) * self.up(x))


@dataclass
class Experts:
    """The weighted sum of the `top_k` gated MLPs with the largest router logits. Make it with `read`.

    matrices: the weights of the op `experts`, by name.
    normalize: whether the sum's weights are a softmax over the chosen experts, or over all.
    """

    matrices: dict[str, Rows]
    top_k: int
    normalize: bool = True

    @classmethod
    def read(cls, weights: Weights, module: str, count: int, inner: int, normalize: bool = True) -> Experts:
        """The `count` experts of `module` in `weights`, each `inner` wide, whether stacked or apart.

        The config's `num_experts_per_tok` are chosen, and `normalize` is as above.
        """
        config = weights.config
        width = config.count("hidden_size")
        if count > MAX_EXPERTS:
            config.refuse(f"it has {count} experts; expected at most {MAX_EXPERTS}")
        top_k = config.count("num_experts_per_tok", most=min(count, MAX_TOP))

        def stack(name: str, *shape: int) -> Rows:
            if f"{module}.{name}_proj" in weights or weights.is_gguf:
                return weights.rows(f"{module}.{name}_proj", count, *shape)
            each = [weights.rows(f"{module}.{n}.{name}_proj.weight", *shape) for n in range(count)]
            if not all(map(each[0].joins, each)):
                config.refuse(f"the experts of {module} have different types")
            return joined(each)

        if f"{module}.gate_up_proj" in weights:
            both = stack("gate_up", 2 * inner, width)
            matrices = {
                "gate_weight": both.chosen(np.arange(both.size).reshape(count, 2, inner).swapaxes(1, 2))
            }
        else:
            gate, up = stack("gate", inner, width), stack("up", inner, width)
            matrices = (
                {"gate_weight": alternating(gate, up)}
                if gate.joins(up)
                else {"gate_weight": gate, "up_weight": up}
            )
        matrices["down_weight"] = stack("down", width, inner)
        return cls(matrices, top_k, normalize)

    def __call__(self, x: Value, router_logits: Value) -> Value:
        check_width("Experts", x, self.matrices["gate_weight"].depth)
        inputs: Inputs = {"x": x, "router_logits": router_logits, **self.matrices}
        return Value(Node("experts", inputs, {"top_k": self.top_k, "normalize": self.normalize}), x.width)


@dataclass
class MixtureOfExperts:
    """`experts`, chosen by a `router`. Beside them may be a `shared` MLP, scaled by a `shared_gate`."""

    router: Linear
    experts: Experts
    shared: GatedMLP | None = None
    shared_gate: Linear | None = None

    def __call__(self, x: Value) -> Value:
        routed = self.experts(x, self.router(x))
        if self.shared is None:
            return routed
        if self.shared_gate is None:
            return routed + self.shared(x)
        return routed + sigmoid(self.shared_gate(x)) * self.shared(x)
