"""The x of a product, with the norm and the gate that `kernels/linear/operand.h` applies to it."""

from __future__ import annotations

from typing import Any, NamedTuple

from linattn import dtypes
from linattn.integers import ceil_div, power_of_two, round_up
from linattn.operators.activation.launches import add_elementwise
from linattn.operators.copy import add_view_copy
from linattn.operators.linear.kernels import CPU, CPU_FEW, DIRECT, IN_TEAMS, MATRIX, PACKED, PREPARE
from linattn.operators.linear.tiling import MOST_HEADS, Tiling
from linattn.operators.norm.op import add_rms_norm
from linattn.operators.teams import rows_of, whole_team
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.tensor import Tensor

# Every work-group of linear_few norms and gates the heads anew. For more rows a launch before it is cheaper.
_MOST_GATED_ROWS = 2
PADDING = 144  # at most this much longer is a row that is ready for matrix units


class Operand(NamedTuple):
    """`x` and `gate` are dense, [rows, depth]."""

    x: Tensor
    norm_weight: Tensor | None = None
    eps: float = 0.0
    gate: Tensor | None = None
    sigmoid: bool = False
    interleave: int = 1

    @property
    def heads(self) -> int:
        return self.x.shape[1] // self.norm_weight.size if self.norm_weight else 1

    def rows(self, run: slice) -> Operand:
        return self._replace(x=self.x[run], gate=rows_of(self.gate, run, self.x.shape[1]))

    def arguments(self, kernel: Kernel) -> dict[str, Any]:
        """As much as the kernel declares."""
        given = {"x": self.x, "norm_weight": self.norm_weight, "gate": self.gate, "eps": self.eps}
        given |= {"HEADS": self.heads, "HEAD": self.x.shape[1] // self.heads if self.heads > 1 else 8}
        given |= {"INTERLEAVE": self.interleave, "SIGMOID": self.sigmoid}
        return {name: value for name, value in given.items() if name in kernel.arguments}

    def applied(self, graph: Graph) -> Operand:
        """With the norm and the gate in launches of their own."""
        x, gate, shape = self.x, self.gate, self.x.shape
        if gate and (self.sigmoid or not self.norm_weight) and self.interleave == 1:
            x = self._replace(gate=None).applied(graph).x
            result = graph.scratch(dtypes.FLOAT32, *shape)
            add_elementwise(graph, gate, x, result, function="sigmoid" if self.sigmoid else "silu")
            return Operand(result)
        if not self.norm_weight:
            return self
        result, heads = graph.scratch(dtypes.FLOAT32, *shape), self.heads
        tensors: dict[str, Any] = {"x": x, "weight": self.norm_weight, "gate": gate, "result": result}
        add_rms_norm(graph, shape[1] // heads, self.eps, heads, self.interleave, **tensors)
        return Operand(result)

    def in_halves(self, graph: Graph, spread: int = 0) -> Tensor:
        """As linear_prepare.cl makes it."""
        rows, depth = self.x.shape
        result = graph.scratch(dtypes.FLOAT16, rows, round_up(depth, 128) + 16)
        team = whole_team(graph.device, min(256, max(64, power_of_two(ceil_div(depth, 16)))))
        given = {"result": result, "depth": depth, "width": result.shape[1], "ALIGNED": depth % 4 == 0}
        graph.launch(
            PREPARE,
            rows,
            team,
            8.0 * rows * depth,
            TEAM=team,
            SPREAD=spread,
            **given,
            **self.arguments(PREPARE),
        )
        return result

    def _can_norm_heads(self, graph: Graph, kernel: Kernel) -> bool:
        """Whether the kernel, or linear_prepare before it, takes a norm over heads of this size."""
        head = self.x.shape[1] // self.heads
        if kernel not in IN_TEAMS:
            return self.heads <= MOST_HEADS and head % 8 == 0
        lanes = graph.caps.subgroup_size if "subgroup" in graph.caps.features else 1
        return head in (8, 16, 32, 64, 128) and head <= 8 * lanes

    def ready_for(self, graph: Graph, tiling: Tiling, item: int) -> Operand:
        """What the kernel can read, beside weights in items of this many."""
        kernel, depth = tiling.kernel, self.x.shape[1]
        is_simple = self.heads == 1 or self._can_norm_heads(graph, kernel)
        if kernel in (MATRIX, DIRECT, PACKED):
            own = self if is_simple else self.applied(graph)
            is_plain = not (own.norm_weight or own.gate) and own.x.dtype == dtypes.FLOAT16 and depth % 8 == 0
            return (
                own
                if is_plain and kernel is MATRIX
                else Operand(own.in_halves(graph, item * (kernel is DIRECT)))
            )
        if kernel in IN_TEAMS and tiling.rows > _MOST_GATED_ROWS and self.heads > 1:
            return self.applied(graph)
        if kernel in CPU_FEW and self.heads == 1 and not self.gate:
            return self
        own = self if is_simple and "gate" in kernel.reads else self.applied(graph)
        if kernel is CPU and own.x.dtype != dtypes.FLOAT32:
            wide = graph.scratch(dtypes.FLOAT32, *own.x.shape)
            add_view_copy(graph, wide, own.x)
            return Operand(wide)
        return own
