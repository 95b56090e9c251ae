"""Softmax attention and its stages."""
