"""Softmax attention and its stages in float64."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from linattn.operators.reference import exact, weighted_sum

# The running maximum of a row that has seen no key.
NO_SCORE = float(np.finfo(np.float32).min)


def mask_bias(mask: np.ndarray) -> np.ndarray:
    """What a mask adds to the scores."""
    return np.where(mask != 0, 0.0, -np.inf) if mask.dtype.kind in "biu" else exact(mask)


def kblock_softmax(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    running_max: Any = None,
    running_sum: Any = None,
    running_out: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    causal: bool = False,
    window: int | None = None,
) -> dict[str, np.ndarray]:
    """Folds keys into each row's largest score, sum of weights and weighted sum of values."""
    q, k, v = exact(q), exact(k), exact(v)
    (batch, queries, heads, d), keys = q.shape, k.shape[1]
    k, v = (np.repeat(x, heads // x.shape[2], axis=2).transpose(0, 2, 1, 3) for x in (k, v))

    bias = np.zeros((batch, heads, queries, keys))
    if mask is not None:
        bias += mask_bias(np.asarray(mask))
    behind = np.arange(queries)[:, None] + keys - queries - np.arange(keys)
    if causal or window:
        bias[..., (behind < 0) | (behind >= (window or keys))] = -np.inf
    hidden = bias == -np.inf
    k = np.where(hidden.all(axis=2)[..., None], 0.0, k)

    scores = q.transpose(0, 2, 1, 3) @ k.swapaxes(2, 3) * (d**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    scores = np.where(hidden, -np.inf, scores + bias).transpose(0, 2, 1, 3)

    if running_max is None:
        running_max, running_sum, running_out = NO_SCORE, 0.0, 0.0
    top = np.maximum(exact(running_max), scores.max(axis=-1, initial=NO_SCORE))
    kept, weights = np.exp(exact(running_max) - top), np.exp(scores - top[..., None])
    added = weighted_sum(weights.transpose(0, 2, 1, 3), v, ~hidden).transpose(0, 2, 1, 3)
    return {
        "running_max": top,
        "running_sum": exact(running_sum) * kept + weights.sum(axis=-1),
        "running_out": exact(running_out) * kept[..., None] + added,
    }


def finish(top: np.ndarray, total: np.ndarray, out: np.ndarray, sinks: Any = None) -> np.ndarray:
    """The output of rows whose keys are all folded. A sink is one more logit, with no value."""
    if sinks is not None:
        with np.errstate(over="ignore"):
            total = total + np.exp(exact(sinks) - top)
    return out / np.where(total == 0, 1.0, total)[..., None]


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    sinks: Any = None,
    cu_seqlens: Any = None,
    q_format: str | None = None,
    **params: Any,
) -> dict[str, np.ndarray]:
    """Attention without a cache. It is exact, so `q_format` changes nothing."""
    if cu_seqlens is None:
        top, total, out = kblock_softmax(q, k, v, mask, **params).values()
        return {"out": finish(top, total, out, sinks)}
    if mask is not None:
        mask = np.broadcast_to(mask, (1, q.shape[2], q.shape[1], k.shape[1]))
    parts = [
        attention(
            q[:, a:b], k[:, a:b], v[:, a:b], None if mask is None else mask[..., a:b, a:b], sinks, **params
        )
        for a, b in itertools.pairwise(np.asarray(cu_seqlens).tolist())
    ]
    return {"out": np.concatenate([part["out"] for part in parts], axis=1)}


def kv_cache_update(
    k: Any, v: Any, past_k: Any = None, past_v: Any = None, cu_seqlens: Any = None
) -> dict[str, np.ndarray]:
    """A cache's contents once keys and values are appended."""
    if past_k is None:
        return {"k": exact(k), "v": exact(v)}
    return {"k": np.hstack([exact(past_k), exact(k)]), "v": np.hstack([exact(past_v), exact(v)])}
