"""A folder as transformers saves it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from linattn.api.files import why_unreadable
from linattn.errors import InputError
from linattn.models.files.checkpoint import ModelFiles, Settings, Stored, WeightsFile, mapped
from linattn.models.files.folder_tokenizer import read_text_parts
from linattn.safetensors_header import read_header

INDEX = "model.safetensors.index.json"
# What a config says of its own history, of training and of decoding. None of it changes a state.
_INCIDENTAL = {
    "_name_or_path",
    "architectures",
    "attention_dropout",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "initializer_range",
    "pad_token_id",
    "text_config",
    "torch_dtype",
    "transformers_version",
    "use_cache",
    "vision_config",
}
# Parts of tensors' names in transformers, and what published checkpoints may have for them.
_PUBLISHED = {
    "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "block_sparse_moe.router.": "block_sparse_moe.router.layer.",
    "input_layernorm": "attention_layer_norm",
    "post_attention_layernorm": "feedforward_layer_norm",
    "self_attn.forget_gate.": "self_attn.",
    ".mlp.": ".block_sparse_moe.",
}


def read_config(folder: Path) -> Settings:
    """That of the text model, if there are others."""
    if (folder / "adapter_config.json").exists() or (folder / "adapter_model.safetensors").exists():
        raise InputError(
            f"{folder} has a LoRA or other PEFT adapter (adapter_config.json, adapter_model.safetensors), "
            "which is not supported: merge it into the weights with PEFT's merge_and_unload, or move it away"
        )
    if not (folder / "config.json").exists() and (found := sorted(folder.glob("*.gguf"))):
        raise InputError(f"{folder} has no config.json; for a GGUF file, name the file, such as {found[0]}")
    outer = Settings.read(folder / "config.json")
    config = Settings(outer.path, {**outer.values, **outer.section("text_config").values})
    if "quantization_config" in config:
        method = config.section("quantization_config").text("quant_method", "an unnamed method")
        config.refuse(
            f"the weights are quantised by {method.upper()}, which is not supported: use the plain "
            "ones or GGUF"
        )
    if not config.flag("is_causal", True) or config.values.get("use_bidirectional_attention"):
        config.refuse("it turns is_causal off or use_bidirectional_attention on; expected a causal model")
    is_tied = outer.flag("tie_word_embeddings") or config.values.get("tie_word_embeddings")
    return Settings(
        outer.path, {**config.values, "model_type": outer.text("model_type"), "tie_word_embeddings": is_tied}
    )


def shards(folder: Path) -> list[str]:
    if (folder / "model.safetensors").exists() or not (folder / INDEX).exists():
        return ["model.safetensors"]
    index = Settings.read(folder / INDEX)
    names = list(index.section("weight_map").values.values())
    if not names or not all(
        type(name) is str and name == Path(name).name and "\0" not in name for name in names
    ):
        index.refuse("expected a weight_map to the names of files beside it")
    return sorted(set(names))


def _tensors(path: Path) -> dict[str, Stored]:
    data = np.frombuffer(mapped(path), np.uint8)
    try:
        safetensors.safe_open(path, "numpy")  # it holds the header to the file's size
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path}: {why_unreadable(path, error, 'a safetensors file')}") from None
    file, tensors = WeightsFile(path), {}
    for name, entry in read_header(data).tensors.items():
        contents = data[entry.start : entry.end]
        tensors[name] = Stored(file, entry.start, name, entry.dtype.lower(), entry.shape, contents)
    return tensors


def _generation(folder: Path, config: Settings) -> Settings:
    """The generation config, with the ends that config.json names too."""
    path = folder / "generation_config.json"
    generation = Settings.read(path) if os.path.lexists(path) else config  # as older folders have it
    outer = Settings.read(config.path)
    ends = [id for each in (generation, config, outer) for id in each.items("eos_token_id", int, [])]
    return Settings(generation.path, {**generation.values, "eos_token_id": ends})


def _defining_settings(config: Settings) -> dict[str, Any]:
    return {
        name: value for name, value in config.values.items() if name not in _INCIDENTAL and name in config
    }


def _explain_absent_weights(folder: Path) -> None:
    """Raises if the folder has weights in a form that cannot be used."""
    if any(folder.glob("*-of-*.safetensors")):
        if not (folder / INDEX).exists():
            raise InputError(f"{folder / INDEX} is missing, which lists the shards of the weights")
    elif pickled := sorted([*folder.glob("*model*.bin"), *folder.glob("*.pt*")]):
        raise InputError(
            f"{folder} has only pickled weights, such as {pickled[0].name}, which can run code: use "
            "safetensors"
        )


def _prefix(tensors: dict[str, Stored]) -> str:
    """What stands before the names of the text model's tensors."""
    for prefix in ("model.language_model.", "model.", "language_model.model.", "backbone.", ""):
        if f"{prefix}embed_tokens.weight" in tensors or f"{prefix}embeddings.weight" in tensors:
            return prefix
    return "model."


def read_folder(folder: Path) -> ModelFiles:
    config, names = read_config(folder), shards(folder)
    if not (folder / names[0]).exists():
        _explain_absent_weights(folder)
    tensors = {name: stored for shard in names for name, stored in _tensors(folder / shard).items()}
    prefix = _prefix(tensors)

    def own_name(name: str) -> str:
        own = name if name.startswith("lm_head.") else prefix + name
        spellings = (own, *(own.replace(*pair) for pair in _PUBLISHED.items()), name, f"model.{name}")
        return next(filter(tensors.__contains__, spellings), own)

    tokenizer, chat = read_text_parts(folder)
    return ModelFiles(
        path=folder,
        config=config,
        defining_settings=_defining_settings(config),
        generation=_generation(folder, config),
        tokenizer=tokenizer,
        chat=chat,
        tensors=tensors,
        own_name=own_name,
        is_gguf=False,
    )
