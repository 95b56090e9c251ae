"""A folder as transformers saves it."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import tokenizers

from linattn.api.files import why_unreadable
from linattn.errors import InputError
from linattn.models.files.checkpoint import Checkpoint, Settings, Stored, mapped
from linattn.models.text.tokenizer import Tokenizer

INDEX = "model.safetensors.index.json"
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
# Parts of tensors' names in transformers, and what published checkpoints may have for them.
_PUBLISHED = {
    "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "block_sparse_moe.router.": "block_sparse_moe.router.layer.",
    "input_layernorm": "attention_layer_norm",
    "post_attention_layernorm": "feedforward_layer_norm",
}


def read_config(folder: Path) -> Settings:
    """That of the text model, if there are others."""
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
    data = mapped(path)
    try:
        safetensors.safe_open(path, "numpy")  # it holds the header to the file's size
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path}: {why_unreadable(path, error, 'a safetensors file')}") from None
    start = 8 + int.from_bytes(data[:8], "little")
    entries, contents = json.loads(data[8:start]), np.frombuffer(data, np.uint8, offset=start)
    entries.pop("__metadata__", None)
    return {
        name: Stored(path, name, x["dtype"].lower(), tuple(x["shape"]), contents[slice(*x["data_offsets"])])
        for name, x in entries.items()
    }


def _template(folder: Path, config: Settings) -> str | None:
    path = folder / "chat_template.jinja"
    if os.path.lexists(path):
        try:
            return mapped(path)[:].decode("utf-8-sig")
        except UnicodeError as error:
            raise InputError(f"{path} is not UTF-8 text: {error}") from None
    found: Any = config.values.get("chat_template")
    if isinstance(found, list):
        named = (Settings(config.path, each) for each in config.items("chat_template", dict))
        return next((each.text("template") for each in named if each.text("name") == "default"), None)
    return config.text("chat_template", None) or Settings.read(path.with_suffix(".json"), True).text(
        "chat_template", None
    )


def _tokenizer(folder: Path) -> Tokenizer:
    path, config = folder / "tokenizer.json", Settings.read(folder / "tokenizer_config.json", optional=True)

    def build() -> tokenizers.Tokenizer:
        if not path.exists():
            raise InputError(f"{path} is missing, so this model takes and gives only token ids")
        text = mapped(path)[:]
        try:
            return tokenizers.Tokenizer.from_str(text.decode("utf-8-sig"))
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(f"{path} is not a tokenizer: {error}") from None

    named = {}
    for name in filter(config.__contains__, _NAMED_TOKENS):
        named[name] = (
            config.section(name).text("content") if type(config.values[name]) is dict else config.text(name)
        )
    return Tokenizer(build, path.exists(), _template(folder, config), named)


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


def read_folder(folder: Path) -> Checkpoint:
    config, names = read_config(folder), shards(folder)
    if not (folder / names[0]).exists():
        _explain_absent_weights(folder)
    tensors = {name: stored for shard in names for name, stored in _tensors(folder / shard).items()}
    prefixes = ("model.language_model.", "model.", "language_model.model.", "")
    prefix = next((prefix for prefix in prefixes if f"{prefix}embed_tokens.weight" in tensors), "model.")

    tokenizer, generation = (
        _tokenizer(folder),
        Settings.read(folder / "generation_config.json", optional=True),
    )
    if "eos_token_id" not in generation:
        ends = config.items("eos_token_id", int, []) + tokenizer.named_ids("eos_token")
        generation = Settings(generation.path, {**generation.values, "eos_token_id": ends})

    def own_name(name: str) -> str:
        own = name if name.startswith("lm_head.") else prefix + name
        spellings = (own, *(own.replace(*pair) for pair in _PUBLISHED.items()))
        return next(filter(tensors.__contains__, spellings), own)

    return Checkpoint(folder, config, generation, tokenizer, tensors, own_name, is_gguf=False)
