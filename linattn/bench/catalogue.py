"""The workloads by name, at sizes that suit a device."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from linattn.bench.workloads import (
    Attention,
    DeltaLayer,
    DeltaRule,
    DeltaTraining,
    Linear,
    Mamba2,
    ShortConv,
    Workload,
)
from linattn.dtypes import BFLOAT16, FLOAT16, FLOAT32
from linattn.errors import InputError
from linattn.runtime.device import Device


class Sizes(NamedTuple):
    prefill: int
    short: int
    keys: int
    batch: int


GPU = Sizes(prefill=4096, short=512, keys=32768, batch=64)
CPU = Sizes(prefill=1024, short=512, keys=4096, batch=64)
# NumPy, and GPU kernels run by a software driver.
SOFTWARE = Sizes(prefill=128, short=64, keys=1024, batch=4)

# The tokens in a recurrent state before a decode step is timed. Its cost does not depend on them.
PROMPT = 4

DEFAULT = (
    "delta-prefill-f32",
    "delta-prefill-f16",
    "delta-short-f16",
    "delta-decode",
    "delta-decode-64",
    "rule-prefill-f32",
    "rule-decode",
    "conv-prefill-f32",
    "conv-decode",
    "attention-prefill-f32",
    "attention-prefill-f16",
    "attention-decode-f32",
    "attention-decode-f16",
    "attention-decode-int8",
    "linear-1-q4_k",
    "linear-32-q4_k",
    "linear-many-f16",
)


def sizes_for(device: Device) -> Sizes:
    return GPU if device.kind == "gpu" else CPU if "cpu" in device.caps.features else SOFTWARE


def workloads(sizes: Sizes) -> dict[str, Workload]:
    prefill, past = sizes.prefill, sizes.keys - 1
    named: dict[str, Workload] = {}
    types: dict[str, np.dtype] = {"f32": FLOAT32, "f16": FLOAT16, "bf16": BFLOAT16}
    for suffix, dtype in types.items():
        named |= {
            f"delta-prefill-{suffix}": DeltaLayer(dtype, prefill),
            f"delta-short-{suffix}": DeltaLayer(dtype, sizes.short),
            f"rule-prefill-{suffix}": DeltaRule(dtype, prefill),
            f"rule-training-{suffix}": DeltaTraining(dtype, prefill, k_heads=32),
            f"kda-prefill-{suffix}": DeltaRule(dtype, prefill, k_heads=32, row_gates=True),
            f"mamba-prefill-{suffix}": Mamba2(dtype, prefill),
            f"conv-prefill-{suffix}": ShortConv(dtype, prefill),
            f"attention-prefill-{suffix}": Attention(dtype, prefill),
            f"attention-decode-{suffix}": Attention(dtype, past=past),
        }
        named |= {f"delta-tokens-{n}-{suffix}": DeltaLayer(dtype, n) for n in (8, 32, 128)}
    side = max(256, prefill)
    for format in ("f16", "q4_k", "q6_k"):
        named |= {
            f"linear-1-{format}": Linear(FLOAT32, 1, columns=3 * side, depth=side, format=format),
            f"linear-8-{format}": Linear(FLOAT32, 8, columns=3 * side, depth=side, format=format),
            f"linear-32-{format}": Linear(FLOAT16, 32, columns=3 * side, depth=side, format=format),
            f"linear-many-{format}": Linear(
                FLOAT16, sizes.short, columns=3 * side, depth=side, format=format
            ),
        }
    return named | {
        "linear-many-f32": Linear(FLOAT32, sizes.short, columns=side, depth=side, format="q4_k"),
        "delta-decode": DeltaLayer(past=PROMPT),
        "delta-decode-64": DeltaLayer(batch=sizes.batch, past=PROMPT),
        "delta-decode-f16": DeltaLayer(FLOAT16, past=PROMPT),
        "delta-decode-history": DeltaLayer(past=PROMPT, history=64),
        "delta-continued-f16": DeltaLayer(FLOAT16, prefill // 2, past=PROMPT),
        "delta-history-f16": DeltaLayer(FLOAT16, prefill // 2, past=PROMPT, history=prefill // 4),
        "delta-hv16-f16": DeltaLayer(FLOAT16, prefill, v_heads=16),
        "delta-hv48-f16": DeltaLayer(FLOAT16, prefill, v_heads=48),
        "delta-odd-f16": DeltaLayer(FLOAT16, prefill * 3 // 4 + 5),
        "delta-packed-f32": DeltaLayer(FLOAT32, prefill, packed=sizes.batch),
        "delta-packed-f16": DeltaLayer(FLOAT16, prefill, packed=sizes.batch),
        "mamba-decode": Mamba2(past=PROMPT),
        "rule-decode": DeltaRule(past=PROMPT),
        "conv-decode": ShortConv(past=PROMPT),
        "attention-decode-int8": Attention(FLOAT16, past=past, cache_format="int8"),
        "attention-prefill-int8": Attention(FLOAT16, prefill // 2, past=prefill // 2, cache_format="int8"),
        "attention-decode-uncached": Attention(FLOAT16, earlier=past),
        "attention-decode-integer": Attention(FLOAT16, past=past, cache_format="int8", q_format="int8"),
        "attention-prefill-integer": Attention(
            FLOAT16, prefill // 2, past=prefill // 2, cache_format="int8", q_format="int8"
        ),
        "attention-decode-fp8": Attention(FLOAT16, past=past, cache_format="fp8"),
        "attention-verify-f16": Attention(FLOAT16, 8, past=sizes.keys - 8),
        "attention-d64-f16": Attention(FLOAT16, prefill, head=64),
        "attention-d256-f16": Attention(FLOAT16, prefill, q_heads=16, kv_heads=4, head=256),
        "attention-cached-d256-bf16": Attention(  # as in a prompt of Qwen3.5
            BFLOAT16, prefill // 2, past=prefill // 2, q_heads=16, kv_heads=4, head=256
        ),
        "attention-decode-d256-f16": Attention(FLOAT16, past=past, q_heads=16, kv_heads=4, head=256),
        "attention-odd-f16": Attention(FLOAT16, prefill * 3 // 4 + 5),
        "attention-packed-f16": Attention(FLOAT16, prefill, packed=sizes.batch),
    }


def matching(what: str, patterns: Sequence[str], names: Iterable[str]) -> list[str]:
    """The names that match any of the patterns, in their own order. Every pattern must match."""
    names = list(names)
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise InputError(f"{what} is {pattern!r}; expected one of {', '.join(names)}")
    return [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


def select(patterns: Sequence[str], ops: Sequence[str], default: Sequence[str] = DEFAULT) -> list[str]:
    """The names of the workloads that match a pattern, if any is given, and run one of the ops."""
    known = workloads(GPU)
    names = matching("--workload", patterns, known) if patterns else list(default)
    if ops:
        chosen = matching("--op", ops, dict.fromkeys(workload.op for workload in known.values()))
        names = [name for name in names if known[name].op in chosen]
    if not names:
        raise InputError(f"no workload matches both --workload {list(patterns)} and --op {list(ops)}")
    return names
