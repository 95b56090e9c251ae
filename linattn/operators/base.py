"""How an op describes itself and checks the arguments of a call."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from linattn import dtypes
from linattn.errors import InputError
from linattn.operators.linear.formats import FORMATS
from linattn.operators.linear.storage import Storage
from linattn.runtime.device import Device
from linattn.runtime.tensor import Tensor

if TYPE_CHECKING:
    from linattn.operators.call import Call

# Every op, by name.
OPS: dict[str, Op] = {}

REQUIRED: Any = object()


class Spec(NamedTuple):
    """An input or an output."""

    shape: tuple[int, ...]
    dtype: np.dtype
    view: Tensor | None = None  # where its elements are, unless they are dense from the buffer's start
    format: str | None = None  # of a matrix of weights, whose `dtype` is that of its decoded values
    storage: Storage | None = None  # of such a matrix, unless it is one allocation on the device

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def at(self, place: Tensor) -> Tensor:
        """The array in a graph, if its buffer starts where `place` does."""
        if self.format:
            layout = FORMATS[self.format].layout
            return place.view(layout.dtype).window(0, self.shape[0] * layout.stride(self.shape[1]))
        place = place.view(self.dtype)
        return (
            self.view.over(place)
            if self.view
            else Tensor.dense(place.buffer, self.dtype, self.shape, place.start)
        )


@dataclass(frozen=True)
class Input:
    """`shape` names the axes, as "B,T,Hk,K"; alternatives of other ranks follow after " or "."""

    shape: str
    about: str
    optional: bool = False
    types: tuple[np.dtype, ...] = dtypes.FLOATS
    takes_formats: bool = False


CU_SEQLENS = Input(
    "S+1",
    "offsets of S sequences laid end to end, with B = 1",
    optional=True,
    types=(dtypes.INT32, dtypes.INT8, dtypes.UINT8),
)


@dataclass(frozen=True)
class Param:
    """`kind` is bool, int (1 or more), list (of those), float (`low` to `high`), or the values allowed."""

    kind: Any
    default: Any
    about: str
    low: float = -math.inf
    high: float = math.inf

    def check(self, name: str, value: Any) -> Any:
        if value is None and self.default is None:
            return None
        is_bool = isinstance(value, bool | np.bool_)
        if self.kind is list:
            if not isinstance(value, list | tuple):
                raise InputError(f"{name} is {value!r}; expected a list of positive integers")
            return tuple(Param(int, 1, "").check(f"an item of {name}", item) for item in value)
        if self.kind is bool:
            valid, expected = is_bool, "True or False"
        elif self.kind is int:
            valid = isinstance(value, numbers.Integral) and not is_bool and 1 <= int(value) < 2**31
            expected = "a positive integer below 2^31"
        elif self.kind is float:
            valid = isinstance(value, numbers.Real) and not is_bool and abs(float(value)) < 3e38
            valid = valid and self.low <= value <= self.high
            bounds = (("of at least", self.low), ("and at most", self.high))
            expected = " ".join(
                ["a finite number", *(f"{word} {x:g}" for word, x in bounds if math.isfinite(x))]
            )
        elif isinstance(self.kind, range):
            valid = isinstance(value, numbers.Integral) and not is_bool and int(value) in self.kind
            expected = f"an integer from {self.kind[0]} to {self.kind[-1]}"
        else:
            valid = isinstance(value, str | numbers.Integral) and not is_bool and value in self.kind
            expected = "one of " + ", ".join(map(repr, self.kind))
        if not valid:
            raise InputError(f"{name} is {value!r}; expected {expected}")
        return (
            value if isinstance(self.kind, tuple) else self.kind(value) if callable(self.kind) else int(value)
        )


EPS = Param(float, 1e-6, "is added to the mean square in an RMS norm", low=0)
DTYPE = Param(tuple(map(str, dtypes.FLOATS)), None, "the type of the result; the first input's by default")


@dataclass(frozen=True)
class Op:
    """An op. `check` makes a `Call` of a signature, or refuses it; `reference` is the same maths in float64.

    `reference` takes the inputs and the parameters other than `mode` as keywords, and returns the
    outputs by name. `state` names the class that `run(..., state=)` accepts, if any.
    """

    name: str
    about: str
    inputs: Mapping[str, Input]
    outputs: Mapping[str, str]
    params: Mapping[str, Param]
    check: Callable[[Signature], Call]
    reference: Callable[..., dict[str, np.ndarray]]
    state: str | None = None

    def __post_init__(self) -> None:
        OPS[self.name] = self

    def describe(self) -> dict[str, Any]:
        def axes(shape: str) -> str:
            return " or ".join(f"[{option}]" for option in shape.split(" or "))

        return {
            "description": self.about,
            "inputs": {
                name: {"shape": axes(given.shape), "required": not given.optional, "description": given.about}
                for name, given in self.inputs.items()
            },
            "outputs": {name: {"shape": axes(shape)} for name, shape in self.outputs.items()},
            "parameters": {
                name: {
                    "default": None if param.default is REQUIRED else param.default,
                    "required": param.default is REQUIRED,
                    "description": param.about,
                }
                for name, param in self.params.items()
            },
        }


def _refuse_unknown(op: Op, what: str, given: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for name in given:
        if name not in known:
            raise InputError(
                f"{op.name} has no {what} {name!r}; its {what}s are {', '.join(known) or 'none'}"
            )


class Signature:
    """One call's signature, with its names, types and parameters checked. Ops check the shapes."""

    def __init__(
        self,
        op: Op,
        device: Device,
        specs: Mapping[str, Spec],
        params: Mapping[str, Any],
        offsets: np.ndarray | None,
        settings: Any = None,
        room: int = 0,
        doubts: tuple[int, ...] | None = None,
    ) -> None:
        self.op = op
        self.device = device
        self.specs = specs
        self.settings = settings  # of the call's state, if it has one
        self.room = room  # if not 0, launches have room for this many tokens, however sequences share them
        # If given, the call's tokens are tentative, and so many of each sequence's last ones may be rejected.
        self.doubts = doubts
        self.dims: dict[str, int] = {}  # axis sizes, as `match` finds them
        self._offsets = offsets
        _refuse_unknown(op, "input", specs, op.inputs)
        _refuse_unknown(op, "parameter", params, op.params)
        for name, declared in op.inputs.items():
            if name not in specs and not declared.optional:
                raise InputError(f"{op.name} needs the input {name} [{declared.shape}]")
            if name in specs and specs[name].dtype not in declared.types:
                expected = ", ".join(map(str, declared.types))
                raise InputError(f"{name} has type {specs[name].dtype}; expected one of {expected}")
            if name in specs and specs[name].format and not declared.takes_formats:
                raise InputError(f"{name} is in the format {specs[name].format}, which only weights may have")
        self.params: dict[str, Any] = {}
        for name, param in op.params.items():
            if name not in params and param.default is REQUIRED:
                raise InputError(f"{op.name} needs the parameter {name}: {param.about}")
            self.params[name] = param.check(name, params.get(name, param.default))

    def match(self, name: str, shape: str | None = None) -> None:
        """Holds an input, if given, to its declared axes or to `shape`. New axis names join `dims`."""
        if name not in self.specs:
            return
        actual = self.specs[name].shape
        options = [option.split(",") for option in (shape or self.op.inputs[name].shape).split(" or ")]
        for axes in options:
            dims = dict(self.dims)
            if len(axes) == len(actual) and all(
                size == (int(axis) if axis.isdecimal() else dims.setdefault(axis, size))
                for axis, size in zip(axes, actual, strict=True)
            ):
                self.dims.update(dims)
                return
        expected = " or ".join(
            "[" + ", ".join(f"{axis}={self.dims[axis]}" if axis in self.dims else axis for axis in axes) + "]"
            for axes in options
        )
        raise InputError(f"{name} has shape {list(actual)}; expected {expected}")

    def match_rows(self, name: str, last: str) -> tuple[int, ...]:
        """Holds an input to any axes and then `last`. Returns the sizes of the former."""
        leading = self.specs[name].shape[:-1]
        self.match(name, ",".join([*map(str, leading), last]))
        return leading

    def dtype(self, source: str) -> np.dtype:
        """The type that the parameter `dtype` names, or else that of an input."""
        return np.dtype(self.params["dtype"] or self.specs[source].dtype)

    def within(self, axis: str, source: str, low: int, high: int = dtypes.MAX_ELEMENTS) -> int:
        """The size of an axis, which was read from the argument `source` and must be in a range."""
        size = self.dims[axis]
        if not low <= size <= high:
            allowed = f"at least {low}" if high == dtypes.MAX_ELEMENTS else f"{low} to {high}"
            raise InputError(f"{source} has {axis}={size}; expected {allowed}")
        return size

    def multiple(self, axis: str, source: str, of: str) -> None:
        if self.dims[axis] % self.dims[of]:
            raise InputError(
                f"{source} has {axis}={self.dims[axis]} heads; expected a multiple of {of}={self.dims[of]}"
            )

    def offsets(self, batch: int, tokens: int) -> tuple[int, ...]:
        """Where each sequence starts among the call's B*T tokens, and where the last one ends."""
        if self._offsets is None:
            return tuple(row * tokens for row in range(batch + 1))
        offsets = self._offsets
        if offsets.ndim != 1 or offsets.size < 2:
            raise InputError(f"cu_seqlens has shape {list(offsets.shape)}; expected [S+1] with S at least 1")
        if batch != 1:
            raise InputError(f"cu_seqlens is given with B={batch}; packed sequences need B=1")
        if offsets[0] != 0 or offsets[-1] != tokens:
            raise InputError(f"cu_seqlens runs from {offsets[0]} to {offsets[-1]}; expected 0 to T={tokens}")
        if (falls := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
            at = falls[0]
            raise InputError(
                f"cu_seqlens falls from {offsets[at]} to {offsets[at + 1]}; it must never decrease"
            )
        return tuple(offsets.tolist())

    def sequences(self, source: str) -> tuple[int, ...]:
        """The `offsets` of the input `source`, whose B and T are known. The number of sequences becomes S."""
        offsets = self.offsets(self.within("B", source, 1), self.dims["T"])
        self.dims["S"] = len(offsets) - 1
        return offsets

    def shape(self, axes: str) -> tuple[int, ...]:
        return tuple(self.dims[axis] for axis in axes.split(","))
