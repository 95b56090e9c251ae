"""The convolution kernels in NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from linattn.operators.conv import reference
from linattn.operators.host import host_journal, host_row, host_tokens, read_spans
from linattn.operators.reference import exact
from linattn.operators.slabs import Span


def _inputs(a: Any, span: Span) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A span's convolution inputs, the W-1 inputs before them, and its tokens' middle third."""
    width, back = a.channels * (3 if a.GATED else 1), min(span.before, a.W - 1)
    first, length = a.lead + span.first - back, back + span.length
    if a.CHANNELS_FIRST and length:
        batch, start = divmod(first, a.tokens)
        x = host_row(a.x, batch, width, a.tokens)[:, :, start : start + length].swapaxes(1, 2)
    else:
        x = host_tokens(a.x, span._replace(first=first, length=length), width)
    x = gate = exact(x)
    if a.GATED:
        b, gate, x = np.split(x, 3, axis=2)
        x = b * x
    state = host_row(a.conv_state, span.past_row, a.channels, a.W - 1)
    past = reference.conv_state_update(x[:, :back], state, a.W)["conv_state"]
    return x[:, back:], past, gate[:, back:]


def _weights(a: Any) -> tuple[np.ndarray, np.ndarray | None]:
    return a.conv_weight[: a.channels * a.W], None if a.conv_bias is None else a.conv_bias[: a.channels]


def conv_silu(a: Any) -> None:
    for span in read_spans(a):
        x, past, _ = _inputs(a, span)
        host_tokens(a.result, span, a.channels)[:] = reference.conv_silu(x, *_weights(a), past)["out"]


def short_conv(a: Any) -> None:
    for span in read_spans(a):
        x, past, gate = _inputs(a, span)
        host_tokens(a.result, span, a.channels)[:] = gate * reference.convolve(x, *_weights(a), past)


def conv_state_update(a: Any) -> None:
    for span in read_spans(a):
        x, past, _ = _inputs(a, span)
        if not span.after:
            state = reference.conv_state_update(x, past, a.W)["conv_state"]
            host_row(a.next_state, span.next_row, a.channels, a.W - 1)[:] = state
        if a.journal is not None:
            journal, entries = host_journal(a, span)
            journal[entries, -a.channels :] = x[0]
