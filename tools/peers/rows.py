"""The rows of the comparison."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from linattn.bench import catalogue
from linattn.bench.catalogue import Sizes
from linattn.bench.workloads import Workload
from linattn.integers import ceil_div


@dataclass(frozen=True)
class Row:
    """A workload's `metric`, for linattn and `peers`; or with `against`, its ratio to another's.

    A `study` names a function of studies.py, and its further arguments, that measures it instead.
    """

    name: str
    work: str
    workload: Workload
    peers: tuple[str, ...] = ()
    metric: str = "device"
    against: Workload | None = None
    study: tuple[Any, ...] = ()
    unit: str = "ms"


def _ratio(name: str, work: str, of: Workload, to: Workload, metric: str) -> Row:
    return Row(name, work, of, metric=metric, against=to, unit="x")


def _study(name: str, work: str, workload: Workload, unit: str, *study: Any) -> Row:
    return Row(name, work, workload, study=study, unit=unit)


def _gpu_rows(w: Mapping[str, Workload], retune: bool) -> list[Row]:
    def timed(name: str, work: str, peers: tuple[str, ...] = (), of: str = "") -> Row:
        """With `of`, it is that workload's time from Python."""
        workload = w[of or name]
        work = work.format(T=workload.tokens, B=workload.batch, N=workload.past + 1)
        return Row(name, work, workload, peers, "call" if of else "device")

    fla, sdpa, prefill = ("fla",), ("flash", "cudnn"), w["delta-prefill-f16"]
    # flash-linear-attention tunes afresh for each number of heads.
    retuned = fla if retune else ()
    return [
        timed("delta-prefill-f16", "Delta layer, float16, T={T}", fla),
        timed("delta-short-f16", "Delta layer, float16, T={T}", fla),
        timed("delta-short-call", "Delta layer, float16, T={T}, from Python", fla, "delta-short-f16"),
        timed("delta-prefill-f32", "Delta layer, float32, T={T}", fla),
        timed("delta-decode", "Delta layer, decode, B={B}", fla),
        timed("delta-decode-call", "Delta layer, decode, B=1, from Python", fla, "delta-decode"),
        timed("delta-decode-64", "Delta layer, decode, B={B}", fla),
        timed("kda-prefill-f16", "Gates by row (KDA), float16, T={T}", fla),
        timed("rule-training-f16", "Delta rule, forward and backward, float16, T={T}", fla),
        timed("mamba-prefill-f16", "Mamba-2 layer, float16, T={T}", fla),
        timed("mamba-decode", "Mamba-2 layer, decode, B={B}"),
        timed("delta-continued-f16", "Delta layer, float16, T={T}, on a state"),
        timed("delta-history-f16", f"The same with history={prefill.tokens // 4}"),
        timed("attention-prefill-f16", "Attention, float16, T={T}", sdpa),
        timed("attention-prefill-f32", "Attention, float32, T={T}", ("efficient",)),
        timed("attention-decode-f16", "Attention, float16, decode at {N}", sdpa),
        timed(
            "attention-uncached-call", "The same with no cache, from Python", (), "attention-decode-uncached"
        ),
        *(
            _ratio(
                f"attention-{work}-integer",
                f'Attention, {work}, int8 cache: q_format="int8" over none',
                w[f"attention-{work}-integer"],
                w[f"attention-{work}-int8"],
                "device",
            )
            for work in ("prefill", "decode")
        ),
        _ratio(
            "attention-decode-int8",
            "Attention, decode: int8 cache over float16",
            w["attention-decode-int8"],
            w["attention-decode-f16"],
            "device",
        ),
        _study("first-result", "First result in a new process", prefill, "s", "first_result", 0),
        _study("first-result-warm", "The same with warm caches", prefill, "s", "first_result", 1),
        timed("delta-odd-f16", "Delta layer, float16, T={T}", fla),
        timed("delta-hv16-f16", "Delta layer, float16, T={T}, Hv=16", retuned),
        timed("delta-hv48-f16", "Delta layer, float16, T={T}, Hv=48", retuned),
        timed("attention-odd-f16", "Attention, float16, T={T}", sdpa),
        timed("attention-d64-f16", "Attention, float16, T={T}, D=64", sdpa),
        timed("attention-d256-f16", "Attention, float16, T={T}, D=256, Hq=16, Hkv=4", sdpa),
    ]


