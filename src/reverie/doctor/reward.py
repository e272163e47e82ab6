"""A run in which no action has ever earned more than another."""

import math

from reverie.analysis.text import number
from reverie.doctor.advice import Advice
from reverie.doctor.progress import began_able
from reverie.doctor.records import Records
from reverie.doctor.verdicts import Finding, NotApplicable, NotChecked, Passed, Verdict


def no_reward(run: Records) -> Verdict:
    if run.setting("reward_free") or run.learner == "bc":
        raise NotApplicable("The run does not learn from the task's reward.")
    returns = run.series("return")
    if returns and not _are_equal(returns.values):
        # That covers a constant reward too, where episodes differ in length.
        lowest, highest = number(min(returns.values)), number(max(returns.values))
        return Passed(f"Returns range from {lowest} to {highest}.")
    if run.series("reward_min") or not returns:
        lowest_reward = run.needed("reward_min").values[-1]
        reward = run.needed("reward_max").values[-1]
        if not _are_equal([lowest_reward, reward]):
            return Passed(f"Rewards range from {number(lowest_reward)} to {number(reward)}.")
        evidence = f"Every reward in {run.steps:,} steps was {number(reward)}"
    else:
        reward = _reward_behind(run, returns.mean)
        evidence = f"The mean reward in {run.steps:,} steps was {number(reward)}"
    if run.setting("storage") == "her":
        raise NotChecked("No real step was rewarded, but those that hindsight relabels are not recorded.")
    if reward and (run.setting("demos") or (reward > 0 and began_able(run))):
        raise NotChecked("All rewards are alike, but the run had a head start, and may never have failed.")
    run.check_long_enough()
    episodes = f"every episode returned {number(returns.mean)}" if returns else "no episode has ended"
    summary = "The agent has never seen a reward that tells a good action from a bad one."
    return Finding("no-reward", summary, f"{evidence}, and {episodes}.", _advice(run))


def _reward_behind(run: Records, each_return: float) -> float:
    """For a run from before the rewards' range was recorded."""
    lengths = run.needed("length")
    if each_return and not (_are_equal(lengths.values) and lengths.mean > 0):
        raise NotChecked("All returns are alike, and metrics.csv has no reward_min to show single rewards.")
    return each_return and each_return / lengths.mean


def _are_equal(values: list[float]) -> bool:
    """But for the rounding of a mean."""
    return math.isclose(min(values), max(values), rel_tol=1e-9)


def _advice(run: Records) -> str:
    advice = Advice(run)
    if run.setting("intrinsic") is None and not run.number("actors"):
        advice.set("intrinsic", "rnd", "reward the agent for finding something new")
    if run.has("planner"):
        advice.scale_count("warmup_steps", 5, "try more random actions first", least=1000)
    advice.scale_count("steps", 5, "search for longer")
    demos = " Recorded successes would show the way: see the option demos." if run.has("warmup_steps") else ""
    return advice.text(f"Check that the env ever pays, and reward partial progress if you can.{demos}")
