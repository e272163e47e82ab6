"""`reverie train iqn atari/pong` on the GPU, from a warm cache. The final policy plays 100 games."""

from collections.abc import Iterator

import reverie as rv
from benchmarks.gpu.runs import PONG, arm_of, train_and_score
from benchmarks.gpu.size import Size
from benchmarks.results import Arm


def measure(size: Size) -> Iterator[Arm]:
    rv.make_env(PONG, device=size.device).reset(0)
    for seed in size.pong_seeds:
        yield train_and_score(arm_of("iqn", PONG, size), seed, size)


def report(arms: list[Arm]) -> str:
    lines = ["| Seed | Steps | Seconds | Final policy, 100 games |", "|---" * 4 + "|"]
    for (trial,) in (arm.trials for arm in arms):
        lines.append(f"| {trial.seed} | {trial.steps:,} | {trial.seconds:.0f} | {trial.score:.2f} |")
    return "\n".join(lines)
