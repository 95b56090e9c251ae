"""The stages' kernels, and the delta rule as their graph: plain, slow and easy to compare."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from linattn import dtypes
from linattn.operators.conv.launches import add_slab_conv, run_tokens
from linattn.operators.delta import host
from linattn.operators.delta.rule import Rule
from linattn.operators.slabs import Method, Slab, Span, chunks
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor

CHUNK = 64
_SLAB_TOKENS = 512  # the stages keep about 100 KB for each token of a large layer


def _stage(function: Callable[[Any], None], reads: str, writes: str = "", **more: Any) -> Kernel:
    """Declares a kernel that includes stage.h."""
    ints = "items chunk key_heads heads key_width value_width gates key_stride value_stride fresh delta"
    return Kernel(
        function.__name__,
        reads=f"spans {reads}",
        writes=writes,
        ints=ints,
        floats="scale",
        host=function,
        **more,
    )


L2_NORM = Kernel("l2_norm", reads="x", writes="result", ints="items heads width x_stride", host=host.l2_norm)
G_CUMSUM = _stage(host.chunk_g_cumsum, "g", "G G_low")
NEUMANN = _stage(host.chunk_neumann, "q k beta G G_low", "M", shared={"a_row": ("float", "GROUP")})
CORRECT_V = _stage(host.chunk_correct_v, "M k v beta G", "U Wk")
QK = _stage(host.chunk_qk, "q k G G_low", "P")
VNEW = _stage(host.chunk_vnew, "U Wk initial state", "Vn")
OUTPUT = _stage(host.chunk_output, "q G P Vn v skip initial state", "result")
STATE_UPDATE = _stage(host.chunk_state_update, "k G G_low Vn initial", updates="state")


def add_l2_norm(
    graph: Graph, x: Tensor, stride: int, tokens: int, heads: int, width: int, result: Tensor
) -> None:
    work = 4.0 * tokens * heads * width
    graph.launch_items(
        L2_NORM, tokens * heads, work, x=x, result=result, heads=heads, width=width, x_stride=stride
    )


def add_stage(graph: Graph, kernel: Kernel, slab: Slab, listed: int, given: Mapping[str, Any]) -> None:
    """Launches a chunk stage on one of the slab's lists of chunks, with those of `given` that it declares."""
    chunk, K, V = given["chunk"], given["key_width"], given["value_width"]
    # For each head of each chunk: the invocations, and the terms that each one sums.
    items, terms = {
        G_CUMSUM: (given["gates"], chunk),
        NEUMANN: (64 if chunk <= 64 else 128, chunk * (K + chunk)),
        CORRECT_V: (chunk * (K + V), chunk),
        QK: (chunk * chunk, K),
        VNEW: (chunk * V, K),
        OUTPUT: (chunk * V, K + chunk),
        STATE_UPDATE: (K * V, chunk),
    }[kernel]
    units = slab.sizes[listed] * given["heads"]
    arguments = {name: value for name, value in given.items() if name in kernel.arguments}
    arguments["spans"] = slab.spans(listed)
    if kernel is NEUMANN:
        arguments |= {"q": given["k"], "items": units * items}
        graph.launch(kernel, units, items, 2.0 * units * items * terms, **arguments)
    else:
        graph.launch_items(kernel, units * items, 2.0 * units * items * terms, **arguments)


def add_front(graph: Graph, rule: Rule, slab: Slab, runs: int) -> dict[str, Any]:
    """Convolves the slab's list number `runs` and normalises it. Returns q, k and v with their strides."""
    keys = rule.key_heads * rule.K
    parts: dict[str, Any] = {"q": slab.tokens(rule.front.x, keys)} | rule.keys_and_values(slab) | rule.strides
    if rule.convolves:
        channels = rule.front.channels
        mixed = graph.scratch(dtypes.FLOAT32, slab.size * channels)
        add_slab_conv(graph, rule.front, slab, runs, mixed)
        parts |= {"q": mixed, "k": mixed[keys:], "v": mixed[2 * keys :]}
        parts |= {"key_stride": channels, "value_stride": channels}
    if rule.norm:
        for name in "qk":
            unit = graph.scratch(dtypes.FLOAT32, slab.size * keys)
            add_l2_norm(graph, parts[name], parts["key_stride"], slab.size, rule.key_heads, rule.K, unit)
            parts[name] = unit
        parts["key_stride"] = keys
    return parts


def staging(device: Device, rule: Rule) -> Method:
    widths = {
        "G": rule.gates,
        "G_low": rule.gates,
        "M": CHUNK,
        "P": CHUNK,
        "U": rule.V,
        "Wk": rule.K,
        "Vn": rule.V,
    }
    run = run_tokens(device)

    def lists(spans: list[Span]) -> list[list[Span]]:
        """The convolution's runs, all chunks, then every sequence's first chunk, its second, and so on."""
        every = chunks(spans, CHUNK, empty=True)
        by_sequence = [list(group) for _, group in itertools.groupby(every, lambda span: span.sequence)]
        rounds = [[span for span in together if span] for together in itertools.zip_longest(*by_sequence)]
        return [chunks(spans, run), every, *rounds]

    def add(graph: Graph, rule: Rule, slab: Slab) -> None:
        given = add_front(graph, rule, slab, 0) | rule.gating(slab) | rule.outputs(slab) | rule.shape()
        given |= {
            name: graph.scratch(dtypes.FLOAT32, slab.size * rule.heads * n) for name, n in widths.items()
        }
        given |= {"chunk": CHUNK, "key_width": rule.K, "value_width": rule.V}
        given |= {"gates": rule.gates, "scale": rule.scale, "delta": rule.delta}
        for kernel in (G_CUMSUM, NEUMANN, CORRECT_V, QK):
            add_stage(graph, kernel, slab, 1, given)
        for listed, kernel in itertools.product(range(2, len(slab.sizes)), (VNEW, OUTPUT, STATE_UPDATE)):
            add_stage(graph, kernel, slab, listed, given)

    scratch = rule.heads * max(widths.values())
    return Method(rule.cost(device, scratch, max_tokens=_SLAB_TOKENS, chunk=CHUNK, exact=True), add, lists)
