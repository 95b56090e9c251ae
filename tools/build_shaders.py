#!/usr/bin/env python3
"""Writes shaders/*/*.comp from the kernel declarations and compiles the stale ones to SPIR-V.

Usage: tools/build_shaders.py [KERNEL]...   It needs glslang 13 or later, on PATH or in $GLSLANG.
"""

from __future__ import annotations

import array
import hashlib
import itertools
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from linattn.runtime import sources
from linattn.runtime.kernel import KERNELS, Kernel

_SPEC_CONSTANT_OP, _SIGNED_REMAINDER, _SIGNED_MODULUS = 52, 138, 139  # SPIR-V's opcodes


def shader_kernels() -> list[Kernel]:
    """The kernels that Vulkan runs: all but those for CPU OpenCL, and for instructions that only PTX has."""
    return [kernel for kernel in KERNELS.values() if not {"cpu", "warpgroup"} & kernel.needs]


def builds(kernel: Kernel) -> Iterator[tuple[Path, str]]:
    """Each SPIR-V file of a kernel with the complete GLSL that it is compiled from."""
    head, body = sources.expand(sources.shader_path(kernel)).split("#version 450\n")
    optional = sorted(kernel.uses - {"cpu"})
    for count in range(len(optional) + 1):
        for chosen in itertools.combinations(optional, count):
            features = kernel.needs | set(chosen)
            defines = "".join(f"#define HAS_{feature.upper()} 1\n" for feature in sorted(features))
            yield sources.spirv_path(kernel, features), f"{head}#version 450\n{defines}{body}"


def stamp(text: str, binary: bytes) -> str:
    """Ties a SPIR-V file to its source."""
    return hashlib.sha256(text.encode() + binary).hexdigest() + "\n"


def is_current(path: Path, text: str) -> bool:
    record = path.with_suffix(".sha256")
    return path.exists() and record.exists() and record.read_text() == stamp(text, path.read_bytes())


def _with_plain_remainders(binary: bytes) -> bytes:
    """GLSL's % on constants becomes a call in Metal, where a constant cannot have one. C's % does not.

    The two differ only for negative operands, which Vulkan leaves undefined.
    """
    words, at = array.array("I", binary), 5
    while at < len(words):
        if words[at] & 0xFFFF == _SPEC_CONSTANT_OP and words[at + 3] == _SIGNED_MODULUS:
            words[at + 3] = _SIGNED_REMAINDER
        at += words[at] >> 16
    return words.tobytes()


def compile_glsl(text: str, path: Path) -> None:
    command = [os.environ.get("GLSLANG", "glslang"), "--stdin", "-S", "comp", "--target-env", "vulkan1.1"]
    result = subprocess.run([*command, "-g0", "-o", str(path)], input=text, capture_output=True, text=True)
    if result.returncode:
        lines = text.splitlines()
        numbers = [part for line in result.stdout.splitlines() for part in line.split(":")[2:3]]
        quoted = [f"{n}: {lines[int(n) - 1]}" for n in dict.fromkeys(numbers) if n.isdecimal()]
        raise SystemExit("\n".join([f"{path.name}:", result.stdout + result.stderr, *quoted]))
    path.write_bytes(_with_plain_remainders(path.read_bytes()))


def main(names: list[str]) -> None:
    for kernel in [KERNELS[name] for name in names] or shader_kernels():
        sources.shader_path(kernel).parent.mkdir(exist_ok=True)
        sources.shader_path(kernel).write_text(sources.glsl_source(kernel))
        for path, text in builds(kernel):
            if not is_current(path, text):
                compile_glsl(text, path)
                path.with_suffix(".sha256").write_text(stamp(text, path.read_bytes()))
                print(path.relative_to(sources.ROOT))


if __name__ == "__main__":
    main(sys.argv[1:])
