"""The state of the three recurrent layers."""

from __future__ import annotations

import numpy as np

from linattn.api.state import LayerState, is_integer
from linattn.errors import InputError
from linattn.memory.slots import SlotSettings

MAX_HISTORY = 2**15


class RecurrentState(LayerState):
    """Convolution and delta-rule state on a device. It can rewind up to `history` tokens."""

    def __init__(self, history: int = 0) -> None:
        if not is_integer(history) or not 0 <= history <= MAX_HISTORY:
            raise InputError(f"history is {history!r}; expected a number of tokens from 0 to {MAX_HISTORY}")
        super().__init__(SlotSettings(int(history)))

    @property
    def history(self) -> int:
        return self.layer.settings.history

    def __repr__(self) -> str:
        return f"RecurrentState(history={self.history}, lengths={self.lengths})"

    def arrays(self) -> dict[str, np.ndarray]:
        """`conv_state` [S,D,W-1] and `recurrent_state` [S,Hv,K,V], each if the layer has one."""
        store, ledger, arrays = self.layer.held.store, self.layer.held.ledger, {}
        if store and ledger.format.shape.channels:
            arrays["conv_state"] = np.stack([store.read("conv", place) for place in ledger.places])
        if store and ledger.format.shape.value_heads:
            arrays["recurrent_state"] = np.stack([store.read("state", place) for place in ledger.places])
        return arrays
