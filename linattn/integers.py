"""Rounding of sizes."""

from __future__ import annotations


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return size - size % -unit


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def power_of_four(at_least: int) -> int:
    return 4 ** ceil_div(max(at_least - 1, 0).bit_length(), 2)


def bucket_size(size: int) -> int:
    """`size` rounded up to one of four steps in each doubling, so that similar sizes share a program."""
    return round_up(size, 1 << max(size.bit_length() - 3, 0))
