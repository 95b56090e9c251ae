"""State files: one safetensors file each, laid out as docs/state.md describes."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors

from linattn import dtypes
from linattn.api import cache_file, edits, recurrent_file
from linattn.api.file_parts import SavedTensor, Stored
from linattn.api.model_state import ModelState
from linattn.api.origin import Origin
from linattn.api.state import State
from linattn.atomic import replacing
from linattn.errors import StateError
from linattn.integers import round_up
from linattn.paths import user_path
from linattn.runtime.buffers import as_bytes
from linattn.runtime.selection import Backend, device
from linattn.safetensors_header import header_end, read_header

FORMAT = "linattn-state"
VERSION = 2

_TYPES = {dtype.name: dtype for dtype in dtypes.CODES}
_KINDS: dict[str, Any] = {"RecurrentState": recurrent_file, "KVCache": cache_file}
# safetensors cannot read fp8 into NumPy, so the codes are kept as bytes.
_STORED_AS = {
    dtypes.FLOAT32: "F32",
    dtypes.FLOAT16: "F16",
    dtypes.BFLOAT16: "BF16",
    dtypes.INT32: "I32",
    dtypes.INT8: "I8",
    dtypes.FP8: "U8",
}
_PIECE_BYTES = 2**22


class _Tensor:
    """A tensor of an open file, which is read in slices of its first axis."""

    def __init__(self, file: Any, key: str, dtype: np.dtype) -> None:
        self._stored = file.get_slice(key)
        self.dtype, self.shape = dtype, tuple(self._stored.get_shape())
        if (found := self._stored.get_dtype()) != _STORED_AS.get(dtype):
            raise StateError(f"it is corrupted: {key} claims the type {dtype} and has {found}")

    def __getitem__(self, rows: slice) -> np.ndarray:
        first, end, _ = rows.indices(self.shape[0])
        if not math.prod(self.shape):
            return np.empty((end - first, *self.shape[1:]), self.dtype)
        return self._stored[first:end].view(self.dtype)


def checksum(manifest: str, tensors: Stored) -> str:
    digest = hashlib.sha256(manifest.encode())
    for _, tensor in sorted(tensors.items()):
        if nbytes := math.prod(tensor.shape) * tensor.dtype.itemsize:
            step = max(1, _PIECE_BYTES * tensor.shape[0] // nbytes)
            for first in range(0, tensor.shape[0], step):
                digest.update(as_bytes(tensor[first : first + step]).data)
    return digest.hexdigest()


def _write(file: BinaryIO, manifest: str, tensors: Mapping[str, SavedTensor]) -> None:
    """safetensors' own writer needs all tensors in memory at once, which a spilled cache may not allow."""
    digest, entries, size = hashlib.sha256(manifest.encode()), dict[str, Any](), 0
    for key, (dtype, shape, _) in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        end = size + math.prod(shape) * dtype.itemsize
        entries[key], size = {"dtype": _STORED_AS[dtype], "shape": shape, "data_offsets": (size, end)}, end

    def header() -> bytes:
        metadata = {
            "format": FORMAT,
            "version": str(VERSION),
            "manifest": manifest,
            "sha256": digest.hexdigest(),
        }
        text = json.dumps({"__metadata__": metadata} | entries, separators=(",", ":")).encode()
        text = text.ljust(round_up(len(text), 8))
        return len(text).to_bytes(8, "little") + text

    start = len(header())
    for key in sorted(tensors):
        file.seek(start + entries[key]["data_offsets"][0])
        for piece in tensors[key].pieces():
            data = as_bytes(np.ascontiguousarray(piece)).data
            digest.update(data)
            file.write(data)
    file.seek(0)
    file.write(header())


def save(state: State, path: str | os.PathLike[str]) -> None:
    """Writes a state. Whatever happens, `path` is afterwards the old file or the new one."""
    target = user_path("path", path, "a file's path")
    named: Any = state.items() if isinstance(state, ModelState) else [(None, state)]
    manifest: dict[str, Any] = {"model": isinstance(state, ModelState)}
    if isinstance(state, ModelState) and state.origin:
        manifest["origin"] = state.origin.to_json(state.lengths)

    def write(file: BinaryIO) -> None:
        layers, tensors = [], dict[str, SavedTensor]()
        for index, (name, layer) in enumerate(named):
            kind, _ = layer.layer.settings.kind()
            about, sources = _KINDS[kind].describe(layer)
            specs = {
                key: {"dtype": source.dtype.name, "shape": source.shape} for key, source in sources.items()
            }
            layers.append({"name": name, "kind": kind, "about": about, "tensors": specs})
            tensors |= {f"{index}.{key}": source for key, source in sources.items()}
        _write(file, json.dumps(manifest | {"layers": layers}), tensors)

    try:
        with replacing(target) as temporary, temporary.open("wb") as file:
            edits.locked(state.layers.values(), lambda: write(file))
    except OSError as error:
        raise StateError(f"cannot save to {target}: {error.strerror or error}") from error


def why_unreadable(path: Path, error: Exception, expected: str) -> str:
    """Tells a foreign file from a truncated or a corrupted one, which safetensors does not."""
    size = path.stat().st_size
    if size < 9:
        return f"it is truncated: it has only {size} bytes"
    data = np.memmap(path, np.uint8, mode="r")
    if data[8] != ord("{"):
        return f"it is not {expected}"
    claimed = header_end(data)
    if claimed <= min(size, 10**8):  # the limit of safetensors itself
        with contextlib.suppress(ValueError):
            claimed = max(entry.end for entry in read_header(data).tensors.values())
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


def _open(path: Path) -> Any:
    if not stat.S_ISREG(path.stat().st_mode):
        raise StateError("it is not a regular file")
    try:
        return safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise StateError(
            why_unreadable(path, error, "a linattn state file, nor any safetensors file")
        ) from error


def _contents(file: Any) -> tuple[dict[str, Any], Stored]:
    """A file's manifest and tensors, held to each other and to the checksum."""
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
        tensors[key] = _Tensor(file, key, _TYPES[spec["dtype"]])
        if (shape := list(tensors[key].shape)) != spec["shape"]:
            raise StateError(f"it is corrupted: {key} claims the shape {spec['shape']} and has {shape}")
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
    """Reads a file that a state's `save` wrote, and returns its `RecurrentState`, `KVCache` or `ModelState`.

    path: the file. `~` is the home folder.
    backend: the device to put the state on, as for `linattn.device`. It need not be the one that saved it.

    A loaded cache keeps its `memory_limit`, and spills to the system's temporary folder.

    Raises `StateError`, with the file and the cause, if the file is missing, truncated, corrupted, of another
    kind or from a newer release; `InputError` if `path` is no path; and `BackendError` if the device is
    absent or has no room.
    """
    source = user_path("path", path, "a file's path")
    with contextlib.ExitStack() as opened:
        with _loading(source):
            manifest, tensors = _contents(opened.enter_context(_open(source)))
        target = device(backend)
        with _loading(source):
            layers = {}
            for index, layer in enumerate(manifest["layers"]):
                own = {key: tensors[f"{index}.{key}"] for key in layer["tensors"]}
                if layer["name"] in layers:
                    raise ValueError(f"two layers are named {layer['name']!r}")
                layers[layer["name"]] = _KINDS[layer["kind"]].rebuild(target, layer["about"], own)
            if not manifest["model"]:
                (state,) = layers.values()
                return state
            state = ModelState(layers)
            if "origin" in manifest:
                state.origin = Origin.from_json(manifest["origin"])
            return state
