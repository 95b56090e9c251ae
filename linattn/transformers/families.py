"""The decoders that can be patched. The tests hold each one to its unpatched self."""

from __future__ import annotations

from torch import nn

# The stack of decoder layers, by the package under `transformers.models` that defines it.
DECODERS = {
    "gemma": "GemmaModel",
    "gemma2": "Gemma2Model",
    "gemma3": "Gemma3TextModel",
    "gpt_oss": "GptOssModel",
    "granite": "GraniteModel",
    "lfm2": "Lfm2Model",
    "lfm2_moe": "Lfm2MoeModel",
    "llama": "LlamaModel",
    "mistral": "MistralModel",
    "mixtral": "MixtralModel",
    "olmo2": "Olmo2Model",
    "phi3": "Phi3Model",
    "qwen2": "Qwen2Model",
    "qwen3": "Qwen3Model",
    "qwen3_5": "Qwen3_5TextModel",
    "qwen3_5_moe": "Qwen3_5MoeTextModel",
    "qwen3_moe": "Qwen3MoeModel",
    "qwen3_next": "Qwen3NextModel",
    "smollm3": "SmolLM3Model",
}

_CLASSES = {(f"transformers.models.{family}.modeling_{family}", name) for family, name in DECODERS.items()}


def is_decoder(module: nn.Module) -> bool:
    """A subclass, or remote code under the same name, may compute something else, so neither counts."""
    return (type(module).__module__, type(module).__name__) in _CLASSES
