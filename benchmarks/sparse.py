"""PPO on MountainCar-v0, where every step costs 1 until the flag, alone and with a bonus.

Both have the preset for sparse rewards. A seed succeeds if its policy arrives in 90 of 100 new episodes.
"""

import statistics
import tempfile
import time

import reverie as rv
from benchmarks.ours import read_curve
from benchmarks.results import Arm, Trial, thin
from benchmarks.trials import REVERIE, per_seed

SEEDS = 5
SETTINGS = {"preset": "minigrid", "steps": 80_000, "threads": 1, "eval_episodes": 100}
TIME_LIMIT = 200
BONUSES = ("rnd", "none")


def measure(seeds: int = SEEDS) -> list[Arm]:
    arms = []
    for name in BONUSES:
        settings = SETTINGS | {"intrinsic": name}
        arms.append(Arm(library=REVERIE, agent="ppo", env="MountainCar-v0", label=name, settings=settings))
        arms[-1].trials = [run_trial(arms[-1], seed) for seed in range(seeds)]
    return arms


def run_trial(arm: Arm, seed: int) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run = rv.train(arm.agent, arm.env, seed=seed, out=folder, quiet=True, **arm.settings)
        seconds = round(time.perf_counter() - began, 3)
        curve = thin(read_curve(run.path))
    score = rv.evaluate(run.policy, episodes=100, seed=1000 + seed)
    arrived = statistics.mean(length < TIME_LIMIT for length in score.lengths)
    print(arm.label, seed, f"{arrived:.0%} arrive", flush=True)
    steps = run.summary["steps"]
    return Trial(
        seed=seed, steps=steps, seconds=seconds, score=score.mean, reached=arrived >= 0.9, curve=curve
    )


def report(arms: list[Arm]) -> str:
    lines = ["| `intrinsic` | Steps | Return by seed | Seeds that succeed |", "|---" * 4 + "|"]
    for arm in arms:
        succeeded = f"{sum(bool(trial.reached) for trial in arm.trials)} of {len(arm.trials)}"
        returns = per_seed(arm, "score", ".0f")
        lines.append(f"| `{arm.label}` | {arm.settings['steps']:,} | {returns} | {succeeded} |")
    return "\n".join(lines)
