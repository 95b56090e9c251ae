"""What the tables and charts of docs/performance.md share."""

from __future__ import annotations

from pathlib import Path
from typing import Any

APIS = {"opencl": "OpenCL", "vulkan": "Vulkan", "kompute": "Kompute", "numpy": "NumPy"}
COLOURS = {"OpenCL": "#1f6fb2", "Vulkan": "#d1622b"}


def table(head: list[str], rows: list[list[str]]) -> list[str]:
    return ["| " + " | ".join(line) + " |" for line in (head, ["---"] * len(head), *rows)] if rows else []


def save(figure: Any, path: Path) -> None:
    """The same figures give the same file."""
    from matplotlib import rc_context

    with rc_context({"svg.hashsalt": "linattn", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
