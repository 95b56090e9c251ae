"""The stages of the chunked delta rule.

Arrays are [B,T,heads,width]. The matrices M and P are [B,T,Hv,C]: each token holds its row of its
chunk's C x C matrix. The stages that take a state S [B,Hv,K,V] work on a single chunk.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from linattn.operators.delta.reference import per_value_head, with_rows
from linattn.operators.reference import Outputs, exact, weighted_sum

# exp of this is zero in float32, and a floor keeps differences of G finite.
LOWEST_GATE = -128.0


def _chunks(tokens: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]


def _decayed_products(x: Any, k: Any, G: Any, size: int, diagonal: bool) -> np.ndarray:
    """(x_i . k_j) exp(G_i - G_j) for the j before i in its chunk, and for j = i if `diagonal`."""
    G = with_rows(G)
    x, k = per_value_head(x, G.shape[2]), per_value_head(k, G.shape[2])
    products = np.zeros((*G.shape[:3], size))
    for i in range(G.shape[1]):
        js = slice(i - i % size, i + diagonal)
        row = (x[:, i, None] * k[:, js] * np.exp(G[:, i, None] - G[:, js])).sum(-1)
        products[:, i, :, : row.shape[1]] = row.transpose(0, 2, 1)
    return products


def _within_chunks(matrix: Any, x: np.ndarray) -> np.ndarray:
    """Each chunk's lower triangle times that chunk's rows of x."""
    out = np.empty(x.shape)
    for chunk in _chunks(x.shape[1], matrix.shape[3]):
        count = chunk.stop - chunk.start
        rows, values = (y.swapaxes(1, 2) for y in (exact(matrix[:, chunk, :, :count]), x[:, chunk]))
        out[:, chunk] = weighted_sum(np.tril(rows), values, np.tri(count, dtype=bool)).swapaxes(1, 2)
    return out


def chunk_g_cumsum(g: Any, chunk_size: int = 64) -> Outputs:
    G = np.maximum(exact(g), LOWEST_GATE)
    for chunk in _chunks(G.shape[1], chunk_size):
        G[:, chunk] = G[:, chunk].cumsum(axis=1)
    return {"G": G}


def chunk_neumann(k: Any, beta: Any, G: Any, chunk_size: int = 64) -> Outputs:
    A = -exact(beta)[..., None] * _decayed_products(k, k, G, chunk_size, diagonal=False)
    M = np.zeros(A.shape)
    for i in range(A.shape[1]):
        before = i % chunk_size
        M[:, i] = np.einsum("bhj,bjhc->bhc", A[:, i, :, :before], M[:, i - before : i])
        M[:, i, :, before] = 1
    return {"M": M}


def chunk_correct_v(M: Any, k: Any, v: Any, beta: Any, G: Any) -> Outputs:
    beta = exact(beta)[..., None]
    keys = per_value_head(k, v.shape[2]) * np.exp(with_rows(G))
    return {"U": _within_chunks(M, beta * exact(v)), "Wk": _within_chunks(M, beta * keys)}


def chunk_qk(q: Any, k: Any, G: Any, scale: float | None = None, chunk_size: int = 64) -> Outputs:
    scale = k.shape[3] ** -0.5 if scale is None else scale
    return {"P": scale * _decayed_products(q, k, G, chunk_size, diagonal=True)}


def chunk_vnew(U: Any, Wk: Any, S: Any) -> Outputs:
    return {"Vn": exact(U) - np.einsum("bthk,bhkv->bthv", exact(Wk), exact(S))}


def chunk_output(q: Any, G: Any, S: Any, P: Any, Vn: Any, scale: float | None = None) -> Outputs:
    scale = q.shape[3] ** -0.5 if scale is None else scale
    queries = scale * per_value_head(q, G.shape[2]) * np.exp(with_rows(G))
    return {"out": np.einsum("bthk,bhkv->bthv", queries, exact(S)) + _within_chunks(P, exact(Vn))}


def chunk_state_update(k: Any, G: Any, S: Any, Vn: Any) -> Outputs:
    if not G.shape[1]:
        return {"S": exact(S)}
    G = with_rows(G)
    keys = per_value_head(k, G.shape[2]) * np.exp(G[:, -1:] - G)
    return {"S": np.exp(G[:, -1, :, :, None]) * exact(S) + np.einsum("bthk,bthv->bhkv", keys, exact(Vn))}
