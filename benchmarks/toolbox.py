"""The smaller agents on the classic tasks, with a preset if there is one and else with their defaults.

The score is the final policy's, over 100 new episodes.
"""

import statistics

from benchmarks.results import Arm
from benchmarks.trials import REVERIE, per_seed, run_arms

SEEDS = 3
STEPS = {
    ("ddpg", "Pendulum-v1"): 10_000,
    ("td3", "Pendulum-v1"): 10_000,
    ("a2c", "CartPole-v1"): 100_000,
    ("ppg", "CartPole-v1"): 100_000,
    ("daac", "CartPole-v1"): 100_000,
    ("sac-discrete", "CartPole-v1"): 50_000,
}
SHARED = {"eval_episodes": 100, "threads": 1}


def measure(seeds: int = SEEDS) -> list[Arm]:
    arms = [
        Arm(library=REVERIE, agent=agent, env=env, settings=SHARED | {"steps": steps})
        for (agent, env), steps in STEPS.items()
    ]
    return run_arms(arms, range(seeds))


def report(arms: list[Arm]) -> str:
    lines = ["| Agent | Task | Steps | Return by seed | Mean |", "|---" * 5 + "|"]
    for arm in arms:
        mean = statistics.mean(trial.score for trial in arm.trials)
        scores = f"{per_seed(arm, 'score', '.0f')} | {mean:.0f}"
        lines.append(f"| {arm.agent} | {arm.env} | {arm.settings['steps']:,} | {scores} |")
    return "\n".join(lines)
