"""Estimates of the return that are wrong: values that diverge, and a model that the agent exploits."""

import math
import statistics

from reverie.analysis.text import number, printable
from reverie.doctor.advice import Advice
from reverie.doctor.progress import progress_of
from reverie.doctor.records import Records, Series
from reverie.doctor.verdicts import Finding, NotApplicable, NotChecked, Passed, Verdict

MARGIN = 5
# A network's outputs are about this large before it has learned anything.
SMALLEST_LIMIT = 1.0
FEWEST_AUDITS = 6
LARGEST_RELATIVE_GAP = 0.3
STEADY_FRACTION = 0.75


def diverging_values(run: Records) -> Verdict:
    has_critics = run.has("tau")
    if (run.has("planner") and not has_critics) or run.learner == "bc":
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
    summary = "The value estimates have diverged beyond anything that the agent could earn."
    return Finding("diverging-values", summary, evidence, _value_advice(run))


def _sizes(run: Records) -> tuple[str, Series]:
    if run.series("value_loss") or (run.has("gae_lambda") and not run.has("tau")):
        losses = run.needed("value_loss")
        roots = [math.sqrt(abs(each)) for each in losses.values]
        return "The square root of value_loss", Series(losses.steps, roots)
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


def _value_advice(run: Records) -> str:
    advice = Advice(run)
    advice.scale("lr", 0.1, "take smaller steps")
    if (run.number("gamma") or 0) > 0.99:
        advice.set("gamma", 0.99, "shorten the effective horizon")
    advice.set("layer_norm", True, "normalise the critic's layers")
    if run.setting("network") in ("single-q", "single-critic"):
        cautious = "double-q" if run.has("target_every") else "twin-critics"
        advice.set("network", cautious, "reduce overestimation")
    advice.scale_count("target_every", 4, "update the target network less often", least=100)
    if (run.number("tau") or 0) > 0.01:
        advice.set("tau", 0.01, "slow the target network's soft update")
    advice.set("normalize_obs", True, "standardise the observations")
    return advice.text()


def exploited_model(run: Records) -> Verdict:
    if not run.has("model"):
        raise NotApplicable(f"{printable(run.learner)} has no model.")
    if run.setting("reward_free"):
        raise NotApplicable("The agent does not seek the model's reward.")
    imagined = run.needed("imagined_return", FEWEST_AUDITS).recent
    real = run.needed("real_return", FEWEST_AUDITS)
    # Not the recent return, which is near 0 once a task of costs is solved.
    scale = statistics.fmean(map(abs, real.values))
    if not scale:
        raise NotChecked("No real step that the model was checked on has had a reward.")
    earned = real[-len(imagined) :]
    allowed = LARGEST_RELATIVE_GAP * scale
    evidence = (
        f"For the agent's own actions {imagined.span}, the model predicted a return of "
        f"{number(imagined.mean)}, and the real return was {number(earned.mean)}."
    )
    if imagined.mean - earned.mean <= allowed:
        return Passed(evidence)
    run.check_long_enough()
    too_high = sum(each - its > allowed for each, its in zip(imagined.values, earned.values, strict=False))
    evidence += f" In {too_high:,} of {len(imagined):,} rows the gap is above {number(allowed)}."
    # In a noisy env, a few large gaps may be bad luck.
    if too_high < STEADY_FRACTION * len(imagined):
        progress = progress_of(run)
        if not progress.is_stuck:
            return Passed(f"The model is at times optimistic, but the run is not stuck. {progress.evidence}")
        evidence += f" {progress.evidence}"
    summary = "The agent exploits the errors of its model."
    return Finding("exploited-model", summary, evidence, _model_advice(run))


def _model_advice(run: Records) -> str:
    advice = Advice(run)
    advice.scale_count("horizon", 0.5, "trust the model for fewer steps")
    if run.setting("model") in ("mlp", "linear", "known"):
        advice.set("model", "ensemble", "learn several models, whose errors differ")
    if run.setting("model") != "known":
        advice.scale_count("fit_every", 0.5, "refit the model sooner")
    advice.scale_count("model.fit_updates", 4, "fit it for longer")
    # An on-policy learner stores real_share too, but refuses a change to it.
    is_off_policy = not run.has("rollout_steps")
    if is_off_policy and (run.number("real_share") or 0) < 0.5:
        advice.set("real_share", 0.5, "learn more from real steps")
    if run.setting("model") == "known" or run.setting("reward_fn") != "learned":
        return advice.text(
            "Check the functions that you supplied: train.log says if they disagree with the env."
        )
    return advice.text("If you know the reward, supply it as reward_fn.")
