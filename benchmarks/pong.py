"""`reverie train iqn atari/pong`, with its preset. The clock covers all of rv.train.

The final policy then plays 100 games with random no-op starts, off the clock, and 100 more in ale-py.
"""

import statistics
import tempfile
import time

import reverie as rv
from benchmarks.ours import read_curve
from benchmarks.results import Arm, Trial, thin
from benchmarks.trials import REVERIE, run_arms
from reverie.core.devices import usable_cores
from reverie.experiment.folder import RunFolder

SEEDS = 3
# The preset was tuned on lower ones.
FIRST_SEED = 100
TRAINING_MARK = 16


def measure(seeds: int = SEEDS) -> list[Arm]:
    arm = Arm(library=REVERIE, agent="iqn", env="atari/pong", settings={})
    return run_arms([arm], range(FIRST_SEED, FIRST_SEED + seeds), run_trial)


def run_trial(arm: Arm, seed: int) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run = rv.train(arm.agent, arm.env, seed=seed, out=folder, **arm.settings)
        seconds = time.perf_counter() - began
        curve = read_curve(run.path)
        games = RunFolder(folder).load_checkpoint()["recorder"]["recent"]
    last_five = statistics.mean(game["total"] for game in games[-5:])
    scoring = {"episodes": 100, "seed": 1000 + seed}
    in_ale = rv.evaluate(run.policy, env_kwargs={"backend": "ale"}, **scoring).mean
    return Trial(
        seed=seed,
        steps=run.summary["steps"],
        seconds=round(seconds, 3),
        score=rv.evaluate(run.policy, **scoring).mean,
        reached=last_five > TRAINING_MARK,
        curve=thin(curve),
        measures={
            "last_five": last_five,
            "bf16": run.summary["precision"] == "bf16",
            "in_ale": in_ale,
            "cores": usable_cores(),
        },
    )


def report(arms: list[Arm]) -> str:
    scored = "Last five training games | Final policy, 100 games | In ale-py"
    lines = [f"| Seed | Steps | Precision | Cores | Minutes | {scored} |", "|---" * 8 + "|"]
    for trial in (trial for arm in arms for trial in arm.trials):
        measures = trial.measures
        machine = f"{'bf16' if measures['bf16'] else 'fp32'} | {measures['cores']} | {trial.seconds / 60:.1f}"
        scores = f"{measures['last_five']:.1f} | {trial.score:.2f} | {measures['in_ale']:.2f}"
        lines.append(f"| {trial.seed} | {trial.steps:,} | {machine} | {scores} |")
    return "\n".join(lines)
