"""As MoltenVK does, makes Metal of a shader with SPIRV-Cross, and first compiles it with its placeholders.

Metal's compiler needs macOS. Its constants and array lengths are C++, so clang reads those in its place.
"""

from __future__ import annotations

import functools
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compilers.usage import Usage, imagined, under
from linattn.backends.base import Capabilities
from linattn.errors import BackendError
from linattn.runtime import sources
from linattn.runtime.graph import Launch

_PRELUDE = """typedef unsigned uint;
#define constant constexpr
#define is_function_constant_defined(x) false
struct uint3 { uint x, y, z; constexpr uint3(uint x, uint y, uint z) : x(x), y(y), z(z) {} };
"""
_CONSTANT = re.compile(
    r"^(?:#define SPIRV_CROSS_CONSTANT_ID.*|constant (?:u?int|bool|uint3) \w+ [^;]*;)$", re.MULTILINE
)
_LENGTH = re.compile(r"spvUnsafeArray<.*?, (\w+)>")


def _output(*command: str | Path, given: str | None = None) -> str:
    done = subprocess.run(command, input=given, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise BackendError(done.stderr[:1000])
    return done.stdout


def _metal(root: Path, spirv: Path) -> str:
    return _output(*under(root), root / "usr/bin/spirv-cross", "--msl", "--msl-version", "30000", spirv)


@functools.cache
def _check_defaults(root: Path, spirv: Path) -> None:
    metal = _metal(root, spirv)
    lines = [line for line in _CONSTANT.findall(metal) if "function_constant(" not in line]
    lines = [
        re.sub(r"is_function_constant_defined\(\w+\) \? \w+ :|\[\[maybe_unused]]", "", line) for line in lines
    ]
    lengths = [f"static_assert({name} > 0);" for name in sorted(set(_LENGTH.findall(metal)) - {"Num"})]
    compiler = shutil.which("clang") or shutil.which("clang-15") or "c++"
    source = "\n".join([_PRELUDE, *lines, *lengths])
    _output(compiler, "-x", "c++", "-std=c++17", "-fsyntax-only", "-w", "-", given=source)


def _check_specialised(root: Path, spirv: Path, constants: Sequence[int]) -> None:
    """Of the code that these constants leave, none may be `precise`."""
    values = " ".join(f"{index}:{value}" for index, value in enumerate(constants))
    passes = ["--freeze-spec-const", "--fold-spec-const-op-composite", "--eliminate-dead-branches"]
    with tempfile.TemporaryDirectory() as folder:
        own = Path(folder, "own.spv")
        optimiser: list[str | Path] = [*under(root), root / "usr/bin/spirv-opt"]
        _output(*optimiser, f"--set-spec-const-default-value={values}", *passes, "-O", spirv, "-o", own)
        if "clang::optnone" in _metal(root, own):
            raise BackendError("it calls a function that is not optimised, as `precise` does")


class Metal:
    def __init__(self, root: Path) -> None:
        limits: dict[str, Any] = {
            "max_group_size": 1024,
            "max_shared_bytes": 32768,
            "max_binding_bytes": 2**31,
            "max_buffers": 31,
        }
        caps = Capabilities("spirv", "apple", frozenset({"subgroup", "half"}), 32, **limits)
        self._root, self.device = root, imagined("Apple M1", "SPIRV-Cross", caps)

    def compile(self, launch: Launch) -> Usage:
        spirv = sources.spirv_path(launch.kernel, launch.features)
        _check_defaults(self._root, spirv)
        code = sources.code(launch.kernel, self.device.caps, launch.constants, launch.features)
        _check_specialised(self._root, spirv, code.constants)
        return Usage()
