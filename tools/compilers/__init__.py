"""Puts the kernels through other vendors' compilers."""
