"""What the env gives: rewards that never vary, and observations that are far larger or smaller than 1."""

import math

from reverie.analysis.text import number
from reverie.core.imports import is_import_path, is_placeholder
from reverie.doctor.advice import Advice
from reverie.doctor.progress import had_warm_start
from reverie.doctor.records import FEWEST_ROWS, Records, as_number
from reverie.doctor.verdicts import Finding, NotApplicable, NotChecked, Passed, Verdict

LARGEST_INPUT = 100
SMALLEST_INPUT = 0.01
IMAGES = "Or declare the bounds that the images really have."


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
    if reward and (run.setting("demos") or (reward > 0 and had_warm_start(run))):
        raise NotChecked("All rewards are alike, but the run had a warm start, and may never have failed.")
    run.check_long_enough()
    episodes = f"every episode returned {number(returns.mean)}" if returns else "no episode has ended"
    summary = "The agent has never seen a reward that tells a good action from a bad one."
    return Finding("no-reward", summary, f"{evidence}, and {episodes}.", _reward_advice(run))


def _reward_behind(run: Records, each_return: float) -> float:
    """For a run from before the rewards' range was recorded."""
    lengths = run.needed("length")
    if each_return and not (_are_equal(lengths.values) and lengths.mean > 0):
        raise NotChecked("All returns are alike, and metrics.csv has no reward_min to show single rewards.")
    return each_return and each_return / lengths.mean


def _are_equal(values: list[float]) -> bool:
    """But for the rounding of a mean."""
    return math.isclose(min(values), max(values), rel_tol=1e-9)


def _reward_advice(run: Records) -> str:
    advice = Advice(run)
    if run.setting("intrinsic") is None and not run.number("actors"):
        advice.set("intrinsic", "rnd", "reward the agent for finding something new")
    if run.has("planner"):
        advice.scale_count("warmup_steps", 5, "try more random actions first", least=1000)
    advice.scale_count("steps", 5, "search for longer")
    demos = " Recorded successes would show the way: see the option demos." if run.has("warmup_steps") else ""
    return advice.text(f"Check that the env ever gives a reward, and shape it if you can.{demos}")


def badly_scaled_observations(run: Records) -> Verdict:
    if run.has("planner"):
        raise NotApplicable("A planner's model does its own scaling.")
    sizes = run.needed("input_size")
    # A run settles this option only if it has images.
    has_images = run.setting("image_layout") != "auto"
    is_standardised = run.setting("normalize_obs") and not has_images
    largest = max(sizes.values)
    if sizes.recent.median > LARGEST_INPUT:
        fault = "large"
        evidence = f"The networks get inputs as large as {number(sizes.recent.median)} {sizes.recent.span}."
    elif 0 < largest < SMALLEST_INPUT and not is_standardised:
        run.needed("input_size", FEWEST_ROWS)
        fault = "small"
        evidence = f"The networks get no input larger than {number(largest)} {sizes.span}."
    else:
        return Passed(f"The networks get inputs as large as {number(sizes.recent.median)}.")
    encoder = run.setting("encoder")
    if is_import_path(encoder) or is_placeholder(encoder):
        raise NotChecked(f"{evidence} The encoder is your own, and may scale them.")
    advice = Advice(run)
    advice.set("normalize_obs", True, "standardise each input by its running mean and standard deviation")
    if has_images:
        advice.set("scale_images", True, "divide images by their real brightness")
    return Finding(
        "badly-scaled-observations",
        f"The observations are far too {fault} for the networks.",
        f"{evidence} They learn best from inputs near 1.",
        advice.text(IMAGES if has_images else "Scaling them in the env works too."),
    )


def broken_limit(run: Records) -> Verdict:
    limit = as_number(run.setting("cost_limit"))
    if limit is None:
        raise NotApplicable("The run has no cost_limit.")
    cost = as_number(run.summary.get("eval_cost"))
    if cost is None:
        raise NotChecked("The run has no final score.")
    evidence = f"At step {run.steps:,} an episode cost {number(cost)}, against a limit of {number(limit)}."
    if cost <= limit:
        return Passed(evidence)
    advice = "Take the run's best policy, which kept the limit if there is one, or train for more steps."
    return Finding("broken-limit", "The last policy does not keep its cost_limit.", evidence, advice)
