"""A whole decoder: an embedding, layers, a norm and a head."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from linattn.blocks.basic import Linear, check_width
from linattn.blocks.rotary import stated_context
from linattn.models.files.gguf_config import MAX_LAYERS
from linattn.models.graph import Node, Value, graph_input, next_serial
from linattn.models.network import Network
from linattn.models.weights import Weights
from linattn.operators.sample.op import MAX_VOCABULARY

Layer = Callable[[Value], Value]


def layer_types(weights: Weights, known: Sequence[str], default: Callable[[int], str]) -> list[str]:
    """Each layer's kind, one of `known`: from the config of `weights`, or else `default` of its index."""
    config = weights.config
    count = config.count("num_hidden_layers", most=MAX_LAYERS)
    kinds = config.items("layer_types", str, None) or list(map(default, range(count)))
    if len(kinds) != count:
        config.refuse(f"it has {len(kinds)} layer_types for {count} layers")
    if unknown := set(kinds) - set(known):
        config.refuse(f"it has layers of the type {min(unknown)!r}; expected {' or '.join(known)}")
    return kinds


@dataclass
class PreNormLayer:
    """The usual layer: a `mixer` after `mixer_norm`, then an `mlp` after `mlp_norm`, each with a residual."""

    mixer_norm: Layer
    mixer: Layer
    mlp_norm: Layer
    mlp: Layer

    def __call__(self, x: Value) -> Value:
        x = x + self.mixer(self.mixer_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Transformer:
    """What a family's `build` returns. It reads the embedding and `lm_head` of `weights` itself.

    layers: functions from the residual stream to the residual stream.
    norm: comes before the head.
    context: the most tokens in a sequence; by default the config's `max_position_embeddings`.
    is_tied: whether the head is the embedding, where neither the config nor the tensors say.
    embedding_scale: multiplies the embedding.
    embedding: the name of that module.

    `network`, `embed`, `norm` and `head` are internal.
    """

    def __init__(
        self,
        weights: Weights,
        layers: Sequence[Layer],
        norm: Layer,
        *,
        context: int | None = None,
        is_tied: bool = False,
        embedding_scale: float = 1.0,
        embedding: str = "embed_tokens",
    ) -> None:
        config = weights.config
        width = config.count("hidden_size")
        shape = (config.count("vocab_size", most=MAX_VOCABULARY), width)
        table = head = weights.rows(f"{embedding}.weight", *shape)
        if "lm_head.weight" in weights or not config.flag("tie_word_embeddings", is_tied):
            head = weights.rows("lm_head.weight", *shape)

        self.norm = norm
        self.head = Linear(head)
        self._table = table
        self._embedding_scale = embedding_scale

        x = self.embed(graph_input("ids", 1))
        starts = [next_serial()]
        for index, layer in enumerate(layers):
            x = layer(x)
            check_width(f"the residual stream after layer {index}", x, width)
            starts.append(next_serial())
        logits = self.head(norm(graph_input("hidden", width)))
        self.network = Network(x, logits, starts, context or stated_context(weights))

    def embed(self, ids: Value) -> Value:
        """The embedding of some `ids`."""
        node = Node("embedding", {"weight": self._table, "ids": ids}, {"scale": self._embedding_scale})
        return Value(node, self._table.depth)
