"""Builds a tokenizer from a GGUF file's metadata."""

from __future__ import annotations

import re

import tokenizers
from gguf import TokenType
from tokenizers import models, normalizers, processors

from linattn.errors import InputError
from linattn.models.files.checkpoint import Settings
from linattn.models.files.tokenizer_kinds import SCHEMES, Scheme, byte_level, sentencepiece_decoder
from linattn.models.text.chat import END_SPELLINGS, Chat
from linattn.models.text.tokenizer import Tokenizer

_KEY = "tokenizer.ggml."
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_CONTROL_SPELLING = re.compile(r"<\|\w+\|>")


def _sentencepiece(metadata: Settings, vocabulary: dict[str, int], types: list[int]) -> tokenizers.Tokenizer:
    """SentencePiece joins the two neighbours that make the piece with the best score."""
    scores = metadata.items(_KEY + "scores", float, None) or [0.0] * len(types)
    pieces = sorted(
        (x for x, i in vocabulary.items() if types[i] == TokenType.NORMAL),
        key=lambda x: -scores[vocabulary[x]],
    )
    merges = [
        (x[:at], x[at:])
        for x in pieces
        for at in range(1, min(len(x), 256))
        if x[:at] in vocabulary and x[at:] in vocabulary
    ]
    unknown = next((x for x, i in vocabulary.items() if types[i] == TokenType.UNKNOWN), None)
    built = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True, fuse_unk=True)
    )
    puts_space_first = metadata.flag(_KEY + "add_space_prefix", True)
    steps = [normalizers.Prepend("▁")] if puts_space_first else []
    built.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    built.decoder = sentencepiece_decoder(puts_space_first)
    return built


def _token_id(metadata: Settings, role: str) -> int | None:
    return metadata.count(f"{_KEY}{role}_token_id", None, least=0, most=2**32)


def end_tokens(metadata: Settings) -> list[int]:
    """As in llama.cpp: those that the file names, and those that are spelt like an end."""
    tokens = metadata.items(_KEY + "tokens", str, [])
    named = [_token_id(metadata, role) for role in _ENDING_ROLES]
    spelt = [id for id, token in enumerate(tokens) if token in END_SPELLINGS]
    types = metadata.items(_KEY + "token_type", int, [])
    # In a byte-level vocabulary, this one can be an ordinary tag of HTML.
    spelt = [id for id in spelt if tokens[id] != "</s>" or types[id : id + 1] == [TokenType.CONTROL]]
    return [id for id in named if id is not None] + spelt


def _templates(metadata: Settings) -> dict[str, str]:
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return {name: metadata.text(key) for name, key in keys.items() if metadata.text(key, None)}


def _token_types(metadata: Settings, tokens: list[str]) -> list[int]:
    """Converters sometimes give a control token the type of a normal one, which would spell it out."""
    types = list(metadata.items(_KEY + "token_type", int, None) or [TokenType.NORMAL] * len(tokens))
    if len(types) != len(tokens):
        metadata.refuse(f"it has {len(tokens)} tokens and {len(types)} token types")
    in_templates = set(_CONTROL_SPELLING.findall("".join(_templates(metadata).values())))
    controls = {*end_tokens(metadata), _token_id(metadata, "bos")}
    for id, token in enumerate(tokens):
        is_mistyped = types[id] == TokenType.NORMAL and token in in_templates
        if is_mistyped or (id in controls and token.startswith(("<", "[")) and len(token) > 2):
            types[id] = TokenType.CONTROL
    return types


def read_text_parts(metadata: Settings) -> tuple[Tokenizer, Chat]:
    kind = metadata.text(_KEY + "model", "none")
    tokens = metadata.items(_KEY + "tokens", str, [])
    is_present = bool(tokens) and kind not in ("none", "no_vocab")
    pre = metadata.text(_KEY + "pre", "default")
    if is_present and kind not in ("gpt2", "llama"):
        metadata.refuse(f"its tokenizer is {kind!r}; expected 'gpt2' or 'llama'")
    if is_present and pre not in (SCHEMES if kind == "gpt2" else ["default"]):
        metadata.refuse(
            f"its pre-tokenizer is {pre!r}; expected one of {', '.join(SCHEMES)} with a 'gpt2' tokenizer"
        )
    ids = {name: _token_id(metadata, role) for name, role in _NAMED.items()}
    named = {name: tokens[id] for name, id in ids.items() if id is not None and id < len(tokens)}

    def assemble() -> tokenizers.Tokenizer:
        vocabulary = {token: id for id, token in enumerate(tokens)}
        types = _token_types(metadata, tokens)
        scheme = SCHEMES.get(pre, Scheme())
        if kind == "gpt2":
            merges = [merge.partition(" ")[::2] for merge in metadata.items(_KEY + "merges", str, [])]
            built = byte_level(vocabulary, merges, scheme)
        else:
            built = _sentencepiece(metadata, vocabulary, types)
        added = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        built.add_tokens(
            [
                tokenizers.AddedToken(token, normalized=False, special=own != TokenType.USER_DEFINED)
                for token, own in zip(tokens, types, strict=True)
                if own in added and token
            ]
        )
        adds_bos = metadata.flag(_KEY + "add_bos_token", kind == "llama" or scheme.starts_with_bos)
        if adds_bos and "bos_token" in named:
            first = {"id": "first", "ids": [ids["bos_token"]], "tokens": [named["bos_token"]]}
            built.post_processor = processors.TemplateProcessing(single="first $A", special_tokens=[first])
        return built

    def build() -> tokenizers.Tokenizer:
        if not is_present:
            metadata.refuse("it has no tokenizer, so this model takes and gives only token ids")
        try:
            return assemble()
        except InputError:
            raise
        except Exception as error:  # tokenizers raises nothing narrower
            metadata.refuse(f"its tokenizer is corrupted: {error}")

    tokenizer = Tokenizer(build, is_present, named)
    return tokenizer, Chat(tokenizer, _templates(metadata), adds_bos=True)
