"""`DeviceCache`: a `ModelState` behind the interface of a transformers cache."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from transformers import DynamicCache

from linattn.api.kv_cache import KVCache
from linattn.api.model_state import ModelState
from linattn.api.recurrent_state import RecurrentState
from linattn.errors import Error, InputError, StateError
from linattn.transformers.history import with_history

# The least history for assisted decoding, whose drafts can grow past the length first announced.
_DRAFT_HISTORY = 64


class DeviceCache(DynamicCache):
    """A patched model's recurrent state, keys and values, on its device.

    `crop` takes the recurrent layers back by up to `history` tokens. The other arguments are those
    of `linattn.KVCache`. Like transformers' caches it counts padding in its length, but stores none.
    """

    is_compileable = False
    is_croppable = True
    layer_class_to_replicate = None
    offloading = False

    def __init__(
        self,
        *,
        history: int = 0,
        k_format: str | None = None,
        v_format: str | None = None,
        memory_limit: int | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._history = RecurrentState(history).history
        self._empty_kv = KVCache(k_format, v_format, memory_limit, spill_dir)
        self.reset()

    def __repr__(self) -> str:
        return f"DeviceCache(sequences={len(self._real)}, length={self.get_seq_length()})"

    def __len__(self) -> int:
        return len(self._state)

    def __copy__(self) -> DeviceCache:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _state=self._state.fork())
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> DeviceCache:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise StateError("a DeviceCache is in device memory and cannot be pickled; copy.deepcopy forks it")

    @property
    def layers(self) -> NoReturn:  # type: ignore[override]
        """Every inherited method that needs tensors comes here."""
        raise StateError("a DeviceCache holds no tensors, and serves only a model that linattn has patched")

    @property
    def batch_size(self) -> int:
        return len(self._real) or -1

    @property
    def is_initialized(self) -> bool:
        return bool(self._state)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._real.shape[1]

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def reset(self) -> None:
        self._state = ModelState({})
        self._real = np.ones((0, 0), bool)  # [B,N], False at padding; replaced, never changed
        self._is_torn = False

    def crop(self, tokens_to_remove: int) -> None:
        """Drops the last `-tokens_to_remove` tokens from every layer, or raises and changes none."""
        count, length = -operator.index(tokens_to_remove), self.get_seq_length()
        if not 0 <= count <= length:
            raise StateError(f"tokens_to_remove is {-count}; expected {-length} to 0")
        if count == length:
            return self.reset()
        self._rewind(self._real[:, length - count :], f"crop({-count})")
        self._real = self._real[:, : length - count]

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._state:
            rows = torch.arange(len(self._real))[indices].tolist()
            if rows != list(range(len(self._real))):
                self._state.select(rows)
                self._real = self._real[rows]

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._real)).repeat_interleave(repeats))

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **kwargs: Any) -> None:
        """Lets `crop` drop at least this many of the tokens that are still to come."""
        if self._history < max(1, recurrent_states_to_keep):
            history = max(_DRAFT_HISTORY, 2 * recurrent_states_to_keep)
            self._state = ModelState(
                {
                    index: layer if isinstance(layer, KVCache) else with_history(layer, history)
                    for index, layer in self._state.items()
                }
            )
            self._history = history

    def _check(self, attends: tuple[bool, ...], rows: int) -> None:
        if self._is_torn:
            raise StateError("cache was left part-way through a forward pass that failed; reset() it")
        if attends != tuple(isinstance(layer, KVCache) for layer in self._state.values()):
            raise StateError("cache was filled by a model with other layers")
        if rows != len(self._real):
            raise StateError(f"cache holds {len(self._real)} sequences; the call has {rows}")

    def _hide(self, real: np.ndarray) -> None:
        """Drops the cached tokens that a mask now calls padding, as after a sequence that ended early."""
        hidden = self._real & ~real
        if (real & (~self._real | np.logical_or.accumulate(hidden, axis=1))).any():
            raise InputError(
                "attention_mask differs at the cached tokens from the mask they came with; a patched "
                "model cannot attend to earlier padding, and can hide only a sequence's last tokens"
            )
        self._rewind(hidden, "attention_mask hides cached tokens, which")
        self._real = real

    def _rewind(self, dropped: np.ndarray, cause: str) -> None:
        try:
            self._state.rewind(dropped.sum(axis=1))
        except StateError as error:
            raise StateError(f"{cause} needs a DeviceCache with a longer history: {error}") from None

    @contextmanager
    def extending(self, attends: tuple[bool, ...], real: np.ndarray) -> Iterator[ModelState]:
        """The state for one forward pass. `attends` is for each layer, and `real` covers every token."""
        state = self._state
        if state:
            self._check(attends, len(real))
            if not np.array_equal(cached := real[:, : self.get_seq_length()], self._real):
                self._hide(cached)
        else:
            layers = [self._empty_kv.fork() if kv else RecurrentState(self._history) for kv in attends]
            state = ModelState(dict(enumerate(layers)))
        self._is_torn = True
        try:
            yield state
        except BaseException:
            self._is_torn = not self._rolled_back()
            raise
        self._state, self._real, self._is_torn = state, real, False

    def _rolled_back(self) -> bool:
        """Takes back the layers that a failed pass has advanced, if all of them can rewind."""
        lengths = self._real.sum(axis=1)
        try:
            for layer in self._state.values():
                layer.rewind(layer.lengths - lengths)
        except Error:
            return False
        return True


def _check_adoptable(cache: Any) -> None:
    name = type(cache).__name__
    if type(cache) is not DynamicCache or cache.offloading:
        kind = f"{name} that offloads" if getattr(cache, "offloading", False) else name
        raise InputError(
            f"cache is a {kind}; expected a DeviceCache or an empty DynamicCache, "
            "and no cache_implementation in generate"
        )
    if length := int(cache.get_seq_length()):
        raise StateError(
            f"cache holds {length} tokens from an unpatched model; expected a DeviceCache or an empty cache"
        )


def adopt(cache: Any) -> DeviceCache:
    """An empty `DynamicCache` becomes a `DeviceCache` in place, since its owner goes on using it."""
    if not isinstance(cache, DeviceCache):
        _check_adoptable(cache)
        layers = vars(cache).pop("layers")
        cache.__class__ = DeviceCache
        cache.__init__()
        for layer in layers:
            if hasattr(layer, "recurrent_states_to_keep"):  # activate_past_recording was called
                cache.activate_past_recording(layer.recurrent_states_to_keep)
    return cache
