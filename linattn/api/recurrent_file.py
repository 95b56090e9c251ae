"""A `RecurrentState`'s part of a state file. docs/state.md gives the format."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from linattn import dtypes
from linattn.errors import StateError
from linattn.memory.slots import Contents, Layout, allocate
from linattn.operators import history
from linattn.runtime.device import Device


def _parts(ring: history.Ring) -> dict[str, slice]:
    """Where each of the file's journal tensors lies in a slot."""
    ends = itertools.accumulate(ring.widths.values())
    parts = {
        name: slice(end - width, end) for (name, width), end in zip(ring.widths.items(), ends, strict=True)
    }
    return {
        f"history_{name}": part
        for name, part in parts.items()
        if name != "padding" and part.stop > part.start
    }


def describe(data: Contents | None) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The description, and the tensors beyond those of `arrays()`."""
    if data is None:
        return {"layout": None, "lengths": []}, {}
    about: dict[str, Any] = {"layout": data.layout._asdict(), "lengths": list(data.lengths)}
    past, runtime = data.past, data.device.runtime
    if past is None:
        return about, {}
    ring = past.ring
    peaks = list(map(max, past.peaks, data.lengths))
    about |= {"gates": ring.gates, "checkpoint_lengths": list(past.bases), "peak_lengths": peaks}
    journal = runtime.read(past.journal, ring.shape, dtypes.FLOAT32)
    for row, (base, length, peak) in enumerate(zip(past.bases, data.lengths, peaks, strict=True)):
        journal[row] = np.roll(journal[row], -(length % ring.slots), axis=0)  # oldest first
        # Slots that a rewind cannot need may hold tokens that the user dropped.
        earliest = max(0, peak - ring.reach - data.layout.conv_width + 1)
        for name, part in _parts(ring).items():
            kept = length - (earliest if name == "history_conv" else base)
            journal[row, : ring.slots - kept, part] = 0
    tensors = {name: np.ascontiguousarray(journal[:, :, part]) for name, part in _parts(ring).items()}
    if data.layout.value_heads:
        tensors["checkpoint"] = runtime.read(past.checkpoint, data.layout.state_shape, dtypes.FLOAT32)
    return about, tensors


def _counts(name: str, values: Any, size: int) -> tuple[int, ...]:
    if (
        not isinstance(values, list)
        or len(values) != size
        or any(type(n) is not int or not 0 <= n < 2**62 for n in values)
    ):
        raise StateError(f"its {name} is not a list of {size} counts")
    return tuple(values)


def _check_layout(layout: Layout) -> None:
    has_conv = layout.channels > 0 and 1 <= layout.conv_width <= 16
    has_rule = min(layout[3:]) > 0 and max(layout[5:]) <= 256 and layout.value_heads % layout.key_heads == 0
    is_sound = (has_conv or layout[1:3] == (0, 1)) and (has_rule or not any(layout[3:]))
    if not (layout.sequences and is_sound and (has_conv or has_rule)):
        raise StateError(f"its sizes are those of no layer: {layout._asdict()}")


def _check_tensors(tensors: dict[str, np.ndarray], layout: Layout, ring: history.Ring | None) -> None:
    expected = {"conv_state": layout.conv_shape} if layout.channels else {}
    if layout.value_heads:
        expected |= dict.fromkeys(["recurrent_state", "checkpoint"][: 2 if ring else 1], layout.state_shape)
    if ring:
        expected |= {name: (*ring.shape[:2], part.stop - part.start) for name, part in _parts(ring).items()}
    found = {name: tensor.shape for name, tensor in tensors.items()}
    if found != expected or any(tensor.dtype != dtypes.FLOAT32 for tensor in tensors.values()):
        raise StateError(f"its tensors are {found}; its description calls for float32 {expected}")


def rebuild(
    device: Device, reach: int, about: dict[str, Any], tensors: dict[str, np.ndarray]
) -> Contents | None:
    if about["layout"] is None:
        if tensors or about["lengths"]:
            raise StateError("it has tensors or lengths for a state that was never used")
        return None
    layout = Layout(
        *_counts("layout", [about["layout"][name] for name in Layout._fields], len(Layout._fields))
    )
    _check_layout(layout)
    lengths = _counts("lengths", about["lengths"], layout.sequences)
    ring = history.Ring(layout, reach, *_counts("gates", [about["gates"]], 1)) if reach else None
    _check_tensors(tensors, layout, ring)
    if ring:
        bases, peaks = (
            _counts(name, about[name], layout.sequences) for name in ("checkpoint_lengths", "peak_lengths")
        )
        if ring.gates not in ({1, layout.key_dim} if layout.value_heads else {0}) or not all(
            peak - ring.slots <= base <= max(0, peak - reach) <= length <= peak
            for base, length, peak in zip(bases, lengths, peaks, strict=True)
        ):
            raise StateError(f"its history does not fit its lengths {lengths} and history={reach}")

    def upload(name: str) -> Any:
        return device.runtime.upload(
            np.ascontiguousarray(tensors.get(name, np.empty(0, np.float32))), reuse=False
        )

    spare = allocate(device, layout.conv_shape)
    data = Contents(device, layout, lengths, upload("conv_state"), spare, upload("recurrent_state"))
    if not ring:
        return data
    journal = np.zeros(ring.shape, np.float32)
    for (name, part), (row, length) in itertools.product(_parts(ring).items(), enumerate(lengths)):
        journal[row, :, part] = np.roll(tensors[name][row], length % ring.slots, axis=0)
    return history.assemble(
        data, ring, device.runtime.upload(journal, reuse=False), upload("checkpoint"), bases, peaks
    )
