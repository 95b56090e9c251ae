"""The launches of `conv_silu_backward`, and the NumPy forms of its kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from linattn import dtypes
from linattn.integers import ceil_div
from linattn.operators.backward.reference import conv_silu_backward
from linattn.operators.conv.launches import Conv
from linattn.operators.host import host_row, host_tokens, read_spans
from linattn.operators.slabs import Cost, Method, Slab, add_slabs, chunks, whole_sequences
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor

_RUN = 32  # tokens of an invocation; at least the widest convolution's


def _back(a: Any) -> None:
    weight = a.conv_weight[: a.channels * a.W].reshape(-1, a.W)
    bias = np.zeros(a.channels) if a.conv_bias is None else a.conv_bias[: a.channels]
    for index, span in enumerate(read_spans(a)):
        first, reach = a.lead + span.first, span.length + min(span.after, a.W - 1)
        x = host_tokens(a.x, span._replace(first=first, length=reach), a.channels)
        d_out = host_tokens(a.d_out, span._replace(length=reach), a.channels)
        past = host_row(a.conv_state, span.row, a.channels, a.W - 1)
        if span.before:
            earlier = span._replace(first=first - (a.W - 1), length=a.W - 1)
            past = host_tokens(a.x, earlier, a.channels).swapaxes(1, 2)
        whole = conv_silu_backward(x, weight, d_out, bias, past)
        host_tokens(a.d_x, span, a.channels)[:] = whole["d_x"][:, : span.length]
        if a.d_conv_state is not None and not span.before:
            host_row(a.d_conv_state, span.row, a.channels, a.W - 1)[:] = whole["d_conv_state"]
        own = conv_silu_backward(x[:, : span.length], weight, d_out[:, : span.length], bias, past)
        host_row(a.shares, index, a.W + 1, a.channels)[0] = [*own["d_conv_weight"].T, own["d_conv_bias"]]


def _weights(a: Any) -> None:
    sums = a.shares[: a.spans * a.items].reshape(a.spans, -1, a.channels).sum(0, np.float64)
    for target, own in ((a.d_conv_weight, sums[:-1].T.ravel()), (a.d_conv_bias, sums[-1])):
        if target is not None:
            target[: own.size] = target[: own.size] + own if a.adds else own


BACK = Kernel(
    "conv_back",
    reads="x conv_weight conv_bias conv_state d_out spans",
    writes="d_x d_conv_state shares",
    ints="items channels lead",
    constants="W",
    uses="cpu",
    host=_back,
)
WEIGHTS = Kernel(
    "conv_back_weights",
    reads="shares",
    updates="d_conv_weight d_conv_bias",
    ints="items channels width spans adds",
    host=_weights,
)


def add_conv_backward(
    graph: Graph, conv: Conv, offsets: tuple[int, ...], tensors: Mapping[str, Tensor]
) -> None:
    """`tensors` are the op's inputs and outputs."""
    channels, width = conv.channels, conv.width
    slices = ceil_div(channels, 16) if "cpu" in graph.caps.features else channels

    def add(graph: Graph, _: None, slab: Slab) -> None:
        start, end = max(0, slab.start - width + 1), min(offsets[-1], slab.start + slab.size + width - 1)
        (runs,) = slab.sizes
        shares = graph.scratch(dtypes.FLOAT32, runs, width + 1, channels)
        given: dict[str, Any] = {name: tensors.get(name) for name in ("conv_weight", "conv_bias")}
        for name in ("conv_state", "d_conv_state") if width > 1 else ():
            given[name] = slab.rows(tensors.get(name), conv.state_elements)
        graph.launch_items(
            BACK,
            runs * slices,
            slab.work,
            x=tensors["x"].window(start * channels, (end - start) * channels),
            d_out=tensors["d_out"].window(slab.start * channels, (end - slab.start) * channels),
            d_x=slab.tokens(tensors["d_x"], channels),
            spans=slab.spans(),
            shares=shares,
            channels=channels,
            lead=slab.start - start,
            W=width,
            **given,
        )
        given = {name: tensors.get(name) for name in ("d_conv_weight", "d_conv_bias")}
        given |= {"channels": channels, "width": width, "spans": runs, "adds": slab.at > 0}
        graph.launch_items(WEIGHTS, (width + 1) * channels, shares=shares, **given)

    cost = Cost(channels, channels * (6.0 * width + 30), max_tokens=2**14, chunk=_RUN, exact=True)
    method = Method(cost, add, lambda spans: [chunks(spans, _RUN, empty=True)])
    add_slabs(graph, method, whole_sequences(offsets), None, conv.state_elements)
