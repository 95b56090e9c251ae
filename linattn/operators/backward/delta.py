"""The launches of `gated_delta_rule_backward`. kernels/backward/chunks.h has the formulas and the buffers.

Scratch has two states for each chunk, so a call goes a few heads and one slab at a time. Where slabs cut a
sequence, a first pass finds the state at each cut.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from linattn import dtypes
from linattn.integers import ceil_div, round_up
from linattn.operators.backward import delta_host
from linattn.operators.backward.delta_host import CHUNK
from linattn.operators.slabs import Cost, Method, Slab, chunks, slabs_for, whole_sequences
from linattn.operators.teams import TEAM_VALUES, whole_team
from linattn.runtime.device import Device
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor

_CPU_SCRATCH_BYTES = 2**24  # it should stay in the cache
_GPU_SCRATCH_SHARE = 1 / 32  # of its memory
_FEWEST_GPU_HEADS = 8  # whose scans run side by side


def _kernel(name: str, host: Callable[[Any], None], reads: str, constants: str = "", **more: Any) -> Kernel:
    return Kernel(
        f"delta_back_{name}",
        reads=f"spans {reads}",
        ints="key_heads all_key_heads first_key_head sharing",
        constants=f"K V BY_ROW {constants}",
        uses="cpu",
        host=host,
        **more,
    )


PREPARE = _kernel(
    "prepare", delta_host.prepare, "q k g", "NORM TEAM", writes="rows factors decays", shared=TEAM_VALUES
)
SOLVE = _kernel(
    "solve",
    delta_host.solve,
    "rows decays v g beta d_out",
    writes="keys columns",
    floats="scale",
    shared={
        "shares": ("float", "512 * ceil_div(GROUP, 16)"),
        "pairs": ("float", "768"),
        "strengths": ("float", "16"),
    },
)
SCAN = _kernel(
    "scan",
    delta_host.scan,
    "keys initial d_final",
    "COLUMNS",
    writes="states d_initial",
    updates="columns before after",
    shared={
        "s": ("float4", "COLUMNS * (ceil_div(K, 16) * 4 + (4 if GROUP == 1 else 1))"),
        "written": ("float4", "8 * COLUMNS"),
    },
)
CHUNKS = _kernel(
    "chunks",
    delta_host.gradients,
    "rows decays beta columns states",
    writes="d_v d_g d_beta",
    updates="partial",
    switches="BY_ROW",
    shared={
        "pairs": ("float4", "132"),
        "strengths": ("float4", "4"),
        "gate_sums": ("float", "16 * (GROUP + 1)"),
    },
)
FINISH = _kernel(
    "finish", delta_host.finish, "rows factors partial", "NORM TEAM", writes="d_q d_k", shared=TEAM_VALUES
)


@dataclass(frozen=True)
class Backward:
    """The sizes of a call."""

    key_heads: int
    sharing: int  # value heads for each
    K: int
    V: int
    by_row: bool
    norm: bool
    scale: float
    offsets: tuple[int, ...]

    @property
    def records(self) -> dict[str, int]:
        """The elements that each scratch buffer has for one key head of one chunk."""
        keys, values = round_up(self.K, 16), round_up(self.V, 16)
        return {
            "rows": 2 * CHUNK * keys,
            "factors": 4 * CHUNK,
            "decays": self.sharing * CHUNK * (keys if self.by_row else 1),
            "keys": self.sharing * (5 * CHUNK + 2) * keys,
            "columns": self.sharing * 3 * values * CHUNK,
            "states": self.sharing * 2 * keys * values,
            "partial": self.sharing * (2 + self.by_row) * CHUNK * keys,
        }

    @property
    def strides(self) -> dict[str, int]:
        """The elements that each of the call's arrays has for one token."""
        heads = self.key_heads * self.sharing
        strides = dict.fromkeys("qk", self.key_heads * self.K)
        strides |= {"v": heads * self.V, "g": heads * (self.K if self.by_row else 1), "beta": heads}
        return strides | {f"d_{name}": stride for name, stride in strides.items()} | {"d_out": heads * self.V}

    @property
    def state_elements(self) -> int:
        return self.key_heads * self.sharing * self.K * self.V

    def _room(self, device: Device) -> int:
        """The chunks of one key head that the scratch may hold."""
        allowed = _CPU_SCRATCH_BYTES
        if device.kind == "gpu":
            allowed = max(allowed, int(device.total_bytes() * _GPU_SCRATCH_SHARE))
        in_memory = allowed // (4 * sum(self.records.values()))
        # A slab's padding may triple it, and must still fit a binding.
        in_binding = device.capacity(dtypes.FLOAT32) // (4 * max(self.records.values()))
        return max(1, min(in_memory, in_binding))

    def _heads_at_once(self, device: Device) -> int:
        """As many key heads as leave the sequences uncut, in rounds of equal size."""
        room = self._room(device)
        uncut = room // max(1, ceil_div(self.offsets[-1], CHUNK))
        fewest = ceil_div(_FEWEST_GPU_HEADS, self.sharing) if device.kind == "gpu" else 1
        rounds = ceil_div(self.key_heads, min(max(uncut, fewest), room))
        return ceil_div(self.key_heads, rounds)

    def _cost(self, device: Device, key_heads: int) -> Cost:
        return Cost(
            token_elements=max(key_heads * max(self.records.values()) // CHUNK, *self.strides.values()),
            work=20.0 * key_heads * self.sharing * self.K * self.V,
            loops=2 * self.K + 256,
            max_tokens=CHUNK * (self._room(device) // key_heads),
            chunk=CHUNK,
            exact=True,
        )

    def add(self, graph: Graph, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` are the op's inputs and outputs."""
        at_once = self._heads_at_once(graph.device)
        cost = self._cost(graph.device, at_once)
        method = Method(cost, _add_slab, lambda spans: [spans, chunks(spans, CHUNK)])
        slabs = slabs_for(graph, method, whole_sequences(self.offsets), self.state_elements)
        key_units = at_once * max(1, *(slab.sizes[1] for slab in slabs))
        scratch = {name: graph.scratch(dtypes.FLOAT32, key_units * x) for name, x in self.records.items()}
        is_cut = [slab.start not in self.offsets for slab in slabs] + [False]
        for first in range(0, self.key_heads, at_once):
            heads = range(first, min(self.key_heads, first + at_once))
            size = 2 * len(heads) * self.sharing * self.K * self.V
            cuts = [graph.scratch(dtypes.FLOAT32, size) if cut else None for cut in is_cut]
            rounds = [
                _Round(self, {**tensors, **scratch}, heads, cuts[at], cuts[at + 1])
                for at in range(len(slabs))
            ]
            for slab, own in zip(slabs, rounds, strict=True):
                if own.after:
                    _add_slab(graph, own._replace(finds_gradients=False), slab)
            for slab, own in zip(slabs[::-1], rounds[::-1], strict=True):
                _add_slab(graph, own, slab)


class _Round(NamedTuple):
    """Some key heads of one slab. `before` and `after` are as in delta_back_scan.cl."""

    call: Backward
    tensors: Mapping[str, Tensor]  # the scratch too
    heads: range
    before: Tensor | None
    after: Tensor | None
    finds_gradients: bool = True


def _arguments(own: _Round, slab: Slab) -> dict[str, Any]:
    """What the five kernels need, but for their tiles."""
    call, tensors = own.call, own.tensors
    given: dict[str, Any] = {name: slab.tokens(tensors.get(name), x) for name, x in call.strides.items()}
    for name in ("initial", "d_final", "d_initial"):
        given[name] = slab.rows(tensors.get(f"{name}_state"), call.state_elements)
    given |= {name: tensors[name] for name in call.records}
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
    device, call, given = graph.device, own.call, _arguments(own, slab)
    span_count, chunk_count = slab.sizes
    heads, values = len(own.heads) * call.sharing, round_up(call.V, 16)

    def launch(kernel: Kernel, groups: int, group: int, share: float, **more: Any) -> None:
        """`share` is its part of the slab's work."""
        arguments = {name: x for name, x in (given | more).items() if name in kernel.arguments}
        if groups:
            graph.launch(kernel, groups, group, share * slab.work, **arguments)

    team = whole_team(device, 32)
    group = whole_team(device, 128)
    unit_group = whole_team(device, 64)
    row_groups = chunk_count * len(own.heads) * CHUNK * team // group
    columns = next(
        n for n in (32, 16, 8) if values % n == 0 and device.fits(SCAN, group, K=call.K, COLUMNS=n)
    )
    scans = span_count * heads * values // columns
    launch(PREPARE, row_groups, group, 0.02, TEAM=team)
    launch(SOLVE, chunk_count * heads, unit_group, 0.1)
    if not own.finds_gradients:
        launch(SCAN, scans, group, 0.2, spans=slab.spans(), COLUMNS=columns, states=None, d_initial=None)
        return
    launch(SCAN, 2 * scans, group, 0.5, spans=slab.spans(), COLUMNS=columns)
    launch(CHUNKS, chunk_count * heads, unit_group, 0.36)
    launch(FINISH, row_groups, group, 0.02, TEAM=team)
