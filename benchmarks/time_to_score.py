"""Seconds and real steps to a score: Reverie's presets beside Stable-Baselines3 with the Zoo's settings.

Both sides evaluate on 20 new episodes and stop at the first mean that meets the target. Reverie's
clock covers all of rv.train. The peer's leaves out its evaluations. Neither counts importing PyTorch.
"""

import statistics

from benchmarks.results import Arm
from benchmarks.trials import PEER, REVERIE, pairs, per_seed, run_arms, typical

SEEDS = 5
THREADS = 1
ZOO = {
    ("ppo", "CartPole-v1", 475): {
        "steps": 100_000,
        "num_envs": 8,
        "eval_every": 1024,
        "n_steps": 32,
        "batch_size": 256,
        "n_epochs": 20,
        "gamma": 0.98,
        "gae_lambda": 0.8,
        "learning_rate": "lin_0.001",
        "clip_range": "lin_0.2",
    },
    ("dqn", "CartPole-v1", 475): {
        "steps": 50_000,
        "num_envs": 1,
        "eval_every": 1024,
        "policy_kwargs": {"net_arch": [256, 256]},
        "learning_rate": 2.3e-3,
        "batch_size": 64,
        "buffer_size": 100_000,
        "learning_starts": 1000,
        "target_update_interval": 10,
        "train_freq": 256,
        "gradient_steps": 128,
        "exploration_fraction": 0.16,
        "exploration_final_eps": 0.04,
    },
    ("sac", "Pendulum-v1", -200): {"steps": 20_000, "num_envs": 1, "eval_every": 250, "learning_rate": 1e-3},
}


def measure(seeds: int = SEEDS) -> list[Arm]:
    arms = []
    for (agent, env, target), zoo in ZOO.items():
        shared = {"target_return": target, "threads": THREADS}
        arms.append(Arm(library=REVERIE, agent=agent, env=env, settings=shared))
        arms.append(Arm(library=PEER, agent=agent, env=env, settings=shared | zoo))
    return run_arms(arms, range(seeds))


def report(arms: list[Arm]) -> str:
    lines = [
        "| Task | Library | Seconds by seed | Real steps by seed | Final return | Sooner |",
        "|---" * 6 + "|",
    ]
    ratios = []
    for ours, peer in pairs(arms):
        ratios.append(typical(peer, "seconds") / typical(ours, "seconds"))
        for arm, ratio in [(ours, f"{ratios[-1]:.1f}x"), (peer, "")]:
            cells = [
                per_seed(arm, "seconds", ".1f"),
                per_seed(arm, "steps", ","),
                per_seed(arm, "score", ".0f"),
            ]
            lines.append(f"| {arm.agent} {arm.env} | {arm.library} | {' | '.join(cells)} | {ratio} |")
    return "\n".join([*lines, "", f"Geometric mean: {statistics.geometric_mean(ratios):.1f} times sooner."])
