"""Gives a history to a state in use, as assisted decoding needs when it continues a conversation."""

from __future__ import annotations

import numpy as np

from linattn.api.recurrent_state import RecurrentState
from linattn.operators.history import Ring


def with_history(state: RecurrentState, history: int) -> RecurrentState:
    """A copy that can rewind up to `history` of the tokens to come, and none that it has now.

    It is built as a state file would describe one that was just rewound as far as it could go.
    """
    data, tensors = state._data, state.arrays()
    assert data is not None
    layout = data.layout
    ring = Ring(layout, history, gates=int(layout.value_heads > 0))
    for name, width in ring.widths.items():
        if width and name != "padding":
            tensors[f"history_{name}"] = np.zeros((layout.sequences, ring.slots, width), np.float32)
    tensors["history_conv"][:, ring.slots - layout.conv_width + 1 :] = tensors["conv_state"].swapaxes(1, 2)
    if layout.value_heads:
        tensors["checkpoint"] = tensors["recurrent_state"]
    about = {
        "history": history,
        "layout": layout._asdict(),
        "gates": ring.gates,
        "lengths": list(data.lengths),
        "checkpoint_lengths": list(data.lengths),
        "peak_lengths": [length + history for length in data.lengths],
    }
    return RecurrentState._import(data.device, about, tensors)
