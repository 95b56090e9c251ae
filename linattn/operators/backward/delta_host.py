"""The kernels of the delta rule's backward pass in NumPy. kernels/backward/chunks.h has their formulas."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from linattn.integers import ceil_div, round_up
from linattn.operators.host import host_row, host_tokens, read_spans
from linattn.operators.reference import exact
from linattn.operators.slabs import Span

CHUNK = 16
_EARLIER = np.tri(CHUNK, k=-1, dtype=bool)  # [i, j]: whether j < i


class _Chunk:
    """Views of one chunk's records. Each has its heads first."""

    def __init__(self, a: Any, span: Span) -> None:
        self.a, self.span = a, span
        self.heads, self.KP, self.VP = a.key_heads * a.sharing, round_up(a.K, 16), round_up(a.V, 16)

    def scratch(self, name: str) -> np.ndarray:
        key_heads, heads, KP, VP = self.a.key_heads, self.heads, self.KP, self.VP
        shape = {
            "rows": (key_heads, 2, CHUNK, KP),
            "factors": (key_heads, CHUNK, 2, 2),
            "decays": (heads, CHUNK, KP if self.a.BY_ROW else 1),
            "keys": (heads, 5 * CHUNK + 2, KP),
            "columns": (heads, 3, VP, CHUNK),
            "states": (heads, 2, KP // 16, VP, 16),
            "partial": (heads, 2 + self.a.BY_ROW, CHUNK, KP),
        }[name]
        return host_row(getattr(self.a, name), self.span.chunk, *shape)[0]

    def tokens(self, name: str, width: int, sharing: int) -> np.ndarray:
        """[heads, tokens, width] of one of the call's arrays, with `sharing` heads for each key head."""
        a = self.a
        whole = host_tokens(getattr(a, name), self.span, a.all_key_heads * sharing, width)[0]
        return whole[:, a.first_key_head * sharing :][:, : a.key_heads * sharing].swapaxes(0, 1)

    def padded(self, name: str, width: int, sharing: int, room: int) -> np.ndarray:
        own = exact(self.tokens(name, width, sharing))
        return np.pad(own, ((0, 0), (0, CHUNK - self.span.length), (0, room - width)))

    def gates(self) -> np.ndarray:
        a = self.a
        if a.g is None:
            return np.zeros((self.heads, CHUNK, 1))
        return self.padded("g", a.K, a.sharing, self.KP) if a.BY_ROW else self.padded("g", 1, a.sharing, 1)

    def strengths(self) -> np.ndarray:
        return self.padded("beta", 1, self.a.sharing, 1)

    def queries_and_keys(self) -> np.ndarray:
        return exact(self.scratch("rows")).repeat(self.a.sharing, axis=0).swapaxes(0, 1)

    def fadings(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """a [heads, i, rows], b [heads, j, rows], and D [heads, i, j, rows], which is 0 for j > i."""
        decays = exact(self.scratch("decays"))
        between = (
            np.where(_EARLIER[..., None], decays[:, :, None], 1).cumprod(axis=1) * ~_EARLIER.T[..., None]
        )
        return decays.cumprod(axis=1), between[:, -1], between


def _chunks(a: Any) -> Iterator[_Chunk]:
    return (_Chunk(a, span) for span in read_spans(a) if a.groups)


def prepare(a: Any) -> None:
    for chunk in _chunks(a):
        chunk.scratch("decays")[:] = np.exp(chunk.gates())
        for which, name in enumerate("qk"):
            x = chunk.padded(name, a.K, 1, chunk.KP)
            squares = (x * x).sum(-1, keepdims=True) if a.NORM else np.zeros((1, 1, 1))
            shrink = np.where(squares > 1e37, 2.0**-80, 1)
            factor = (squares + 1e-6) ** -0.5 if a.NORM else shrink
            chunk.scratch("rows")[:, which] = x * factor
            chunk.scratch("factors")[:, :, which] = np.concatenate([shrink, factor / shrink], axis=-1)


def _substituted(lower: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The solution of (I + lower) y = x, transposed. Only the part below the diagonal counts."""
    y = x.copy()
    for i in range(1, CHUNK):
        y[:, i] -= (lower[:, i, None, :i] @ y[:, :i])[:, 0]
    return y.swapaxes(1, 2)


def _substituted_in_reverse(lower: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The same with the transpose of `lower`."""
    return _substituted(lower.swapaxes(1, 2)[:, ::-1, ::-1], x[:, ::-1])[..., ::-1]


def solve(a: Any) -> None:
    for chunk in _chunks(a):
        (q, k), beta = chunk.queries_and_keys(), chunk.strengths()
        since_start, until_end, between = chunk.fadings()
        A, P = ((x[:, :, None] * between * k[:, None]).sum(-1) for x in (k, q))
        forward = functools.partial(_substituted, A * beta.swapaxes(1, 2))
        reverse = functools.partial(_substituted_in_reverse, A * beta)
        total = np.broadcast_to(chunk.gates().sum(1, keepdims=True), (chunk.heads, 1, chunk.KP))
        planes = [forward(-since_start * k), reverse(until_end * k)]
        planes += [beta * until_end * k, -beta * since_start * k, since_start * q]
        is_faint = abs(total) < 0.25
        planes += [np.where(is_faint, 1, np.exp(total)), np.where(is_faint, np.expm1(total), 0)]
        chunk.scratch("keys")[:] = np.concatenate([x.reshape(chunk.heads, -1, chunk.KP) for x in planes], 1)
        v, d_out = (chunk.padded(name, a.V, a.sharing, chunk.VP) for name in ("v", "d_out"))
        d_out *= a.scale
        columns = [forward(v), reverse(P.swapaxes(1, 2) @ d_out), d_out.swapaxes(1, 2)]
        chunk.scratch("columns")[:] = np.stack(columns, axis=1)


def _carry(a: Any, span: Span, direction: int, state: np.ndarray) -> np.ndarray:
    """Takes S, or for direction 1 dS, through a span."""
    sizes = _Chunk(a, span)
    heads, KP, VP = sizes.heads, sizes.KP, sizes.VP
    s = np.pad(exact(state), ((0, 0), (0, KP - a.K), (0, VP - a.V))).swapaxes(1, 2)
    for index in range(ceil_div(span.length, CHUNK))[:: -1 if direction else 1]:
        chunk = _Chunk(a, span._replace(chunk=span.chunk + index))
        keys, columns = chunk.scratch("keys"), chunk.scratch("columns")
        planes, decay = keys[:, :-2].reshape(heads, 5, CHUNK, KP), exact(keys[:, -2:]).sum(1, keepdims=True)
        if a.states is not None:
            chunk.scratch("states")[:, direction] = s.reshape(heads, VP, -1, 16).swapaxes(1, 2)
        written = columns[:, direction] + s @ planes[:, direction].reshape(heads, KP, CHUNK)
        columns[:, direction] = written
        s = s * decay + written @ planes[:, 2 + direction]
        if direction:
            s += exact(columns[:, 2]) @ planes[:, 4]
    return s.swapaxes(1, 2)[:, : a.K, : a.V]


def scan(a: Any) -> None:
    shape, first = (a.key_heads * a.sharing, a.K, a.V), a.first_key_head * a.sharing

    def of_sequence(buffer: np.ndarray | None, span: Span) -> np.ndarray:
        if buffer is None:
            return np.zeros(shape)
        return host_row(buffer, span.row, a.all_key_heads * a.sharing, a.K, a.V)[0, first : first + shape[0]]

    for span in read_spans(a):
        start = host_row(a.before, 0, *shape)[0] if span.before else of_sequence(a.initial, span)
        state = _carry(a, span, 0, start)
        if a.states is None:
            if span.after:
                host_row(a.after, 0, *shape)[0] = state
            continue
        end = host_row(a.after, 1, *shape)[0] if span.after else of_sequence(a.d_final, span)
        target = host_row(a.before, 1, *shape)[0] if span.before else of_sequence(a.d_initial, span)
        target[:] = _carry(a, span, 1, end)


def gradients(a: Any) -> None:
    for chunk in _chunks(a):
        (q, k), beta, count = chunk.queries_and_keys(), chunk.strengths(), chunk.span.length
        since_start, until_end, between = chunk.fadings()
        r, dw, d_out = exact(chunk.scratch("columns")).transpose(1, 0, 3, 2)
        S, dS = exact(chunk.scratch("states")).transpose(1, 0, 3, 2, 4).reshape(2, -1, chunk.VP, chunk.KP)
        w, dv = beta * r, beta * dw
        dP = (d_out @ w.swapaxes(1, 2))[..., None] * between
        dA = (-dv @ w.swapaxes(1, 2) * _EARLIER)[..., None] * between
        pull = dP * q[:, :, None] + dA * k[:, :, None]
        read_q, read_k, written_k = since_start * (d_out @ S), since_start * (-dv @ S), until_end * (w @ dS)
        dq = read_q + (dP * k[:, None]).sum(2)
        dk = read_k + written_k + (dA * k[:, None]).sum(2) + pull.sum(1)
        # Gate t is in the terms that join a token before t, or S, to a token from t on, or to dS.
        dg = ((_EARLIER @ (pull * k[:, None])) * ~_EARLIER.T[..., None]).sum(1)
        dg += since_start[:, -1:] * (S * dS).sum(1, keepdims=True)
        dg += ~_EARLIER @ (q * read_q + k * read_k) + _EARLIER @ (k * written_k)
        chunk.scratch("partial")[:] = np.stack([dq, dk, dg][: 2 + a.BY_ROW], axis=1)
        chunk.tokens("d_v", a.V, a.sharing)[:] = dv[:, :count, : a.V]
        chunk.tokens("d_beta", 1, a.sharing)[:] = (dw * r).sum(-1, keepdims=True)[:, :count]
        if a.d_g is not None:
            dg = dg[:, :count, : a.K] if a.BY_ROW else dg[:, :count].sum(-1, keepdims=True)
            chunk.tokens("d_g", dg.shape[2], a.sharing)[:] = dg


def finish(a: Any) -> None:
    for chunk in _chunks(a):
        sums = exact(chunk.scratch("partial")[:, :2]).reshape(a.key_heads, a.sharing, 2, CHUNK, -1).sum(1)
        if a.NORM:
            rows, factors = chunk.scratch("rows"), exact(chunk.scratch("factors")).prod(-1).swapaxes(1, 2)
            sums = (sums - (sums * rows).sum(-1, keepdims=True) * rows) * factors[..., None]
        for which, name in enumerate(("d_q", "d_k")):
            chunk.tokens(name, a.K, 1)[:] = sums[:, which, : chunk.span.length, : a.K]
