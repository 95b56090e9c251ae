"""The workload of softmax attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import linattn
from linattn.accuracy import relative_error
from linattn.bench.workloads.base import CHECKED_ROWS, Inputs, Workload


@dataclass(frozen=True)
class Attention(Workload):
    op = "attention"

    q_heads: int = 32
    kv_heads: int = 8
    head: int = 128
    cache_format: str | None = None
    q_format: str | None = None
    earlier: int = 0  # keys that come with the call, before those of its queries

    @property
    def heads(self) -> str:
        cache = f" {self.cache_format} cache" if self.cache_format else ""
        cache += " and queries" * bool(self.q_format) + " no cache" * bool(self.earlier)
        keys = f"N={self._before + self.tokens} " if self._before else ""
        return f"{keys}Hq={self.q_heads} Hkv={self.kv_heads} D={self.head}{cache}"

    @property
    def _before(self) -> int:
        return self.past + self.earlier

    @property
    def params(self) -> dict[str, Any]:
        return {"causal": True} | ({"q_format": self.q_format} if self.q_format else {})

    @property
    def reference_is_fixed(self) -> bool:
        return not self.cache_format

    @property
    def flops(self) -> float:
        pairs = sum(n * self._before + n * (n + 1) / 2 for n in np.diff(self.offsets()).tolist())
        return 4.0 * self.batch * self.q_heads * self.head * pairs

    @property
    def nbytes(self) -> int:
        cached = {None: self.dtype.itemsize, "float16": 2}.get(self.cache_format, 1)
        new = self.tokens * (self.q_heads + self.kv_heads) * self.dtype.itemsize
        return 2 * self.batch * self.head * (new + self._before * self.kv_heads * cached)

    def new_state(self) -> Any:
        return linattn.KVCache(self.cache_format, self.cache_format)

    def _draw(self, rng: np.random.Generator, tokens: int) -> Inputs:
        shape = (self.batch, self.earlier + tokens, self.kv_heads, self.head)
        k, v = self._normal(rng, *shape), self._normal(rng, *shape)
        queries = min(tokens, self.tokens)  # filling a cache takes no more queries than the call has
        return {"q": self._normal(rng, self.batch, queries, self.q_heads, self.head), "k": k, "v": v}

    def error(self, inputs: Inputs, out: np.ndarray, state: Any) -> float:
        span, group = self._longest(), self.q_heads // self.kv_heads
        if self.cache_format:  # what is lost in storing is the format's error, not the kernel's
            held = state.arrays()
            last = {name: held[name][-1:, :, -1:] for name in "kv"}
        else:
            sources = [(self.past_inputs(), slice(None))] * bool(self.past) + [
                (inputs, slice(span.start, span.stop + self.earlier))
            ]
            last = {name: np.concatenate([x[name][-1:, at, -1:] for x, at in sources], 1) for name in "kv"}
        queries = slice(max(span.start, span.stop - CHECKED_ROWS), span.stop)
        q = inputs["q"][-1:, queries, -group:].astype(np.float32)
        if self.q_format:
            step = np.abs(q).max(axis=-1, keepdims=True) / 127
            q = np.rint(q / step) * step
        expected = self._exact(last | {"q": q}, **self.params)
        return relative_error(out[-1:, queries, -group:], expected)
