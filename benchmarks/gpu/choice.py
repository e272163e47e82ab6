"""Steps a second on the GPU and on one of the host's cores, for the sizes between which `auto` chooses."""

from collections.abc import Iterator
from typing import Any

from benchmarks.gpu.runs import arm_of, speed, time_training
from benchmarks.gpu.size import Size
from benchmarks.results import Arm


def _sac(width: int) -> tuple[str, str, str, int, dict[str, Any]]:
    settings = {"hidden": [width, width], "batch_size": 256, "num_envs": 16, "warmup_steps": 160}
    return f"SAC, two layers of {width}", "sac", "Pendulum-v1", 4000 if width < 512 else 1200, settings


def _ppo(slots: int) -> tuple[str, str, str, int, dict[str, Any]]:
    settings = {"num_envs": slots, "rollout_steps": 32 * slots, "batch_size": 8 * slots}
    return f"PPO, {slots:,} slots", "ppo", "CartPole-v1", 32 * 32 * slots, settings


CASES = [*map(_sac, (64, 128, 256, 512)), *map(_ppo, (16, 64, 256, 1024, 4096))]


def measure(size: Size) -> Iterator[Arm]:
    for label, agent, env, steps, settings in CASES[:: size.every_choice]:
        for device in (size.device, "cpu"):
            arm = arm_of(agent, env, size, label, preset="none", device=device, threads=1, **settings)
            yield time_training(arm, size, steps)


def report(arms: list[Arm]) -> str:
    lines = ["| Steps a second | GPU | One core | Ratio |", "|---" * 4 + "|"]
    for gpu, cpu in zip(arms[::2], arms[1::2], strict=False):
        lines.append(
            f"| {gpu.label} | {speed(gpu):,.0f} | {speed(cpu):,.0f} | {speed(gpu) / speed(cpu):.2f}x |"
        )
    return "\n".join(lines)
