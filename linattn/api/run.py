"""`run`: from a user's arguments to a cached plan on a device."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from linattn.api import recording
from linattn.api.arrays import Array, is_pyopencl, queue_runtime, to_host
from linattn.errors import InputError, StateError
from linattn.operators.base import OPS, Call, Request, Spec
from linattn.runtime.device import Device
from linattn.runtime.runtime import as_bytes
from linattn.runtime.selection import Backend, resolve


def ops() -> dict[str, dict[str, Any]]:
    """Each op's `description`, `inputs`, `outputs` and `parameters`, by name."""
    return {name: op.describe() for name, op in OPS.items()}


def _plan(
    name: str, device: Device, values: Mapping[str, Any], params: Mapping[str, Any], state: Any
) -> Call:
    if not isinstance(name, str) or name not in OPS:
        raise InputError(f"op is {name!r}; expected one of {', '.join(OPS)}")
    op = OPS[name]
    if state is not None and not (op.state and isinstance(state, op.state)):
        expected = f"a {op.state.__name__}" if op.state else "no state"
        raise StateError(f"state is a {type(state).__name__}; {name} takes {expected}")
    specs = {key: Spec(value.shape, value.dtype) for key, value in values.items()}
    return op.plan(Request(op, device, specs, params, values.get("cu_seqlens"), state is not None))


def run(
    op: str, inputs: Mapping[str, Any], backend: Backend = "auto", *, state: Any = None, **params: Any
) -> dict[str, Any]:
    """Runs an op and returns its outputs by name. The inputs are never changed.

    If any input is a pyopencl array the outputs are too; failing that, if any is an `Array` they
    are. Both ways the call returns without waiting. With a `state`, that is advanced in place and
    only `out` is returned.
    """
    if type(inputs) is not dict and not isinstance(inputs, Mapping):
        raise InputError(f"inputs is a {type(inputs).__name__}; expected a dict of arrays by name")
    values: dict[str, Any] = {}
    signature: list[Any] = [op, type(state), *params.items(), *map(type, params.values())]
    resident: Backend | None = None
    lent = None  # the name of a pyopencl array
    for name, value in inputs.items():
        if type(value) is Array and name != "cu_seqlens":
            resident = value.device
        elif value is None:
            continue
        else:
            if type(value) is Array:
                resident = value.device
            elif is_pyopencl(value):
                lent, resident = name, resident or value.queue
            if name != lent or name == "cu_seqlens":
                value = to_host(name, value, saturate=name == "mask")
            if name == "cu_seqlens":  # the plan depends on its values
                signature.append(value.tobytes())
        values[name] = value
        signature += (name, value.shape, value.dtype)

    home = getattr(state, "_device", None)
    if not isinstance(home, Device):  # there is no state, an empty one, or something that planning refuses
        home = None
    device = backend if type(backend) is Device else resolve(backend, home or resident)
    runtime = device.runtime
    if home is not None and home.runtime is not runtime:
        raise StateError(
            f"state is on {home.spec} ({home.name}); the call is on {device.spec} ({device.name})"
        )

    with runtime.lock:
        key = tuple(signature)
        try:
            call = device.calls[key]
        except KeyError:
            call = device.cached(key, functools.partial(_plan, op, device, values, params, state))
        except TypeError:  # an unhashable argument, which planning refuses by name
            call = _plan(op, device, values, params, state)
        values.pop("cu_seqlens", None)
        if resident is None and lent is None:
            return _run_from_host(call, values, state)
        return _run_on_device(call, values, state, lent)


def _run_on_device(call: Call, values: Mapping[str, Any], state: Any, lent: str | None) -> dict[str, Any]:
    device = call.device
    runtime = device.runtime
    queue = None if lent is None else queue_runtime(lent, device)
    buffers = {}
    for name, value in values.items():
        if type(value) is Array:
            if value.device.runtime is not runtime:
                raise InputError(
                    f"{name} is on {value.device.spec} and the call is on {device.spec}: move it with asarray"
                )
            buffers[name] = value._buffer
        elif queue is None or type(value) is np.ndarray:
            buffers[name] = runtime.upload(value)
        else:
            buffers[name] = queue.adopt(name, value)
    results = {}
    for name, slot, shape, dtype, nbytes in call.outputs:
        if queue is None:
            buffers[slot] = buffer = runtime.pool.take(nbytes)
            results[name] = Array(device, buffer, shape, dtype)
        else:
            results[name], buffers[slot] = queue.output(shape, dtype, nbytes)
    recording.execute(runtime, ((call, buffers, state),))
    return results


def _run_from_host(call: Call, values: Mapping[str, np.ndarray], state: Any) -> dict[str, np.ndarray]:
    """The call is waited for, so a device that shares the host's memory can use it in place."""
    recording.refuse_host_call()
    runtime = call.device.runtime
    pool, window, start = runtime.pool, runtime.window, 0
    buffers = {}
    for name, value in values.items():
        data = as_bytes(value)
        if place := window and window.place(start, data.size):
            buffers[name], shown, start = place
            shown[:] = data
        else:
            buffers[name] = pool.borrow(data, False) or runtime.upload(value)
    results, reads, copies = {}, [], []
    for name, slot, shape, dtype, nbytes in call.outputs:
        results[name] = np.empty(shape, dtype)
        target = as_bytes(results[name])
        if place := window and window.place(start, nbytes):
            buffers[slot], shown, start = place
            copies.append((shown, target))
        else:
            buffers[slot] = pool.borrow(target, True) or pool.take(nbytes)
            reads.append((buffers[slot], target))
    try:
        recording.execute(runtime, ((call, buffers, state),))
        for buffer, target in reads:
            runtime.read_into(buffer, target)
    finally:
        runtime.driver.synchronize()  # nothing may still be using the host's arrays
    for shown, target in copies:
        target[:] = shown
    return results
