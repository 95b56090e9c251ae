"""Hybrid language models, and their layers, on OpenCL and Vulkan.

Whole models, which need the extra `models`:

    load_model        gives a `Model`, which generates text and logits
    Engine            serves many requests at once on one
    register_family   adds a family of your own, written in `blocks`

Single layers:

    run, ops          run an op on host or device arrays; describe every op
    asarray, Array    arrays that stay on a device
    record            makes a run of calls into one program, to replay
    RecurrentState    the state of a delta-rule, Mamba-2 or convolution layer
    KVCache           the state of an attention layer
    ModelState        several layers' states, changed together
    load              opens a saved state

Devices and other libraries:

    devices, device   list the devices; open one
    transformers      `patch` moves a transformers model's mixers to a device
    fla               flash-linear-attention's functions

Every error derives from `Error`, and names its cause. The command `linattn-check` holds a device's results to
NumPy's. Submodules other than `blocks`, `transformers` and `fla` are internal.
"""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from linattn import operators  # noqa: F401 - declares the ops
from linattn.api.arrays import Array, asarray
from linattn.api.kv_cache import KVCache
from linattn.api.model_state import ModelState
from linattn.api.recording import record
from linattn.api.recurrent_state import RecurrentState
from linattn.api.run import ops, run
from linattn.errors import BackendError, Error, InputError, StateError
from linattn.runtime.device import Device
from linattn.runtime.selection import Backend, device, devices

if TYPE_CHECKING:
    from linattn.api.files import load
    from linattn.engine.model import Model

__all__ = [
    "Array",
    "BackendError",
    "Device",
    "Error",
    "InputError",
    "KVCache",
    "ModelState",
    "RecurrentState",
    "StateError",
    "asarray",
    "device",
    "devices",
    "load",
    "load_model",
    "ops",
    "record",
    "run",
]


# The modules of the names that need the extra `models`.
_OF_MODELS = {
    "Model": "engine.model",
    "Completion": "engine.model",
    "Engine": "engine.engine",
    "Request": "engine.request",
    "register_family": "families",
}
_SUBMODULES = ("blocks", "fla", "transformers")


def load_model(
    source: str | os.PathLike[str],
    backend: Backend = "auto",
    *,
    dtype: str | None = None,
    quantize: str | None = None,
    device_memory: int | None = None,
) -> Model:
    """Puts a whole language model on a device, and returns the `Model`.

    source: a folder as transformers saves it, a `.gguf` file, a name on the Hugging Face hub, or
        "org/name:Q4_K_M" for a GGUF file there.
    backend: the device, as for `run`.
    dtype: of the activations and the cache: "float32", which rounds nothing, "float16" or "bfloat16".
        None is the fastest that is safe on the device.
    quantize: "q8_0" or "q4_0" quantises the matrices that are not yet, while loading.
    device_memory: the most bytes of weights on the device, cached experts included. The rest stays in the
        host's memory. By default it is what the driver says is free, less room for states and scratch.

    Files that are damaged or not supported raise `InputError`, and a model too large for both memories
    `BackendError`. Without the extra `models`, it raises `ImportError`.
    """
    from linattn.engine.loading import load

    return load(source, backend, dtype, quantize, device_memory)


def __getattr__(name: str) -> Any:
    """What needs PyTorch, the extra `models` or a file's format is imported on first use."""
    if name == "load":
        return importlib.import_module(f"{__name__}.api.files").load
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _OF_MODELS:
        return getattr(importlib.import_module(f"{__name__}.{_OF_MODELS[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_OF_MODELS, *_SUBMODULES})
