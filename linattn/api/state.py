"""The protocol that every state follows.

A layer's contents are one record, `_data`, which is replaced and never changed. Each method first
builds the new records of all the layers it acts on and only then puts them in place, so that it
changes every layer or none.
"""

from __future__ import annotations

import numbers
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from linattn.api.arrays import Array
from linattn.errors import InputError, StateError
from linattn.runtime.device import Device

Self = TypeVar("Self", bound="State")
Layer = TypeVar("Layer", bound="LayerState")


class Snapshot:
    """A state's contents at one moment, for `restore`."""

    def __init__(self, layers: dict[str, tuple[tuple[Any, ...], Any]]) -> None:
        self._layers = layers

    def __deepcopy__(self, memo: dict[int, Any]) -> Snapshot:
        """A snapshot never changes, so it is its own copy."""
        return self


def _plain(values: Any) -> Any:
    """An array of any kind as Python's numbers and lists. Anything else is left as it is."""
    if isinstance(values, Array):
        values = values.numpy()
    return values.tolist() if hasattr(values, "tolist") else values


def _integers(name: str, values: Any) -> tuple[int, ...]:
    items = list(values) if isinstance(values, Iterable) else None
    if items is None or any(isinstance(x, bool) or not isinstance(x, numbers.Integral) for x in items):
        raise InputError(f"{name} is {values!r}; expected integers")
    return tuple(map(int, items))


class State(ABC):
    """The methods that `RecurrentState`, `KVCache` and `ModelState` share."""

    @abstractmethod
    def _layers(self) -> dict[str, LayerState]:
        """The layers by name. A single layer's name is empty."""

    @abstractmethod
    def _blank(self: Self) -> Self:
        """An empty state with the same settings."""

    def _map(self, change: Callable[[str, LayerState], Any]) -> dict[str, Any]:
        """Each layer's new record. Nothing is put in place."""
        records = {}
        for name, layer in self._layers().items():
            try:
                records[name] = change(name, layer)
            except StateError as error:
                raise StateError(f"layer {name!r}: {error}") if name else error from None
        return records

    def _install(self, records: dict[str, Any]) -> None:
        layers = self._layers()
        homes = set()
        for name, layer in layers.items():
            homes.add(layer._device)
            layer._data = records[name]
        for home in homes:
            if home is not None:
                home.runtime.pool.collect()

    def reset(self) -> None:
        """Empties the state. Its next use may have other shapes and another device."""
        self._install(dict.fromkeys(self._layers()))

    def snapshot(self) -> Snapshot:
        """The present contents, which can be restored any number of times."""
        records = self._map(lambda _, layer: layer._copy(layer._data))
        return Snapshot({name: (layer._kind(), records[name]) for name, layer in self._layers().items()})

    def restore(self, snapshot: Snapshot) -> None:
        """Goes back to a snapshot of this state, or of one with the same layers and settings."""
        if not isinstance(snapshot, Snapshot):
            raise StateError(f"snapshot is a {type(snapshot).__name__}; expected the result of snapshot()")
        theirs = {name: kind for name, (kind, _) in snapshot._layers.items()}
        ours = {name: layer._kind() for name, layer in self._layers().items()}
        if theirs != ours:
            raise StateError(f"snapshot is of {theirs.get('', theirs)}; this state is {ours.get('', ours)}")
        self._install(self._map(lambda name, layer: layer._copy(snapshot._layers[name][1])))

    def fork(self: Self) -> Self:
        """An independent copy."""
        other = self._blank()
        other._install(self._map(lambda _, layer: layer._copy(layer._data)))
        return other

    def __copy__(self: Self) -> Self:
        """Calls change device memory in place, so a copy that shared it would change too."""
        return self.fork()

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise StateError(f"a {type(self).__name__} cannot be pickled: use save() and linattn.load()")

    def rewind(self, n: int | Sequence[int]) -> None:
        """Drops the last `n` tokens: one number for all sequences, or one for each."""
        given = n if type(n) is int else _plain(n)
        is_single = type(given) is int
        counts = (given,) if is_single else _integers("n", given)
        if min(counts, default=0) < 0:
            raise StateError(f"n is {n}; expected no negative count")

        def rewound(_: str, layer: LayerState) -> Any:
            lengths = layer.lengths
            each = counts * len(lengths) if is_single else counts
            if any(counts) and not lengths:
                raise StateError(f"cannot rewind {n} tokens: the state is empty")
            if lengths and len(each) != len(lengths):
                raise StateError(f"n has {len(each)} counts; the state has {len(lengths)} sequences")
            if any(map(operator.gt, each, lengths)):
                raise StateError(f"cannot rewind {n} tokens: the lengths are {lengths}")
            if not any(each):
                return layer._data
            return _submitted(layer._rewound, layer._data, each)

        self._install(self._map(rewound))

    def select(self, indices: Sequence[int]) -> None:
        """Keeps, reorders or repeats sequences in place: sequence i becomes the old `indices[i]`."""
        rows = _integers("indices", _plain(indices))

        def selected(_: str, layer: LayerState) -> Any:
            count = len(layer.lengths)
            if not rows or not all(0 <= row < count for row in rows):
                raise StateError(
                    f"indices is {list(rows)}; expected one or more of the state's {count} sequences"
                )
            return _submitted(layer._selected, layer._data, rows)

        self._install(self._map(selected))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file, which `linattn.load` opens on any backend."""
        from linattn.api import files  # it imports every kind of state

        files.save(self, path)


def _submitted(change: Callable[..., Any], data: Any, *arguments: Any) -> Any:
    """`change(data, ...)`, with the record's device held. What it launched is submitted unless it raises."""
    runtime = data.device.runtime
    with runtime.lock:
        try:
            changed = change(data, *arguments)
            runtime.flush()
        finally:
            runtime.pending = []
    return changed


class LayerState(State):
    """One layer's state. `_data` is None until first use, then has `device` and `lengths`.

    The hooks that return a record leave the one they are given as it was.
    """

    _data: Any = None

    @property
    def _device(self) -> Device | None:
        return None if self._data is None else self._data.device

    @property
    def lengths(self) -> tuple[int, ...]:
        """The tokens consumed by each sequence; empty before first use."""
        return () if self._data is None else self._data.lengths

    def _layers(self) -> dict[str, LayerState]:
        return {"": self}

    def _blank(self: Layer) -> Layer:
        return type(self)(**self._settings())

    def _kind(self) -> tuple[Any, ...]:
        """What must agree for a snapshot to fit."""
        return (type(self).__name__, self._settings())

    def _copy(self, data: Any) -> Any:
        return None if data is None else _submitted(self._copied, data)

    @abstractmethod
    def arrays(self) -> dict[str, np.ndarray]:
        """Host copies of the contents; empty before first use."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments."""

    @abstractmethod
    def _copied(self, data: Any) -> Any:
        """A record that later calls on `data` cannot affect, nor the reverse."""

    @abstractmethod
    def _rewound(self, data: Any, counts: tuple[int, ...]) -> Any:
        """`data` without each sequence's last tokens. The counts are within the lengths."""

    @abstractmethod
    def _selected(self, data: Any, rows: tuple[int, ...]) -> Any:
        """The given sequences of `data`. The indices are valid."""

    @abstractmethod
    def _export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """For a state file: a description that JSON can hold, settings included, and tensors."""

    @classmethod
    @abstractmethod
    def _import(
        cls: type[Layer], device: Device, about: dict[str, Any], tensors: dict[str, np.ndarray]
    ) -> Layer:
        """The reverse of `_export`. Raises `StateError`, before allocating, if the two disagree."""
