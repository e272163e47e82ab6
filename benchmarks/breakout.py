"""IQN on Breakout for an hour on one core, with Pong's small network and Dopamine's sticky actions.

Unlike Dopamine's, it learns as if a lost life ended the game. Scores are of whole games.
The curve is of training games. The final policy plays 50 more, with the same 1% of random actions.
"""

import tempfile
import time
from pathlib import Path

import numpy as np

import reverie as rv
from benchmarks.ours import read_curve
from benchmarks.results import Arm, Trial, thin
from benchmarks.trials import REVERIE, run_arms

SEEDS = 1
SETTINGS = {
    "preset": "atari/pong",
    "seconds": 3600,
    "threads": 1,
    "env_kwargs": {"sticky": 0.25, "noop_max": 0, "life_loss": True, "threads": 1},
    "warmup_steps": 20_000,
    "updates_per_step": 0.125,
    "n_step": 3,
    "center_images": False,
    "encoder.norm": "all",
    "lr": "cosine:3e-4:2e-5",
    "target_every": 2000,
    "epsilon": "exponential:1:0.01:150000steps",
    "storage.capacity": 500_000,
    "log_every": 100_000,
    "checkpoint_seconds": "none",
    "eval_episodes": 0,
}
# Each of Dopamine's points is the mean of the training games in so many steps.
STEPS_IN_AN_ITERATION = 250_000
# The start of one of the five runs of IQN in baselines/atari/data/breakout.json of google/dopamine.
PUBLISHED = [3.9, 15.5, 20.5, 26.7, 35.9, 41.7, 50.6, 63.9, 68.8, 88.2]
PUBLISHED += [97.9, 101.9, 111.4, 110.8, 117.5, 139.1, 137.5, 131.7, 136.6, 124.9]


def measure(seeds: int = SEEDS) -> list[Arm]:
    arm = Arm(library=REVERIE, agent="iqn", env="atari/breakout", settings=SETTINGS)
    return run_arms([arm], range(seeds), run_trial)


def run_trial(arm: Arm, seed: int) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run = rv.train(arm.agent, arm.env, seed=seed, out=folder, **arm.settings)
        seconds = round(time.perf_counter() - began, 3)
        curve = thin(read_curve(run.path))
    score = rv.evaluate(run.policy, episodes=50, seed=1000 + seed, deterministic=False).mean
    return Trial(seed=seed, steps=run.summary["steps"], seconds=seconds, score=score, curve=curve)


def _published_steps() -> np.ndarray:
    return STEPS_IN_AN_ITERATION * (np.arange(len(PUBLISHED)) + 0.5)


def report(arms: list[Arm]) -> str:
    marks = range(10**6, arms[0].trials[0].steps + 1, 10**6)
    names = ["IQN", *(f"At {steps:,}" for steps in marks), "Steps in the hour", "Final policy"]
    lines = [f"| {' | '.join(names)} |", "|---" * len(names) + "|"]

    def add_row(name: str, returns: np.ndarray, *last: str) -> None:
        lines.append(f"| {' | '.join([name, *(f'{each:.0f}' for each in returns), *last])} |")

    for trial in arms[0].trials:
        steps, _, returns = np.array(trial.curve).T
        add_row(
            f"Reverie, seed {trial.seed}",
            np.interp(marks, steps, returns),
            f"{trial.steps:,}",
            f"{trial.score:.0f}",
        )
    add_row("Dopamine, one run", np.interp(marks, _published_steps(), PUBLISHED), "", "")
    return "\n".join(lines)


def plot(arms: list[Arm], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for trial in arms[0].trials:
        steps, _, returns = np.array(trial.curve).T
        axes.plot(steps / 1e6, returns, label=f"Reverie's IQN in an hour on one core, seed {trial.seed}")
    axes.plot(_published_steps() / 1e6, PUBLISHED, "k.--", label="Dopamine's IQN as published, one run")
    axes.set(
        title="Breakout", xlabel="millions of real steps", ylabel="return of training games", xlim=0, ylim=0
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
