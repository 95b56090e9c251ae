"""What a backend provides: limits, memory and launches. Backends know no ops."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from linattn.errors import HalfDoneError
from linattn.interrupts import Action, perform, uninterrupted

VENDORS = {0x1002: "amd", 0x10DE: "nvidia", 0x8086: "intel", 0x13B5: "arm", 0x5143: "qualcomm"}
VENDORS[0x1027F00] = "apple"  # as its OpenCL says
# Older versions of Mesa's software device end an invocation's loops after 65,535 iterations, with no error.
LLVMPIPE_LOOPS = 60000
# What a group can have on a device with the feature "warpgroup", though its driver reports 48 KiB.
WARPGROUP_SHARED_BYTES = 227 * 1024


@dataclass(frozen=True)
class DeviceInfo:
    """A device that was found. `spec` is a string that `backend=` accepts."""

    spec: str
    backend: str
    name: str
    kind: str
    driver: str = ""
    rank: int = field(default=0, repr=False)  # among devices of one kind, the highest is preferred
    handle: Any = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Capabilities:
    """What ops may rely on. The defaults are the minimums of the Vulkan specification."""

    language: str  # the form of kernel that the device runs: "opencl", "spirv" or "host"
    vendor: str = ""
    # "cpu": wide-vector OpenCL kernels; "subgroup": shuffles; "matrix": matrix units for float16;
    # "bfloat": those take bfloat16 too, at the same tile; "pieces": a tile is several of the device's own.
    # "dot": dot products of four bytes, in one instruction; "half": arithmetic on pairs of float16.
    # "warpgroup": Hopper's asynchronous matrix products.
    features: frozenset[str] = frozenset()
    subgroup_size: int = 0
    matrix_tile: int = 0  # side of the square float16 tile, with float32 sums
    matrix_piece: tuple[int, int, int] = (0, 0, 0)  # M, N and K of the device's own tile, with "pieces"
    max_groups: int = 65535  # along one axis
    max_group_size: int = 128
    max_shared_bytes: int = 16384
    max_binding_bytes: int = 2**27
    max_allocation_bytes: int = 2**30
    max_allocations: int = 4096
    max_push_bytes: int = 128
    max_buffers: int = 16  # in one launch; the specification allows 4, which is too few for most kernels
    alignment: int = 256  # of a binding's offset; 0 if only whole buffers can be bound
    max_loop: int = 2**31 - 1  # iterations of all loops together in one invocation
    max_work: float = 2e10  # floating-point operations in one submission


class Code(NamedTuple):
    """One kernel with its compile-time constants fixed."""

    name: str
    body: Any  # OpenCL C text, SPIR-V bytes or a host function, as `Capabilities.language` says
    constants: tuple[int, ...]  # SPIR-V specialization constants, by id
    group_size: int
    buffers: int
    push_bytes: int
    full_subgroups: bool


class Dispatch(NamedTuple):
    """One launch, ready for a driver."""

    pipeline: Any
    bindings: list[
        tuple[Any, int, int]
    ]  # memory handle, offset and size in bytes; 0 if OpenCL leaves it unbound
    push: bytes
    groups: tuple[int, int]
    barrier: bool  # whether it depends on an earlier dispatch of its batch


class Driver(ABC):
    """One opened device. Writes, batches and reads take effect in the order of the calls.

    Not thread-safe: the runtime holds a lock. Failures are raised as `BackendError`.
    """

    caps: Capabilities
    shares_host_memory = False
    reads_across_bus = False  # whether, on a GPU with memory of its own, kernels can read the host's

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """Returns a handle to uninitialised device memory, or raises `OutOfMemoryError`."""

    def allocate_on_host(self, nbytes: int) -> Any:
        """The same in the host's memory. A discrete GPU has that only if it `reads_across_bus`."""
        return self.allocate(nbytes)

    @abstractmethod
    def free(self, handle: Any) -> None:
        """Releases memory once the submitted work no longer needs it."""

    def wrap(self, data: np.ndarray, writable: bool) -> Any:
        """Returns a handle to host bytes, without a copy. Only where `shares_host_memory`."""
        raise NotImplementedError

    @abstractmethod
    def write(self, handle: Any, offset: int, data: np.ndarray) -> None:
        """Copies bytes to the device. The caller may change `data` afterwards."""

    @abstractmethod
    def read(self, handle: Any, offset: int, out: np.ndarray) -> None:
        """Waits for submitted work and copies bytes from the device."""

    def read_later(self, handle: Any, offset: int, out: np.ndarray) -> Callable[[], object]:
        """As `read`, for a few bytes. The result waits for them, but for no work that is submitted later."""
        self.read(handle, offset, out)
        return lambda: None

    def total_bytes(self) -> int:
        """The device's memory, or 0 if that is not known."""
        return 0

    @abstractmethod
    def compile(self, code: Code) -> Any:
        """Returns the pipeline that a `Dispatch` names."""

    def compile_all(self, codes: Sequence[Code]) -> list[Any]:
        """As `compile`, for the kernels of one program. A driver may compile them at the same time."""
        return [self.compile(code) for code in codes]

    def prepare(self, dispatches: Sequence[Dispatch]) -> Any:
        """Returns a batch that can be submitted any number of times."""
        return dispatches

    @abstractmethod
    def submit(self, batches: Sequence[Any], then: Sequence[Action] = ()) -> None:
        """Starts batches, performs `then`, and returns without waiting.

        An interrupt comes before all of that or after it. A failure after the first launch is a
        `HalfDoneError`.
        """

    def discard(self, batch: Any) -> None:  # noqa: B027
        """Releases a batch once the submitted work no longer needs it."""

    @abstractmethod
    def time(self, dispatches: Sequence[Dispatch], each: bool) -> list[float]:
        """Runs and waits. Returns device seconds: one figure per dispatch, or one for all."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all submitted work."""


class BlockingDriver(Driver):
    """A driver whose launches are Python calls that end when their work does."""

    @abstractmethod
    def run(self, dispatch: Dispatch) -> None: ...

    def submit(self, batches: Sequence[Sequence[Dispatch]], then: Sequence[Action] = ()) -> None:
        def work() -> None:
            try:
                for batch in batches:
                    for dispatch in batch:
                        self.run(dispatch)
            except Exception as error:
                if not then:
                    raise
                raise HalfDoneError(str(error) or repr(error)) from error
            perform(then)

        if then:
            uninterrupted(work)
        else:
            work()

    def synchronize(self) -> None:
        """Nothing is ever queued."""
