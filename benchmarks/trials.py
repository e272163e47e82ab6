"""Running trials one at a time, each in a new process, so that none inherits another's warm state."""

import importlib
import multiprocessing
import statistics
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor

from benchmarks.results import Arm, Trial

REVERIE = "reverie"
PEER = "stable-baselines3"
MODULES = {REVERIE: "benchmarks.ours", PEER: "benchmarks.peer"}


def run_arms(
    arms: list[Arm], seeds: Iterable[int], run: Callable[[Arm, int], Trial] | None = None
) -> list[Arm]:
    """The arms take turns, so that a slow spell of the machine falls on all of them."""
    for seed in seeds:
        for arm in arms:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                trial = process.submit(run or run_trial, arm, seed).result()
            arm.trials.append(trial)
            missed = " MISSED" if trial.reached is False else ""
            print(
                f"{arm.library} {arm.agent} {arm.env} {arm.label} seed {seed}: "
                f"{trial.seconds:.2f} s, {trial.steps:,} steps, score {trial.score}{missed}",
                flush=True,
            )
    return arms


def run_trial(arm: Arm, seed: int) -> Trial:
    return importlib.import_module(MODULES[arm.library]).run_trial(arm, seed)


def typical(arm: Arm, field: str) -> float:
    """The geometric mean over the seeds."""
    return statistics.geometric_mean(getattr(trial, field) for trial in arm.trials)


def pairs(arms: list[Arm]) -> list[tuple[Arm, Arm]]:
    """Each of our arms with the peer's for the same agent and env."""
    peers = {(arm.agent, arm.env): arm for arm in arms if arm.library == PEER}
    return [(arm, peers[arm.agent, arm.env]) for arm in arms if arm.library == REVERIE]


def per_seed(arm: Arm, field: str, style: str) -> str:
    """Every seed's figure. A star marks one that missed its target."""
    cells = [format(getattr(trial, field), style) + "*" * (trial.reached is False) for trial in arm.trials]
    return " / ".join(cells)


def measured(arm: Arm, name: str, style: str) -> str:
    """As `per_seed`, for one of the trials' `measures`."""
    return " / ".join(format(trial.measures[name], style) for trial in arm.trials)
