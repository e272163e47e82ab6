import numpy as np
import pytest
from scipy import stats

import reverie as rv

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


def ends(estimate):
    return estimate.low, estimate.high


@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.999])
@pytest.mark.parametrize("runs", [2, 3, 5, 20, 5000])
def test_one_task_has_students_interval(runs, confidence):
    scores = np.random.default_rng(0).normal(size=runs)
    expected = stats.ttest_1samp(scores, 0).confidence_interval(confidence)
    found = rv.aggregate(scores, confidence=confidence)
    assert ends(found["mean"]) == ends(found["median"]) == pytest.approx(tuple(expected), rel=1e-4)


def test_two_tasks_have_welchs_interval():
    first, second = SCORES[:4, 0], 3 * SCORES[:, 1]
    expected = stats.ttest_ind(first / 2, -second / 2, equal_var=False).confidence_interval()
    assert ends(rv.aggregate({"a": first, "b": second})["mean"]) == pytest.approx(tuple(expected), rel=1e-4)


def test_the_iqm_has_tukey_and_mclaughlins_interval_a_little_widened():
    scores = SCORES[:, 0]
    winsorised = np.array(stats.mstats.winsorize(scores, (0.25, 0.25)))
    error = np.sqrt(9 * winsorised.var() / (5 * 4)) * (1 + 1 / 5**2)
    expected = stats.t.interval(0.95, 4, stats.trim_mean(scores, 0.25), error)
    assert ends(rv.aggregate(scores)["iqm"]) == pytest.approx(expected, rel=1e-4)


def test_the_median_of_tasks_far_apart_has_the_middle_tasks_interval():
    found = rv.aggregate(SCORES[:, :3] + [-1000, 0, 1000])["median"]
    expected = stats.ttest_1samp(SCORES[:, 1], 0).confidence_interval()
    assert ends(found) == pytest.approx(tuple(expected), rel=0.03)


LAYOUTS = {
    "all alike": lambda rank: (0 * rank, 1),
    "far apart": lambda rank: (100 * rank, 1),
    "two clusters": lambda rank: (3 * (rank > 0), 1),
    "one cluster solved": lambda rank: (3 * (rank > 0), np.where(rank > 0, 0.1, 1)),
    "a noisy middle": lambda rank: (np.sign(rank), np.where(np.abs(rank) < 1, 1, 0.1)),
}


def median_coverage(layout, runs, tasks, experiments):
    """A layout gives each task's true mean and its standard error, by its rank from the middle."""
    means, errors = LAYOUTS[layout](np.arange(tasks) - tasks // 2)
    drawn = means + errors * np.sqrt(runs) * np.random.default_rng(0).normal(size=(experiments, runs, tasks))
    found = [rv.aggregate(each)["median"] for each in drawn]
    return np.mean([each.low <= np.median(means) <= each.high for each in found])


@pytest.mark.parametrize("layout", ["two clusters", "one cluster solved"])
@pytest.mark.long
def test_the_median_is_covered_where_half_of_the_tasks_lie_close_together(layout):
    assert median_coverage(layout, runs=5, tasks=15, experiments=400) >= 0.93


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("runs", "tasks"), [(3, 3), (3, 4), (3, 41), (20, 5), (20, 41)])
def test_the_median_is_covered_however_the_tasks_lie(layout, runs, tasks):
    assert median_coverage(layout, runs, tasks, experiments=1000) >= 0.93


def test_fishers_method_bounds_the_median_of_three_tasks():
    low = rv.aggregate(SCORES[:, :3] + [0, 0, 1000])["median"].low
    chances = stats.ttest_1samp(SCORES[:, :2], low, alternative="greater").pvalue
    assert stats.combine_pvalues(chances / 0.98).pvalue == pytest.approx(0.025, rel=0.02)


