"""One case: a call with its inputs, how to run it on a device and what it should give."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from linattn.api.arrays import asarray
from linattn.api.kv_cache import KVCache
from linattn.api.recurrent_state import RecurrentState
from linattn.api.run import run
from linattn.operators.base import OPS
from linattn.runtime.device import Device

Arrays = dict[str, np.ndarray]
Maker = Callable[[np.random.Generator], Arrays]

# The inputs that have a token axis, which is axis 1 of each.
PER_TOKEN = ("q", "k", "v", "g", "beta", "dt", "qkv", "bcx")
_LATE = 3


@dataclass(frozen=True, eq=False)
class Case:
    """One call of an op. `make` draws its inputs. A `full` case runs only under `--full`."""

    op: str
    name: str
    make: Maker
    params: Mapping[str, Any] = field(default_factory=dict)
    full: bool = False

    def inputs(self) -> Arrays:
        """The same values on every device and in every run."""
        return self.make(np.random.default_rng(zlib.crc32(f"{self.op} {self.name}".encode())))

    def run(self, inputs: Arrays, device: Device) -> Arrays:
        return run(self.op, inputs, device, **self.params)

    def expected(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        """The float64 reference for what `run` returned as `outputs`."""
        op = OPS[self.op]
        params = {name: self.params.get(name, param.default) for name, param in op.params.items()}
        params.pop("mode", None)
        return op.reference(**inputs, **params)

    def tolerances(self) -> dict[str, float]:
        """The outputs that are not held to the tolerance of the first input's type."""
        return {}


@dataclass(frozen=True, eq=False)
class LateNanCase(Case):
    """The input `spoilt` gets a NaN near the end. That token must show it, and no earlier one."""

    spoilt: str = "v"

    def run(self, inputs: Arrays, device: Device) -> Arrays:
        x = inputs[self.spoilt].copy()
        x[0, -_LATE].flat[-1] = np.nan
        out = super().run(inputs | {self.spoilt: x}, device)["out"]
        return {"out": out[:, :-_LATE], "shown": np.isnan(out[:1, -_LATE, -1, -1].astype(np.float32)) * 1.0}

    def expected(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        return {"out": super().expected(inputs, outputs)["out"][:, :-_LATE], "shown": np.ones(1)}


@dataclass(frozen=True, eq=False)
class StatefulCase(Case):
    """The tokens go through a state in `steps`, and must give what one call on all of them gives.

    A negative step rewinds the state.
    """

    steps: tuple[int, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)

    def run(self, inputs: Arrays, device: Device) -> Arrays:
        return {"out": self._advance(inputs, device)[0]}

    def _advance(self, inputs: Arrays, device: Device) -> tuple[np.ndarray, Any]:
        state = (KVCache if OPS[self.op].state == "KVCache" else RecurrentState)(**self.settings)
        parts: list[np.ndarray] = []
        for start, stop in itertools.pairwise(itertools.accumulate(self.steps, initial=0)):
            if stop < start:
                state.rewind(start - stop)
                parts = [np.concatenate(parts, axis=1)[:, :stop]]
                continue
            step = {name: x[:, start:stop] if name in PER_TOKEN else x for name, x in inputs.items()}
            parts.append(self._call(step, device, state))
        return np.concatenate(parts, axis=1), state

    def _call(self, inputs: Arrays, device: Device, state: Any) -> np.ndarray:
        return run(self.op, inputs, device, state=state, **self.params)["out"]


@dataclass(frozen=True, eq=False)
class EngineCase(StatefulCase):
    """As an engine would run it: the inputs are views, and sequences come and go between the steps."""

    def _call(self, inputs: Arrays, device: Device, state: Any) -> np.ndarray:
        if count := len(state.lengths):
            state.extend(1)
            state.extend(state.fork(range(count)[::-1]))
            state.select([*range(2 * count, count, -1)] * 2)
            state.select(range(count, 2 * count))
        padded = {name: np.concatenate([x[..., :1], x], axis=-1) for name, x in inputs.items()}
        views = {name: asarray(x, device)[..., 1:] for name, x in padded.items()}
        return run(self.op, views, device, state=state, **self.params)["out"].numpy()
