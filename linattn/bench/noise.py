"""Finds the timings that should not be trusted. Each function returns its reasons, as sentences."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence

# Of the distance between the quartiles over the median. Rare outliers do not move a median, or this.
MOST_SPREAD = 0.1


def spread(samples: Sequence[float]) -> float:
    if len(samples) < 2 or not any(samples):
        return 0.0
    low, middle, high = statistics.quantiles(samples, method="inclusive")
    return (high - low) / (middle or max(samples))


def of_samples(figures: Mapping[str, Sequence[float]]) -> list[str]:
    """`figures` has the samples behind each figure, by its name."""
    return [
        f"{name}: the middle half of {len(samples)} samples spans {spread(samples):.0%} of their median"
        for name, samples in figures.items()
        if spread(samples) > MOST_SPREAD
    ]


def of_shares(shares: Mapping[str, float]) -> list[str]:
    """`shares` has how near each figure comes to a measured limit, by its name."""
    return [
        f"{name}: {share:.1%} of the limit, so the limit was measured too low or the data stayed in a cache"
        for name, share in shares.items()
        if share > 1
    ]
