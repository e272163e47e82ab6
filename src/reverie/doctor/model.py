"""A model that promises the agent more than the env pays."""

import statistics

from reverie.analysis.text import number, printable
from reverie.doctor.advice import Advice
from reverie.doctor.progress import progress_of
from reverie.doctor.records import Records
from reverie.doctor.verdicts import Finding, NotApplicable, NotChecked, Passed, Verdict

FEWEST_AUDITS = 6
LARGEST_GAP_SHARE = 0.3
STEADY_SHARE = 0.75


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
    paid = real[-len(imagined) :]
    allowed = LARGEST_GAP_SHARE * scale
    evidence = (
        f"For the agent's own actions {imagined.span}, the model promised a return of "
        f"{number(imagined.mean)}, and the env paid {number(paid.mean)}."
    )
    if imagined.mean - paid.mean <= allowed:
        return Passed(evidence)
    run.check_long_enough()
    too_high = sum(each - its > allowed for each, its in zip(imagined.values, paid.values, strict=False))
    evidence += f" In {too_high:,} of {len(imagined):,} rows the gap is above {number(allowed)}."
    # In a noisy env, a few large gaps may be bad luck.
    if too_high < STEADY_SHARE * len(imagined):
        progress = progress_of(run)
        if not progress.is_stuck:
            return Passed(f"The model is at times too hopeful, but the run is not stuck. {progress.evidence}")
        evidence += f" {progress.evidence}"
    return Finding("exploited-model", "The agent exploits the errors of its model.", evidence, _advice(run))


def _advice(run: Records) -> str:
    advice = Advice(run)
    advice.scale_count("horizon", 0.5, "trust the model for fewer steps")
    if run.setting("model") in ("mlp", "linear", "known"):
        advice.set("model", "ensemble", "learn several models, whose errors differ")
    if run.setting("model") != "known":
        advice.scale_count("fit_every", 0.5, "correct the model sooner")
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
