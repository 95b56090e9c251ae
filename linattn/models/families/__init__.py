"""Each family's layers, from the shared blocks."""

from __future__ import annotations

from collections.abc import Callable

from linattn.models.families import granite, lfm2, llama, olmo_hybrid, qwen3_5
from linattn.models.files.checkpoint import Settings
from linattn.models.network import Network
from linattn.models.weights import Weights

_FAMILIES = {
    **dict.fromkeys(
        ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"), qwen3_5.build
    ),
    "olmo_hybrid": olmo_hybrid.build,
    "granitemoehybrid": granite.build,
    "lfm2": lfm2.build,
    **dict.fromkeys(("llama", "qwen2", "qwen3"), llama.build),
}


def family(config: Settings) -> Callable[[Weights], Network]:
    kind = config.text("model_type")
    if kind not in _FAMILIES:
        config.refuse(f"its architecture is {kind!r}; expected one of {', '.join(_FAMILIES)}")
    return _FAMILIES[kind]
