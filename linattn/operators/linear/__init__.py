"""Matrices of weights: their formats, `linear` and `embedding`."""
