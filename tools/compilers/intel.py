"""Intel's offline compiler. Its Vulkan driver has no shim, so this takes the kernels' OpenCL forms.

They are planned as for Vulkan there, with subgroups of the width that the Vulkan backend asks for.
"""

from __future__ import annotations

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from compilers.usage import Usage, imagined, under
from linattn.backends.base import Capabilities
from linattn.errors import BackendError
from linattn.runtime import sources
from linattn.runtime.graph import Launch

_LANES = {"tgllp": 8, "bmg": 16}  # the fewest
_IN_PLACE_OF_PTX = (
    (r"(?s)INLINE float shuffle_xor.*?(?=#endif)", "#define shuffle_xor intel_sub_group_shuffle_xor\n"),
    (
        r"(?s)INLINE int dot_bytes.*?\n}",
        "#define dot_bytes(a, b, sum) (dot(as_char4(a), as_char4(b)) + (sum))",
    ),
)


class Intel:
    def __init__(self, root: Path, chip: str) -> None:
        self._command = [
            *under(root),
            str(next(root.glob("usr/bin/ocloc*"))),
            "compile",
            "-device",
            chip,
            "-q",
        ]
        features = frozenset({"subgroup", "dot", "half"})
        limits: dict[str, Any] = {
            "max_group_size": 512,
            "max_shared_bytes": 65536,
            "max_binding_bytes": 2**31,
            "max_buffers": 32,
        }
        caps = Capabilities("opencl", "intel", features, _LANES[chip], **limits)
        self.device = imagined(f"Intel {chip}", "ocloc", caps)

    def compile(self, launch: Launch) -> Usage:
        caps = self.device.caps
        text = sources.code(launch.kernel, caps, launch.constants, launch.features).body
        for pattern, replacement in _IN_PLACE_OF_PTX:
            text = re.sub(pattern, replacement, text)
        if "subgroup" in launch.features:
            text = text.replace(
                "__kernel ", f"__kernel __attribute__((intel_reqd_sub_group_size({caps.subgroup_size}))) "
            )
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.cl").write_text(text)
            command = [*self._command, "-file", "kernel.cl", "-options", "-w -cl-std=CL3.0"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise BackendError((done.stdout + done.stderr)[-1000:])
            binary = next(Path(folder).glob("*.bin")).read_bytes()

        def figure(name: str) -> int:
            found = re.search(rf"\b{name}: +(\d+)".encode(), binary)
            return int(found[1]) if found else 0

        return Usage(figure("grf_count"), figure("spill_size"), figure("eu_thread_count"))
