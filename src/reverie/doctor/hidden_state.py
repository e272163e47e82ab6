"""Whether a task needs memory: whether the past says much about the next step that the present does not.

Ridge regressions predict each number's change, and the reward, on rows that they were not fitted to. The
one without a past gets nonlinear features, so that a past does not win just by standing in for them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from reverie.doctor.advice import Advice
from reverie.doctor.first_steps import (
    MOST_PRODUCTS,
    held_out_errors,
    nonlinear_features,
    standardised,
    stored_columns,
)
from reverie.doctor.records import Records
from reverie.doctor.verdicts import Finding, NotApplicable, NotChecked, Passed, Verdict

FEWEST_TRANSITIONS = 800
RECENT_STEPS = 4
FURTHEST_CUE = 16
# As fractions of a target's variance: what the present must leave unexplained, and of that, the past.
LEAST_UNEXPLAINED = 0.01
MOST_LEFT = 0.04


@dataclass
class Sample:
    """Standardised transitions. `obs[k]` and `action[k]` are k steps old, and zeros before the episode."""

    obs: np.ndarray
    action: np.ndarray
    targets: np.ndarray
    """The change of each of the observation's numbers, and then the reward."""


def needs_memory(run: Records) -> Verdict:
    if run.setting("memory") is not None or (run.has("burn_in") and not run.has("memory")):
        raise NotApplicable("The agent has a memory.")
    if run.summary.get("stopped_by") == "target_return":
        raise NotApplicable("The run reached its target with what it sees.")
    sample = _read_sample(run)
    present = nonlinear_features(np.hstack([sample.obs[0], sample.action[0]]))
    without = held_out_errors(present, sample.targets)
    found = [
        (held_out_errors(np.hstack([present, past]), sample.targets), lag) for past, lag in _pasts(sample)
    ]
    # A target counts only if the past helps in both halves of the rows.
    is_open = without.min(0) >= LEAST_UNEXPLAINED
    shares = [np.where(is_open, (errors / without.clip(min=1e-12)).max(0), 1.0) for errors, _ in found]
    best, target = np.unravel_index(np.argmin(shares), np.shape(shares))
    rows = f"In the first {len(sample.targets):,} steps"
    if shares[best][target] > MOST_LEFT:
        return Passed(f"{rows}, earlier steps say little about the next one that the present does not.")
    errors, lag = found[best]
    is_reward = target == sample.targets.shape[1] - 1
    what = "the reward" if is_reward else f"the change of the observation's number {target}"
    past = f"the last {RECENT_STEPS} steps" if lag is None else f"the observation of {lag} steps before"
    return Finding(
        "needs-memory",
        "The observation seems to hide part of the state, such as a velocity, a delay or an earlier cue.",
        f"{rows}, the observation and the action leave {min(without[:, target].mean(), 1):.0%} of the "
        f"variance of {what} unexplained, and with {past} only {errors[:, target].mean():.0%}.",
        _advice(run, lag),
    )


def _advice(run: Records, lag: int | None) -> str:
    advice = Advice(run)
    if not run.has("model") and run.setting("storage") != "her":
        advice.set("memory", "gru", "learn what to remember")
    depth = RECENT_STEPS if lag is None else lag + 1
    if (run.number("frame_stack") or 1) < depth:
        advice.set("frame_stack", depth, "show earlier observations")
    if lag is None and (run.number("action_history") or 0) < RECENT_STEPS:
        advice.set("action_history", RECENT_STEPS, "show the actions that are still under way")
    return advice.text("Or add what is hidden to the observation.")


def _read_sample(run: Records) -> Sample:
    columns = stored_columns(run)
    episodes = []
    for slot in range(columns["obs"].shape[1]):
        ready = columns["ready"][:, slot, 0] > 0
        rows = {name: column[ready, slot].astype(float) for name, column in columns.items()}
        # What comes before the first start has no known past.
        for places in np.split(np.arange(ready.sum()), np.flatnonzero(rows["first"]))[1:]:
            obs, action, reward = (rows[name][places] for name in ("obs", "action", "reward"))
            episodes.append((obs[:-1], action[1:], np.hstack([np.diff(obs, axis=0), reward[1:]])))
    count = sum(len(obs) for obs, _, _ in episodes)
    if count < FEWEST_TRANSITIONS:
        raise NotChecked(f"It takes {FEWEST_TRANSITIONS} steps to tell, and the checkpoint holds {count}.")
    obs, action, targets = (standardised(np.concatenate(each)) for each in zip(*episodes, strict=True))
    age = np.concatenate([np.arange(len(obs)) for obs, _, _ in episodes])[:, None]

    def lagged(rows: np.ndarray) -> np.ndarray:
        return np.stack([np.roll(rows, lag, axis=0) * (age >= lag) for lag in range(FURTHEST_CUE + 1)])

    return Sample(lagged(obs), lagged(action), targets)


def _pasts(sample: Sample) -> Iterator[tuple[np.ndarray, int | None]]:
    """The recent steps together; then each earlier observation, as a cue that the action has to answer."""
    recent = slice(1, RECENT_STEPS + 1)
    has_past = sample.obs[recent].any(2, keepdims=True)
    # An episode's start is at rest, as far as anyone can know.
    changes = (sample.obs[:RECENT_STEPS] - sample.obs[recent]) * has_past
    yield np.hstack([*changes, *sample.action[recent]]), None
    if sample.obs.shape[2] * sample.action.shape[2] <= MOST_PRODUCTS:
        for lag in range(1, FURTHEST_CUE + 1):
            answers = sample.obs[lag][:, :, None] * sample.action[0][:, None]
            yield np.hstack([sample.obs[lag], answers.reshape(len(answers), -1)]), lag