@pytest.mark.parametrize("scores", [[0.5], [[0.1, 0.5, 0.7]], {"a": [0, 1, 2], "b": [4]}], ids=str)
def test_one_run_bounds_nothing(scores):
    found = rv.aggregate(scores)
    assert [ends(found[name]) for name in ("mean", "median", "iqm")] == [(-np.inf, np.inf)] * 3
    assert ends(found["optimality_gap"]) == (0, np.inf)


def test_an_interval_never_mixes_tasks():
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
    assert ends(found) == pytest.approx(tuple(expected.confidence_interval), abs=0.015)
    assert rv.probability_of_improvement([1, 1], [1]).value == 0.5


def test_a_profile_counts_the_runs_above_each_threshold():
    thresholds = [0.0, 0.5, 1.0, 3.0]
    profile = rv.performance_profile(SCORES, thresholds)
    assert profile.value == pytest.approx([(each < SCORES).mean() for each in thresholds])
    # Agresti and Coull's interval of 13 in 20, and a quarter of a run.
    z = stats.norm.ppf(0.975)
    share = (13 + z**2 / 2) / (20 + z**2)
    margin = z * np.sqrt(share * (1 - share) / (20 + z**2)) + 0.25 / 20
    single = rv.performance_profile(np.arange(20), [6.5])
    assert (*single.low, *single.high) == pytest.approx((share - margin, share + margin))


def test_a_curve_is_the_iqm_at_each_point():
    curve = rv.sample_efficiency(np.stack([SCORES, -2 * SCORES], axis=2))
    iqm = rv.aggregate(SCORES)["iqm"]
    assert curve.value == pytest.approx([iqm.value, -2 * iqm.value])
    assert curve.low == pytest.approx([iqm.low, -2 * iqm.high], rel=0.05)


NORMAL = (
    stats.norm(),
    {"mean": 0, "median": 0, "iqm": 0, "optimality_gap": stats.norm.cdf(1) + stats.norm.pdf(1)},
)
EXPONENTIAL = (
    stats.expon(),
    {"mean": 1, "median": 1, "iqm": 1 - 1.5 * np.log(0.75) - np.log(2), "optimality_gap": 1 / np.e},
)


@pytest.mark.parametrize(
    ("source", "least"), [(NORMAL, 0.93), (EXPONENTIAL, 0.85)], ids=["normal", "exponential"]
)
@pytest.mark.parametrize(("runs", "tasks"), [(3, 1), (5, 1), (3, 4)])
@pytest.mark.matrix(every=6)
def test_the_intervals_cover_the_truth(runs, tasks, source, least):
    distribution, truth = source
    found = [rv.aggregate(each) for each in distribution.rvs((1000, runs, tasks), random_state=0)]
    for name, value in truth.items():
        assert np.mean([each[name].low <= value <= each[name].high for each in found]) >= least, name


def test_20_seeds_have_no_needless_width():
    found = [rv.aggregate(each) for each in np.random.default_rng(0).normal(size=(500, 20))]
    for name in NORMAL[1]:
        needed = 2 * 1.96 * np.std([each[name].value for each in found])
        assert np.mean([np.ptp(ends(each[name])) for each in found]) < 1.2 * needed, name


@pytest.mark.parametrize(
    ("runs", "tasks", "spread"), [(3, 1, 1), (5, 1, 1), (3, 4, 1), (20, 1, 1), (20, 1, 10)]
)
@pytest.mark.matrix(every=5)
def test_equal_agents_seldom_differ(runs, tasks, spread):
    pairs = np.random.default_rng(0).normal(size=(1000, 2, runs, tasks))
    found = [rv.probability_of_improvement(first, spread * second) for first, second in pairs]
    assert np.mean([not each.low <= 0.5 <= each.high for each in found]) <= 0.07


@pytest.mark.parametrize("runs", [2, 3, 4, 5, 10])
def test_agents_far_apart_differ_when_the_exact_test_says_so(runs):
    better, worse = np.arange(runs) + 100, np.arange(runs)
    is_significant = stats.mannwhitneyu(better, worse, method="exact").pvalue < 0.05
    assert (rv.probability_of_improvement(better, worse).low > 0.5) == is_significant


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
