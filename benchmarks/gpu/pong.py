"""Seconds until the last 20 training games of Pong average 18. That policy then plays 20 new games."""

from benchmarks.gpu.runs import PONG, arm_of, follow_returns
from benchmarks.gpu.size import Size
from benchmarks.results import Arm
from benchmarks.trials import per_seed

TARGET = 18


def measure(size: Size) -> list[Arm]:
    arm = arm_of("ppo", PONG, size)
    for seed in range(size.pong_seeds):
        follow_returns(arm, seed, size.pong_seconds, TARGET)
    return [arm]


def report(arms: list[Arm]) -> str:
    lines = ["| Agent | Seconds by seed | Steps by seed | 20 new games |", "|---" * 4 + "|"]
    for arm in arms:
        cells = [per_seed(arm, "seconds", ".0f"), per_seed(arm, "steps", ","), per_seed(arm, "score", ".1f")]
        lines.append(f"| {arm.agent} | {' | '.join(cells)} |")
    return "\n".join(lines)
