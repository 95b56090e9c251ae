"""Softmax attention and its stages."""

from linattn.operators.attention import op, stage_ops  # noqa: F401
