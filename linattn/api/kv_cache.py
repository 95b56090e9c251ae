"""`KVCache`: each sequence's keys and values, as a list of pages."""

from __future__ import annotations

import itertools
import numbers
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.api.state import LayerState
from linattn.errors import InputError, StateError
from linattn.memory.page_format import FORMATS, MAX_WIDTH, PAGE, PageFormat, decode, page_count
from linattn.memory.pages import Page, PageStore
from linattn.runtime.device import Device


class Contents(NamedTuple):
    """A cache's record. `schedule` holds the launches that made it, as their run number `step`."""

    device: Device
    store: PageStore
    lengths: tuple[int, ...]
    pages: tuple[tuple[Page, ...], ...]
    schedule: Any = None
    step: int = 0

    @classmethod
    def empty(cls, store: PageStore, sequences: int) -> Contents:
        return cls(store.device, store, (0,) * sequences, ((),) * sequences)

    def share(self, rows: Iterable[int]) -> None:
        """From now on, whoever appends to a page of these sequences copies it first."""
        self.store.epoch += 1
        for row in rows:
            for page in self.pages[row]:
                page.shared = True


def _spans(lengths: Iterable[int]) -> Iterator[tuple[int, int, int]]:
    """For each page in order: its sequence, its first token there, and its tokens."""
    for row, length in enumerate(lengths):
        for start in range(0, length, PAGE):
            yield row, start, min(PAGE, length - start)


