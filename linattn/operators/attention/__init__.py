"""Softmax attention and its stages."""

from linattn.operators.attention import op, stages  # noqa: F401
