"""A model that promises the agent more than the env pays."""

import statistics

from reverie.analysis.text import number, printable
from reverie.doctor.advice import Advice
from reverie.doctor.records import Records
from reverie.doctor.verdicts import Finding, NotApplicable, NotChecked, Passed, Verdict

FEWEST_AUDITS = 6
LARGEST_GAP_SHARE = 0.3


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
    evidence = (
        f"For the agent's own actions {imagined.span}, the model promised a return of "
        f"{number(imagined.median)}, and the env paid {number(real.recent.median)}."
    )
    gaps = [promised - paid for promised, paid in zip(imagined.values, real.recent.values, strict=False)]
    too_high = sum(gap > LARGEST_GAP_SHARE * scale for gap in gaps)
    if 2 * too_high <= len(gaps):
        return Passed(evidence)
    run.check_long_enough()
    evidence += (
        f" In {too_high:,} of {len(gaps):,} rows the gap is above {number(LARGEST_GAP_SHARE * scale)}."
    )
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
