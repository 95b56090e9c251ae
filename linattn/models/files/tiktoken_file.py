"""Builds Kimi's tokenizer from a `tiktoken.model`, which has a line for each token: base64, and its id."""

from __future__ import annotations

import base64

import gguf.vocab
import tokenizers

from linattn.models.files.tokenizer_kinds import SCHEMES, byte_level

_RESERVED = 256  # ids for special tokens, which follow the file's


def from_tiktoken(text: str, special: dict[int, str]) -> tokenizers.Tokenizer:
    """`special` has the spellings of the reserved ids that are in use."""
    characters = gguf.vocab.bytes_to_unicode()
    vocabulary = {}
    for line in text.splitlines():
        if line:
            encoded, number = line.split()
            vocabulary[base64.b64decode(encoded).decode("latin-1").translate(characters)] = int(number)
    # Of all neighbours that make a token, those of the lowest id are joined first.
    merges = [
        (token[:at], token[at:])
        for token in sorted(vocabulary, key=vocabulary.__getitem__)
        for at in range(1, len(token))
        if token[:at] in vocabulary and token[at:] in vocabulary
    ]
    first = len(vocabulary)
    for id in range(first, first + _RESERVED):
        vocabulary[special.get(id, f"<|reserved_token_{id}|>")] = id
    return byte_level(vocabulary, merges, SCHEMES["kimi-k2"])
