"""Whether agents that share a policy have to be told who they are."""

import itertools

import numpy as np

from reverie.doctor.advice import Advice
from reverie.doctor.first_steps import (
    BLOCK,
    held_out_errors,
    nonlinear_features,
    standardised,
    stored_columns,
)
from reverie.doctor.records import Records
from reverie.doctor.verdicts import Finding, NotApplicable, NotChecked, Passed, Verdict

FEWEST_TRANSITIONS = 400
# Of the moments at which two agents begin together.
MOST_ALIKE = 0.5
# As fractions of the reward's variance: what one fit for all leaves, and of that, a fit for each agent.
LEAST_UNEXPLAINED = 0.1
MOST_LEFT = 0.25
Columns = dict[str, np.ndarray]


def indistinguishable_agents(run: Records) -> Verdict:
    names = run.summary.get("players")
    if not isinstance(names, list) or len(names) < 2:
        raise NotApplicable("The env has one agent.")
    if run.setting("agent_ids") is True or run.setting("policies") in ("separate", "roles"):
        raise NotApplicable("The agents have ids, or policies of their own.")
    if run.setting("opponent") is not None or run.setting("eval_opponent") not in (None, "auto"):
        raise NotApplicable("The agents play against each other.")
    columns = stored_columns(run)
    evidence = _alike_at_the_start(columns, len(names)) or _paid_differently(columns, len(names))
    if evidence is None:
        return Passed("The agents see different things, and are paid alike for what they see and do.")
    advice = Advice(run)
    advice.set("agent_ids", True, "tell the policy which agent it is")
    advice.set("policies", "separate", "give each agent its own")
    summary = "The agents share a policy that cannot tell them apart, so they cannot take different roles."
    return Finding("indistinguishable-agents", summary, evidence, advice.text())


def _alike_at_the_start(columns: Columns, players: int) -> str | None:
    obs, starts = columns["obs"], columns["first"][:, :, 0] > 0
    for seats in itertools.combinations(range(min(players, obs.shape[1])), 2):
        one, other = (np.arange(0, obs.shape[1] - seats[1], players) + seat for seat in seats)
        together = starts[:, one] & starts[:, other]
        alike = together & (obs[:, one] == obs[:, other]).all(2)
        if alike.sum() > MOST_ALIKE * together.sum():
            return (
                f"In the first {int(columns['ready'].sum()):,} steps, agents {seats[0] + 1} and "
                f"{seats[1] + 1} saw the very same at {alike.sum():,} of {together.sum():,} starts, so the "
                "trained policy moves both the same way."
            )
    return None


def _paid_differently(columns: Columns, players: int) -> str | None:
    inputs, rewards, seats = [], [], []
    for slot in range(columns["obs"].shape[1]):
        rows = {name: each[columns["ready"][:, slot, 0] > 0, slot] for name, each in columns.items()}
        follows = rows["first"][1:, 0] == 0
        inputs.append(np.hstack([rows["obs"][:-1], rows["action"][1:]])[follows])
        rewards.append(rows["reward"][1:][follows])
        seats += [slot % players] * follows.sum()
    if len(seats) < FEWEST_TRANSITIONS:
        raise NotChecked(
            f"It takes {FEWEST_TRANSITIONS} steps to tell, and the checkpoint holds {len(seats)}."
        )
    features = nonlinear_features(standardised(np.concatenate(inputs).astype(float)))
    reward = standardised(np.concatenate(rewards).astype(float))
    shared = held_out_errors(features, reward).mean()
    groups = [np.equal(seats, seat) for seat in set(seats) if seats.count(seat) >= 2 * BLOCK]
    own = sum(held_out_errors(features[rows], reward[rows]).mean() * rows.mean() for rows in groups)
    if not (shared >= LEAST_UNEXPLAINED and own <= MOST_LEFT * shared):
        return None
    return (
        f"In the first {len(seats):,} steps, what an agent saw and did leaves {min(shared, 1):.0%} of the "
        f"variance of its reward unexplained, and with who it was only {own:.0%}."
    )
