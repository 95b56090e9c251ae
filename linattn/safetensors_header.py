"""Where the tensors of a safetensors file lie. The library only gives copies of them."""

from __future__ import annotations

import json
from typing import NamedTuple

import numpy as np

_LENGTH_BYTES = 8


class TensorEntry(NamedTuple):
    """`start` and `end` count bytes from the start of the file."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


class Header(NamedTuple):
    metadata: dict[str, str]
    tensors: dict[str, TensorEntry]


def header_end(data: np.ndarray) -> int:
    """Where the header of the file with these bytes claims to end."""
    return _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")


def read_header(data: np.ndarray) -> Header:
    """Raises `ValueError` if the bytes do not start with a header. The tensors need not be there."""
    end = header_end(data)
    try:
        entries = json.loads(data[_LENGTH_BYTES:end].tobytes())
        metadata = entries.pop("__metadata__", {})
        tensors = {}
        for name, entry in entries.items():
            first, last = entry["data_offsets"]
            tensors[name] = TensorEntry(entry["dtype"], tuple(entry["shape"]), end + first, end + last)
    except (TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError("its header is malformed") from error
    return Header(metadata, tensors)
