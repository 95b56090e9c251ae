"""`sample`, `penalize` and `logprobs` in float64, by sorting."""

from __future__ import annotations

from typing import Any

import numpy as np

from linattn.operators.reference import Outputs, exact

SETTINGS = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "repetition_penalty")
_GOLDEN = np.uint32(0x9E3779B9)


def settings_of(params: Any) -> np.ndarray:
    """A row of the input `settings`."""
    return np.array([params[name] or 0 for name in SETTINGS], np.float32)


def seeds_of(seed: int, draws: Any) -> np.ndarray:
    """The input `seeds` for the draws with these numbers."""
    return (
        np.array([(seed & 0xFFFFFFFF, seed >> 32, draw) for draw in draws], np.uint32)
        .reshape(-1, 3)
        .view(np.int32)
    )


def _mixed(x: np.ndarray) -> np.ndarray:
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


def gumbel(seeds: np.ndarray, count: int) -> np.ndarray:
    """The noise of tokens 0 to `count`, for one row of `seeds`."""
    low, high, draw = np.asarray(seeds, np.int32).view(np.uint32).reshape(3, 1)
    key = _mixed(_mixed(_mixed(low ^ _GOLDEN) ^ high) ^ draw)
    bits = _mixed(_mixed(np.arange(count, dtype=np.uint32) ^ key) + _mixed(key + _GOLDEN))
    return -np.log(-np.log1p(-(bits + 0.5) / 2**32))


def penalised(logits: np.ndarray, seen: Any, presence: float, repetition: float) -> np.ndarray:
    if seen is None:
        return logits
    repeated = np.where(logits > 0, logits / repetition, logits * repetition)
    return np.where(seen > 0, repeated, logits) - presence * (seen > 1)


def distribution(
    scores: np.ndarray, temperature: float, top_k: float, top_p: float, min_p: float
) -> np.ndarray:
    """Each token's probability. The filters apply in this order, and keep or drop equal scores together."""
    weights = np.exp((scores - scores.max()) / temperature)
    if top_k >= 1:
        weights[scores < np.sort(scores)[::-1][: int(top_k)][-1]] = 0
    if top_p < 1:
        falling = np.sort(weights)[::-1]
        weights[weights < falling[np.argmax(falling.cumsum() >= top_p * falling.sum())]] = 0
    weights[weights < min_p] = 0
    return weights / weights.sum()


def draw(scores: np.ndarray, settings: np.ndarray, seeds: np.ndarray) -> int:
    if not np.isfinite(scores.max()):
        return -1
    if not settings[0] > 1e-30:
        return int(scores.argmax())
    with np.errstate(divide="ignore"):
        return int((np.log(distribution(scores, *exact(settings[:4]))) + gumbel(seeds, len(scores))).argmax())


def sample(logits: Any, seen: Any = None, settings: Any = None, seeds: Any = None, **params: Any) -> Outputs:
    rows = logits.shape[0]
    settings = np.tile(settings_of(params), (rows, 1)) if settings is None else np.asarray(settings)
    seeds = seeds_of(params["seed"], range(rows)) if seeds is None else np.asarray(seeds)
    marks = [None] * rows if seen is None else np.asarray(seen)
    each = zip(exact(logits), marks, settings, seeds, strict=True)
    return {"out": np.array([draw(penalised(x, own, *s[4:]), s, key) for x, own, s, key in each], np.int32)}


def penalize(
    logits: Any,
    owners: Any = None,
    counts: Any = None,
    biases: Any = None,
    penalties: Any = None,
    drafts: Any = None,
    banned: Any = None,
) -> Outputs:
    scores = exact(logits).copy()
    tokens = scores.shape[1]
    for row, own in enumerate(scores):
        if biases is not None and 0 <= owners[row][1] < len(biases):
            own += exact(biases[owners[row][1]])
        if counts is not None and 0 <= owners[row][0] < len(counts):
            words = np.array(counts[owners[row][0]])
            if drafts is not None:
                np.add.at(words, [token for token in drafts[row] if 0 <= token < tokens], 2)
            presence, frequency, repetition = exact(penalties[row])
            own[:] = penalised(own, words, presence, repetition) - frequency * (np.maximum(words, 0) >> 1)
        if banned is not None:
            bits = np.unpackbits(np.ascontiguousarray(banned[row]).view(np.uint8), bitorder="little")
            own[bits[:tokens] > 0] = -np.inf
    return {"out": scores}


def logprobs(logits: Any, ids: Any, top: int = 0) -> Outputs:
    logits, ids = exact(logits), np.asarray(ids)
    largest = logits.max(axis=1, keepdims=True)
    with np.errstate(invalid="ignore"):
        shifted = np.where(np.isfinite(largest), logits - largest, np.nan)
    every = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    is_known = (ids >= 0) & (ids < logits.shape[1])
    outputs = {"out": np.where(is_known, every[np.arange(len(ids)), ids * is_known], np.nan)}
    if top:
        order = np.argsort(-logits, axis=1, kind="stable")[:, :top]
        outputs["top_ids"] = np.where(np.isfinite(largest), order, -1).astype(np.int32)
        outputs["top_logprobs"] = np.take_along_axis(every, order, axis=1)
    return outputs


def accept_drafts(tokens: Any, drafts: Any) -> Outputs:
    counts = np.zeros(len(tokens) + 1, np.int32)
    for row in reversed(range(len(tokens))):
        if 0 <= drafts[row] == tokens[row]:
            counts[row] = 1 + counts[row + 1]
    return {"out": counts[:-1]}
