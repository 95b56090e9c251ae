"""`run`: from a user's arguments to a step on a device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from linattn.api import recording
from linattn.api.arrays import Array, is_pyopencl, queue_runtime, to_host
from linattn.api.single_call import take_call
from linattn.api.state import LayerState
from linattn.api.step import check_device
from linattn.errors import InputError, StateError
from linattn.memory.layer import Layer
from linattn.operators.base import OPS, Signature, Spec
from linattn.operators.call import Call
from linattn.runtime.buffers import as_bytes
from linattn.runtime.device import Device
from linattn.runtime.selection import Backend, resolve


def ops() -> dict[str, dict[str, Any]]:
    """Describes every op of `run`, in a dict by name.

    Each has a `description`, and three dicts by name: `inputs` (each with `shape`, `required` and
    `description`), `outputs` (`shape`) and `parameters` (`default`, `required` and `description`). For
    example, `ops()["attention"]["inputs"]["q"]["shape"]`.
    """
    return {name: op.describe() for name, op in OPS.items()}


def checked(
    name: str, device: Device, values: Mapping[str, Any], params: Mapping[str, Any], state: Any
) -> Call:
    """The call for these arrays, of which only the shapes and types count, but for `cu_seqlens`."""
    if not isinstance(name, str) or name not in OPS:
        raise InputError(f"op is {name!r}; expected one of {', '.join(OPS)}")
    op, settings = OPS[name], state.layer.settings if isinstance(state, LayerState) else None
    if state is not None and (settings is None or settings.kind()[0] != op.state):
        expected = f"a {op.state}" if op.state else "no state"
        raise StateError(f"state is a {type(state).__name__}; {name} takes {expected}")
    specs = {key: x.spec if type(x) is Array else Spec(x.shape, x.dtype) for key, x in values.items()}
    return op.check(Signature(op, device, specs, params, values.get("cu_seqlens"), settings))


def run(
    op: str, inputs: Mapping[str, Any], backend: Backend = "auto", *, state: Any = None, **params: Any
) -> dict[str, Any]:
    """Runs one op and returns its outputs, in a dict by name. The inputs are never changed.

    op: a name from `ops()`, which gives every op's shapes and parameters. The main layers are below.
    inputs: arrays by name; None counts as absent. They may be NumPy arrays, CPU tensors, `Array`s or pyopencl
        arrays. Activations are float32, float16 or bfloat16, and float64 is taken as float32.
    backend: the device, in any form that `linattn.device` takes. "auto" is $LINATTN_BACKEND if that is set,
        else where the state or the inputs are, else the best device.
    state: a `RecurrentState` or a `KVCache`. It is advanced in place, and only `out` is returned.
    params: the op's parameters, such as `causal=True`.

    With B sequences of T tokens, and without the optional inputs:

        gated_delta_rule  q, k [B,T,Hk,K], v [B,T,Hv,V], g, beta [B,T,Hv]
                          -> out [B,T,Hv,V], final_state [B,Hv,K,V]
        linear_attention  qkv [B,T,D], conv_weight [D,W], g, beta [B,T,Hv], where D = 2 Hk K + Hv V;
                          num_k_heads=Hk, head_k_dim=K
                          -> out [B,T,Hv,V], conv_state [B,D,W-1], final_state [B,Hv,K,V]
        short_conv        bcx [B,T,3H], conv_weight [H,W] -> out [B,T,H], conv_state [B,H,W-1]
        attention         q [B,Tq,Hq,D], k [B,Tk,Hkv,D], v [B,Tk,Hkv,Dv] -> out [B,Tq,Hq,Dv]

    If any input is a pyopencl array the outputs are too; failing that, if any is an `Array` they are. Both
    ways the call returns without waiting. Otherwise it waits, and returns NumPy arrays. A layer's `out` has
    the type of its first input, and its states are float32.

    Raises `InputError` for a bad name, shape, type or parameter; `StateError` if the state does not fit the
    call; and `BackendError` if the device is absent, full or failing. The state has then not advanced.
    """
    if type(inputs) is not dict and not isinstance(inputs, Mapping):
        raise InputError(f"inputs is a {type(inputs).__name__}; expected a dict of arrays by name")
    values: dict[str, Any] = {}
    layer = getattr(state, "layer", None)
    if type(layer) is not Layer:  # there is no state, or something that the check refuses
        layer = None
    signature: list[Any] = [
        op,
        type(state),
        layer and layer.settings,
        *params.items(),
        *map(type, params.values()),
    ]
    resident: Backend | None = None
    lent = None  # the name of a pyopencl array
    for name, value in inputs.items():
        if type(value) is Array and name != "cu_seqlens":
            resident = value.device
            signature.append(value.strided or (value.format, value.storage))
        elif value is None:
            continue
        else:
            if type(value) is Array:
                resident = value.device
            elif type(value) is not np.ndarray and is_pyopencl(value):
                lent, resident = name, resident or value.queue
            if name != lent or name == "cu_seqlens":
                value = to_host(name, value, saturate=name == "mask")
            if name == "cu_seqlens":  # the call depends on its values
                signature.append(value.tobytes())
        values[name] = value
        signature += (name, value.shape, value.dtype)

    store = layer and layer.held.store
    home = store.device if store else None
    device = backend if type(backend) is Device else resolve(backend, home or resident)
    if home is not None and home is not device:
        check_device(home, device)

    with device.runtime.lock:
        key = tuple(signature)
        try:
            call = device.calls.get(key)
        except TypeError:  # an unhashable argument, which the check refuses by name
            call = checked(op, device, values, params, state)
        if call is None:
            call = device.calls.put(key, checked(op, device, values, params, state))
        values.pop("cu_seqlens", None)
        call.screen(values)
        if resident is None and lent is None:
            return _run_from_host(call, values, layer)
        return _run_on_device(call, values, layer, lent)


def _run_on_device(
    call: Call, values: Mapping[str, Any], layer: Layer | None, lent: str | None
) -> dict[str, Any]:
    device = call.device
    runtime = device.runtime
    queue = None if lent is None else queue_runtime(lent, device)
    buffers = []
    for name, value in values.items():
        if type(value) is Array:
            if value.device.runtime is not runtime:
                raise InputError(
                    f"{name} is on {value.device.spec} and the call is on {device.spec}: move it with asarray"
                )
            buffers.append(value.buffer)
        elif queue is None or type(value) is np.ndarray:
            buffers.append(runtime.upload(value))
        else:
            buffers.append(queue.adopt(name, value))
    results = {}
    for name, shape, dtype, nbytes in call.outputs:
        if queue is None:
            buffer = runtime.pool.take(nbytes)
            results[name] = Array(device, buffer, shape, dtype)
        else:
            results[name], buffer = queue.output(shape, dtype, nbytes)
        buffers.append(buffer)
    recording.take(call, buffers, layer)
    return results


def _run_from_host(
    call: Call, values: Mapping[str, np.ndarray], layer: Layer | None
) -> dict[str, np.ndarray]:
    """The call is waited for, so a device that shares the host's memory can use it in place."""
    recording.refuse("inputs holds no Array, so the call cannot be recorded: use linattn.asarray")
    runtime = call.device.runtime
    if runtime.host_arrays is not None:  # an interrupted call may still be using the window
        runtime.synchronize()
    pool, window, start = runtime.pool, runtime.window, 0
    buffers = []
    for value in values.values():
        if place := window and window.place(start, value.shape, value.dtype):
            buffer, shown, start = place
            shown[...] = value
        else:
            buffer = pool.borrow(as_bytes(value), False) or runtime.upload(value)
        buffers.append(buffer)
    results, reads, copies = {}, [], []
    for name, shape, dtype, nbytes in call.outputs:
        target = results[name] = np.empty(shape, dtype)
        if place := window and window.place(start, shape, dtype):
            buffer, shown, start = place
            copies.append((shown, target))
        else:
            buffer = pool.borrow(as_bytes(target), True) or pool.take(nbytes)
            reads.append((buffer, as_bytes(target)))
        buffers.append(buffer)
    runtime.host_arrays = (values, results, buffers)
    try:
        take_call(call, buffers, layer)
        for buffer, target in reads:
            runtime.read_into(buffer, target)
    finally:
        runtime.synchronize()
    for shown, target in copies:
        target[...] = shown
    return results
