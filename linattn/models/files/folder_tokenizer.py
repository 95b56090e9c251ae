"""Builds a tokenizer from the files that transformers reads in a folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from linattn.errors import InputError
from linattn.models.files.checkpoint import Settings, mapped
from linattn.models.files.tiktoken_file import from_tiktoken
from linattn.models.files.tokenizer_kinds import SCHEMES, byte_level, sentencepiece_decoder
from linattn.models.text.chat import Chat
from linattn.models.text.tokenizer import Tokenizer

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LISTS = ("extra_special_tokens", "additional_special_tokens")
_LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
# The classes whose tokenizer can be a vocab.json and a merges.txt.
_SCHEMES = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2", "Qwen3_5Tokenizer": "qwen35"}


def _read_text(path: Path) -> str:
    try:
        return mapped(path)[:].decode("utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error}") from None


def _templates(folder: Path, config: Settings) -> dict[str, str]:
    paths = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if in_files := {name: _read_text(path) for name, path in paths.items() if os.path.lexists(path)}:
        return in_files
    if isinstance(config.values.get("chat_template"), list):
        listed = [Settings(config.path, each) for each in config.items("chat_template", dict)]
        return {each.text("name"): each.text("template") for each in listed}
    if "chat_template" not in config:
        config = Settings.read(folder / "chat_template.json", optional=True)
    return {"default": config.text("chat_template")} if config.text("chat_template", None) else {}


def _token(config: Settings, described: Any, **changes: bool) -> tokenizers.AddedToken:
    """A token that a file gives as its spelling, or as an object with flags."""
    fields = Settings(config.path, described if type(described) is dict else {"content": described})
    flags = {name: fields.flag(name) for name in _TOKEN_FLAGS if name in fields}
    return tokenizers.AddedToken(fields.text("content"), **flags | changes)


def _merged_config(folder: Path) -> Settings:
    """tokenizer_config.json with special_tokens_map.json, which wins only in the older layout."""
    config = Settings.read(folder / "tokenizer_config.json", optional=True)
    names = Settings.read(folder / "special_tokens_map.json", optional=True)
    first, second = (names, config) if "added_tokens_decoder" in config else (config, names)
    values = {name: x for settings in (first, second) for name, x in settings.values.items() if x is not None}
    return Settings(config.path, values)


def _class_name(config: Settings) -> str:
    return config.text("tokenizer_class", "").removesuffix("Fast")


def _named_tokens(config: Settings) -> dict[str, tokenizers.AddedToken]:
    described: dict[str, Any] = dict(_LLAMA_TOKENS) if _class_name(config) == "LlamaTokenizer" else {}
    for name, value in config.values.items():
        if name.endswith("_token") and type(value) in (str, dict):
            described[name] = value
        elif name in ("extra_special_tokens", "model_specific_special_tokens") and type(value) is dict:
            described |= value
    return {name: _token(config, value, special=True) for name, value in described.items() if value}


def _add_tokens(built: tokenizers.Tokenizer, folder: Path, config: Settings) -> None:
    """Adds those that only the other files list, in the order of their ids."""
    special = list(_named_tokens(config).values())
    for name in _LISTS:
        if type(config.values.get(name)) is list:
            special += [_token(config, each, special=True) for each in config.values[name]]
    spellings = {token.content for token in special}
    present = {token.content for token in built.get_added_tokens_decoder().values()}
    if "added_tokens_decoder" in config:
        listed = config.section("added_tokens_decoder").values
        added = [_token(config, listed[id]) for id in sorted(listed, key=int)]
    else:
        ids = Settings.read(folder / "added_tokens.json", optional=True).values
        new = sorted(ids.keys() - present, key=ids.__getitem__)
        added = [_token(config, each, special=each in spellings) for each in new]
    present |= {token.content for token in added}
    built.add_tokens(added + [token for token in special if token.content not in present])


def _cut_as_llama(built: tokenizers.Tokenizer, config: Settings) -> None:
    """transformers takes these steps from the tokenizer's class and config, whatever tokenizer.json says."""
    puts_space_first = config.flag("add_prefix_space", True)
    where = "always" if config.flag("legacy") else "first"
    built.normalizer = None
    built.pre_tokenizer = pre_tokenizers.Metaspace("▁", where if puts_space_first else "never", split=False)
    built.decoder = sentencepiece_decoder(puts_space_first)


def _from_vocabulary(folder: Path, config: Settings) -> tokenizers.Tokenizer:
    vocabulary, merges = models.BPE.read_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    return byte_level(vocabulary, merges, SCHEMES[_SCHEMES[_class_name(config)]])


def _from_tiktoken(path: Path, config: Settings) -> tokenizers.Tokenizer:
    listed = config.section("added_tokens_decoder").values
    return from_tiktoken(_read_text(path), {int(id): _token(config, x).content for id, x in listed.items()})


def read_text_parts(folder: Path) -> tuple[Tokenizer, Chat]:
    config = _merged_config(folder)
    named = {name: token.content for name, token in _named_tokens(config).items()}
    path = folder / "tokenizer.json"
    if not path.exists() and (folder / "vocab.json").exists() and _class_name(config) in _SCHEMES:
        path = folder / "vocab.json"
    if (
        not path.exists()
        and (folder / "tiktoken.model").exists()
        and _class_name(config) == "TikTokenTokenizer"
    ):
        path = folder / "tiktoken.model"

    def assemble() -> tokenizers.Tokenizer:
        if path.name == "vocab.json":
            built = _from_vocabulary(folder, config)
        elif path.name == "tiktoken.model":
            built = _from_tiktoken(path, config)
        else:
            built = tokenizers.Tokenizer.from_str(_read_text(path))
        if _class_name(config) == "LlamaTokenizer" and not isinstance(built.decoder, decoders.ByteLevel):
            _cut_as_llama(built, config)
        _add_tokens(built, folder, config)
        if path.name == "vocab.json" and config.flag("add_bos_token") and "bos_token" in named:
            bos = named["bos_token"]
            first = {"id": "first", "ids": [built.token_to_id(bos)], "tokens": [bos]}
            built.post_processor = processors.TemplateProcessing(single="first $A", special_tokens=[first])
        return built

    def build() -> tokenizers.Tokenizer:
        if not path.exists():
            raise InputError(f"{path} is missing, so this model takes and gives only token ids")
        try:
            return assemble()
        except InputError:
            raise
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(f"{path} is not a tokenizer: {error}") from None

    tokenizer = Tokenizer(build, path.exists(), named)
    return tokenizer, Chat(tokenizer, _templates(folder, config))
