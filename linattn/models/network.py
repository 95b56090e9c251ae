"""A decoder: an embedding, layers of a mixer and an MLP, a norm and a head."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from linattn.api.arrays import Array
from linattn.models.blocks import Experts, Feed, GatedMLP, Norm
from linattn.models.files.checkpoint import Settings
from linattn.models.files.gguf_model import MAX_LAYERS
from linattn.models.forward import Forward
from linattn.models.mixers import Attention, GatedDeltaNet, Mamba2, ShortConvolution
from linattn.models.weights import Weights
from linattn.operators.sample.op import MAX_VOCABULARY

Layer = tuple[Attention | GatedDeltaNet | Mamba2 | ShortConvolution, GatedMLP | Experts]


def layer_types(config: Settings, known: Sequence[str], default: Callable[[int], str]) -> list[str]:
    count = config.count("num_hidden_layers", most=MAX_LAYERS)
    kinds = config.items("layer_types", str, None) or list(map(default, range(count)))
    if len(kinds) != count:
        config.refuse(f"it has {len(kinds)} layer_types for {count} layers")
    if unknown := set(kinds) - set(known):
        config.refuse(f"it has layers of the type {min(unknown)!r}; expected {' or '.join(known)}")
    return kinds


class Network:
    def __init__(
        self,
        weights: Weights,
        layers: Sequence[Layer],
        norm: Norm,
        context: int,
        is_tied: bool = False,
        embedding_scale: float = 1.0,
    ) -> None:
        """`is_tied` is the family's default."""
        config = weights.config
        if (activation := config.text("hidden_act", "silu")) not in ("silu", "swish"):
            config.refuse(f"its activation is {activation!r}; expected silu")
        self.layers, self._norm, self.context = layers, norm, context
        self._scale = embedding_scale
        self.vocabulary = config.count("vocab_size", most=MAX_VOCABULARY)
        shape = (self.vocabulary, config.count("hidden_size"))
        self._head = self._embedding = weights.put(weights.rows("embed_tokens.weight", *shape))
        if "lm_head.weight" in weights or not config.flag("tie_word_embeddings", is_tied):
            self._head = weights.put(weights.rows("lm_head.weight", *shape))

    def hidden(self, f: Forward, ids: Array) -> Array:
        """The residual stream after the last layer."""
        x = f("embedding", {"weight": self._embedding, "ids": ids}, scale=self._scale)
        for f.layer, (mixer, mlp) in enumerate(self.layers):
            x = mlp(f, mixer(f, x))
        f.layer = None
        return x

    def logits(self, f: Forward, x: Array) -> Array:
        return Feed(x, self._norm).times(f, {"weight": self._head})["out"]
