"""The model families, by `model_type`. Each is written in `linattn.blocks`, as a user's own would be."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from linattn.blocks import TokenPredictor, Transformer, Weights
from linattn.errors import InputError
from linattn.families import (
    falcon_h1,
    granite,
    kimi_linear,
    lfm2,
    llama,
    nemotron_h,
    olmo_hybrid,
    qwen3_5,
    qwen3_moe,
)
from linattn.models.files.checkpoint import Settings

Build = Callable[[Weights], Transformer]
BuildPredictor = Callable[[Weights], TokenPredictor]


class Family(NamedTuple):
    build: Build
    build_predictor: BuildPredictor | None = None
    is_built_in: bool = True


_QWEN3_5 = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")
_FAMILIES: dict[str, Family] = {
    **dict.fromkeys(_QWEN3_5, Family(qwen3_5.build, qwen3_5.build_predictor)),
    "olmo_hybrid": Family(olmo_hybrid.build),
    "granitemoehybrid": Family(granite.build),
    "falcon_h1": Family(falcon_h1.build),
    "nemotron_h": Family(nemotron_h.build),
    "kimi_linear": Family(kimi_linear.build),
    **dict.fromkeys(("lfm2", "lfm2_moe"), Family(lfm2.build)),
    **dict.fromkeys(("llama", "qwen2", "qwen3"), Family(llama.build)),
    "qwen3_moe": Family(qwen3_moe.build),
}


def register_family(model_type: str, build: Build, build_predictor: BuildPredictor | None = None) -> None:
    """Makes `load_model` take folders whose config.json has this `model_type`, in this process.

    build: is given the folder's `linattn.blocks.Weights`, and returns a `linattn.blocks.Transformer`. It
        takes the place of any earlier one for this type.
    build_predictor: gives the `linattn.blocks.TokenPredictor` of a folder with the tensor `mtp.fc.weight`.

    Raises `InputError` if `model_type` is not a name, or `build` not a function.
    """
    if not isinstance(model_type, str) or not model_type:
        raise InputError(f"model_type is {model_type!r}; expected a name, as in config.json")
    if not callable(build):
        raise InputError(f"build is {build!r}; expected a function from Weights to a Transformer")
    if not (build_predictor is None or callable(build_predictor)):
        raise InputError(f"build_predictor is {build_predictor!r}; expected a function, or None")
    _FAMILIES[model_type] = Family(build, build_predictor, is_built_in=False)


def family(config: Settings) -> Family:
    kind = config.text("model_type")
    if kind not in _FAMILIES:
        config.refuse(f"its architecture is {kind!r}; expected one of {', '.join(_FAMILIES)}")
    return _FAMILIES[kind]
