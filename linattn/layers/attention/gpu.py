"""Chooses a GPU-tuned kernel for an attention call."""

from __future__ import annotations

from linattn.executor.graph import Graph
from linattn.layers.attention.fold import Fold, Problem


def choose(graph: Graph, problem: Problem) -> Fold | None:
    """The fastest kernel that the device can run on this problem, or None for the portable one."""
    return None
