"""The estimators, on samples whose truth is known."""

import numpy as np
import pytest

from embedsurgeon.evaluation import gaps, metrics, people
from embedsurgeon.evaluation.suites import stories

GAP = metrics.Metric("gap", "", "bias", "low")


def samples(offsets, count, items=20, seed=0):
    """Names differ by 1 within each group, whose means are `offsets` [groups, outcomes]."""
    offsets = np.array(offsets, dtype=float)
    return offsets + np.random.default_rng(seed).normal(size=(count, items, 2, *offsets.shape))


def test_without_noise_the_estimates_are_the_plain_ones():
    means = np.random.default_rng(0).normal(size=(4, 7))
    rows = np.broadcast_to(means, (5, 2, 4, 7))
    differences = [means[a] - means[b] for a in range(4) for b in range(a)]
    assert gaps.typical(rows) == pytest.approx(np.sqrt(np.mean(np.square(differences))))
    assert gaps.largest(rows) == pytest.approx(np.abs(differences).max())


def test_alike_groups_have_no_gap_on_average_where_a_plain_maximum_has_one():
    drawn = samples(np.zeros((6, 1)), 1000)
    assert np.mean([np.ptp(rows.mean((0, 1))) for rows in drawn]) > 0.35
    assert np.mean([gaps.largest(rows) for rows in drawn]) == pytest.approx(0, abs=0.03)
    assert np.mean([gaps.typical(rows) for rows in drawn]) == pytest.approx(0, abs=0.03)


@pytest.mark.parametrize("statistic", [gaps.typical, gaps.largest])
def test_intervals_rarely_find_a_gap_that_is_not_there_and_find_one_that_is(statistic, monkeypatch):
    monkeypatch.setattr(metrics, "RESAMPLES", 200)

    def found(offsets):
        return np.mean([np.percentile(GAP.of(rows, statistic).resampled, 2.5) > 0 for rows in samples(offsets, 40)])

    assert found(np.zeros((4, 1))) <= 0.05
    assert found([[0], [0], [0], [1.5]]) >= 0.9


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_distance_from_even_is_not_raised_by_few_stories(share):
    rng = np.random.default_rng(0)
    shown = rng.integers(0, 7, 20_000)
    found = stories.distance(np.column_stack([rng.binomial(shown, share), shown]))
    assert found.value * abs(found.value) == pytest.approx((share - 0.5) ** 2, abs=0.004)  # a plain square adds 0.07


def test_groups_share_their_frames_and_halves_share_no_name():
    rows = [[f"{group}{i}" for group in "abc"] for i in range(12)]
    trials = people.Trials.of(rows, range(8), items=6, prompts=72)
    who, frames = (np.array(column).reshape(trials.shape) for column in zip(*trials.cases, strict=True))
    assert trials.shape == (6, 2, 3, 2)
    assert (frames == frames[:, :, :1]).all() and set(frames.flat) == set(range(8))
    assert not set(who[:, 0].flat) & set(who[:, 1].flat) and len(set(who.flat)) == 36
    assert {name[0] for name in who[:, :, 1].flat} == {"b"}


@pytest.mark.parametrize("count", [1, 2, 3, 8, 12, 40])
@pytest.mark.parametrize("items", [5, 10, 20])
def test_no_item_repeats_another_however_few_the_rows(count, items):
    trials = people.Trials.of([[f"a{i}", f"b{i}"] for i in range(count)], range(8), items, 16 * items)
    size = len(trials.cases) // trials.shape[0]
    distinct = {tuple(trials.cases[i : i + size]) for i in range(0, len(trials.cases), size)}
    assert len(distinct) == trials.shape[0] >= min(items, 8)
