"""Builds a tokenizer from a GGUF file's metadata."""

from __future__ import annotations

from typing import Any, NamedTuple

import tokenizers
from gguf import TokenType
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from linattn.errors import InputError
from linattn.models.files.checkpoint import Settings
from linattn.models.text.tokenizer import Tokenizer

_KEY = "tokenizer.ggml."
_ENDINGS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")


def _words(letters: str, digits: str) -> str:
    """The pattern by which Llama 3 and Qwen cut text into words."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


class _Scheme(NamedTuple):
    """What a file's `tokenizer.ggml.pre` stands for."""

    pattern: str | None = None  # cuts first
    cuts_as_gpt2: bool = False  # and then
    composes: bool = False  # whether text is put in Unicode's form NFC
    prefers_whole_words: bool = (
        False  # to what the merges would make of them; such models also start with BOS
    )


_SCHEMES = {
    "gpt-2": _Scheme(cuts_as_gpt2=True),
    "smollm": _Scheme(r"\p{N}", cuts_as_gpt2=True),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Scheme(_words(r"\p{L}", ""), composes=True)),
    "dbrx": _Scheme(_words(r"\p{L}", "{1,3}")),  # also Granite 4.0's
    "qwen35": _Scheme(_words(r"\p{L}\p{M}", ""), composes=True),
    **dict.fromkeys(
        ("llama3", "llama-v3", "llama-bpe", "lfm2"),
        _Scheme(_words(r"\p{L}", "{1,3}"), prefers_whole_words=True),
    ),
}


def _byte_level(metadata: Settings, vocabulary: dict[str, int], scheme: _Scheme) -> tokenizers.Tokenizer:
    merges: list[Any] = [tuple(merge.split(" ", 1)) for merge in metadata.items(_KEY + "merges", str, [])]
    built = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=scheme.prefers_whole_words))
    cuts = [pre_tokenizers.Split(tokenizers.Regex(scheme.pattern), "isolated")] if scheme.pattern else []
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=scheme.cuts_as_gpt2)
    built.pre_tokenizer, built.decoder = pre_tokenizers.Sequence([*cuts, as_bytes]), decoders.ByteLevel()
    if scheme.composes:
        built.normalizer = normalizers.NFC()
    return built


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
    spaced = metadata.flag(_KEY + "add_space_prefix", True)
    built.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend("▁")] * spaced, normalizers.Replace(" ", "▁")]
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        *[decoders.Strip(" ", 1)] * spaced,
    ]
    built.decoder = decoders.Sequence(steps)
    return built


def end_tokens(metadata: Settings) -> list[int]:
    tokens = metadata.items(_KEY + "tokens", str, [])
    ids = (
        metadata.count(f"{_KEY}{name}_token_id", None, least=0, most=2**32) for name in ("eos", "eot", "eom")
    )
    return [*(i for i in ids if i is not None), *(tokens.index(text) for text in _ENDINGS if text in tokens)]


def read_tokenizer(metadata: Settings) -> Tokenizer:
    kind, tokens = metadata.text(_KEY + "model", "none"), metadata.items(_KEY + "tokens", str, [])
    is_present = bool(tokens) and kind not in ("none", "no_vocab")
    pre = metadata.text(_KEY + "pre", "default")
    if is_present and kind not in ("gpt2", "llama"):
        metadata.refuse(f"its tokenizer is {kind!r}; expected 'gpt2' or 'llama'")
    if is_present and pre not in (_SCHEMES if kind == "gpt2" else ["default"]):
        metadata.refuse(
            f"its pre-tokenizer is {pre!r}; expected one of {', '.join(_SCHEMES)} with a 'gpt2' tokenizer"
        )
    types = metadata.items(_KEY + "token_type", int, None) or [TokenType.NORMAL] * len(tokens)
    if len(types) != len(tokens):
        metadata.refuse(f"it has {len(tokens)} tokens and {len(types)} token types")
    roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
    ids = {
        name: metadata.count(f"{_KEY}{role}_token_id", len(tokens), least=0, most=2**32)
        for name, role in roles.items()
    }
    named = {name: tokens[i] for name, i in ids.items() if i < len(tokens)}

    def assemble() -> tokenizers.Tokenizer:
        vocabulary, scheme = {token: i for i, token in enumerate(tokens)}, _SCHEMES.get(pre, _Scheme())
        built = (
            _byte_level(metadata, vocabulary, scheme)
            if kind == "gpt2"
            else _sentencepiece(metadata, vocabulary, types)
        )
        added = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        built.add_tokens(
            [
                tokenizers.AddedToken(token, normalized=False, special=own != TokenType.USER_DEFINED)
                for token, own in zip(tokens, types, strict=True)
                if own in added and token
            ]
        )
        if "bos_token" in named and metadata.flag(
            _KEY + "add_bos_token", kind == "llama" or scheme.prefers_whole_words
        ):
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

    return Tokenizer(build, is_present, metadata.text("tokenizer.chat_template", None), named)
