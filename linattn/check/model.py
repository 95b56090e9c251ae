"""Runs a user's model op by op, and holds each op to its reference on the very inputs that the device had."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from linattn import dtypes
from linattn.accuracy import relative_error
from linattn.api.arrays import Array, asarray
from linattn.api.run import run
from linattn.check.trace import worst_index
from linattn.check.trial import Result
from linattn.engine.loading import load
from linattn.engine.model import Model
from linattn.errors import InputError
from linattn.models.forward import Forward
from linattn.operators.base import OPS
from linattn.runtime.device import Device

# Each takes other kernels. A model's own pass has just these rows, with none to spare.
_PASSES = {"prompt": 40, "drafts": 3, "decode": 1}
_STATE_INPUTS = {"conv_state": "conv_state", "recurrent_state": "initial_state"}

Report = Callable[[str, Any], None]  # is given "total", "started" or "result"


class _DiffersError(Exception):
    """Ends the check: what follows the first fault would only echo it."""


def _judged(result: Result, name: str, got: np.ndarray, want: np.ndarray, tolerance: float) -> Result:
    error = relative_error(got, want)
    result.error, result.tolerance = error if math.isfinite(error) else None, tolerance
    result.ok, result.status = (True, "ok") if error <= tolerance else (False, "mismatch")
    if not np.isfinite(want).all():
        result.status, result.message = (
            "error",
            "the reference is not finite either, so the weights are at fault",
        )
    elif not result.ok:
        at = worst_index(got, want)
        result.output, result.index, result.stage = name, list(at), result.op
        result.message = f"{name}{result.index} is {float(got[at]):g}, not {float(want[at]):g}"
    return result


class _Checked(Forward):
    """Reports each layer's op that is nearest its tolerance."""

    def __init__(self, model: Model, states: list[Any], name: str, report: Report) -> None:
        super().__init__(model.decoder.precision)
        self._device, self._states, self._name, self._report = model.device, states, name, report
        self._place, self._results = "", list[Result]()

    def end_layer(self) -> None:
        if self._results:
            self._report(
                "result",
                max(self._results, key=lambda x: (x.error or 0) / (x.tolerance or 1) if x.ok else math.inf),
            )
        self._results = []

    def run(
        self, op: str, inputs: Mapping[str, Array | None], state: int | None = None, **params: Any
    ) -> dict[str, Array]:
        place = (
            f"layer-{self.layer}" if self.layer is not None else "embedding" if op == "embedding" else "head"
        )
        if place != self._place:
            self.end_layer()
        self._place, case = place, f"{self._name}/{place}"
        self._report("started", Result(op, self._device.spec, case, kernels=[op]))
        given = {name: x for name, x in inputs.items() if x is not None}
        layer = None if state is None else self._states[state]
        before = layer.arrays() if layer and op != "attention" else {}
        outputs = run(op, given, self._device, state=layer, **params)
        got = {name: x.numpy() for name, x in outputs.items()}

        exact = {name: x if x.format else x.numpy() for name, x in given.items()}
        exact |= {_STATE_INPUTS[name]: x for name, x in before.items()}
        want: dict[str, Any] = {}
        if op == "attention" and layer:
            for name, held in layer.arrays().items():
                want[f"cached {name}"], exact[name] = exact[name], held
                got[f"cached {name}"] = held[:, -given[name].shape[1] :]
        defaults = {name: param.default for name, param in OPS[op].params.items() if name != "mode"}
        with np.errstate(all="ignore"):
            want |= OPS[op].reference(**exact, **defaults | params)
        first = next(x.dtype for x in given.values() if x.dtype in dtypes.TOLERANCES)
        loosest = max(
            dtypes.TOLERANCES[first], dtypes.TOLERANCES[dtypes.FLOAT16] * params.get("round_x", False)
        )
        for name, values in got.items():
            tolerance = max(loosest, dtypes.TOLERANCES.get(values.dtype, 0))
            self._results.append(
                _judged(Result(op, self._device.spec, case), name, values, want[name], tolerance)
            )
            if not self._results[-1].ok:
                self._results[-1].message += f"; its inputs are {_described(given)}"
                self.end_layer()
                raise _DiffersError
        return outputs


def _described(inputs: Mapping[str, Array]) -> str:
    return ", ".join(f"{name} {x.format or x.dtype} {list(x.shape)}" for name, x in inputs.items())


def check_model(source: str, options: Mapping[str, Any], device: Device, report: Report) -> None:
    if unknown := options.keys() - {"dtype", "quantize", "device_memory"}:
        raise InputError(
            f"--param names {min(unknown)!r}; with --model, expected dtype, quantize or device_memory"
        )
    model = load(source, device, progress=lambda *_: report("loading", None), **options)
    network, rng, past = model.decoder.network, np.random.default_rng(0), 0
    states, whole = list(model.new_state().values()), model.new_state()
    passes = {
        name: count for name, count in _PASSES.items() if sum(_PASSES.values()) <= model.context or count == 1
    }
    report("total", len(passes) * (network.layers + 3))
    for name, count in passes.items():
        ids = rng.integers(model.vocabulary, size=count, dtype=np.int32)
        positions = np.arange(past, past + count, dtype=np.int32)
        past += count
        f = _Checked(model, states, name, report)
        try:
            hidden = f.evaluate(network.body, ids=asarray(ids, device), positions=asarray(positions, device))
            logits = f.evaluate(network.head, hidden=hidden)
            f.run("sample", {"logits": logits[-1:]}, top_k=40, top_p=0.9)
        except _DiffersError:
            return
        f.end_layer()
        # The same launches as one program, which shows faults of ordering between them.
        result = Result("program", device.spec, f"{name}/whole", kernels=["program"])
        report("started", result)
        tolerance = dtypes.TOLERANCES[np.dtype(model.dtype)]
        report(
            "result", _judged(result, "logits", model.logits(ids.tolist(), whole), logits.numpy(), tolerance)
        )
        if not result.ok:
            return
