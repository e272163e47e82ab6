"""Whether a run's return shows that it is learning.

A policy that has solved its task has low entropy, and may rightly act at its bounds. Only the return
tells it from one that is stuck.
"""

import math
import statistics
from dataclasses import dataclass

from reverie.analysis.text import number
from reverie.doctor.records import FEWEST_ROWS, Records, Series, as_number
from reverie.doctor.verdicts import NotChecked

FEWEST_EVALUATION_EPISODES = 5
FIRST_FRACTION = 0.05
CLEAR_FRACTION = 0.25
CLEAR_STDS = 3
LOST_FRACTION = 0.75


@dataclass(frozen=True)
class ReturnTrend:
    is_stuck: bool
    evidence: str


def progress_of(run: Records) -> ReturnTrend:
    if run.setting("reward_free"):
        raise NotChecked("The return cannot tell whether a reward-free run is stuck.")
    if run.summary.get("stopped_by") == "target_return":
        return ReturnTrend(False, "The run reached its target_return.")
    run.check_long_enough()
    returns = run.needed("return", FEWEST_ROWS)
    first = returns[: math.ceil(FIRST_FRACTION * len(returns))]
    recent = returns.recent
    # Exploration noise may hide how good the policy is.
    now = max(recent.mean, _evaluated(run, since=recent.steps[0]))
    best = _best_window(returns)
    noise = CLEAR_STDS * statistics.stdev(recent.values)
    clear = CLEAR_FRACTION * abs(first.mean)
    began = f"{number(first.mean)} at step {first.steps[-1]:,}"
    ended = f"{number(recent.mean)} {recent.span}"
    if now > recent.mean:
        ended += f" (at least {number(now)} in evaluation)"
    gained = best.mean - first.mean
    if gained > clear and best.mean - now > max(LOST_FRACTION * gained, noise):
        return ReturnTrend(True, f"The return rose from {began} to {number(best.mean)}, and fell to {ended}.")
    evidence = f"The return was {began}, and {ended}."
    if had_warm_start(run):
        return ReturnTrend(first.mean - now > clear, evidence)
    # A return that starts near 0 makes any gain look large, so the gain must also exceed its sampling error.
    enough = min(max(clear, _sampling_error(first, recent)), noise)
    return ReturnTrend(now - first.mean <= enough, evidence)


def had_warm_start(run: Records) -> bool:
    """Whether its very first episodes may have been good ones, so that there was nothing to gain."""
    has_data = run.setting("init_from") or run.setting("demos")
    has_teacher = run.setting("warmup_policy") not in (None, "random")
    return bool(has_data or has_teacher or run.setting("model") == "known")


def _evaluated(run: Records, since: int) -> float:
    """The final score, less three standard errors; or else the mean of the recent evaluations."""
    names = ("eval_return", "eval_std", "eval_episodes")
    final, std, episodes = (as_number(run.summary.get(name)) for name in names)
    if final is not None and std is not None and (episodes or 0) >= FEWEST_EVALUATION_EPISODES:
        return final - CLEAR_STDS * std / math.sqrt(episodes or 1)
    scores = [row["eval_return"] for row in run.rows if "eval_return" in row and row["steps"] >= since]
    return statistics.fmean(scores) if scores else -math.inf


def _sampling_error(first: Series, recent: Series) -> float:
    """Two standard errors of the difference between their means."""
    variance = statistics.variance(recent.values)
    first_variance = statistics.variance(first.values) if len(first) >= FEWEST_ROWS else variance
    return 2 * math.sqrt(first_variance / len(first) + variance / len(recent))


def _best_window(returns: Series) -> Series:
    width = max(len(returns) // 10, 2)
    windows = [returns[start : start + width] for start in range(0, len(returns) - width + 1, width)]
    return max(windows, key=lambda window: window.mean)
