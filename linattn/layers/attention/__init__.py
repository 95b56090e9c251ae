"""Softmax attention and its stages."""

from linattn.layers.attention import op, stages  # noqa: F401
