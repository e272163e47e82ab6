"""A policy that has stopped exploring, moves too far in one update, or sits at its bounds."""

import math

from reverie.analysis.text import number, printable
from reverie.doctor.advice import Advice
from reverie.doctor.progress import progress_of
from reverie.doctor.records import FEWEST_ROWS, Records
from reverie.doctor.verdicts import Finding, NotApplicable, NotChecked, Passed, Verdict

LEAST_ENTROPY_FRACTION = 0.05
# The entropy of a Gaussian with a standard deviation of 0.02, with actions scaled to -1..1.
LEAST_ENTROPY_PER_DIMENSION = math.log(0.02 * math.sqrt(2 * math.pi * math.e))
LARGE_KL = 0.1
LARGE_KL_FRACTION = 0.25
HUGE_KL = 1.0
MOST_SATURATION = 0.75


def collapsed_entropy(run: Records) -> Verdict:
    if run.has("planner"):
        raise NotApplicable("An agent that can plan explores by its search and its noise, not by entropy.")
    if not (run.series("entropy") or run.has("entropy_bonus") or run.has("temperature")):
        raise NotApplicable(f"{printable(run.learner)} reports no entropy.")
    entropy = run.needed("entropy", FEWEST_ROWS)
    log_choices, dimensions = run.actions()
    least = LEAST_ENTROPY_FRACTION * log_choices + LEAST_ENTROPY_PER_DIMENSION * dimensions
    recent = entropy.recent
    evidence = f"The entropy is {number(recent.median)} {recent.span}, and the floor is {number(least)}."
    if recent.median >= least:
        return Passed(evidence)
    progress = progress_of(run)
    if not progress.is_stuck:
        return Passed(f"The entropy is low, but the run is not stuck. {progress.evidence}")
    fell_at = next(step for step, value in zip(entropy.steps, entropy.values, strict=True) if value < least)
    advice = Advice(run)
    _advise_more_entropy(run, advice)
    _advise_smaller_steps(run, advice)
    return Finding(
        "collapsed-entropy",
        "The policy has stopped exploring, and is stuck.",
        f"{evidence} It first lay below that at step {fell_at:,}. {progress.evidence}",
        advice.text(),
    )


def large_policy_step(run: Records) -> Verdict:
    if not run.series("kl") and run.learner == "a2c":
        raise NotChecked("a2c does not measure how far an update moves its policy.")
    if not (run.series("kl") or run.has("clip") or run.has("max_kl") or run.has("max_rho")):
        raise NotApplicable(f"{printable(run.learner)} reports no kl.")
    kl = run.needed("kl", FEWEST_ROWS)
    peak, peak_step = max(zip(kl.values, kl.steps, strict=True))
    large = sum(value > LARGE_KL for value in kl.values)
    evidence = (
        f"kl is above {LARGE_KL} in {large:,} of {len(kl):,} rows. "
        f"Its median is {number(kl.median)}, and its peak {number(peak)} at step {peak_step:,}."
    )
    # One huge step can leave a policy so deterministic that no later update moves it.
    if peak <= HUGE_KL and large < LARGE_KL_FRACTION * len(kl):
        return Passed(evidence)
    if kl.median <= HUGE_KL:
        progress = progress_of(run)
        if not progress.is_stuck:
            return Passed(f"Some steps are large, but the run is not stuck. {progress.evidence}")
        evidence += f" {progress.evidence}"
    advice = Advice(run)
    _advise_smaller_steps(run, advice)
    if (run.number("epochs") or 0) > 4 and run.has("clip"):
        advice.set("epochs", 4, "train fewer epochs on each rollout")
    if (run.number("clip") or 0) > 0.2:
        advice.set("clip", 0.2, "hold each step closer to the old policy")
    if run.number("actors"):
        advice.set("queue_depth", 1, "reduce the policy lag of the actors")
    return Finding("large-policy-step", "Single updates change the policy too much.", evidence, advice.text())


def saturated_actions(run: Records) -> Verdict:
    if run.has("planner"):
        raise NotApplicable("A planner searches afresh at every step, so a bound cannot trap it.")
    if not run.series("action_saturation"):
        if run.is_offline:
            raise NotApplicable("An offline run takes no real step.")
        if not run.actions()[1]:
            raise NotApplicable("The actions are discrete, with no bounds to saturate.")
        if run.series("reward_min") and run.series("return"):
            raise NotChecked("metrics.csv has no action_saturation, as when the actions have no bounds.")
    recent = run.needed("action_saturation", FEWEST_ROWS).recent
    evidence = (
        f"{recent.mean:.0%} of the actions lie within a tenth of their range from a bound {recent.span}."
    )
    if recent.mean <= MOST_SATURATION:
        return Passed(evidence)
    progress = progress_of(run)
    if not progress.is_stuck:
        return Passed(f"The actions sit at their bounds, but the run is not stuck. {progress.evidence}")
    advice = Advice(run)
    _advise_less_noise(run, advice)
    _advise_smaller_steps(run, advice)
    advice.set("normalize_obs", True, "keep large observations from driving the actor to its bounds")
    advice.set("layer_norm", True, "keep the critics from favouring extreme actions")
    if run.has("temperature"):
        _advise_more_entropy(run, advice)
    return Finding(
        "saturated-actions",
        "The actions are pinned at their bounds, and the run is stuck.",
        f"{evidence} {progress.evidence}",
        advice.text("Check that the action space's bounds are the ones that the task needs."),
    )


def _advise_smaller_steps(run: Records, advice: Advice) -> None:
    # TRPO's lr is its critic's.
    advice.scale("max_kl" if run.has("max_kl") else "lr", 0.1, "take smaller steps")


def _advise_more_entropy(run: Records, advice: Advice) -> None:
    advice.scale("entropy_bonus", 3, "reward entropy more", least=0.01)
    if run.setting("tune_temperature") is False:
        advice.scale("temperature", 3, "reward entropy more", least=0.02)
    elif (run.number("target_entropy") or 0) < 0:
        advice.set("target_entropy", 0, "aim at a higher entropy")
    elif (run.number("entropy_share") or 0) < 0.5:
        advice.set("entropy_share", 0.5, "aim at a higher entropy")


def _advise_less_noise(run: Records, advice: Advice) -> None:
    """Wide noise is clipped, and so piles up on the bounds too."""
    if (run.number("noise.scale") or 0) > 1:
        advice.set("noise.scale", 0.2, "keep the noise within the bounds")
    if (run.number("distribution.log_std") or 0) > 0:
        advice.set("distribution.log_std", -0.5, "start with noise that stays within the bounds")
    if (run.number("entropy_bonus") or 0) > 0.01:
        advice.scale("entropy_bonus", 0.1, "stop the policy's noise from growing")