def _cpu_rows(w: Mapping[str, Workload]) -> list[Row]:
    def timed(name: str, work: str, **changes: Any) -> Row:
        workload = dataclasses.replace(w[name.split("/")[0]], **changes)
        work = work.format(T=workload.tokens, N=workload.past + 1)
        return Row(name.replace("/", "-"), work, workload, ("onnxruntime", "pytorch"), "call")

    delta, attention, odd = "delta-prefill-f32", "attention-prefill-f32", w["delta-odd-f16"].tokens
    training, peer = w["rule-training-f32"], ("pytorch",)
    return [
        timed(delta, "Delta layer, T={T}"),
        Row(
            "rule-training", f"Delta rule, forward and backward, T={training.tokens}", training, peer, "call"
        ),
        Row(
            "rule-training-memory",
            "Memory of the forward and backward pass",
            training,
            peer,
            "peak",
            unit="MiB",
        ),
        timed("delta-decode", "Delta layer, decode"),
        timed(attention, "Attention, T={T}"),
        timed("attention-decode-f32", "Attention, decode at {N}"),
        timed(f"{delta}/odd", "Delta layer, T={T}", tokens=odd),
        timed(f"{delta}/hv16", "Delta layer, T={T}, Hv=16", v_heads=16),
        timed(f"{delta}/hv48", "Delta layer, T={T}, Hv=48", v_heads=48),
        timed(f"{attention}/odd", "Attention, T={T}", tokens=odd),
        timed(f"{attention}/d64", "Attention, T={T}, D=64", head=64),
        timed(f"{attention}/d256", "Attention, T={T}, D=256, Hq=16, Hkv=4", q_heads=16, kv_heads=4, head=256),
    ]


def _state_rows(w: Mapping[str, Workload], sizes: Sizes, gpu: bool) -> list[Row]:
    replace = dataclasses.replace
    metric, kind = ("device", "f16") if gpu else ("call", "f32")
    small = sizes == catalogue.SOFTWARE
    long, steps, forked = (640, 200, 1024) if small else (65536, 20000, 32768)
    step, cached = w["delta-decode"], w[f"attention-decode-{kind}"]
    delta, attention = w["delta-prefill-f32"], w[f"attention-prefill-{kind}"]
    lengths = replace(delta, tokens=long), replace(delta, tokens=round(long / 10))
    scaled = f"T={lengths[0].tokens} over T={lengths[1].tokens}"
    keys = replace(attention, tokens=sizes.keys), replace(attention, tokens=ceil_div(sizes.keys, 10))
    kept, plain = w["delta-decode-history"], replace(step, steps=64)  # both are means of 64 steps
    packed = {"delta-f32": delta, f"delta-{kind}": w[f"delta-prefill-{kind}"], f"attention-{kind}": attention}
    return [
        _ratio("history-decode", "Decode: history=64 over none", kept, plain, metric),
        _study("history-memory", "State memory: history=64 over none", step, "x", "history_memory"),
        _study("history-rewind", "Rewinding 8 tokens over prefilling 128", step, "x", "rewind"),
        _study(
            "fork",
            f"Copied by forking a cache of {forked}",
            replace(cached, past=forked - 1),
            "blocks",
            "fork",
        ),
        *(
            _ratio(
                f"packed-{name}",
                f"{name.split('-')[0].capitalize()}, {whole.dtype}: {sizes.batch} packed sequences over one",
                replace(whole, packed=sizes.batch),
                whole,
                metric,
            )
            for name, whole in packed.items()
        ),
        _study("flat-memory", f"Memory growth over {steps} decode steps", step, "MiB", "flat_memory", steps),
        _study("append", "Appending a token: ten times the cache", cached, "x", "append"),
        _ratio("attention-scratch", "Attention scratch: ten times the tokens", *keys, "scratch"),
        _ratio("delta-long", f"Delta layer time: {scaled}", *lengths, metric),
        _ratio("delta-scratch", f"Delta layer scratch: {scaled}", *lengths, "scratch"),
    ]


def rows(sizes: Sizes, gpu: bool, retune: bool = False) -> dict[str, Row]:
    w = catalogue.workloads(sizes)
    listed = (_gpu_rows(w, retune) if gpu else _cpu_rows(w)) + _state_rows(w, sizes, gpu)
    return {row.name: row for row in listed}
