"""The state of the three recurrent layers."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from linattn import dtypes
from linattn.api import recurrent_file
from linattn.api.state import LayerState
from linattn.errors import InputError
from linattn.memory.slots import Contents, allocate, gather
from linattn.operators import history as histories
from linattn.runtime.device import Device

MAX_HISTORY = 2**15


class RecurrentState(LayerState):
    """Convolution and delta-rule state on a device. It can rewind up to `history` tokens."""

    _data: Contents | None

    def __init__(self, history: int = 0) -> None:
        is_integer = isinstance(history, numbers.Integral) and not isinstance(history, bool)
        if not is_integer or not 0 <= history <= MAX_HISTORY:
            raise InputError(f"history is {history!r}; expected a number of tokens from 0 to {MAX_HISTORY}")
        self._history = int(history)

    @property
    def history(self) -> int:
        return self._history

    def __repr__(self) -> str:
        return f"RecurrentState(history={self._history}, lengths={self.lengths})"

    def arrays(self) -> dict[str, np.ndarray]:
        """`conv_state` [S,D,W-1] and `recurrent_state` [S,Hv,K,V], each if the layer has one."""
        data, arrays = self._data, {}
        if data is not None and data.layout.channels:
            arrays["conv_state"] = data.device.runtime.read(data.conv, data.layout.conv_shape, dtypes.FLOAT32)
        if data is not None and data.layout.value_heads:
            shape = data.layout.state_shape
            arrays["recurrent_state"] = data.device.runtime.read(data.state, shape, dtypes.FLOAT32)
        return arrays

    def _settings(self) -> dict[str, Any]:
        return {"history": self._history}

    def _copied(self, data: Contents) -> Contents:
        return self._selected(data, tuple(range(data.layout.sequences)))

    def _rewound(self, data: Contents, counts: tuple[int, ...]) -> Contents:
        return histories.rewound(data, counts)

    def _selected(self, data: Contents, rows: tuple[int, ...]) -> Contents:
        device, count, past = data.device, data.layout.sequences, data.past
        layout = data.layout._replace(sequences=len(rows))
        conv, state = (gather(device, buffer, count, rows) for buffer in (data.conv, data.state))
        lengths = tuple(data.lengths[row] for row in rows)
        result = Contents(device, layout, lengths, conv, allocate(device, layout.conv_shape), state)
        if past is None:
            return result
        journal, checkpoint = (
            gather(device, buffer, count, rows) for buffer in (past.journal, past.checkpoint)
        )
        bases, peaks = ([values[row] for row in rows] for values in (past.bases, past.peaks))
        return histories.assemble(
            result, past.ring._replace(layout=layout), journal, checkpoint, bases, peaks
        )

    def _export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        about, tensors = recurrent_file.describe(self._data)
        return self._settings() | about, self.arrays() | tensors

    @classmethod
    def _import(cls, device: Device, about: dict[str, Any], tensors: dict[str, np.ndarray]) -> RecurrentState:
        state = cls(about["history"])
        state._data = recurrent_file.rebuild(device, state.history, about, tensors)
        return state
