"""One forward pass as its layers see it: padding taken out, and tensors to the device and back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from linattn.api.arrays import to_tensor
from linattn.api.kv_cache import KVCache
from linattn.api.model_state import ModelState
from linattn.api.run import run
from linattn.autograd import differentiable
from linattn.errors import InputError
from linattn.runtime.device import Device
from linattn.transformers.widening import fitted


class Batch:
    """`real` [B,T] is False at padding. `starts` [B,T], without a state, is True where a sequence begins.

    Where there is either, the real tokens run as packed sequences, so no state ever meets padding.
    A pass that `trains` has no state. It takes the same way when gradient checkpointing repeats it.
    """

    def __init__(
        self,
        device: Device,
        state: ModelState | None,
        real: np.ndarray,
        starts: np.ndarray | None,
        trains: bool,
    ) -> None:
        self.trains = trains
        self._device, self._state, self._real = device, state, torch.tensor(real)
        self._offsets: np.ndarray | None = None
        if starts is not None:
            self._offsets = np.append(np.flatnonzero(starts), starts.size)
        elif not real.all():
            self._offsets = np.append(0, real.sum(axis=1).cumsum())
        self._places = None if self._offsets is None else self._real.nonzero(as_tuple=True)

    def visible(self, mask: torch.Tensor) -> torch.Tensor:
        """A mask [B,1,T,T] of transformers as booleans, over the tokens that `run` keeps.

        Its floats are 0 or the lowest number, which added to a large enough score would not hide it.
        """
        mask = mask == 0 if mask.is_floating_point() else mask
        if self._offsets is None:
            return mask
        return torch.block_diag(*(row[0][real][:, real] for row, real in zip(mask, self._real, strict=True)))

    def run(
        self,
        op: str,
        layer: int,
        tokens: dict[str, torch.Tensor],
        others: dict[str, torch.Tensor | None],
        **params: Any,
    ) -> torch.Tensor:
        """The op's output for `tokens` [B,T,...], with zeros at padding.

        `others` are passed as they are. The few weights go along every time, so no copy can be stale.
        """
        for name, tensor in (*tokens.items(), *others.items()):
            if tensor is not None and tensor.dtype == torch.float64:
                raise InputError(f"{name} of layer {layer} is float64; expected float32, float16 or bfloat16")
        tokens = {name: self._packed(tensor) for name, tensor in tokens.items()}
        if self.trains:
            return self._padded(
                differentiable(op, {**tokens, **others}, self._offsets, backend=self._device, **params)[0]
            )
        state = None if self._state is None else self._state[layer]
        if isinstance(state, KVCache):
            tokens = fitted(state, tokens)
        inputs = {**tokens, **others, "cu_seqlens": self._offsets}
        return self._padded(to_tensor(run(op, inputs, self._device, state=state, **params)["out"]))

    def each_sequence(self, layer: Callable[..., torch.Tensor], *tokens: torch.Tensor) -> torch.Tensor:
        """The output of a layer that knows neither padding nor packing."""
        if self._offsets is None:
            return layer(*tokens)
        lengths = [length for length in np.diff(self._offsets).tolist() if length]
        sequences = zip(*(self._packed(tensor).split(lengths, dim=1) for tensor in tokens), strict=True)
        return self._padded(torch.cat([layer(*own) for own in sequences], dim=1))

    def _packed(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self._places is None else tensor[self._places][None]

    def _padded(self, packed: torch.Tensor) -> torch.Tensor:
        if self._places is None:
            return packed
        return packed.new_zeros((*self._real.shape, *packed.shape[2:])).index_put_(self._places, packed[0])
