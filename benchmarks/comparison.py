"""Seconds for rv.compare on a table of random scores with 57 tasks and 5 agents, by the number of seeds.

And the fraction of 2,000 simulated experiments, each on one task with normal scores, whose 95% interval held
the truth.
"""

import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np

import reverie as rv
from benchmarks.results import Arm, Trial
from benchmarks.trials import REVERIE, per_seed

SEEDS = 2
TIMED_SEEDS = (10, 100)
COVERED_SEEDS = (2, 3, 5, 10, 20)
EXPERIMENTS = 2000
METRICS = ("mean", "iqm")


def measure(seeds: int = SEEDS) -> list[Arm]:
    timed = [_arm("time", count, [time_table(count, seed) for seed in range(seeds)]) for count in TIMED_SEEDS]
    for count in COVERED_SEEDS:
        trial = Trial(seed=0, steps=EXPERIMENTS, seconds=0, measures=coverage(count, EXPERIMENTS))
        timed.append(_arm("coverage", count, [trial]))
    return timed


def _arm(label: str, seeds: int, trials: list[Trial]) -> Arm:
    return Arm(
        library=REVERIE, agent="compare", env="", label=label, settings={"seeds": seeds}, trials=trials
    )


def time_table(seeds: int, seed: int) -> Trial:
    generator = np.random.default_rng(seed)
    cells = list(product(range(5), range(57), range(seeds)))
    lines = [f"agent{agent},task{task},{each},{generator.normal(agent)}" for agent, task, each in cells]
    compare = rv.compare
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "scores.csv")
        table.write_text("\n".join(["agent,env,seed,score", *lines]))
        began = time.perf_counter()
        compare(table, normalize="minmax")
        return Trial(seed=seed, steps=len(cells), seconds=round(time.perf_counter() - began, 3))


def coverage(seeds: int, experiments: int, tasks: int = 1) -> dict[str, float]:
    """The scores are standard normal, so the true mean and the true IQM are both 0."""
    generator = np.random.default_rng(0)
    results = [rv.aggregate(generator.normal(size=(seeds, tasks)), seed=each) for each in range(experiments)]
    return {
        name: float(np.mean([each[name].low <= 0 <= each[name].high for each in results])) for name in METRICS
    }


def report(arms: list[Arm]) -> str:
    lines = ["| Rows | Seconds, by repeat |", "|---|---|"]
    lines += [
        f"| {arm.trials[0].steps:,} | {per_seed(arm, 'seconds', '.2f')} |"
        for arm in arms
        if arm.label == "time"
    ]
    lines += ["", "| Seeds | Intervals that hold the mean | That hold the IQM |", "|---" * 3 + "|"]
    for arm in (arm for arm in arms if arm.label == "coverage"):
        shares = " | ".join(f"{arm.trials[0].measures[name]:.0%}" for name in METRICS)
        lines.append(f"| {arm.settings['seeds']} | {shares} |")
    return "\n".join(lines)
