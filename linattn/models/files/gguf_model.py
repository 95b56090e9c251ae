"""A GGUF file as a checkpoint: its settings, its tensors and its tokenizer."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path

from linattn.models.files.checkpoint import ModelFiles, Settings, Stored
from linattn.models.files.gguf_config import MODEL_TYPES, config_of, section
from linattn.models.files.gguf_file import read_gguf
from linattn.models.files.gguf_names import TensorNames
from linattn.models.files.gguf_tokenizer import end_tokens, read_text_parts
from linattn.models.files.predictor_file import predictor_files

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
    **{name: name for name in ("penalty_last_n", "xtc_probability", "mirostat")},
}
# The two parts, and the setting that counts the rows of the second.
_JOINED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", "inner_size"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", "time_step_rank"),
}
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")


def _split(metadata: Settings, tensors: dict[str, Stored], name: str, parts: dict[str, int]) -> None:
    """Replaces a tensor by several. `parts` has the rows of each but the first, which takes the rest."""
    stored = tensors.pop(name)
    first, *others = parts
    counts = [stored.shape[0] - sum(parts.values()), *(parts[part] for part in others)]
    if counts[0] < 1 or (len(stored.shape) == 1 and stored.data.size % stored.shape[0]):
        metadata.refuse(f"{name} has the shape {list(stored.shape)}, which cannot hold {', '.join(parts)}")
    layer, _, suffix = name.rsplit(".", 2)
    for part, own in zip([first, *others], stored.split(counts), strict=True):
        tensors[f"{layer}.{part}.{suffix}"] = own


def _kv_rows(metadata: Settings, architecture: str) -> int:
    """Of an attention layer's key projection."""
    query_heads = max(metadata.items(f"{architecture}.attention.head_count", int), default=0)
    heads = max(metadata.items(f"{architecture}.attention.head_count_kv", int, [query_heads]), default=0)
    width = metadata.count(f"{architecture}.embedding_length") // max(1, query_heads)
    return max(1, heads) * metadata.count(f"{architecture}.attention.key_length", width)


def _take_apart(metadata: Settings, architecture: str, tensors: dict[str, Stored]) -> None:
    """Some files have several matrices of one input as one."""
    for name in list(tensors):
        layer, _, module = name.rpartition(".")[0].rpartition(".")
        if module in _JOINED and len(tensors[name].shape) == 2:
            first, second, key = _JOINED[module]
            _split(metadata, tensors, name, {first: 0, second: metadata.count(f"{architecture}.ssm.{key}")})
        elif module == "attn_qkv" and f"{layer}.attn_output.weight" in tensors:  # as --fuse-qkv writes it
            is_square = architecture == "kimi-linear"
            rows = tensors[name].shape[0] // 3 if is_square else _kv_rows(metadata, architecture)
            _split(metadata, tensors, name, {"attn_q": 0, "attn_k": rows, "attn_v": rows})


def _refuse_further_blocks(metadata: Settings, architecture: str, tensors: dict[str, Stored]) -> None:
    count = metadata.count(f"{architecture}.block_count")
    for name in tensors:
        if (found := _BLOCK.match(name)) and int(found[1]) >= count:
            metadata.refuse(f"it has the tensor {name}, and a block_count of only {count}")


def read_model(path: Path) -> ModelFiles:
    metadata, tensors = read_gguf(path)
    architecture = metadata.text("general.architecture")
    if architecture not in MODEL_TYPES:
        metadata.refuse(f"its architecture is {architecture!r}; expected one of {', '.join(MODEL_TYPES)}")
    if metadata.values.get("general.type") == "adapter":
        metadata.refuse("it is a LoRA adapter and not a model: merge the two with llama-export-lora")
    if architecture == "llama" and metadata.count("llama.expert_count", 0, least=0):
        metadata.refuse("its architecture is llama with experts (Mixtral), which is not supported")
    if rotated := [key for key in metadata.values if ".hadamard." in key]:
        metadata.refuse(f"its weights are rotated ({min(rotated)}), which is not supported")
    _refuse_further_blocks(metadata, architecture, tensors)
    _take_apart(metadata, architecture, tensors)
    config = config_of(metadata, architecture, tensors)
    names = TensorNames(architecture, tensors, config.count("num_hidden_layers"))

    generation = section(metadata, "general.sampling", _SAMPLING)
    if generation["temperature"] is not None:
        generation["do_sample"] = True
    generation["eos_token_id"] = end_tokens(metadata)
    tokenizer, chat = read_text_parts(metadata)
    return ModelFiles(
        path=path,
        config=config,
        defining_settings={
            key: x for key, x in metadata.values.items() if key.startswith(f"{architecture}.")
        },
        generation=Settings(metadata.path, generation),
        tokenizer=tokenizer,
        chat=chat,
        tensors=tensors,
        own_name=names.own_name,
        is_gguf=True,
        predictor_files=lambda: predictor_files(path, path.parent.glob("*.gguf")),
    )


def with_predictor_file(model: ModelFiles, path: Path) -> ModelFiles | None:
    """The model with the tensors of an `mtp-` file in place of its own, or None if that is another's."""
    metadata, tensors = read_gguf(path)
    architecture = metadata.text("general.architecture")
    width = metadata.values.get(f"{architecture}.embedding_length")
    is_alike = MODEL_TYPES.get(architecture) == model.config.text("model_type")
    if (
        not is_alike
        or width != model.config.count("hidden_size")
        or model.own_name("mtp.fc.weight") not in tensors
    ):
        return None
    _take_apart(metadata, architecture, tensors)
    return dataclasses.replace(model, path=path, tensors=tensors)
