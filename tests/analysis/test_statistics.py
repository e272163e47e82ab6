import numpy as np
import pytest
from scipy import stats

import reverie as rv
from benchmarks import comparison, results
from reverie.analysis.caveats import COVERAGE

SCORES = np.random.default_rng(0).lognormal(size=(9, 4)).round(1)


def values(estimates):
    return {name: estimate.value for name, estimate in estimates.items()}


def test_a_worked_example():
    scores = [[0.0, 0.5, 2.0], [0.2, 1.5, 9.0]]
    expected = {"mean": 2.2, "median": 1.0, "iqm": 1.05, "optimality_gap": 1 - 3.7 / 6}
    assert values(rv.aggregate(scores)) == pytest.approx(expected)


def test_every_task_counts_the_same_however_many_runs_it_has():
    found = values(rv.aggregate({"a": [0, 0, 0], "b": [4]}))
    assert (found["mean"], found["optimality_gap"]) == (2, 0.5)
    assert rv.performance_profile({"a": [0, 0, 0], "b": [4]}, [-1, 0, 4]).value == pytest.approx([1, 0.5, 0])


@pytest.mark.parametrize("runs", range(1, 9))
def test_the_iqm_is_scipys_trimmed_mean(runs):
    scores = SCORES[:runs, :3]
    assert rv.aggregate(scores)["iqm"].value == pytest.approx(stats.trim_mean(scores, 0.25, axis=None))


def test_the_intervals_are_those_of_scipys_bootstrap_of_each_task():
    def iqm(*tasks, axis):
        return stats.trim_mean(np.concatenate(tasks, axis=axis), 0.25, axis=axis)

    scores = SCORES + np.arange(4)
    expected = stats.bootstrap(
        scores.T, iqm, method="percentile", n_resamples=20_000, rng=0
    ).confidence_interval
    found = rv.aggregate(scores, resamples=20_000)["iqm"]
    assert (found.low, found.high) == pytest.approx(tuple(expected), abs=0.02)


def test_the_bootstrap_never_mixes_tasks():
    mean = rv.aggregate([[0, 100]] * 5)["mean"]
    assert (mean.low, mean.high) == (50, 50)


def test_improvement_is_mann_whitneys_u():
    baseline = np.random.default_rng(1).lognormal(size=(6, 4)).round(1)

    def chance(*tasks, axis):
        pairs = zip(tasks[:4], tasks[4:], strict=True)
        return (
            np.mean([stats.mannwhitneyu(x, y, axis=axis, method="asymptotic").statistic for x, y in pairs], 0)
            / 54
        )

    found = rv.probability_of_improvement(SCORES, baseline, resamples=5000)
    assert found.value == pytest.approx(chance(*SCORES.T, *baseline.T, axis=0))
    expected = stats.bootstrap([*SCORES.T, *baseline.T], chance, method="percentile", n_resamples=5000, rng=0)
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval), abs=0.015)
    assert rv.probability_of_improvement([1, 1], [1]).value == 0.5


def test_a_profile_counts_the_runs_above_each_threshold():
    thresholds = [0.0, 0.5, 1.0, 3.0]
    profile = rv.performance_profile(SCORES, thresholds)
    assert profile.value == pytest.approx([(each < SCORES).mean() for each in thresholds])
    share = rv.aggregate(SCORES > 1.0)["mean"]
    assert (profile.low[2], profile.high[2]) == pytest.approx((share.low, share.high))


def test_a_curve_is_the_iqm_at_each_point():
    curve = rv.sample_efficiency(np.stack([SCORES, -2 * SCORES], axis=2))
    iqm = rv.aggregate(SCORES)["iqm"]
    assert curve.value == pytest.approx([iqm.value, -2 * iqm.value])
    assert curve.low == pytest.approx([iqm.low, -2 * iqm.high], rel=0.05)


@pytest.mark.parametrize("tasks", [1, 3])
def test_with_20_seeds_the_intervals_cover_the_truth(tasks):
    assert min(comparison.coverage(20, 400, tasks).values()) >= 0.9


def test_the_warning_gives_the_measured_coverage():
    arms = [arm for arm in results.load("comparison") if arm.label == "coverage"]
    measured = {arm.settings["seeds"]: arm.trials[0].measures["mean"] for arm in arms}
    assert pytest.approx(measured, abs=0.0051) == COVERAGE


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ([], "empty"),
        ([[1, np.nan]], r"nan at \[0, 1\]"),
        ([[1], [1, 2]], "pass a dict"),
        (np.ones((2, 2, 2)), "shape"),
    ],
)
def test_bad_arrays_are_named(scores, message):
    with pytest.raises(rv.ReverieError, match=message):
        rv.aggregate(scores)
