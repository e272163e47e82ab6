"""A run that spends its time waiting for the env, or calling PyTorch."""

from itertools import pairwise

from reverie.analysis.text import number
from reverie.core.graphs import KEEPS_CHANGING
from reverie.core.imports import is_import_path, is_placeholder
from reverie.core.watch import USERS_CODE
from reverie.doctor.advice import Advice
from reverie.doctor.records import Records, Row
from reverie.doctor.verdicts import Finding, NotApplicable, NotChecked, Passed, Verdict
from reverie.envs.suites import suite_of

LARGEST_WAIT_FRACTION = 0.75
# Below this, handing steps to other processes costs about what it saves.
SLOW_MILLISECONDS = 0.5
FEWEST_SECONDS = 2


def slow_env(run: Records) -> Verdict:
    if run.is_offline:
        raise NotApplicable("An offline run takes no real step.")
    if run.setting("live") or run.setting("control_period"):
        raise NotApplicable("The env runs in real time.")
    column = "wait_seconds" if run.number("actors") else "env_seconds"
    if not run.series(column) and run.series("reward_min"):
        raise NotApplicable("A native env steps within the learner's own code.")
    run.needed(column, 2)
    # That leaves out the first row, which holds the start of the env and of the libraries.
    pairs = [(before, row) for before, row in pairwise(run.rows) if column in row]
    waited = sum(row[column] * _times_logged(column, before, row) for before, row in pairs)
    seconds = sum(_growth("seconds", before, row) for before, row in pairs)
    steps = sum(_growth("steps", before, row) for before, row in pairs)
    if seconds <= 0 or steps <= 0:
        raise NotChecked("No time has passed between the rows of metrics.csv.")
    milliseconds = 1000 * waited / steps
    evidence = (
        f"Waiting for the env took {number(waited)} of {number(seconds)} seconds ({waited / seconds:.0%}) "
        f"up to step {run.steps:,}, or {number(milliseconds)} ms a step."
    )
    if waited <= LARGEST_WAIT_FRACTION * seconds or milliseconds <= SLOW_MILLISECONDS:
        return Passed(evidence)
    if seconds < FEWEST_SECONDS:
        raise NotChecked(f"It takes {FEWEST_SECONDS} seconds of training to tell.")
    return Finding("slow-env", "The env is the bottleneck: the learner mostly waits.", evidence, _advice(run))


def not_compiled(run: Records) -> Verdict:
    causes = run.summary.get("not_compiled")
    if run.setting("capture") is False:
        raise NotApplicable("capture is false, so nothing is compiled.")
    if not isinstance(causes, dict) or run.status == "running":
        raise NotChecked(
            "summary.json does not say what was compiled: the run is under way, or older than that."
        )
    distinct = sorted(set(map(str, causes.values())))
    avoidable = [cause for cause in distinct if USERS_CODE in cause or KEEPS_CHANGING in cause]
    evidence = (
        f"Up to step {run.steps:,}, PyTorch ran {', '.join(causes)}. The causes: {'; '.join(distinct)}."
    )
    if not avoidable:
        return Passed(evidence if causes else "Every step that was tried is compiled.")
    advice = Advice(run)
    otherwise = "A number that a callback changes should be a tensor that it changes in place."
    if any(USERS_CODE in cause for cause in avoidable):
        advice.set("capture", "true", "compile your own parts too")
        otherwise = "That is safe if they keep all their state in tensors, and change those in place."
    summary = "Some steps are not compiled, which makes small networks several times slower."
    return Finding("not-compiled", summary, evidence, advice.text(otherwise))


def _growth(counter: str, before: Row, row: Row) -> float:
    return row.get(counter, 0) - before.get(counter, 0)


def _times_logged(column: str, before: Row, row: Row) -> float:
    """The wait for actors is a mean over the updates."""
    return _growth("updates", before, row) if column == "wait_seconds" else 1


def _advice(run: Records) -> str:
    advice = Advice(run)
    env = run.settings["env"]
    suite = suite_of(env)
    workers = int(run.number("workers") or 0)
    slots = int(run.number("num_envs") or 1)
    otherwise = "A profiler shows where the env's step and reset spend their time."
    if run.number("actors"):
        advice.scale_count("actors", 2, "collect in more processes")
    elif suite is not None and suite.is_batched:
        otherwise = "This env steps its slots itself, so it needs more cores, or an engine that runs faster."
    elif run.setting("train_between") != "episodes":
        more = max(2 * workers, 4)
        # Each worker needs a slot.
        words = str(more) if more <= slots else f"{more} --num-envs {more}"
        advice.set("workers", words, "step copies of the env in parallel")
        if workers:
            advice.set("wait", "any", "go on while one copy is slow to reset")
        elif is_placeholder(env) or is_import_path(env):
            otherwise = f"Workers need an id, or a function that builds a Gymnasium env. {otherwise}"
    if not run.has("rollout_steps"):
        advice.scale("updates_per_step", 2, "learn more from each step")
    return advice.text(otherwise)
