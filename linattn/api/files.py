"""State files: one safetensors file each, laid out as docs/state.md describes."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from linattn import dtypes
from linattn.api.kv_cache import KVCache
from linattn.api.model_state import ModelState
from linattn.api.recurrent_state import RecurrentState
from linattn.api.state import LayerState, State
from linattn.atomic import replacing
from linattn.errors import InputError, StateError
from linattn.runtime.runtime import as_bytes
from linattn.runtime.selection import Backend, device

FORMAT = "linattn-state"
VERSION = 1

_TYPES = {dtype.name: dtype for dtype in dtypes.CODES}
_KINDS: dict[str, type[LayerState]] = {"RecurrentState": RecurrentState, "KVCache": KVCache}


def _path(path: Any) -> Path:
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in os.fsdecode(path):
        raise InputError(f"path is {path!r}; expected a file's path")
    return Path(os.fsdecode(path))


def _stored(dtype: np.dtype) -> np.dtype:
    """safetensors cannot read fp8 into NumPy, so the codes are kept as bytes."""
    return dtypes.UINT8 if dtype == dtypes.FP8 else dtype


def checksum(manifest: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for key in sorted(tensors):
        digest.update(as_bytes(tensors[key]).data)
    return digest.hexdigest()


def save(state: State, path: str | os.PathLike[str]) -> None:
    """Writes a state. Whatever happens, `path` is afterwards the old file or the new one."""
    target = _path(path)
    named: Any = state.items() if isinstance(state, ModelState) else [(None, state)]
    layers, tensors = [], {}
    for index, (name, layer) in enumerate(named):
        about, arrays = layer._export()
        kind = next(kind for kind, cls in _KINDS.items() if isinstance(layer, cls))
        specs = {key: {"dtype": array.dtype.name, "shape": array.shape} for key, array in arrays.items()}
        layers.append({"name": name, "kind": kind, "about": about, "tensors": specs})
        for key, array in arrays.items():
            tensors[f"{index}.{key}"] = np.asarray(array, order="C").view(_stored(array.dtype))
    manifest = json.dumps({"model": isinstance(state, ModelState), "layers": layers})
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "manifest": manifest,
        "sha256": checksum(manifest, tensors),
    }
    try:
        with replacing(target) as temporary:
            safetensors.numpy.save_file(tensors, temporary, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        raise StateError(f"cannot save to {target}: {getattr(error, 'strerror', None) or error}") from error


def _why_unreadable(path: Path, error: Exception) -> str:
    """Tells a foreign file from a truncated or a corrupted one, which safetensors does not."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(9)
        if size < 9:
            return f"it is truncated: it has only {size} bytes"
        if start[8:] != b"{":
            return "it is not a linattn state file, nor any safetensors file"
        claimed = 8 + int.from_bytes(start[:8], "little")
        if claimed <= min(size, 10**8):  # the limit of safetensors itself
            with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
                entries = json.loads(b"{" + file.read(claimed - 9))
                entries.pop("__metadata__", None)
                claimed += max(entry["data_offsets"][1] for entry in entries.values())
    if claimed > size:
        return f"it is truncated, or corrupted: it claims a size of {claimed} bytes and has {size}"
    return f"it is corrupted: {error}"


def _manifest(metadata: Mapping[str, str]) -> dict[str, Any]:
    if metadata.get("format") != FORMAT:
        raise StateError("it is a safetensors file, but not a linattn state file")
    version = int(metadata["version"])
    if version > VERSION:
        raise StateError(
            f"its format version {version} is newer than this release reads ({VERSION}): upgrade linattn"
        )
    if version < 1:
        raise ValueError(f"format version {version}")
    return json.loads(metadata["manifest"])


def _read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A file's manifest and tensors, held to each other and to the checksum."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise StateError("it is not a regular file")
    try:
        opened = safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise StateError(_why_unreadable(path, error)) from error
    with opened as file:
        metadata = file.metadata() or {}
        manifest = _manifest(metadata)
        specs = {
            f"{index}.{key}": spec
            for index, layer in enumerate(manifest["layers"])
            for key, spec in layer["tensors"].items()
        }
        if odd := sorted(specs.keys() ^ set(file.keys())):
            raise StateError(f"it is corrupted: its manifest and its tensors differ in {odd[:3]}")
        tensors = {}
        for key, spec in specs.items():
            dtype, shape = _TYPES[spec["dtype"]], file.get_slice(key).get_shape()
            if shape != spec["shape"]:
                raise StateError(f"it is corrupted: {key} claims the shape {spec['shape']} and has {shape}")
            tensor = file.get_tensor(key)
            if tensor.dtype != _stored(dtype):
                raise StateError(f"it is corrupted: {key} claims the type {dtype} and has {tensor.dtype}")
            tensors[key] = tensor.view(dtype)
    if checksum(metadata["manifest"], tensors) != metadata["sha256"]:
        raise StateError("it is corrupted: its checksum does not match its contents")
    return manifest, tensors


@contextlib.contextmanager
def _loading(path: Path) -> Iterator[None]:
    """Turns whatever a bad file causes into a `StateError` that names the file."""
    try:
        yield
    except StateError as error:
        raise StateError(f"cannot load {path}: {error}") from error.__cause__
    except FileNotFoundError as error:
        raise StateError(f"cannot load {path}: it is missing (no such file)") from error
    except OSError as error:
        raise StateError(f"cannot load {path}: {error.strerror or error}") from error
    except MemoryError as error:
        raise StateError(f"cannot load {path}: it claims sizes that do not fit in memory") from error
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
        safetensors.SafetensorError,
    ) as error:
        raise StateError(f"cannot load {path}: it is corrupted: {error!r}") from error


def load(path: str | os.PathLike[str], backend: Backend = "auto") -> Any:
    """The `RecurrentState`, `KVCache` or `ModelState` that `save` wrote, on any backend."""
    source = _path(path)
    with _loading(source):
        manifest, tensors = _read(source)
    target = device(backend)
    with _loading(source):
        layers = {}
        for index, layer in enumerate(manifest["layers"]):
            arrays = {key: tensors.pop(f"{index}.{key}") for key in layer["tensors"]}
            if layer["name"] in layers:
                raise ValueError(f"two layers are named {layer['name']!r}")
            layers[layer["name"]] = _KINDS[layer["kind"]]._import(target, layer["about"], arrays)
        if manifest["model"]:
            return ModelState(layers)
        (state,) = layers.values()
        return state
