"""The stages of attention as ops of their own: `kv_cache_update` and `kblock_softmax`."""

from __future__ import annotations

from linattn import dtypes
from linattn.api.kv_cache import KVCache
from linattn.errors import InputError
from linattn.memory.page_format import padded
from linattn.operators.attention import host, reference
from linattn.operators.attention.append import KV_CACHE_READ, Mover
from linattn.operators.attention.calls import CachedCall, ScratchPages, UncachedCall, page_format
from linattn.operators.attention.op import INPUTS, KEYS, PARAMS, check_keys, check_queries
from linattn.operators.base import CU_SEQLENS, OUTPUT, Call, Input, Op, Request, Spec, refs
from linattn.runtime.buffers import Buffer
from linattn.runtime.graph import Graph
from linattn.runtime.kernel import Kernel
from linattn.runtime.program import Plan

SOFTMAX_ROWS = Kernel(
    "softmax_rows",
    updates="tops totals sums partial",
    ints="items",
    constants="DV PACK",
    host=host.softmax_rows,
)

_RUNNING = {"running_max": "B,Tq,Hq", "running_sum": "B,Tq,Hq", "running_out": "B,Tq,Hq,Dv"}


def _all_or_none(request: Request, *names: str) -> bool:
    given = [name for name in names if name in request.specs]
    if given and len(given) < len(names):
        lacking = [name for name in names if name not in given]
        raise InputError(f"{' and '.join(given)} came without {' and '.join(lacking)}; expected all or none")
    for name in given:
        request.match(name)
    return bool(given)


class _Update(Call):
    """Without a state: writes the past and the new keys into pages, and reads them all back."""

    def __init__(self, request: Request, offsets: tuple[int, ...], past: int | None) -> None:
        specs, batch, length = request.specs, request.dims["B"], (past or 0) + request.dims["Tk"]
        outputs = {name: Spec((batch, length, *specs[name].shape[2:]), specs[name].dtype) for name in "kv"}
        super().__init__(request.device, outputs)
        layout = page_format(specs)
        self._pages = pages = ScratchPages(request.device, layout, len(offsets) - 1)
        if past is not None:
            pages.append({name: specs[name] for name in ("past_k", "past_v")}, request.offsets(batch, past))
        pages.append({name: specs[name] for name in "kv"}, offsets)
        targets = {OUTPUT + name: spec for name, spec in outputs.items()}
        reader = Mover(request.device, KV_CACHE_READ, layout, targets, request.offsets(batch, length))
        pages.steps += reader.steps(reader.runs([0] * len(reader.counts)), pages.data.pages)

    def execute(self, buffers: dict[str, Buffer], state: None) -> None:
        self._pages.run(buffers)


def _plan_update(request: Request) -> Call:
    offsets = check_keys(request)
    if _all_or_none(request, "past_k", "past_v"):
        if request.stateful or "cu_seqlens" in request.specs:
            other = "a state" if request.stateful else "cu_seqlens"
            raise InputError(f"past_k is given with {other}; expected one or the other")
        return _Update(request, offsets, request.dims["P"])
    if request.stateful:
        return CachedCall(request.device, {}, request.specs, offsets, None)
    return _Update(request, offsets, None)


class _Block(UncachedCall):
    def __init__(self, request: Request) -> None:
        resume = any(name in request.specs for name in _RUNNING)
        offsets, query = check_queries(request, "block", resume)
        _all_or_none(request, *_RUNNING)
        outputs = {name: Spec(request.shape(axes), dtypes.FLOAT32) for name, axes in _RUNNING.items()}
        super().__init__(request.device, outputs, request.specs, offsets, query)
        self._dv = request.dims["Dv"]
        self._rows, self._floats = outputs["running_max"].size, padded(self._dv) + 4
        self._pack = self._copy({name: request.specs[name] for name in _RUNNING}, "") if resume else None
        self._unpack = self._copy(outputs, OUTPUT)

    def _copy(self, specs: dict[str, Spec], prefix: str) -> Plan:
        graph = Graph(self.device)
        tops, totals, sums = refs(specs, prefix).values()
        partial = graph.external("partial", dtypes.FLOAT32, self._rows * self._floats)
        step = graph.capacity(dtypes.FLOAT32) // self._floats
        for first in range(0, self._rows, step):
            end = min(first + step, self._rows)
            graph.launch_items(
                SOFTMAX_ROWS,
                (end - first) * self._floats,
                tops=tops[first:end],
                totals=totals[first:end],
                sums=sums[first * self._dv : end * self._dv],
                partial=partial[first * self._floats : end * self._floats],
                DV=self._dv,
                PACK=not prefix,
            )
        return Plan(graph)

    def execute(self, buffers: dict[str, Buffer], state: None) -> None:
        runtime = self.device.runtime
        buffers["partial"] = runtime.pool.take(4 * self._rows * self._floats)
        if self._pack:
            runtime.launch(self._pack, buffers)
        super().execute(buffers, state)
        runtime.launch(self._unpack, buffers)


Op(
    "kv_cache_update",
    "Appends keys and values to a KVCache, and returns nothing; or, with no state, to past_k and past_v.",
    inputs={
        **KEYS,
        "past_k": Input("B,P,Hkv,D", "the keys so far", optional=True),
        "past_v": Input("B,P,Hkv,Dv", "the values so far", optional=True),
        "cu_seqlens": CU_SEQLENS,
    },
    outputs={"k": "B,P+Tk,Hkv,D", "v": "B,P+Tk,Hkv,Dv"},
    params={},
    plan=_plan_update,
    reference=reference.kv_cache_update,
    state=KVCache,
)

Op(
    "kblock_softmax",
    "Folds a block of keys into the running maximum, sum and output. Attention is the output over the sum.",
    inputs={
        **INPUTS,
        "running_max": Input(
            "B,Tq,Hq", "the largest score so far; the lowest float32 if none", optional=True
        ),
        "running_sum": Input("B,Tq,Hq", "the sum of exp(score - running_max)", optional=True),
        "running_out": Input("B,Tq,Hq,Dv", "the sum of exp(score - running_max) * v", optional=True),
    },
    outputs=_RUNNING,
    params=PARAMS,
    plan=_Block,
    reference=reference.kblock_softmax,
)
