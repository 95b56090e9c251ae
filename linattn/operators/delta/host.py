"""The delta rule's kernels in NumPy: each finds its spans in the flat buffers and calls the reference."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from linattn.operators.delta import reference as delta
from linattn.operators.delta import stage_reference as chunks
from linattn.operators.host import host_journal, host_row, host_tokens, read_spans
from linattn.operators.reference import exact
from linattn.operators.slabs import Span

_FAINT_DECAY = 1.2e-4  # as in kernels/include/gates.h


def _state(a: Any, span: Span, *shape: int) -> np.ndarray:
    source = a.initial if a.fresh and not span.before else a.state
    return np.zeros((1, *shape)) if source is None else host_row(source, span.row, *shape)


def _dithered(state: np.ndarray, g: Any, keys: np.ndarray, span: Span) -> np.ndarray:
    """S before it is rounded to float32, with a dither in the rows whose gates add up to a faint decay.

    g is [1, tokens, Hv, gates]. The dither follows from the arguments, so results repeat.
    """
    if g is None:
        return state
    decay = np.abs(exact(g).sum(axis=1))[..., None]
    is_faint = (decay > 0) & (decay < _FAINT_DECAY)
    if not is_faint.any():
        return state
    rng = np.random.default_rng([zlib.crc32(state.tobytes() + keys.tobytes()), abs(span.before)])
    last_place = np.ldexp(1.0, np.frexp(state)[1] - 24)
    return state + (is_faint & (state != 0)) * last_place * rng.uniform(-0.5, 0.5, state.shape)


def _skipped(a: Any, v: Any) -> Any:
    return 0 if a.skip is None else delta.skipped(a.skip[: a.heads], v)


def l2_norm(a: Any) -> None:
    span = Span(0, a.items // a.heads, 0, 0)
    x = host_tokens(a.x, span, a.heads, a.width, stride=a.x_stride)
    host_tokens(a.result, span, a.heads, a.width)[:] = delta.l2_norm(x)["out"]


def delta_recurrent(a: Any) -> None:
    for span in read_spans(a):
        source = span._replace(first=span.chunk * a.padded_chunk) if a.padded_chunk else span
        q, k = (host_tokens(x, source, a.key_heads, a.K, stride=a.key_stride) for x in (a.q, a.k))
        v = host_tokens(a.v, source, a.heads, a.V, stride=a.value_stride)
        g = host_tokens(a.g, span, a.heads, a.GATES)
        start = _state(a, span, a.heads, a.K, a.V)
        beta = host_tokens(a.beta, span, a.heads)
        out, written, state = delta.recurrence(q, k, v, g, beta, start, bool(a.DELTA))
        host_row(a.state, span.row, a.heads, a.K, a.V)[:] = _dithered(state, g, k, span)
        host_tokens(a.result, span, a.heads, a.V)[:] = a.scale * out + _skipped(a, v)
        if a.journal is not None and span.length:
            parts = (k, written, np.zeros(v.shape[:3]) if g is None else g)
            rows = np.concatenate([exact(part).reshape(span.length, -1) for part in parts], axis=1)
            journal, entries = host_journal(a, span)
            journal[entries, : rows.shape[1]] = rows


def delta_replay(a: Any) -> None:
    ends = np.cumsum([a.key_heads * a.K, a.heads * a.V, a.heads * a.GATES])
    for span in read_spans(a):
        journal, entries = host_journal(a, span)
        if a.heads:
            parts = np.split(journal[entries], ends, axis=1)
            shapes = (a.key_heads, a.K), (a.heads, a.V), (a.heads, a.GATES)
            k, written, g = (
                x.reshape(1, span.length, *shape) for x, shape in zip(parts, shapes, strict=False)
            )
            *_, state = delta.recurrence(
                k, k, written, g, None, _state(a, span, a.heads, a.K, a.V), delta=False
            )
            host_row(a.state, span.row, a.heads, a.K, a.V)[:] = _dithered(state, g, k, span)
        if a.conv_state is not None and not span.after:
            taken, past = (
                span.before + span.length,
                host_row(a.conv_state, span.past_row, a.channels, a.W - 1)[0],
            )
            count = a.W - 1 if a.fresh else min(taken, a.W - 1)  # the inputs that come from the journal
            _, last = host_journal(a, span._replace(before=taken - count, length=count))
            past[:] = np.concatenate([past[:, count:], journal[last, -a.channels :].T], axis=1)


class _Chunk:
    """One span of a chunk stage's buffers, shaped as the reference takes them."""

    def __init__(self, a: Any, span: Span) -> None:
        self._a, self._span = a, span

    def __getitem__(self, name: str) -> Any:
        a, span = self._a, self._span
        buffer = getattr(a, name, None)
        if name in ("q", "k"):
            return host_tokens(buffer, span, a.key_heads, a.key_width, stride=a.key_stride)
        if name == "beta":
            return host_tokens(buffer, span, a.heads)
        widths = {"g": a.gates, "G": a.gates, "G_low": a.gates, "M": a.chunk, "P": a.chunk, "Wk": a.key_width}
        stride = a.value_stride if name == "v" else 0
        return host_tokens(buffer, span, a.heads, widths.get(name, a.value_width), stride=stride)

    @property
    def G(self) -> np.ndarray:
        return exact(self["G"]) + (0 if self["G_low"] is None else self["G_low"])

    @property
    def S(self) -> np.ndarray:
        return _state(self._a, self._span, self._a.heads, self._a.key_width, self._a.value_width)


def _chunks(a: Any) -> Iterator[_Chunk]:
    return (_Chunk(a, span) for span in read_spans(a))


def chunk_g_cumsum(a: Any) -> None:
    for c in _chunks(a):
        c["G"][:] = G = chunks.chunk_g_cumsum(np.zeros(c["G"].shape) if a.g is None else c["g"], a.chunk)["G"]
        if a.G_low is not None:
            c["G_low"][:] = G - c["G"]


def chunk_neumann(a: Any) -> None:
    for c in _chunks(a):
        beta = c["beta"] if a.delta else np.zeros(c.G.shape[:3])
        c["M"][:] = chunks.chunk_neumann(c["k"], beta, c.G, a.chunk)["M"]


def chunk_correct_v(a: Any) -> None:
    for c in _chunks(a):
        beta = np.ones(c.G.shape[:3]) if a.beta is None else c["beta"]
        result = chunks.chunk_correct_v(c["M"], c["k"], c["v"], beta, c.G)
        c["U"][:], c["Wk"][:] = result["U"], result["Wk"] if a.delta else 0


def chunk_qk(a: Any) -> None:
    for c in _chunks(a):
        c["P"][:] = chunks.chunk_qk(c["q"], c["k"], c.G, a.scale, a.chunk)["P"]


def chunk_vnew(a: Any) -> None:
    for c in _chunks(a):
        c["Vn"][:] = chunks.chunk_vnew(c["U"], c["Wk"], c.S)["Vn"]


def chunk_output(a: Any) -> None:
    for c in _chunks(a):
        out = chunks.chunk_output(c["q"], c.G, c.S, c["P"], c["Vn"], a.scale)["out"]
        c["result"][:] = out + _skipped(a, c["v"])


def chunk_state_update(a: Any) -> None:
    for span in read_spans(a):
        c = _Chunk(a, span)
        state = chunks.chunk_state_update(c["k"], c.G, c.S, c["Vn"])["S"]
        host_row(a.state, span.row, *state.shape[1:])[:] = _dithered(state, c.G[:, -1:], c["k"], span)
