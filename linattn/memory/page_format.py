"""The bytes of one page of a KV cache, as `kernels/attention/pages.h` lays them out."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from linattn import dtypes
from linattn.integers import ceil_div, round_up

PAGE = 64  # tokens
MAX_WIDTH = 512
FORMATS = {"float16": dtypes.FLOAT16, "bfloat16": dtypes.BFLOAT16, "int8": dtypes.INT8, "fp8": dtypes.FP8}
# What a quantiser divides by for a row of zeros.
SMALLEST_RANGE = np.float32(1e-30)


def padded(width: int) -> int:
    return round_up(width, 16)


def page_count(tokens: int) -> int:
    return ceil_div(tokens, PAGE)


class PageFormat(NamedTuple):
    heads: int
    d: int
    dv: int
    k_type: np.dtype
    v_type: np.dtype

    def __str__(self) -> str:
        return f"Hkv={self.heads}, D={self.d} as {self.k_type}, Dv={self.dv} as {self.v_type}"

    def parts(self) -> list[tuple[str, np.dtype, int, int]]:
        """A page's arrays in order: name, type, and a row's elements in use and in memory."""
        rows = [("k", self.k_type, self.d, padded(self.d)), ("v", self.v_type, self.dv, padded(self.dv))]
        return rows + [(f"{name}_scales", dtypes.FLOAT32, 2, 2) for name, t, _, _ in rows if t.itemsize == 1]

    @property
    def nbytes(self) -> int:
        return _page_bytes(self)

    def views(self, page: np.ndarray, padding: bool = False) -> dict[str, np.ndarray]:
        """The arrays in the bytes from a page's first on, each as [PAGE, heads, width]."""
        views, start = {}, 0
        for name, dtype, width, stride in self.parts():
            end = start + self.heads * PAGE * stride * dtype.itemsize
            rows = page[start:end].view(dtype).reshape(self.heads, PAGE, stride).swapaxes(0, 1)
            views[name], start = rows if padding else rows[..., :width], end
        return views


@functools.lru_cache(64)
def _page_bytes(format: PageFormat) -> int:
    return format.heads * PAGE * sum(dtype.itemsize * stride for _, dtype, _, stride in format.parts())


def encode(name: str, rows: np.ndarray, dtype: np.dtype) -> dict[str, np.ndarray]:
    """Keys or values as a page stores them; `kernels/attention/write_row.h` has the formulas."""
    if dtype.itemsize > 1:
        return {name: rows.astype(dtype)}
    x = rows.astype(np.float32)
    if dtype == dtypes.INT8:
        low = x.min(axis=-1, keepdims=True)
        scale = (x.max(axis=-1, keepdims=True) - low) / np.float32(255)
        offset = low + 128 * scale
        codes = np.clip(np.rint((x - low) * (1 / np.maximum(scale, SMALLEST_RANGE))) - 128, -128, 127)
    else:
        scale = np.abs(x).max(axis=-1, keepdims=True) / np.float32(448)
        offset = np.zeros_like(scale)
        codes = np.clip(x * (1 / np.maximum(scale, SMALLEST_RANGE)), -448, 448)
    scale[~np.isfinite(scale)] = np.nan
    return {name: np.nan_to_num(codes).astype(dtype), f"{name}_scales": np.concatenate([scale, offset], -1)}


def decode(name: str, parts: dict[str, np.ndarray]) -> np.ndarray:
    """The keys or values among a page's arrays. Quantised ones become float32."""
    scales = parts.get(f"{name}_scales")
    if scales is None:
        return parts[name]
    with np.errstate(all="ignore"):
        return parts[name].astype(np.float32) * scales[..., :1] + scales[..., 1:]
