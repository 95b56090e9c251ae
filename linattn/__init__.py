"""Gated DeltaNet, short convolution and softmax attention layers on OpenCL and Vulkan."""

import importlib
from types import ModuleType

from linattn.api import ops, run
from linattn.arrays import Array, asarray
from linattn.errors import BackendError, Error, InputError, StateError
from linattn.executor.device import Device
from linattn.executor.selection import device, devices
from linattn.recording import record
from linattn.state.files import load
from linattn.state.kv_cache import KVCache
from linattn.state.model import ModelState
from linattn.state.recurrent import RecurrentState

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
