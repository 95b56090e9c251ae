"""Assembles the two kinds of tokenizer that language models use, for files that do not describe one whole."""

from __future__ import annotations

from typing import NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers


def _words(letters: str, digits: str) -> str:
    """The pattern by which Llama 3 and Qwen cut text into words."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _cased_words(excluded: str, ending: str) -> str:
    """Words that also end where a small letter meets a capital. They have no letter of `excluded`."""
    before = r"[^\r\n\p{L}\p{N}]?"
    rest = rf"&&[^{excluded}]" if excluded else ""
    capital = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{rest}]"
    small = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{rest}]"
    return f"{before}{capital}*{small}+{ending}|{before}{capital}+{small}*{ending}"


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN = "|".join([_cased_words("", ""), r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])
_KIMI = "|".join(
    [
        r"\p{Han}+",
        _cased_words(r"\p{Han}", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"),
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        _SPACES,
    ]
)


class Scheme(NamedTuple):
    """How a byte-level tokenizer prepares text."""

    pattern: str | None = None  # cuts first
    cuts_as_gpt2: bool = False  # and then
    composes: bool = False  # whether text is put in Unicode's form NFC
    prefers_whole_words: bool = False  # to what the merges would make
    starts_with_bos: bool = False  # unless the file says otherwise


# By the names that GGUF files have for them, in `tokenizer.ggml.pre`.
SCHEMES = {
    "gpt-2": Scheme(cuts_as_gpt2=True),
    "smollm": Scheme(r"\p{N}", cuts_as_gpt2=True),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Scheme(_words(r"\p{L}", ""), composes=True)),
    "dbrx": Scheme(_words(r"\p{L}", "{1,3}")),  # also Granite 4.0's
    "qwen35": Scheme(_words(r"\p{L}\p{M}", ""), composes=True),
    **dict.fromkeys(
        ("llama3", "llama-v3", "llama-bpe", "lfm2", "falcon-h1"),
        Scheme(_words(r"\p{L}", "{1,3}"), prefers_whole_words=True, starts_with_bos=True),
    ),
    # Also Nemotron's.
    **dict.fromkeys(("tekken", "pixtral"), Scheme(_TEKKEN, prefers_whole_words=True, starts_with_bos=True)),
    "kimi-k2": Scheme(_KIMI, prefers_whole_words=True),
}


def byte_level(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], scheme: Scheme
) -> tokenizers.Tokenizer:
    built = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=scheme.prefers_whole_words))
    cuts = [pre_tokenizers.Split(tokenizers.Regex(scheme.pattern), "isolated")] if scheme.pattern else []
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=scheme.cuts_as_gpt2)
    built.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
    built.decoder = decoders.ByteLevel()
    if scheme.composes:
        built.normalizer = normalizers.NFC()
    return built


def sentencepiece_decoder(puts_space_first: bool) -> decoders.Decoder:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if puts_space_first:
        steps.append(decoders.Strip(" ", 1))
    return decoders.Sequence(steps)
