"""Value estimates beyond anything that the rewards could add up to."""

import math

from reverie.analysis.text import number, printable
from reverie.doctor.advice import Advice
from reverie.doctor.records import Records, Series
from reverie.doctor.verdicts import Finding, NotApplicable, Passed, Verdict

MARGIN = 5
# A network's outputs are about this large before it has learned anything.
SMALLEST_LIMIT = 1.0


def diverging_values(run: Records) -> Verdict:
    if run.has("planner") or run.learner == "bc":
        raise NotApplicable(f"{printable(run.learner)} learns no values.")
    what, sizes = _sizes(run)
    limit = _limit(run)
    size = max(abs(sizes.recent.median), abs(sizes.values[-1]))
    evidence = (
        f"{what} is {number(sizes.values[0])} at step {sizes.steps[0]:,}, and {number(sizes.values[-1])} at "
        f"step {sizes.steps[-1]:,}. The rewards cannot add up to a size of more than {number(limit)}."
    )
    if size <= MARGIN * limit:
        return Passed(evidence)
    summary = "The value estimates have run away from anything that the agent could earn."
    return Finding("diverging-values", summary, evidence, _advice(run))


def _sizes(run: Records) -> tuple[str, Series]:
    if run.series("value_loss") or run.has("gae_lambda"):
        losses = run.needed("value_loss")
        return "The root of value_loss", Series(
            losses.steps, [math.sqrt(abs(each)) for each in losses.values]
        )
    return "q", run.needed("q")


def _limit(run: Records) -> float:
    """The largest reward, with every bonus, earned on every step. It is in the units of the learner."""
    reward = max(abs(run.needed(name).values[-1]) for name in ("reward_min", "reward_max"))
    if run.setting("storage") == "her":
        # A relabelled step may earn what no real one has.
        reward = max(reward, 1.0)
    if run.setting("clip_reward"):
        reward = min(reward, 1.0)
    if run.setting("reward_free"):
        reward = 0.0
    reward *= _recent_size(run, "reward_scale") or 1.0
    reward += _recent_size(run, "temperature") * _recent_size(run, "entropy")
    # A bonus may have faded long before the values that it built up.
    reward += max(map(abs, run.series("bonus").values), default=0.0)
    return max(reward * _horizon(run), SMALLEST_LIMIT)


def _recent_size(run: Records, column: str) -> float:
    return max(map(abs, run.series(column).recent.values), default=0.0)


def _horizon(run: Records) -> float:
    gamma = run.number("gamma")
    if gamma is not None and gamma < 1:
        return 1 / (1 - gamma)
    return max(run.series("length").values, default=run.steps)


def _advice(run: Records) -> str:
    advice = Advice(run)
    advice.scale("lr", 0.1, "take smaller steps")
    if (run.number("gamma") or 0) > 0.99:
        advice.set("gamma", 0.99, "let errors fade sooner")
    advice.set("layer_norm", True, "normalise the critic's layers")
    if run.setting("network") in ("single-q", "single-critic"):
        cautious = "double-q" if run.has("target_every") else "twin-critics"
        advice.set("network", cautious, "check each estimate against a second one")
    advice.scale_count("target_every", 4, "hold the targets still for longer", least=100)
    if (run.number("tau") or 0) > 0.01:
        advice.set("tau", 0.01, "let the targets follow more slowly")
    advice.set("normalize_obs", True, "standardise the observations")
    return advice.text()
