"""The two ways in which the check trains: for its speed, and for its returns."""

import csv
import gc
import tempfile
import time
from typing import Any

import reverie as rv
from benchmarks.gpu.size import Size
from benchmarks.ours import read_curve
from benchmarks.results import Arm, Trial, thin
from benchmarks.trials import REVERIE
from reverie.experiment.recipe import merge

PONG = "atari/pong"


def arm_of(agent: str, env: str, size: Size, label: str = "", **settings: Any) -> Arm:
    settings = merge({"device": size.device} | settings, size.settings.get(agent, {}))
    settings = merge(settings, size.settings.get(env, {}))
    return Arm(library=REVERIE, agent=agent, env=env, label=label, settings=settings)


def time_training(arm: Arm, size: Size, steps: int) -> Arm:
    """The second half of a run's learning, by its rows of metrics. Graphs are captured in the first."""
    steps = size.training_steps or steps
    with tempfile.TemporaryDirectory() as folder:
        run = _train(arm, 0, folder, steps=steps, log_every=max(steps // 8, 1), eval_episodes=0)
        with (run.path / "metrics.csv").open(encoding="utf-8", newline="") as file:
            # The last row includes the checkpoint.
            rows = [row for row in csv.DictReader(file) if int(row["updates"])][:-1]
    first, last = rows[(len(rows) - 1) // 2], rows[-1]
    steps, updates, seconds = (
        float(last[name]) - float(first[name]) for name in ("steps", "updates", "seconds")
    )
    measures = {"updates": updates, "not_captured": len(run.summary["not_compiled"])}
    arm.trials.append(
        Trial(seed=0, steps=int(steps), seconds=max(round(seconds, 3), 0.001), measures=measures)
    )
    return arm


def train_and_score(arm: Arm, seed: int, size: Size, **limits: float) -> Arm:
    """The clock covers all of `rv.train`. The final policy then plays new games on the CPU's emulator."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run = _train(arm, seed, folder, eval_episodes=0, **limits)
        seconds = round(time.perf_counter() - began, 2)
        curve = thin(read_curve(run.path))
    games = {"episodes": size.scored_games, "seed": 1000 + seed, "device": size.device}
    score = rv.evaluate(run.policy, num_envs=size.scored_games, **games).mean
    arm.trials.append(Trial(seed=seed, steps=run.summary["steps"], seconds=seconds, score=score, curve=curve))
    return arm


def speed(arm: Arm) -> float:
    return arm.trials[0].steps / arm.trials[0].seconds


def _train(arm: Arm, seed: int, folder: str, **options: Any) -> rv.Run:
    # The last run's replay must leave the GPU first.
    gc.collect()
    return rv.train(arm.agent, arm.env, seed=seed, out=folder, quiet=True, **options | arm.settings)
