"""Chooses a vector kernel for attention on CPU OpenCL."""

from __future__ import annotations

from linattn.executor.graph import Graph
from linattn.layers.attention.fold import Fold, Problem


def choose(graph: Graph, problem: Problem) -> Fold | None:
    return None
