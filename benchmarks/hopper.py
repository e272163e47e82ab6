"""MBPO with its preset on Hopper-v5 for at most an hour, then SAC with its defaults for as many real steps.

MBPO learns the reward and the termination too. A score is the mean of 10 episodes.
"""

from pathlib import Path

import numpy as np

from benchmarks.results import Arm
from benchmarks.trials import REVERIE, run_arms

SEEDS = 1
ENV = "Hopper-v5"
SHARED = {"eval_every": 2500, "eval_episodes": 10, "threads": 1}
# Read from the curves of Janner et al. 2019, which are for Hopper-v2 with the termination rule given.
PUBLISHED = {50_000: 1700, 100_000: 3300}
SHOWN_EVERY = 10_000


def measure(seeds: int = SEEDS) -> list[Arm]:
    mbpo = Arm(library=REVERIE, agent="mbpo", env=ENV, settings=SHARED | {"seconds": 3500, "steps": 50_000})
    run_arms([mbpo], range(seeds))
    steps = max(trial.steps for trial in mbpo.trials)
    sac = Arm(library=REVERIE, agent="sac", env=ENV, settings=SHARED | {"steps": steps})
    return [mbpo, *run_arms([sac], range(seeds))]


def report(arms: list[Arm]) -> str:
    marks = range(SHOWN_EVERY, arms[0].trials[0].steps + 1, SHOWN_EVERY)
    names = ["Agent", "Seed", *(f"At {steps:,}" for steps in marks), "Final policy", "Steps"]
    lines = [f"| {' | '.join(names)} |", "|---" * len(names) + "|"]
    for arm in arms:
        for trial in arm.trials:
            steps, _, returns = np.array(trial.curve).T
            scores = [f"{score:,.0f}" for score in [*np.interp(marks, steps, returns), trial.score]]
            cells = [arm.agent, str(trial.seed), *scores, f"{trial.steps:,}"]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(arms: list[Arm], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for arm in arms:
        for trial in arm.trials:
            steps, _, returns = np.array(trial.curve).T
            axes.plot(steps, returns, ".-", label=f"{arm.agent.upper()}, seed {trial.seed}")
    axes.plot(list(PUBLISHED), list(PUBLISHED.values()), "k*", markersize=10, label="MBPO as published")
    axes.set(title=ENV, xlabel="real steps", ylabel="return", xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
