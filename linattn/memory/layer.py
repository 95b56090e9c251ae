"""One layer's state: a ledger that says where its sequences are, and the store that holds them.

A ledger is a value, which is replaced and never changed. Layers that advance together have equal
ledgers, so a step works out the next one, and the table that kernels read, once for all of them.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple, NoReturn

from linattn.errors import StateError
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device


def keys_of(buffers: list[Buffer]) -> tuple[Any, ...]:
    return tuple([buffer.key or object() for buffer in buffers])


class Store:
    """A layer's device memory."""

    usage: Any = None  # which parts of it are taken, where several ledgers share it

    def __init__(self, device: Device, buffers: list[Buffer]) -> None:
        self.device = device
        self.buffers = buffers
        self.identity = object()  # replaced whenever `buffers` is
        self.key = keys_of(
            buffers
        )  # of recorded commands, which a later store in the same memory can use too
        self.unsettled: list[object] = []  # it has an item while `usage` may be out of date

    def admit(self, holding: Holding) -> None:
        """Notes a new user of this store."""

    def recount(self) -> None:
        """Notes that a ledger was changed without `usage`."""

    def settle(self) -> None:
        """Brings `usage` up to date, and lets go of the buffers that no ledger names."""


class Holding:
    """A ledger and its store. A state, each of its forks and each of its snapshots has one."""

    __slots__ = ("__weakref__", "ledger", "store")

    def __init__(self, store: Any, ledger: Any) -> None:
        self.store = store
        self.ledger = ledger
        if store is not None:
            store.admit(self)


class Unused(NamedTuple):
    """The ledger of a layer that has no shapes and no store yet. Its sequences, if any, are empty."""

    lengths: tuple[int, ...] = ()


def unused(sequences: int = 0) -> Holding:
    return Holding(None, Unused((0,) * sequences))


class Lost:
    """Takes the place of a holding whose step the driver left half done."""

    def __getattr__(self, name: str) -> NoReturn:
        raise StateError("state was lost when its device failed during a step: reset() it, or restore() it")


class Layer:
    """What a `RecurrentState` or a `KVCache` is to a step. `settings` are those of its constructor."""

    __slots__ = ("held", "settings")

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self.held: Any = unused()


def within_history(
    lengths: tuple[int, ...], peaks: tuple[int, ...], counts: tuple[int, ...], history: int
) -> tuple[int, ...]:
    """The lengths after a rewind, which may go `history` tokens behind each sequence's greatest length."""
    allowed = tuple(
        [min(length, history + length - peak) for length, peak in zip(lengths, peaks, strict=True)]
    )
    if any(map(operator.gt, counts, allowed)):
        raise StateError(f"cannot rewind {counts} tokens: history={history} still reaches back {allowed}")
    return tuple(map(operator.sub, lengths, counts))
