"""Training steps a second on HalfCheetah-v5, with both libraries at Stable-Baselines3's default settings.

Networks, batch sizes and the number of updates are equal, so the ratio is the engine's and not a
preset's. Reverie's clock covers all of rv.train, without evaluation.
"""

from benchmarks.results import Arm
from benchmarks.trials import PEER, REVERIE, pairs, run_arms, typical

SEEDS = 3
ENV = "HalfCheetah-v5"
PLAIN = {
    "preset": "none",
    "normalize_obs": False,
    "normalize_reward": False,
    "eval_episodes": 0,
    "gamma": 0.99,
}
SHARED = {
    "ppo": {"steps": 12_288, "num_envs": 1, "threads": 1},
    "sac": {"steps": 1_200, "num_envs": 1, "threads": 2},
}
AS_THE_PEER = {
    "ppo": {
        "hidden": [64, 64],
        "activation": "tanh",
        "network": "separate",
        "rollout_steps": 2048,
        "batch_size": 64,
        "epochs": 10,
        "lr": 3e-4,
        "gae_lambda": 0.95,
        "max_grad_norm": 0.5,
    },
    "sac": {
        "hidden": [256, 256],
        "layer_norm": False,
        "batch_size": 256,
        "updates_per_step": 1,
        "warmup_steps": 100,
        "n_step": 1,
        "lr": 3e-4,
        "tau": 0.005,
        "temperature": 1.0,
    },
}


def measure(seeds: int = SEEDS) -> list[Arm]:
    arms = []
    for agent, shared in SHARED.items():
        arms.append(Arm(library=REVERIE, agent=agent, env=ENV, settings=shared | PLAIN | AS_THE_PEER[agent]))
        arms.append(Arm(library=PEER, agent=agent, env=ENV, settings=shared))
    return run_arms(arms, range(seeds))


def report(arms: list[Arm]) -> str:
    lines = ["| Agent | Threads | Reverie, by seed | Stable-Baselines3, by seed | Ratio |", "|---" * 5 + "|"]
    for ours, peer in pairs(arms):
        speeds = [" / ".join(f"{t.steps / t.seconds:,.0f}" for t in arm.trials) for arm in (ours, peer)]
        ratio = typical(peer, "seconds") / typical(ours, "seconds")
        lines.append(f"| {ours.agent} | {ours.settings['threads']} | {' | '.join(speeds)} | {ratio:.2f}x |")
    return "\n".join(lines)
