"""Training steps a second on Pong, with equal networks, batch sizes, slots, threads and numbers of updates.

Both sides compute in fp32. Reverie's clock covers all of rv.train with its checkpoint, but no evaluation.
"""

from benchmarks.results import Arm
from benchmarks.trials import PEER, REVERIE, pairs, run_arms, typical

SEEDS = 2
ENV = "PongNoFrameskip-v4"
PLAIN = {
    "preset": "none",
    "normalize_obs": False,
    "normalize_reward": False,
    "eval_episodes": 0,
    "gamma": 0.99,
    "encoder": {"features": 512},
    "hidden": [],
    "clip_reward": True,
    "precision": "fp32",
}
SHARED = {
    "dqn": {"steps": 6000, "num_envs": 4, "threads": 2, "batch_size": 32},
    "ppo": {"steps": 16_384, "num_envs": 8, "threads": 2, "batch_size": 256},
}
OURS = {
    "dqn": {
        "warmup_steps": 100,
        "updates_per_step": 0.25,
        "n_step": 1,
        "network": "single-q",
        "target_every": 1000,
    },
    "ppo": {"rollout_steps": 1024, "epochs": 4},
}
THEIRS = {
    "dqn": {"learning_starts": 100, "train_freq": 1, "target_update_interval": 1000, "buffer_size": 10_000},
    "ppo": {"n_steps": 128, "n_epochs": 4},
}


def measure(seeds: int = SEEDS) -> list[Arm]:
    arms = []
    for agent, shared in SHARED.items():
        arms.append(Arm(library=REVERIE, agent=agent, env=ENV, settings=shared | PLAIN | OURS[agent]))
        arms.append(Arm(library=PEER, agent=agent, env=ENV, settings=shared | THEIRS[agent]))
    return run_arms(arms, range(seeds))


def report(arms: list[Arm]) -> str:
    lines = ["| Agent | Threads | Reverie, by seed | Stable-Baselines3, by seed | Ratio |", "|---" * 5 + "|"]
    for ours, peer in pairs(arms):
        speeds = [" / ".join(f"{t.steps / t.seconds:,.0f}" for t in arm.trials) for arm in (ours, peer)]
        ratio = typical(peer, "seconds") / typical(ours, "seconds")
        lines.append(f"| {ours.agent} | {ours.settings['threads']} | {' | '.join(speeds)} | {ratio:.2f}x |")
    return "\n".join(lines)
