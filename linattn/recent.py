"""A bounded cache."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """The `limit` values that were used last. `release` is called once on each that leaves."""

    def __init__(self, limit: int, release: Callable[[Value], None] | None = None) -> None:
        self.limit = limit
        self._release = release
        self._values: OrderedDict[Hashable, Value] = OrderedDict()

    def __len__(self) -> int:
        return len(self._values)

    def get(self, key: Hashable) -> Value | None:
        value = self._values.get(key)
        if value is not None:
            self._values.move_to_end(key)
        return value

    def put(self, key: Hashable, value: Value) -> Value:
        self._values[key] = value
        while len(self._values) > self.limit:
            self._remove(next(iter(self._values)))
        return value

    def fetch(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """The value under `key`, made now if there is none."""
        value = self.get(key)
        return self.put(key, make()) if value is None else value

    def remove(self, is_unwanted: Callable[[Any], bool] = lambda key: True) -> None:
        for key in list(filter(is_unwanted, self._values)):
            self._remove(key)

    def _remove(self, key: Hashable) -> None:
        value = self._values.pop(key)
        if self._release:
            self._release(value)
