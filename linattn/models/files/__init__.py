"""Finds and reads a model's files, and refuses those that are damaged or not understood."""
