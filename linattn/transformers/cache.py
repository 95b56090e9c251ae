"""`DeviceCache`: a `ModelState` behind the interface of a transformers cache."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from transformers import DynamicCache, QuantizedCache, StaticCache

from linattn.api.kv_cache import KVCache
from linattn.api.model_state import ModelState
from linattn.api.recurrent_state import RecurrentState
from linattn.errors import Error, InputError, StateError
from linattn.runtime.device import Device
from linattn.runtime.selection import Backend
from linattn.transformers import cache_file
from linattn.transformers.history import with_history
from linattn.transformers.identity import ModuleDigest
from linattn.transformers.model_version import ModelVersion

# The least history for assisted decoding, whose drafts can grow past the length first announced.
_DRAFT_HISTORY = 64


class DeviceCache(DynamicCache):
    """A patched model's recurrent state, keys and values, on its device. Pass it as `cache=`.

    history: how many tokens `crop` can drop from a model with recurrent layers, up to 32,768. Keys and
        values need none.
    k_format, v_format: how keys and values are stored: "float16", "bfloat16", "int8" or "fp8". None keeps
        their own type.
    memory_limit: the bytes of keys and values that each layer keeps on the device. Older ones go to a file.
    spill_dir: that file's folder; by default the system's temporary one.

    A bad argument raises `InputError`. The cache takes its device and its number of sequences from its
    first forward pass. `copy.copy` and `copy.deepcopy` give an independent cache, which shares the keys
    and values so far. It holds no tensors, so the inherited methods that read or write them raise
    `StateError`, as does pickling.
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
        raise StateError(
            "a DeviceCache is in device memory and cannot be pickled: "
            "use save() and DeviceCache.load(), or copy.deepcopy to fork it"
        )

    @property
    def layers(self) -> NoReturn:  # type: ignore[override]
        """Raises `StateError`. Every inherited method that needs tensors comes here."""
        raise StateError("a DeviceCache holds no tensors, and serves only a model that linattn has patched")

    @property
    def batch_size(self) -> int:
        """The number of sequences, or -1 while the cache is empty."""
        return len(self._real) or -1

    @property
    def is_initialized(self) -> bool:
        """Whether a forward pass has filled the cache since it was last empty."""
        return bool(self._state)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The tokens consumed, the same in every layer. Padding counts, though it is not stored."""
        return self._real.shape[1]

    def get_max_length(self, layer_idx: int | None = None) -> int:
        """-1: the cache grows as needed."""
        return -1

    def reset(self) -> None:
        """Empties the cache and keeps its settings. Its next use may be with another model or device."""
        self._state = ModelState({})
        self._real = np.ones((0, 0), bool)  # [B,N], False at padding; replaced, never changed
        self._is_torn = False
        self._model: ModelVersion | ModuleDigest | None = (
            None  # that of the last pass, or the one that a file names
        )
        # Internal: a multimodal model's offsets of the rotary positions, and whether it has yet to get them.
        self.rope_deltas: torch.Tensor | None = None
        self.is_from_file = False

    def crop(self, tokens_to_remove: int) -> None:
        """Drops the last `-tokens_to_remove` tokens, padding included, of every sequence.

        Raises `StateError`, and changes nothing, if the number is positive or more than the cache holds, or
        if a recurrent layer would go further than `history` behind its greatest length. Dropping all tokens
        needs no history.
        """
        count, length = -operator.index(tokens_to_remove), self.get_seq_length()
        if not 0 <= count <= length:
            raise StateError(f"tokens_to_remove is {-count}; expected {-length} to 0")
        if count == length:
            return self.reset()
        self._refuse_torn()
        self._rewind(self._real[:, length - count :], f"crop({-count})")
        self._real = self._real[:, : length - count]

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        """Keeps, reorders or repeats sequences: sequence i becomes the old `indices[i]`.

        `indices` is [n] integers, or [B] booleans. Any that name no sequence raise `InputError`.
        An empty cache stays as it is.
        """
        if not self._state:
            return
        count = len(self._real)
        try:
            rows = torch.arange(count)[indices].tolist()
        except IndexError as error:
            raise InputError(f"indices do not fit the cache's {count} sequences: {error}") from None
        if not rows:
            raise InputError("indices keep no sequence; expected one or more, or reset() to empty the cache")
        if rows != list(range(count)):
            self._state.select(rows)
            self._real = self._real[rows]

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """`batch_select_indices`, under the name that beam search calls."""
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Replaces each sequence with `repeats` copies of it. Fewer than one raises `InputError`."""
        if repeats < 1:
            raise InputError(f"repeats is {repeats}; expected 1 or more")
        self.batch_select_indices(torch.arange(len(self._real)).repeat_interleave(repeats))

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **kwargs: Any) -> None:
        """Lets `crop` drop at least this many of the tokens that are still to come.

        Assisted decoding calls it. A history that is too short becomes twice the number, and at least 64,
        and then no longer reaches the tokens already there. Over 32,768 raises `InputError`.
        """
        if self._history < max(1, recurrent_states_to_keep):
            history = RecurrentState(max(_DRAFT_HISTORY, 2 * recurrent_states_to_keep)).history
            self._state = ModelState(
                {
                    index: layer if isinstance(layer, KVCache) else with_history(layer, history)
                    for index, layer in self._state.items()
                }
            )
            self._history = history

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the cache to one state file, with its padding, its history and all settings but `spill_dir`.

        The file identifies the model of the cache's last forward pass, for which all its weights are read.
        Whatever happens, `path` is afterwards the old file or the new one. Raises `StateError` if it cannot
        be written, if the weights have been changed since that pass, or if a forward pass that failed has
        left the cache unusable.
        """
        self._refuse_torn()
        saved = cache_file.SavedCache(
            self._state, self._real, self._history, self._empty_kv, self.rope_deltas, self._identity()
        )
        cache_file.write(path, saved)

    @classmethod
    def load(cls, path: str | os.PathLike[str], backend: Backend = "auto") -> DeviceCache:
        """The cache that `save` wrote to `path`, on `backend`, for which the model must be patched.

        It need not be the device that filled the cache. A model with other weights or settings raises
        `StateError` when it is given the cache.

        A cache with a `memory_limit` spills to the system's temporary folder. Raises `StateError` if the file
        is missing, damaged or not of a `DeviceCache`, and `BackendError` if the device is absent or full.
        """
        cache = cls()
        saved = cache_file.read(path, backend)
        cache._state, cache._real, cache._history, cache._empty_kv, cache.rope_deltas, cache._model = saved
        cache.is_from_file = bool(saved.state)
        return cache

    def _identity(self) -> ModuleDigest | None:
        return self._model.identity() if isinstance(self._model, ModelVersion) else self._model

    def _check_model(self, version: ModelVersion) -> None:
        """The model of the last pass may go on with changed weights. Any other must be a copy of it."""
        if isinstance(self._model, ModelVersion) and self._model.shares_decoder(version):
            return
        if identity := self._identity():
            identity.check(version.identity())

    def _refuse_torn(self) -> None:
        if self._is_torn:
            raise StateError("cache was left part-way through a forward pass that failed; reset() it")

    def _check(self, device: Device, attends: tuple[bool, ...], rows: int) -> None:
        self._refuse_torn()
        if attends != tuple(isinstance(layer, KVCache) for layer in self._state.values()):
            raise StateError("cache was filled by a model with other layers")
        if rows != len(self._real):
            raise StateError(f"cache holds {len(self._real)} sequences; the call has {rows}")
        if (home := self._state[0].home) and home.runtime is not device.runtime:
            raise StateError(
                f"cache's state is on {home.spec} and the model is on {device.spec}: "
                f"save() it, and use DeviceCache.load(path, {device.spec!r})"
            )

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
            if "history=" not in str(error):
                raise
            # The layer's own advice is about a RecurrentState, which the user has never seen.
            raise StateError(
                f"{cause} needs a longer history; this cache has history={self._history}. Start with "
                "cache=DeviceCache(history=n), which can go n tokens behind its greatest length. "
                "For an assistant's cache, pass num_assistant_tokens to generate"
            ) from None

    @contextmanager
    def extending(
        self,
        device: Device,
        attends: tuple[bool, ...],
        real: np.ndarray,
        restarts: bool,
        version: ModelVersion,
    ) -> Iterator[ModelState]:
        """Internal: the state for one forward pass. `attends` is for each layer; `real` covers every token.

        A pass that `restarts` fills new layers, which replace the present ones only if it succeeds.
        """
        state = self._state
        if state and not restarts:
            self._check(device, attends, len(real))
            self._check_model(version)
            if not np.array_equal(cached := real[:, : self.get_seq_length()], self._real):
                self._hide(cached)
        else:
            self._check_model(version)
            layers = [self._empty_kv.fork() if kv else RecurrentState(self._history) for kv in attends]
            state = ModelState(dict(enumerate(layers)))
        snapshots = self._snapshots(real.shape[1] - self.get_seq_length()) if state is self._state else {}
        self._is_torn = True
        try:
            yield state
        except BaseException:
            self._is_torn = not self._rolled_back(snapshots)
            raise
        self._state, self._real, self._is_torn, self.is_from_file = state, real, False, False
        self._model = version

    def _snapshots(self, count: int) -> dict[Any, Any]:
        """Those of the layers that could not rewind a pass of `count` tokens."""
        return {
            index: layer.snapshot()
            for index, layer in self._state.items()
            if isinstance(layer, RecurrentState) and layer.history < count
        }

    def _rolled_back(self, snapshots: dict[Any, Any]) -> bool:
        """Takes back the layers that a failed pass has advanced. False if the device fails at that too."""
        lengths = self._real.sum(axis=1)
        try:
            for index, layer in self._state.items():
                if index in snapshots:
                    layer.restore(snapshots[index])
                else:
                    layer.rewind(layer.lengths - lengths)
        except Error:
            return False
        return True


def refuse_storage(subject: str, *, quantises: bool, offloads: bool) -> None:
    """transformers' ways to save memory are refused, since ignoring one would quietly use more."""
    if quantises:
        raise InputError(
            f"{subject}; to quantise a patched model's cache, "
            "pass cache=DeviceCache(k_format='int8', v_format='int8') instead"
        )
    if offloads:
        raise InputError(
            f"{subject}; to move a patched model's older keys and values off the device, "
            "pass cache=DeviceCache(memory_limit=...) instead"
        )


