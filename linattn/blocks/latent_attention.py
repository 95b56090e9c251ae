"""Attention whose cache holds one small latent for a token, and not each head's key and value."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linattn.blocks.basic import HeadLinear, Linear, RMSNorm, concatenate
from linattn.memory.page_format import MAX_WIDTH
from linattn.models.graph import Node, Value
from linattn.models.weights import Weights

_EPS = 1e-6  # of the latents' norms, whatever a config says of the others


def _read_expansion(
    weights: Weights, module: str, heads: int, own: int, value: int, rank: int
) -> tuple[HeadLinear, HeadLinear]:
    """Each head's K transposed, and its V. Most GGUF files have them so; others have one matrix of both."""
    if f"{module}.k_b_proj.weight" in weights:
        return (
            HeadLinear.read(weights, f"{module}.k_b_proj", heads, rank, own),
            HeadLinear.read(weights, f"{module}.v_b_proj", heads, value, rank),
        )
    both = Linear.read(weights, f"{module}.kv_b_proj", heads * (own + value), rank)
    rows = np.arange(both.outputs).reshape(heads, -1)
    return (
        HeadLinear(both.select(rows[:, :own]).rows, heads).transposed(),
        HeadLinear(both.select(rows[:, own:]).rows, heads),
    )


@dataclass
class LatentAttention:
    """Multi-head latent attention without positions. Make one with `read`.

    A token has one latent c, and one part s of a key that all `heads` share. A head's key is (K c, s), and
    its value V c. Since q . K c = K^T q . c, all heads attend to (c, s) and c, and V is applied afterwards.

    q_own, q_shared: project to the parts of the queries that meet K c and s.
    q_latent, q_norm: if given, x goes through these before those two.
    latent, norm: give c.
    k_shared: gives s.
    to_latent, from_latent: each head's K^T and V.
    out: the last projection.
    """

    heads: int
    q_own: Linear
    q_shared: Linear
    latent: Linear
    norm: RMSNorm
    k_shared: Linear
    to_latent: HeadLinear
    from_latent: HeadLinear
    out: Linear
    q_latent: Linear | None = None
    q_norm: RMSNorm | None = None

    @classmethod
    def read(
        cls,
        weights: Weights,
        module: str,
        *,
        heads: int,
        rank: int,
        own: int,
        shared: int,
        value: int,
        query_rank: int | None = None,
        has_bias: bool = False,
    ) -> LatentAttention:
        """The attention `module` of `weights`, with so many `heads`, and biases if `has_bias`.

        rank, query_rank: the widths of c, and of the queries' latent if they have one.
        own, shared, value: the widths of K c, of s and of V c.
        """
        if rank + shared > MAX_WIDTH:
            weights.config.refuse(
                f"its latent keys have {rank + shared} channels; expected at most {MAX_WIDTH}"
            )
        width = weights.config.count("hidden_size")
        queries = heads * (own + shared)
        q_latent = None
        q_norm = None
        if query_rank:
            q_latent = Linear.read(weights, f"{module}.q_a_proj", query_rank, width, has_bias)
            q_norm = RMSNorm.read(weights, f"{module}.q_a_layernorm", query_rank, _EPS)
            q = Linear.read(weights, f"{module}.q_b_proj", queries, query_rank)
        else:
            q = Linear.read(weights, f"{module}.q_proj", queries, width)
        rows = np.arange(queries).reshape(heads, -1)
        compressed = Linear.read(weights, f"{module}.kv_a_proj_with_mqa", rank + shared, width, has_bias)
        to_latent, from_latent = _read_expansion(weights, module, heads, own, value, rank)
        return cls(
            heads,
            q_own=q.select(rows[:, :own]),
            q_shared=q.select(rows[:, own:]),
            latent=compressed.select(slice(rank)),
            norm=RMSNorm.read(weights, f"{module}.kv_a_layernorm", rank, _EPS),
            k_shared=compressed.select(slice(rank, None)),
            to_latent=to_latent,
            from_latent=from_latent,
            out=Linear.read(weights, f"{module}.o_proj", width, heads * value, has_bias),
            q_latent=q_latent,
            q_norm=q_norm,
        )

    def _attend(self, q: Value, k: Value, v: Value) -> Value:
        key_width = (self.q_own.outputs + self.q_shared.outputs) // self.heads
        shapes = {"q": (1, -1, self.heads, k.width), "k": (1, -1, 1, k.width), "v": (1, -1, 1, v.width)}
        params = {"causal": True, "window": None, "scale": key_width**-0.5}
        node = Node("attention", {"q": q, "k": k, "v": v}, params, shapes, has_state=True)
        return Value(node, self.heads * v.width)

    def __call__(self, x: Value) -> Value:
        source = self.q_norm(self.q_latent(x)) if self.q_latent and self.q_norm else x
        q = concatenate(self.to_latent(self.q_own(source)), self.q_shared(source), self.heads)
        c = self.norm(self.latent(x))
        k = concatenate(c, self.k_shared(x))
        return self.out(self.from_latent(self._attend(q, k, c)))
