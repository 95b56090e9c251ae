"""Builds what a driver compiles from a kernel's declaration and its one source file.

`kernels/<op>/<name>.cl` is OpenCL C that, through `kernels/include/opencl.h` and
`shaders/include/vulkan.glsl`, is also GLSL. Only the interface differs, and it is generated here.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from linattn import dtypes
from linattn.backends.base import Capabilities, Code
from linattn.errors import BackendError
from linattn.runtime.kernel import Kernel

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the kernels inside the package; a checkout keeps them beside it.
ROOT = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent

# Each kernel's source, in the folder of its op.
SOURCES = {path.stem: path for path in ROOT.glob("kernels/*/*.cl")}

_INCLUDE = re.compile(r'^#include "([^"]+)"$', re.MULTILINE)
# The constants until a pipeline specialises them; the others are 1. MoltenVK first compiles a shader with
# these, so they must give every array a length.
_PLACEHOLDERS = {"TILE": 16, "PIECE": 161616, "GROUP": 128, "SUBGROUP": 32, "PHASE": 64, "STAGE": 1024}
_PLACEHOLDERS |= {"STEP": 32}
_PLACEHOLDERS |= dict.fromkeys(("K", "V", "KP", "VP", "D", "DV", "COLUMNS"), 64)
_PLACEHOLDERS |= dict.fromkeys(
    ("ROWS", "KEYS", "LANES", "CHUNK", "DEPTH", "TOKENS", "VALUE_KEYS", "STAGED"), 16
)
_DTYPES = {code: dtype for dtype, code in reversed(dtypes.CODES.items())}


@functools.cache
def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BackendError(f"the kernel file {path} is missing: reinstall linattn") from error


def expand(path: Path, seen: set[Path] | None = None) -> str:
    """A file's text with its includes in place, each once, so that compile caches see every change."""
    seen = set() if seen is None else seen
    path = path.resolve()
    if path in seen:
        return ""
    seen.add(path)
    return _INCLUDE.sub(lambda match: expand(path.parent / match[1], seen), _read(path).decode())


def source_path(kernel: Kernel) -> Path:
    return SOURCES.get(kernel.name, ROOT / f"kernels/{kernel.name}.cl")


def shader_path(kernel: Kernel) -> Path:
    return ROOT / "shaders" / source_path(kernel).parent.name / f"{kernel.name}.comp"


def _scalar_fields(kernel: Kernel) -> str:
    fields = [f"int {name};" for name in kernel.int_fields] + [f"float {name};" for name in kernel.floats]
    return "".join(f"    {field}\n" for field in fields)


def opencl_source(kernel: Kernel, constants: Mapping[str, int], features: frozenset[str]) -> str:
    parameters = [f"__global {'const ' * (name in kernel.reads)}uchar* {name}" for name in kernel.buffers]
    parameters.append("const Scalars p")
    shared = [(f"__local {kind}", name) for name, (kind, _) in kernel.shared.items()]
    arrays = " ".join(f"{kind} {name}[{name}_length] __attribute__((aligned(16)));" for kind, name in shared)
    lines = [
        *(f"#define HAS_{feature.upper()} 1" for feature in sorted(features)),
        *(f"#define {name} ({value})" for name, value in constants.items()),
        f"typedef struct {{\n{_scalar_fields(kernel)}}} Scalars;",
        f"#define KERNEL_NAME {kernel.name}",
        f"#define KERNEL_PARAMETERS {', '.join(parameters)}",
        f"#define KERNEL_SHARED {arrays}",
        f"#define CONTEXT_PARAMETERS {', '.join(parameters + [f'{kind}* {name}' for kind, name in shared])}",
        f"#define CONTEXT_ARGUMENTS {', '.join([*kernel.buffers, 'p', *kernel.shared])}",
        expand(ROOT / "kernels/include/opencl.h"),
        expand(source_path(kernel)),
        "KERNEL_ENTRY\n",
    ]
    return "\n".join(lines)


def glsl_source(kernel: Kernel) -> str:
    """The text of `shaders/<op>/<name>.comp`."""
    source = source_path(kernel).relative_to(ROOT).as_posix()
    access = dict.fromkeys(kernel.reads, "READS") | dict.fromkeys(kernel.writes + kernel.updates, "WRITES")
    lines = [
        f"// The Vulkan interface of {source}, written by tools/build_shaders.py.",
        "#version 450",
        '#include "../include/vulkan.glsl"',
        "",
        *(
            f"layout(constant_id = {index}) const int {name} = {_PLACEHOLDERS.get(name, 1)};"
            for index, name in enumerate(kernel.all_constants[1:], start=2)  # vulkan.glsl has the first
        ),
        f"layout(push_constant) uniform Scalars {{\n{_scalar_fields(kernel)}}} p;",
        *(f"{access[name]}({index}, {name})" for index, name in enumerate(kernel.buffers)),
        *(f"shared {kind} {name}[{name}_length];" for name, (kind, _) in kernel.shared.items()),
        "",
        f'#include "../../{source}"',
        "KERNEL_ENTRY\n",
    ]
    return "\n".join(lines)


def spirv_path(kernel: Kernel, features: frozenset[str]) -> Path:
    return ROOT / "shaders/spirv" / ".".join([kernel.name, *sorted(features - kernel.needs), "spv"])


def _host_function(kernel: Kernel, constants: Mapping[str, int]) -> Callable[..., None]:
    host = kernel.host
    if host is None:
        raise BackendError(f"the kernel {kernel.name} has no NumPy form")

    def call(memories: list[np.ndarray], push: bytes) -> None:
        values: dict[str, Any] = dict(
            zip(kernel.int_fields + kernel.floats, kernel.push.unpack(push), strict=True)
        )
        for name, memory in zip(kernel.buffers, memories, strict=True):
            dtype = _DTYPES.get(constants[f"{name}_type"])
            values[name] = None if dtype is None else memory.view(dtype)[values[f"{name}_at"] :]
        host(SimpleNamespace(**constants, **values))

    return call


def code(kernel: Kernel, caps: Capabilities, values: tuple[int, ...], features: frozenset[str]) -> Code:
    """What a device with these capabilities compiles. `values` are those of `kernel.all_constants`."""
    constants = dict(zip(kernel.all_constants, values, strict=True))
    body: Any
    if caps.language == "opencl":
        body = opencl_source(kernel, constants, features)
    elif caps.language == "spirv":
        body = _read(spirv_path(kernel, features))
    else:
        body = _host_function(kernel, constants)
    group = constants["GROUP"]
    # Specialization constant 0 is the work-group size.
    return Code(
        kernel.name,
        body,
        (group, *values),
        group,
        len(kernel.buffers),
        kernel.push.size,
        "subgroup" in features,
    )
