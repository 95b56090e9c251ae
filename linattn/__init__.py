"""Gated DeltaNet, short convolution and softmax attention layers on OpenCL and Vulkan."""

import importlib
from types import ModuleType

from linattn import operators  # noqa: F401 - declares the ops
from linattn.api.arrays import Array, asarray
from linattn.api.files import load
from linattn.api.kv_cache import KVCache
from linattn.api.model_state import ModelState
from linattn.api.recording import record
from linattn.api.recurrent_state import RecurrentState
from linattn.api.run import ops, run
from linattn.errors import BackendError, Error, InputError, StateError
from linattn.runtime.device import Device
from linattn.runtime.selection import device, devices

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
    "ops",
    "record",
    "run",
]


def __getattr__(name: str) -> ModuleType:
    """`fla` and `transformers` need PyTorch, so they are imported on first use."""
    if name in ("fla", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
