"""The blocks from which a model family is written, for `linattn.register_family`.

A family reads its `Weights` into blocks, and returns a `Transformer` of its layers. A layer is any function
from a `Value` to a `Value`. It is called once, while loading, to build a graph; linattn then fuses norms,
gates and residuals into their neighbours. This module needs the extra `models`.
"""

from linattn.blocks.basic import (
    HeadLinear,
    LayerNorm,
    Linear,
    RMSNorm,
    concatenate,
    gelu,
    sigmoid,
    silu,
    squared_relu,
)
from linattn.blocks.feedforward import Experts, GatedMLP, MixtureOfExperts, SigmoidRouting, SquaredReluMLP
from linattn.blocks.latent_attention import LatentAttention
from linattn.blocks.mamba import Mamba2
from linattn.blocks.mixers import (
    Attention,
    Convolution,
    DecayGates,
    GatedDeltaNet,
    Heads,
    KimiDeltaAttention,
    ShortConvolution,
)
from linattn.blocks.predictor import TokenPredictor
from linattn.blocks.rotary import Rotary
from linattn.blocks.transformer import Layer, PreNormLayer, Transformer, layer_types
from linattn.models.graph import Value
from linattn.models.weights import Weights

__all__ = [
    "Attention",
    "Convolution",
    "DecayGates",
    "Experts",
    "GatedDeltaNet",
    "GatedMLP",
    "HeadLinear",
    "Heads",
    "KimiDeltaAttention",
    "LatentAttention",
    "Layer",
    "LayerNorm",
    "Linear",
    "Mamba2",
    "MixtureOfExperts",
    "PreNormLayer",
    "RMSNorm",
    "Rotary",
    "ShortConvolution",
    "SigmoidRouting",
    "SquaredReluMLP",
    "TokenPredictor",
    "Transformer",
    "Value",
    "Weights",
    "concatenate",
    "gelu",
    "layer_types",
    "sigmoid",
    "silu",
    "squared_relu",
]
