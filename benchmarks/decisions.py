"""Milliseconds for one decision of `player.predict`, on one thread, over an episode of Pendulum-v1.

Every planner has its default settings and a model that was fitted on 300 random steps.
"""

import statistics
import tempfile
import time

import gymnasium
import torch

import reverie as rv
from benchmarks.results import Arm, Trial
from benchmarks.trials import REVERIE, run_arms

SEEDS = 2
ENV = "Pendulum-v1"
FITTED = {"preset": "none", "steps": 300, "warmup_steps": 300, "eval_episodes": 0, "quiet": True}
ARMS = [
    ("mpc, cem", "mpc", {}),
    ("mpc, mppi", "mpc", {"planner": "mppi"}),
    ("mpc, random-shooting", "mpc", {"planner": "random-shooting"}),
    ("mpc, lqr", "mpc", {"planner": "lqr"}),
    ("mpc, cem, model gp", "mpc", {"model": "gp"}),
    ("pets", "pets", {}),
    ("ilqr", "ilqr", {}),
]


def measure(seeds: int = SEEDS) -> list[Arm]:
    arms = [
        Arm(library=REVERIE, agent=agent, env=ENV, label=label, settings=FITTED | own)
        for label, agent, own in ARMS
    ]
    return run_arms(arms, range(seeds), run_trial)


def run_trial(arm: Arm, seed: int) -> Trial:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        player = rv.train(arm.agent, arm.env, seed=seed, out=folder, **arm.settings).policy.player()
    env = gymnasium.make(arm.env)
    obs, _ = env.reset(seed=seed)
    times = []
    over = False
    while not over:
        began = time.perf_counter()
        action = player.predict(obs)
        times.append(time.perf_counter() - began)
        obs, _, _, over, _ = env.step(action)
    measures = {"median_ms": 1000 * statistics.median(times), "slowest_ms": 1000 * max(times)}
    return Trial(seed=seed, steps=len(times), seconds=round(sum(times), 3), measures=measures)


def report(arms: list[Arm]) -> str:
    lines = ["| Planner | Median ms, by seed | Slowest ms, by seed |", "|---" * 3 + "|"]
    for arm in arms:
        cells = [
            " / ".join(f"{trial.measures[name]:.1f}" for trial in arm.trials)
            for name in ("median_ms", "slowest_ms")
        ]
        lines.append(f"| {arm.label} | {' | '.join(cells)} |")
    return "\n".join(lines)
