"""Presets that have no peer beside them: PPO on LunarLander-v3, and the demo, Dyna on Pendulum-v1."""

from benchmarks.results import Arm
from benchmarks.trials import REVERIE, per_seed, run_arms

SEEDS = 2
SETTINGS = {
    ("ppo", "LunarLander-v3"): {"target_return": 230},
    ("dyna", "Pendulum-v1"): {"steps": 2000, "eval_episodes": 100},
}


def measure(seeds: int = SEEDS) -> list[Arm]:
    arms = [
        Arm(library=REVERIE, agent=agent, env=env, settings=own) for (agent, env), own in SETTINGS.items()
    ]
    return run_arms(arms, range(seeds))


def report(arms: list[Arm]) -> str:
    lines = ["| Task | Seconds by seed | Real steps by seed | Final return |", "|---" * 4 + "|"]
    for arm in arms:
        cells = [per_seed(arm, "seconds", ".0f"), per_seed(arm, "steps", ","), per_seed(arm, "score", ".0f")]
        lines.append(f"| {arm.agent} {arm.env} | {' | '.join(cells)} |")
    return "\n".join(lines)
