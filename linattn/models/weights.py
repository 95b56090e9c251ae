"""A checkpoint's tensors as a family reads them: checked, and cut, joined or reordered by rows."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import gguf
import numpy as np

from linattn.errors import InputError
from linattn.models.files.checkpoint import ModelFiles, Stored
from linattn.operators.linear.formats import FORMATS

_FLOATS = ("f32", "f16", "bf16")
_TERNARY = ("tq1_0", "tq2_0")  # their weights are float16 numbers
_FINGERPRINTED = 4096  # bytes of each tensor


def _decoded(data: np.ndarray, format: str) -> np.ndarray:
    if format in _FLOATS:
        return np.ascontiguousarray(data).view(FORMATS[format].layout.dtype).astype(np.float32)
    return gguf.dequantize(data, gguf.GGMLQuantizationType[format.upper()])


class Rows(NamedTuple):
    """Rows of a matrix that are still in their files."""

    stored: str  # their format there
    format: str  # and on the device
    depth: int
    pieces: tuple[np.ndarray, ...]  # of bytes
    order: np.ndarray  # which of the pieces' rows, counted through
    factors: np.ndarray | None = None  # in NVFP4, a float32 for each of `order`, which multiplies that row

    @property
    def size(self) -> int:
        return self.order.size

    def chosen(self, indices: Any) -> Rows:
        factors = None if self.factors is None else self.factors[indices].ravel()
        return self._replace(order=self.order[indices].ravel(), factors=factors)

    @property
    def nbytes(self) -> int:
        """On the device."""
        return self.size * FORMATS[self.format].layout.row_bytes(self.depth)

    @property
    def kind(self) -> tuple[str, str, int]:
        """Rows of one kind can be one matrix."""
        return self.stored, self.format, self.depth

    def joins(self, other: Rows) -> bool:
        return self.kind == other.kind

    def as_floats(self) -> Rows:
        """Decoded at once, so it is for small matrices."""
        data = self._replace(format="f32").read(slice(None))
        if self.factors is not None:
            data = (data.view(np.float32) * self.factors[:, None]).view(np.uint8)
        return Rows("f32", "f32", self.depth, (data,), np.arange(self.size))

    def scaled(self, factor: float) -> Rows:
        """As float32, so it is for small matrices."""
        floats = self.as_floats()
        data = floats.pieces[0].view(np.float32) * np.float32(factor)
        return floats._replace(pieces=(data.view(np.uint8),))

    def transposed(self, count: int) -> Rows:
        """Each matrix of a stack of `count`, transposed at once. Quantised ones become float32."""
        plain = self._replace(format=self.stored) if self.stored in _FLOATS else self.as_floats()
        stack = (
            plain.read(slice(None)).view(FORMATS[plain.format].layout.dtype).reshape(count, -1, self.depth)
        )
        data = np.ascontiguousarray(stack.swapaxes(1, 2)).reshape(count * self.depth, -1)
        return Rows(plain.format, plain.format, data.shape[1], (data.view(np.uint8),), np.arange(len(data)))

    def read(self, run: slice) -> np.ndarray:
        starts, wanted = np.cumsum([0, *map(len, self.pieces)]), self.order[run]
        homes = np.searchsorted(starts, wanted, side="right") - 1
        first, *others = np.unique(homes).tolist()
        data = self.pieces[first][np.where(homes == first, wanted - starts[first], 0)]
        for home in others:
            data[homes == home] = self.pieces[home][wanted[homes == home] - starts[home]]
        if self.format == self.stored:
            return data
        with np.errstate(all="ignore"):
            return gguf.quantize(
                _decoded(data, self.stored), gguf.GGMLQuantizationType[self.format.upper()]
            ).view(np.uint8)


def joined(parts: Sequence[Rows]) -> Rows:
    """Rows of one format and depth, end to end."""
    starts = np.cumsum([0, *(sum(map(len, part.pieces)) for part in parts)])
    order = np.concatenate([part.order + start for part, start in zip(parts, starts, strict=False)])
    pieces = tuple(piece for part in parts for piece in part.pieces)
    factors = [part.factors for part in parts if part.factors is not None]
    return parts[0]._replace(pieces=pieces, order=order, factors=np.concatenate(factors) if factors else None)


def alternating(first: Rows, second: Rows) -> Rows:
    return joined([first, second]).chosen(np.arange(2 * first.size).reshape(2, -1).T)


class Weights:
    """A model's files, as a family's `build` gets them. Each read checks a tensor's shape and type.

    Tensors go by transformers' names, without `model.`, and `name in weights` says whether one is there.

    config: the settings. `count(name)`, `number(name)`, `flag(name)` and `text(name)` each give a checked
        one, or their second argument if it is absent. `spelling(*names)` is the name under
        which a setting is there. `refuse(cause)` raises an `InputError`, and so does
        `require(name, *allowed)` for any other value.
    is_gguf: whether they come from a GGUF file.

    `rows`, `used`, `converted`, `quantized_to` and `fingerprint` are internal.
    """

    def __init__(self, checkpoint: ModelFiles, quantize: str | None = None) -> None:
        self.config = checkpoint.config
        self.is_gguf = checkpoint.is_gguf
        self._checkpoint = checkpoint
        self._quantize = quantize
        self.converted: dict[str, str] = {}  # the formats that no kernel reads, with those that they become
        self.quantized_to: str | None = None  # if `quantize` applied to any matrix
        self.used: set[str] = set()
        # Of the tensors' first bytes, in the order in which they are read. The layers of saved states are
        # named by it, so a family must keep that order, and the shapes that it asks for.
        self.fingerprint = hashlib.sha256()

    def __contains__(self, name: str) -> bool:
        return self._checkpoint.own_name(name) in self._checkpoint.tensors

    def length(self, name: str) -> int | None:
        """The size of the first axis of the tensor `name`, or None if there is none."""
        stored = self._checkpoint.tensors.get(self._checkpoint.own_name(name))
        return stored.shape[0] if stored and stored.shape else None

    def _stored(self, name: str, shape: tuple[int, ...]) -> Stored:
        own = self._checkpoint.own_name(name)
        stored = self._checkpoint.tensors.get(own)
        if stored is None:
            raise InputError(f"{self._checkpoint.path} lacks the tensor {own}, which its config calls for")
        is_alike = [n for n in stored.shape if n != 1] == [n for n in shape if n != 1]
        if not is_alike or stored.shape[-1:] != shape[-1:]:
            raise InputError(
                f"{stored.path}: {own} has the shape {list(stored.shape)}; the config calls for {list(shape)}"
            )
        if stored.format not in FORMATS:
            try:
                _decoded(np.zeros_like(stored.rows()[:1]), stored.format)
            except (KeyError, NotImplementedError):
                kind = stored.format.upper().replace("F8", "FP8")
                raise InputError(
                    f"{stored.path}: {own} has the type {kind}, which is not supported"
                ) from None
        self.used.add(own)
        self.fingerprint.update(repr(shape).encode() + stored.data[:_FINGERPRINTED].tobytes())
        return stored

    def values(self, name: str, *shape: int) -> np.ndarray:
        """The small tensor `name`, which must have this `shape`, as a float32 NumPy array."""
        stored = self._stored(name, shape)
        with np.errstate(all="ignore"):
            return _decoded(stored.rows(), stored.format).reshape(shape)

    def bias(self, module: str, size: int, is_expected: bool) -> np.ndarray | None:
        """The bias of `module`, of this `size`, if it `is_expected`. In GGUF it is there or not."""
        name = f"{module}.bias"
        return self.values(name, size) if (name in self if self.is_gguf else is_expected) else None

    def rows(self, name: str, *shape: int, may_quantize: bool = True) -> Rows:
        """A matrix, or a stack of them."""
        stored, depth = self._stored(name, shape), shape[-1]
        format, order = stored.format, np.arange(math.prod(shape[:-1]))
        if format not in FORMATS:
            format = self.converted[stored.format] = "f16" if format in _TERNARY else "f32"
        if format in _FLOATS and self._quantize and may_quantize and depth % 32 == 0:
            format = self.quantized_to = self._quantize
        factors = self._factors(stored).repeat(shape[-2]) if format == "nvfp4" else None
        return Rows(stored.format, format, depth, (stored.rows(),), order, factors)

    def _factors(self, stored: Stored) -> np.ndarray:
        """What multiplies each matrix of a stack in NVFP4. The inputs' scale is for 4-bit products."""
        module, count = stored.name.removesuffix(".weight"), math.prod(stored.shape[:-2])
        self.used |= {f"{module}.input_scale"} & self._checkpoint.tensors.keys()
        scale = self._checkpoint.tensors.get(f"{module}.scale")
        if scale is None:
            return np.ones(count, np.float32)
        if scale.format not in _FLOATS or math.prod(scale.shape) != count:
            raise InputError(
                f"{scale.path}: {scale.name} is {scale.format} {list(scale.shape)}; expected {count} floats"
            )
        self.used.add(f"{module}.scale")
        return _decoded(scale.rows(), scale.format).ravel()
