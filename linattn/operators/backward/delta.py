"""The launches of `gated_delta_rule_backward`.

Scratch has two states for each chunk, so a call goes a few heads and one slab at a time. Where slabs cut a
sequence, a first pass finds the state at each cut.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from linattn import dtypes
from linattn.integers import ceil_div
from linattn.operators.backward.delta_matrix import on_matrix_units
from linattn.operators.backward.delta_portable import portable
from linattn.operators.backward.delta_variant import Backward, Stage, Variant
from linattn.operators.slabs import Cost, Method, Slab, chunks, slabs_for, whole_sequences
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.tensor import Tensor

_CPU_SCRATCH_BYTES = 2**24  # it should stay in the cache
_GPU_SCRATCH_SHARE = 1 / 32  # of its memory
_FEWEST_GPU_HEADS = 8  # whose scans run side by side


def _longest_record(variant: Variant) -> int:
    return max(record.elements for record in variant.records.values())


def _room(device: Device, variant: Variant) -> int:
    """The chunks of one key head that the scratch may hold."""
    allowed = _CPU_SCRATCH_BYTES
    if device.kind == "gpu":
        allowed = max(allowed, int(device.total_bytes() * _GPU_SCRATCH_SHARE))
    in_memory = allowed // sum(x.elements * x.dtype.itemsize for x in variant.records.values())
    # A slab's padding may triple it, and must still fit a binding.
    in_binding = device.capacity(dtypes.FLOAT32) // (4 * _longest_record(variant))
    return max(1, min(in_memory, in_binding))


def _heads_at_once(device: Device, call: Backward, variant: Variant) -> int:
    """As many key heads as leave the sequences uncut, in rounds of equal size."""
    room = _room(device, variant)
    uncut = room // max(1, ceil_div(call.offsets[-1], variant.chunk))
    fewest = ceil_div(_FEWEST_GPU_HEADS, call.sharing) if device.kind == "gpu" else 1
    rounds = ceil_div(call.key_heads, min(max(uncut, fewest), room))
    return ceil_div(call.key_heads, rounds)


def _cost(device: Device, call: Backward, variant: Variant, key_heads: int) -> Cost:
    return Cost(
        token_elements=max(key_heads * _longest_record(variant) // variant.chunk, *call.strides.values()),
        work=20.0 * key_heads * call.sharing * call.K * call.V,
        loops=2 * call.K + 256,
        max_tokens=variant.chunk * (_room(device, variant) // key_heads),
        chunk=variant.chunk,
        exact=True,
    )


def add_delta_backward(graph: Graph, call: Backward, tensors: Mapping[str, Tensor]) -> None:
    """`tensors` are the op's inputs and outputs."""
    device = graph.device
    variant = on_matrix_units(device, call, tensors) or portable(device, call)
    at_once = _heads_at_once(device, call, variant)
    cost = _cost(device, call, variant, at_once)
    method = Method(cost, _add_slab, lambda spans: [spans, chunks(spans, variant.chunk)])
    slabs = slabs_for(graph, method, whole_sequences(call.offsets), call.state_elements)
    key_units = at_once * max(1, *(slab.sizes[1] for slab in slabs))
    scratch = {name: graph.scratch(x.dtype, key_units * x.elements) for name, x in variant.records.items()}
    is_cut = [slab.start not in call.offsets for slab in slabs] + [False]
    # Either all of a call's scans have buffers for cuts or none has, so that fewer are compiled.
    no_cut = Tensor.unbound(dtypes.FLOAT32) if any(is_cut) else None
    for first in range(0, call.key_heads, at_once):
        heads = range(first, min(call.key_heads, first + at_once))
        size = 2 * len(heads) * call.sharing * call.K * call.V
        cuts = [graph.scratch(dtypes.FLOAT32, size) if cut else no_cut for cut in is_cut]
        rounds = [
            _Round(call, variant, {**tensors, **scratch}, heads, cuts[at], cuts[at + 1])
            for at in range(len(slabs))
        ]
        for slab, own, is_continued in zip(slabs, rounds, is_cut[1:], strict=True):
            if is_continued:
                _add_slab(graph, own._replace(finds_gradients=False), slab)
        for slab, own in zip(slabs[::-1], rounds[::-1], strict=True):
            _add_slab(graph, own, slab)


class _Round(NamedTuple):
    """Some key heads of one slab. `before` and `after` are as in kernels/backward/span_ends.h."""

    call: Backward
    variant: Variant
    tensors: Mapping[str, Tensor]  # the scratch too
    heads: range
    before: Tensor | None
    after: Tensor | None
    finds_gradients: bool = True


def _arguments(own: _Round, slab: Slab) -> dict[str, Any]:
    """What the kernels need, but for their tiles."""
    call, tensors = own.call, own.tensors
    given: dict[str, Any] = {name: slab.tokens(tensors.get(name), x) for name, x in call.strides.items()}
    for name in ("initial", "d_final", "d_initial"):
        given[name] = slab.rows(tensors.get(f"{name}_state"), call.state_elements)
    given |= {name: tensors[name] for name in own.variant.records}
    given |= {"before": own.before, "after": own.after, "spans": slab.spans(1), "scale": call.scale}
    given |= {"key_heads": len(own.heads), "all_key_heads": call.key_heads, "first_key_head": own.heads.start}
    return given | {
        "sharing": call.sharing,
        "K": call.K,
        "V": call.V,
        "BY_ROW": call.by_row,
        "NORM": call.norm,
    }


def _add_slab(graph: Graph, own: _Round, slab: Slab) -> None:
    variant, given = own.variant, _arguments(own, slab)
    span_count, chunk_count = slab.sizes

    def launch(stage: Stage, count: int, **more: Any) -> None:
        """`count` is that of the chunks, or of the scans."""
        offered = {**given, **stage.arguments, **more}
        arguments = {name: x for name, x in offered.items() if name in stage.kernel.arguments}
        if count:
            groups = count * len(own.heads) * stage.groups
            graph.launch(stage.kernel, groups, stage.group, stage.share * slab.work, **arguments)

    for stage in variant.solvers:
        launch(stage, chunk_count)
    if not own.finds_gradients:
        launch(variant.scan, span_count, spans=slab.spans(), states=None, d_initial=None)
        return
    launch(variant.scan, 2 * span_count, spans=slab.spans())
    for stage in variant.gradients:
        launch(stage, chunk_count)
