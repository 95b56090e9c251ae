"""Keys and values to and from a page's arrays. `kernels/attention/write_row.h` has the formulas."""

from __future__ import annotations

import numpy as np

from linattn import dtypes
from linattn.memory.page_format import CENTRES

# What a quantiser divides by for a row of zeros.
SMALLEST_RANGE = np.float32(1e-30)
_UNIT_BITS = np.uint32(127)
_CENTRE_FROM = np.float32(1 / 64)
_CENTRE_GAINS = {dtypes.INT8: np.float32(0.875), dtypes.FP8: np.float32(0.625)}
_LARGEST_CENTRE = 32512


def _units(scales: np.ndarray) -> np.ndarray:
    return ((scales[..., :1].view(np.uint32) & _UNIT_BITS) << np.uint32(24)).view(np.float32)


def _centre(page: dict[str, np.ndarray]) -> np.ndarray:
    """[heads, width], in its unit."""
    leading, rest = page[CENTRES].astype(np.float32)
    return 256 * leading + rest


def _write_centre(page: dict[str, np.ndarray], first: np.ndarray) -> np.ndarray:
    """Makes the centre of a page whose first key this is, and returns each head's unit."""
    largest = np.abs(first).max(axis=-1, keepdims=True)
    exponent = np.where(np.isfinite(largest), np.maximum((largest.view(np.int32) >> 23) - 13, 0), 0)
    unit = (exponent >> 1 << 24).astype(np.int32).view(np.float32)
    codes = np.clip(np.rint(first / unit), -_LARGEST_CENTRE, _LARGEST_CENTRE)
    centre = np.where((unit > 0) & (np.abs(first) >= largest * _CENTRE_FROM), codes, 0)
    leading = (centre + 128) // 256
    page[CENTRES][:] = leading, centre - 256 * leading
    return unit


def _scale(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype == dtypes.INT8:
        return np.ptp(x, axis=-1, keepdims=True) / np.float32(255)
    return np.abs(x).max(axis=-1, keepdims=True) / np.float32(448)


def _centred(page: dict[str, np.ndarray], slot: int, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What is to be quantised of each key, and the unit of the centre that has been taken from it."""
    unit, dtype = _units(page["k_scales"][0]) if slot else _write_centre(page, keys[0]), page["k"].dtype
    rest = keys - unit * _centre(page)
    is_centred = _scale(rest, dtype) < _CENTRE_GAINS[dtype] * _scale(keys, dtype)
    is_centred[0] |= slot == 0
    return np.where(is_centred, rest, keys), np.where(is_centred, unit, np.float32(0))


@np.errstate(all="ignore")
def encode(name: str, page: dict[str, np.ndarray], slot: int, rows: np.ndarray) -> None:
    """Writes keys or values [tokens, heads, width] into a page's arrays, from a slot on."""
    slots, dtype = slice(slot, slot + len(rows)), page[name].dtype
    if dtype.itemsize > 1:
        page[name][slots] = rows.astype(dtype)
        return
    x, units = rows.astype(np.float32), None
    if name == "k":
        x, units = _centred(page, slot, x)
    scale = np.maximum(_scale(x, dtype), SMALLEST_RANGE)
    is_finite = np.isfinite(scale)
    if units is not None:
        scale = ((scale.view(np.uint32) | _UNIT_BITS) + 1 + (units.view(np.uint32) >> 24)).view(np.float32)
    if dtype == dtypes.INT8:
        low = x.min(axis=-1, keepdims=True)
        offset, codes = low + 128 * scale, np.clip(np.rint((x - low) * (1 / scale)) - 128, -128, 127)
    else:
        offset, codes = np.zeros_like(scale), np.clip(x * (1 / scale), -448, 448)
    page[name][slots] = np.nan_to_num(codes).astype(dtype)
    page[f"{name}_scales"][slots] = np.concatenate([np.where(is_finite, scale, np.nan), offset], -1)


@np.errstate(all="ignore")
def decode(name: str, page: dict[str, np.ndarray]) -> np.ndarray:
    """The keys or values among a page's arrays. Quantised ones become float32."""
    scales = page.get(f"{name}_scales")
    if scales is None:
        return page[name]
    rows = page[name].astype(np.float32) * scales[..., :1] + scales[..., 1:]
    return rows + _units(scales) * _centre(page) if name == "k" else rows
