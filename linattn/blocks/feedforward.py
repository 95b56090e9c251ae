"""The blocks that work on each token by itself: an MLP, and a mixture of experts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from linattn.blocks.basic import Linear, check_width, sigmoid, silu, squared_relu
from linattn.models.graph import Inputs, Node, Value
from linattn.models.weights import Rows, Weights, alternating, joined
from linattn.operators.experts.cache import MAX_EXPERTS
from linattn.operators.experts.routing import MAX_TOP, Routing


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
class SquaredReluMLP:
    """down(max(up(x), 0)^2)"""

    up: Linear
    down: Linear

    @classmethod
    def read(cls, weights: Weights, module: str, inner: int, has_bias: bool = False) -> SquaredReluMLP:
        """`up_proj` and `down_proj` of `module` in `weights`, `inner` wide, with biases if `has_bias`."""
        width = weights.config.count("hidden_size")
        return cls(
            Linear.read(weights, f"{module}.up_proj", inner, width, has_bias),
            Linear.read(weights, f"{module}.down_proj", width, inner, has_bias),
        )

    def __call__(self, x: Value) -> Value:
        return self.down(squared_relu(self.up(x)))


@dataclass
class SigmoidRouting:
    """Weighs each expert by the sigmoid of its logit, in place of a softmax.

    bias: a NumPy vector that is added to the sigmoids for choosing the experts, but not for weighing them.
    scale: multiplies the weights.
    groups, top_groups: the experts are in so many equal groups, and are chosen only from the `top_groups`
        whose two best have the largest sum.
    eps: is added to the sum by which the weights are normalised.
    """

    bias: np.ndarray | None = None
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    eps: float = 1e-20


@dataclass
class Experts:
    """The weighted sum of the `top_k` MLPs with the largest router logits. Make it with `read`.

    matrices: the weights of the op `experts`, by name. Without a gate, the activation is squared ReLU.
    normalize: whether the sum's weights are normalised over the chosen experts.
    routing: a `SigmoidRouting`, or None for a softmax.
    """

    matrices: dict[str, Rows]
    top_k: int
    normalize: bool = True
    routing: SigmoidRouting | None = None

    @classmethod
    def read(
        cls,
        weights: Weights,
        module: str,
        count: int,
        inner: int,
        normalize: bool = True,
        *,
        routing: SigmoidRouting | None = None,
        top_k: int | None = None,
        width: int | None = None,
        is_gated: bool = True,
        names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> Experts:
        """The `count` experts of `module` in `weights`, each `inner` wide, whether stacked or apart.

        normalize, routing: as above.
        top_k: how many are chosen; by default the config's `num_experts_per_tok`.
        width: of their inputs and results; by default the config's `hidden_size`.
        is_gated: whether each is a `GatedMLP`, or a `SquaredReluMLP`.
        names: of an expert's gate, up and down layers, if the experts are apart.
        """
        config = weights.config
        width = width or config.count("hidden_size")
        if count > MAX_EXPERTS:
            config.refuse(f"it has {count} experts; expected at most {MAX_EXPERTS}")
        top_k = top_k or config.count("num_experts_per_tok", most=min(count, MAX_TOP))
        choice = (
            Routing(top_k, groups=routing.groups, top_groups=routing.top_groups)
            if routing
            else Routing(top_k)
        )
        if fault := choice.fault(count):
            config.refuse(f"in its router, {fault}")
        if is_gated:
            _require_silu(weights)
        apart = dict(zip(("gate", "up", "down"), names, strict=True))

        def stack(name: str, *shape: int) -> Rows:
            if f"{module}.{name}_proj" in weights or weights.is_gguf:
                return weights.rows(f"{module}.{name}_proj", count, *shape)
            each = [weights.rows(f"{module}.{n}.{apart[name]}.weight", *shape) for n in range(count)]
            if not all(map(each[0].joins, each)):
                config.refuse(f"the experts of {module} have different types")
            return joined(each)

        if not is_gated:
            matrices = {"up_weight": stack("up", inner, width)}
        elif f"{module}.gate_up_proj" in weights:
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
        return cls(matrices, top_k, normalize, routing)

    def __call__(self, x: Value, router_logits: Value) -> Value:
        is_gated = "gate_weight" in self.matrices
        check_width("Experts", x, self.matrices["gate_weight" if is_gated else "up_weight"].depth)
        inputs: Inputs = {"x": x, "router_logits": router_logits, **self.matrices}
        params: dict[str, Any] = {"top_k": self.top_k, "normalize": self.normalize}
        if not is_gated:
            params["activation"] = "squared_relu"
        if routing := self.routing:
            inputs["router_bias"] = routing.bias
            params["scoring"] = "sigmoid"
            params["scale"] = routing.scale
            params["groups"] = routing.groups
            params["top_groups"] = routing.top_groups
            params["eps"] = routing.eps
        return Value(Node("experts", inputs, params), x.width)


@dataclass
class MixtureOfExperts:
    """`experts`, chosen by a `router`. Beside them may be a `shared` MLP, scaled by a `shared_gate`.

    to_latent, from_latent: stand before and after experts that work on fewer channels. The router and the
        shared MLP still take all of x.
    """

    router: Linear
    experts: Experts
    shared: GatedMLP | SquaredReluMLP | None = None
    shared_gate: Linear | None = None
    to_latent: Linear | None = None
    from_latent: Linear | None = None

    def __call__(self, x: Value) -> Value:
        routed = self.experts(self.to_latent(x) if self.to_latent else x, self.router(x))
        if self.from_latent:
            routed = self.from_latent(routed)
        if self.shared is None:
            return routed
        if self.shared_gate is None:
            return routed + self.shared(x)
        return routed + sigmoid(self.shared_gate(x)) * self.shared(x)
