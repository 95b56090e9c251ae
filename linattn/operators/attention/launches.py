"""The launches of one pass of queries over pages."""

from __future__ import annotations

from typing import Any, NamedTuple

from linattn import dtypes
from linattn.integers import ceil_div
from linattn.operators.attention.masks import Mask
from linattn.operators.attention.portable import ATTENTION_COMBINE
from linattn.operators.attention.segments import Context, page_arguments
from linattn.operators.attention.tiling import Problem, Tiling
from linattn.operators.call import OUTPUT
from linattn.runtime.graph import Graph
from linattn.runtime.tensor import Tensor

NO_WINDOW = 2**31 - 1
_COMBINE_GROUP = 128


class Scoring(NamedTuple):
    """`mode` is "auto", "staged", or "running": the running softmaxes stay in the tensor `partial`."""

    mask: Mask | None
    scale: float
    softcap: float
    mode: str


class Block(NamedTuple):
    """Queries that are launched together, without what differs among similar calls."""

    problem: Problem
    scoring: Scoring
    tiling: Tiling  # its `splits` is 2 if the kernel may split the keys at all
    first: int  # token
    tokens: int  # at most
    tiles: int  # rows of the table, idle ones included
    masked: (
        tuple[int, ...] | None
    )  # its sequence, first query and end query, if a binding cannot hold the mask


class Pass(NamedTuple):
    """Its table is `tiles` of attention.h, `extent` of attention_combine.cl, and then `pages`."""

    block: Block
    splits: int  # work-groups that share each tile's keys
    segments: tuple[int, ...]
    work: float
    resume: bool  # whether it starts from the running softmaxes of an earlier pass
    is_last: bool
    is_alone: bool  # whether it is a program of its own, whose last stored buffer keeps the running softmaxes

    @property
    def partial_floats(self) -> int:
        return self.block.tokens * self.block.problem.partial_floats(self.splits)

    def _partial(self, graph: Graph, context: Context, is_needed: bool) -> Tensor:
        first = self.block.first
        if self.block.scoring.mode == "running":
            floats = self.block.problem.partial_floats(1)
            return context.tensors["partial"].window(first * floats, self.partial_floats)
        if self.is_alone:
            return context.segments[-1].view(dtypes.FLOAT32).window(0, self.partial_floats)
        if self.block not in context.partials:
            context.partials[self.block] = graph.scratch(
                dtypes.FLOAT32, self.partial_floats if is_needed else 4
            )
        return context.partials[self.block]

    def add(self, graph: Graph, context: Context, table: Tensor) -> None:
        problem, (mask, scale, softcap, mode), tiling, first, tokens, tile_count, masked = self.block
        tensors, heads = context.tensors, problem.kv_heads * problem.share
        tiles, extent, pages = (
            table[: 8 * tile_count],
            table.window(8 * tile_count, 4),
            table[8 * tile_count + 4 :],
        )
        direct = self.is_last and self.splits == 1 and mode == "auto"
        result = tensors.get(OUTPUT + "out")
        shared: dict[str, Any] = {
            "partial": self._partial(graph, context, is_needed=not direct),
            "result": result and result.window(first * heads * problem.dv, tokens * heads * problem.dv),
            "sinks": tensors.get("sinks"),
            "kv_heads": problem.kv_heads,
            "share": problem.share,
            "splits": self.splits,
            "DV": problem.dv,
        }
        bound, mask_head = mask.bind(graph, tensors["mask"], masked) if mask else (None, 0)
        graph.launch(
            tiling.kernel,
            tile_count * problem.kv_heads * self.splits,
            tiling.group,
            self.work,
            q=tensors["q"].window(first * heads * problem.d, tokens * heads * problem.d),
            mask=bound,
            tiles=tiles,
            resume=self.resume,
            direct=direct,
            window=problem.window or NO_WINDOW * problem.causal,
            mask_head=mask_head,
            mask_query=mask.query_stride if mask else 0,
            mask_new=mask.new_only if mask else 0,
            scale=scale,
            softcap=softcap,
            Q_INT8=problem.q_int8,
            ROWS=tiling.rows,
            **dict(tiling.constants),
            **shared | page_arguments(graph.device, context, self.segments, pages),
        )
        if self.is_last and (mode == "staged" or tiling.splits > 1):
            # With no groups it is still compiled, so that a growing cache never waits for a compiler.
            lanes = tiling.combine_lanes
            items = 0 if direct else tokens * heads * ceil_div(problem.dv, 4) * lanes
            groups = ceil_div(items, _COMBINE_GROUP)
            graph.launch(
                ATTENTION_COMBINE,
                groups,
                _COMBINE_GROUP,
                extent=extent,
                rows=tokens * heads,
                LANES=lanes,
                **shared,
            )
