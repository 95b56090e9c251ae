"""One forward pass as its layers see it: padding taken out, and tensors to the device and back."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from linattn.api.arrays import to_tensor
from linattn.api.kv_cache import KVCache
from linattn.api.model_state import ModelState
from linattn.api.run import run
from linattn.errors import InputError
from linattn.runtime.device import Device
from linattn.transformers.widening import fitted


def refuse_gradient(name: str, tensor: torch.Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise InputError(
            f"{name} needs gradients, which linattn does not compute: "
            "call the model under torch.no_grad(), or unpatch it to train"
        )


class Batch:
    """`real` [B,T] is False at padding. `starts` [B,T], without a state, is True where a sequence begins.

    Where there is either, the real tokens run as packed sequences, so no state ever meets padding.
    """

    def __init__(
        self, device: Device, state: ModelState | None, real: np.ndarray, starts: np.ndarray | None
    ) -> None:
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
            if tensor is not None:
                refuse_gradient(f"{name} of layer {layer}", tensor)
                if tensor.dtype == torch.float64:
                    raise InputError(
                        f"{name} of layer {layer} is float64; expected float32, float16 or bfloat16"
                    )
        if self._places is not None:
            tokens = {name: tensor[self._places][None] for name, tensor in tokens.items()}
        state = None if self._state is None else self._state[layer]
        if isinstance(state, KVCache):
            tokens = fitted(state, tokens)
        inputs = {**tokens, **others, "cu_seqlens": self._offsets}
        out = to_tensor(run(op, inputs, self._device, state=state, **params)["out"])
        if self._places is None:
            return out
        padded = out.new_zeros((*self._real.shape, *out.shape[2:]))
        padded[self._places] = out[0]
        return padded