class KVCache(LayerState):
    """The keys and values of one attention layer, on the device.

    They are kept in the inputs' type, or as `k_format` and `v_format` say: "float16", "int8" or
    "fp8". Past `memory_limit` bytes, the oldest move to a file under `spill_dir`, which defaults
    to the system's temporary directory.
    """

    def __init__(
        self,
        k_format: str | None = None,
        v_format: str | None = None,
        memory_limit: int | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        for name, given in (("k_format", k_format), ("v_format", v_format)):
            if given is not None and not (isinstance(given, str) and given in FORMATS):
                raise InputError(f"{name} is {given!r}; expected None, 'float16', 'int8' or 'fp8'")
        if memory_limit is not None:
            is_count = isinstance(memory_limit, numbers.Integral) and not isinstance(memory_limit, bool)
            if not is_count or memory_limit < 0:
                raise InputError(f"memory_limit is {memory_limit!r}; expected None or a count of bytes")
            memory_limit = int(memory_limit)
        if spill_dir is not None:
            if not isinstance(spill_dir, str | os.PathLike) or "\0" in os.fsdecode(spill_dir):
                raise InputError(f"spill_dir is {spill_dir!r}; expected None or the path of a directory")
            spill_dir = os.path.abspath(spill_dir)
        self._formats = (k_format, v_format)
        self._memory_limit = memory_limit
        self._spill_dir = spill_dir

    def __repr__(self) -> str:
        given = "".join(
            f"{name}={value!r}, " for name, value in self._settings().items() if value is not None
        )
        return f"KVCache({given}lengths={self.lengths})"

    def arrays(self) -> dict[str, np.ndarray]:
        """`k` [B,N,Hkv,D] and `v` [B,N,Hkv,Dv], with zeros after a shorter sequence's end.

        They have the stored type, or float32 if that is int8 or fp8.
        """
        data = self._data
        if data is None:
            return {}
        rows = _packed(data)
        arrays = {}
        for name in "kv":
            packed = decode(name, rows)
            longest = max(data.lengths, default=0)
            arrays[name] = np.zeros((len(data.lengths), longest, *packed.shape[1:]), packed.dtype)
            arrays[name][np.arange(longest) < np.array(data.lengths)[:, None]] = packed
        return arrays

    def _open(self, device: Device, layout: PageFormat, sequences: int) -> Contents:
        """The record that a call with these shapes appends to."""
        data: Contents | None = self._data
        if data is None:
            return Contents.empty(PageStore(device, layout, self._memory_limit, self._spill_dir), sequences)
        if len(data.lengths) != sequences:
            raise StateError(f"state holds {len(data.lengths)} sequences; the call has {sequences}")
        if data.store.layout != layout:
            raise StateError(f"state holds {data.store.layout}; the call has {layout}")
        return data

    def _settings(self) -> dict[str, Any]:
        return self._lasting_settings() | {"spill_dir": self._spill_dir}

    def _lasting_settings(self) -> dict[str, Any]:
        """Without `spill_dir`, which belongs to one machine and which a file must not choose."""
        return {
            "k_format": self._formats[0],
            "v_format": self._formats[1],
            "memory_limit": self._memory_limit,
        }

    def _kind(self) -> tuple[Any, ...]:
        return ("KVCache", self._lasting_settings())

    def _copied(self, data: Contents) -> Contents:
        data.share(range(len(data.lengths)))
        return data._replace(schedule=None)

    def _rewound(self, data: Contents, counts: tuple[int, ...]) -> Contents:
        lengths = tuple(length - count for length, count in zip(data.lengths, counts, strict=True))
        pages = tuple(own[: page_count(length)] for own, length in zip(data.pages, lengths, strict=True))
        return Contents(data.device, data.store, lengths, pages)

    def _selected(self, data: Contents, rows: tuple[int, ...]) -> Contents:
        data.share({a for a, b in itertools.pairwise(sorted(rows)) if a == b})
        lengths, pages = tuple(data.lengths[row] for row in rows), tuple(data.pages[row] for row in rows)
        return Contents(data.device, data.store, lengths, pages)

    def _export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        data = self._data
        about = self._lasting_settings() | {"lengths": None if data is None else list(data.lengths)}
        return about, {} if data is None else _packed(data)

    @classmethod
    def _import(cls, device: Device, about: dict[str, Any], tensors: dict[str, np.ndarray]) -> KVCache:
        cache = cls(about["k_format"], about["v_format"], about["memory_limit"])
        lengths = about["lengths"]
        if lengths is None and not tensors:
            return cache
        layout = cache._layout_of(lengths, tensors)
        with device.runtime.lock:
            store = cache._open(device, layout, len(lengths)).store
            pages: list[list[Page]] = [[] for _ in lengths]
            spans, done = list(_spans(lengths)), 0
            step = store.limit or len(spans) or 1
            for first in range(0, len(spans), step):
                batch = spans[first : first + step]
                for (row, _, count), page in zip(batch, store.take(len(batch)), strict=True):
                    raw = np.zeros(store.page_bytes, np.uint8)
                    for name, view in layout.views(raw).items():
                        view[:count] = tensors[name][done : done + count]
                    store.write(page, raw)
                    pages[row].append(page)
                    done += count
        cache._data = Contents(device, store, tuple(lengths), tuple(map(tuple, pages)))
        return cache

    def _layout_of(self, lengths: Any, tensors: dict[str, np.ndarray]) -> PageFormat:
        """The pages that a file's tensors need, once they are found to agree with its description."""
        if not isinstance(lengths, list) or not all(
            type(length) is int and length >= 0 for length in lengths
        ):
            raise StateError(f"its lengths are {lengths!r}; expected a list of counts")
        for name, given in zip("kv", self._formats, strict=True):
            tensor, types = tensors.get(name), (FORMATS[given],) if given else dtypes.FLOATS
            if tensor is None or tensor.ndim != 3 or tensor.dtype not in types:
                raise StateError(f"it lacks a tensor {name} [tokens, heads, width] of {given or 'floats'}")
            if not tensor.shape[1] or not 1 <= tensor.shape[2] <= MAX_WIDTH:
                raise StateError(
                    f"its {name} is {list(tensor.shape)}; expected heads of width 1 to {MAX_WIDTH}"
                )
        k, v = tensors["k"], tensors["v"]
        layout = PageFormat(k.shape[1], k.shape[2], v.shape[2], k.dtype, v.dtype)
        found = {name: (str(tensor.dtype), tensor.shape) for name, tensor in tensors.items()}
        expected = {
            name: (str(t), (sum(lengths), layout.heads, width)) for name, t, width, _ in layout.parts()
        }
        if found != expected:
            raise StateError(f"its tensors are {found}; its lengths and formats need {expected}")
        return layout


def _packed(data: Contents) -> dict[str, np.ndarray]:
    """The stored arrays of all sequences, end to end: [tokens, heads, width] each."""
    store, done = data.store, 0
    layout = store.layout
    rows = {
        name: np.empty((sum(data.lengths), layout.heads, width), t) for name, t, width, _ in layout.parts()
    }
    with data.device.runtime.lock:
        for row, start, count in _spans(data.lengths):
            for name, view in layout.views(store.read(data.pages[row][start // PAGE])).items():
                rows[name][done : done + count] = view[:count]
            done += count
    return rows
