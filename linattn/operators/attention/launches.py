"""The launches of one pass of queries over pages."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from linattn import dtypes
from linattn.integers import ceil_div
from linattn.operators.attention.masks import Mask
from linattn.operators.attention.portable import ATTENTION_COMBINE
from linattn.operators.attention.segments import SEGMENTS, Context, page_arguments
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


class Keys(enum.Enum):
    """Where a launch finds the call's own keys and values."""

    IN_PAGES = enum.auto()
    TO_APPEND = enum.auto()  # it writes them to their pages itself
    IN_PLACE = enum.auto()  # in the call's arrays, and there are no others


class Pass(NamedTuple):
    """Its table is `pages` of attention.h, with `extent` of attention_combine.cl behind the tiles."""

    block: Block
    splits: int  # work-groups that share each tile's keys
    segments: tuple[int, ...]
    work: float
    resume: bool  # whether it starts from the running softmaxes of an earlier pass
    is_last: bool
    is_alone: bool  # whether it is a program of its own, whose last stored buffer keeps the running softmaxes
    keys: Keys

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

    def _key_arguments(self, graph: Graph, context: Context, table: Tensor) -> dict[str, Any]:
        device, format = graph.device, context.format
        given = page_arguments(device, context, self.segments, table)
        own = {name: context.tensors[name] for name in "kv"}
        if self.keys is Keys.IN_PLACE:
            words = [x.view(dtypes.INT32).window(0, device.capacity(dtypes.INT32)) for x in own.values()]
            given |= dict.fromkeys(SEGMENTS) | dict(zip(SEGMENTS, words, strict=False))
        if self.block.tiling.can_append:
            given["appends"] = appends = self.keys is Keys.TO_APPEND
            for (name, x), width in zip(own.items(), (format.d, format.dv), strict=True):
                tokens = x.window(self.block.first * format.heads * width, device.capacity(x.dtype))
                given[name] = tokens if appends else Tensor.unbound(x.dtype)
        return given | {"IN_PLACE": self.keys is Keys.IN_PLACE}

    def add(self, graph: Graph, context: Context, table: Tensor) -> None:
        problem, (mask, scale, softcap, mode), tiling, first, tokens, tile_count, masked = self.block
        tensors, heads = context.tensors, problem.kv_heads * problem.share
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
            sequences_at=8 * tile_count + 4,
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
            **shared | self._key_arguments(graph, context, table),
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
                extent=table.window(8 * tile_count, 4),
                rows=tokens * heads,
                LANES=lanes,
                **shared,
            )