def _check_adoptable(cache: Any) -> None:
    subject, offloads = f"cache is a {type(cache).__name__}", getattr(cache, "offloading", False)
    refuse_storage(
        f"{subject} that offloads" if offloads else subject,
        quantises=isinstance(cache, QuantizedCache),
        offloads=offloads,
    )
    if type(cache) not in (DynamicCache, StaticCache):
        raise InputError(f"{subject}; expected a DeviceCache, or an empty DynamicCache or StaticCache")
    if length := int(cache.get_seq_length()):
        raise StateError(
            f"cache holds {length} tokens from an unpatched model; expected a DeviceCache or an empty cache"
        )


class UnfilledCache(DynamicCache):
    """What a pass with gradients returns. Given None, the next pass would silently start a new sequence."""


def adopt(cache: Any) -> DeviceCache:
    """An empty dynamic or static cache becomes a `DeviceCache` in place, as its owner goes on using it."""
    if isinstance(cache, UnfilledCache):
        raise InputError("cache is from a pass with gradients, which fills none: use torch.no_grad()")
    if not isinstance(cache, DeviceCache):
        _check_adoptable(cache)
        layers = vars(cache).pop("layers")
        cache.__class__ = DeviceCache
        cache.__init__()
        for layer in layers:
            if hasattr(layer, "recurrent_states_to_keep"):  # activate_past_recording was called
                cache.activate_past_recording(layer.recurrent_states_to_keep)
    return cache
