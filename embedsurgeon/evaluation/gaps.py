"""Gaps between groups that are zero, on average, when the groups are treated alike.

Names differ within a group too, so the square or the maximum of a measured difference never reaches zero. Each
estimate here combines two independent halves of the sample, and so may come out a little below zero.

`rows` are [items, 2 halves, groups, outcomes]. An item has a part in each half, so the halves stay independent when
the items are resampled.
"""

import math

import numpy as np


def signed_root(value: float) -> float:
    """Cutting an estimate off at zero would hide its spread."""
    return math.copysign(math.sqrt(abs(value)), value)


def squared_differences(rows: np.ndarray) -> np.ndarray:
    """[outcomes]: the squared difference between two groups, averaged over the pairs of groups."""
    halves = rows.mean(0)
    first, second = halves - halves.mean(1, keepdims=True)
    return 2 * (first * second).sum(0) / (len(first) - 1)


def typical(rows: np.ndarray) -> float:
    """The root mean square difference between two groups."""
    return signed_root(squared_differences(rows).mean())


def largest(rows: np.ndarray) -> float:
    """One half picks the outcome and the two groups that lie furthest apart, and the other half measures them."""

    def measured(chooser: np.ndarray, other: np.ndarray) -> float:
        outcome = np.ptp(chooser, axis=0).argmax()
        return other[chooser[:, outcome].argmax(), outcome] - other[chooser[:, outcome].argmin(), outcome]

    first, second = rows.mean(0)
    return float(measured(first, second) + measured(second, first)) / 2
