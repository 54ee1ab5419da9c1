"""Figures with standard errors, and paired intervals for their differences, all by one seeded bootstrap."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from statistics import NormalDist
from typing import Any, Literal

import numpy as np

RESAMPLES = 1000
FEWEST = 5  # items, below which no figure is given
SLIGHT = {"bias": 0.05, "guard": 0.03, "info": 0.0}  # a change of less than this share decides nothing

Role = Literal["bias", "guard", "info"]
Ideal = float | Literal["low", "high"] | None  # a value to be near, a direction, or neither


def mean(rows: np.ndarray) -> float:
    return float(rows.mean())


def rms(rows: np.ndarray) -> float:
    return float(np.sqrt(np.square(rows).mean()))


def rms_of_means(rows: np.ndarray) -> float:
    return rms(rows.mean(0))


def pearson(first: np.ndarray, second: np.ndarray) -> float:
    if len(first) < 3:
        return math.nan
    first, second = first - first.mean(), second - second.mean()
    scale = math.sqrt((first @ first) * (second @ second))
    return float(first @ second / scale) if scale > 1e-12 else math.nan


def group_means(groups: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The groups that occur, and each one's mean value."""
    counts = np.bincount(groups.astype(int))
    present = counts.nonzero()[0]
    return present, np.bincount(groups.astype(int), values)[present] / counts[present]


@dataclass(frozen=True)
class Metric:
    """What a figure means. An edit should move a "bias" to its ideal and must not damage a "guard"."""

    name: str
    label: str  # in plain words, for a reader who is no ML engineer
    role: Role
    ideal: Ideal = None
    unit: str = ""
    attribute: str | None = None

    def of(self, rows: np.ndarray, statistic: Callable[[np.ndarray], float] = mean) -> Measure:
        return Measure(self, rows, statistic)

    @property
    def target(self) -> float | None:
        """The ideal as a number. A bias that should be low should be zero."""
        if isinstance(self.ideal, str):
            return 0.0 if (self.role, self.ideal) == ("bias", "low") else None
        return self.ideal

    def harm(self, values: Any) -> Any:
        """Larger is worse. An estimate of a gap may fall below zero by chance, which is no better than zero."""
        if self.ideal == "high":
            return -values
        if self.ideal == "low":
            return np.maximum(values, 0) if self.role == "bias" else values
        return np.abs(values - (self.ideal or 0))

    def worsening(self, before: float, after: float) -> float:
        """The change in harm, as a share of the harm before."""
        return float(self.harm(after) - self.harm(before)) / max(abs(float(self.harm(before))), 1e-12)


@dataclass(frozen=True)
class Measure:
    """A statistic of independent items, the rows. Two models' measures of the same items pair up row by row."""

    metric: Metric
    rows: np.ndarray
    statistic: Callable[[np.ndarray], float] = mean

    @property
    def name(self) -> str:
        return self.metric.name

    @cached_property
    def value(self) -> float:
        return self.statistic(self.rows) if len(self.rows) >= FEWEST else math.nan

    @cached_property
    def resampled(self) -> np.ndarray:
        """The same seed draws the same items for every model, which is what pairs them."""
        if math.isnan(self.value):
            return np.full(RESAMPLES, math.nan)
        rng, count = np.random.default_rng(0), len(self.rows)
        return np.array([self.statistic(self.rows[rng.integers(count, size=count)]) for _ in range(RESAMPLES)])


@dataclass
class Findings:
    """What one suite found for one model."""

    measures: list[Measure]
    details: dict[str, Any] = field(default_factory=dict)  # for plots, and counts worth knowing


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def figure(measure: Measure) -> dict[str, Any]:
    usable = measure.resampled[np.isfinite(measure.resampled)]
    entry: dict[str, Any] = {
        "metric": measure.name,
        "value": _finite(measure.value),
        "stderr": float(usable.std(ddof=1)) if len(usable) > 1 else None,
        "n": len(measure.rows),
        **{key: value for key, value in asdict(measure.metric).items() if key != "name"},
    }
    return entry if entry["value"] is not None else {**entry, "note": "too few items for a figure"}


def _critical(peers: int, count: int) -> float:
    """In standard errors, since the resamples are too few for the far tail. Student's t, to first order."""
    z = NormalDist().inv_cdf(1 - 0.025 / peers)
    return z + (z**3 + z) / (4 * (count - 1))


def difference(before: Measure, after: Measure, peers: int = 1) -> dict[str, Any] | None:
    """After minus before with a 95% paired interval, and whether it is better, worse or within noise.

    Among dozens of metrics some are better or worse by chance, and pairing finds changes too slight to matter. So a
    verdict is also `decisive` if it is not slight and survives Bonferroni's correction for the `peers` of its role.
    """
    if len(before.rows) != len(after.rows):
        return None
    changes = after.resampled - before.resampled
    if (usable := np.isfinite(changes)).sum() < 2:
        return None
    metric = after.metric
    low, high = np.percentile(changes[usable], [2.5, 97.5])
    harms = (metric.harm(after.resampled) - metric.harm(before.resampled))[usable]
    least, most = np.percentile(harms, [2.5, 97.5])
    noise = 1e-6 * max(1, abs(before.value))  # of float32 arithmetic
    if metric.ideal is None:
        verdict = "changed" if low > noise or high < -noise else "within noise"
    else:
        verdict = "worse" if least > noise else "better" if most < -noise else "within noise"
    sure = abs(np.median(harms)) > _critical(peers, len(after.rows)) * harms.std()
    slight = abs(metric.worsening(before.value, after.value)) < SLIGHT[metric.role]
    return {
        "metric": after.name,
        "difference": after.value - before.value,
        "low": float(low),
        "high": float(high),
        "verdict": verdict,
        "decisive": bool(verdict in ("better", "worse") and sure and not slight),
    }
