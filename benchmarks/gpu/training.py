"""Steps a second of training on Pong with the presets `atari-gpu`, with graphs and without.

ale-py has fewer consoles, since it is slow to open them and gains nothing from more.
"""

from collections.abc import Iterator

from benchmarks.gpu.runs import PONG, arm_of, speed, time_training
from benchmarks.gpu.size import Size
from benchmarks.results import Arm

EMULATORS = {"native": "Reverie's, on the GPU", "ale": "ale-py, on the host"}
STEPS = {"ppo": 2**19, "dqn": 2**17}


def measure(size: Size) -> Iterator[Arm]:
    for backend, label in EMULATORS.items():
        settings = {"preset": "atari-gpu", "env_kwargs": {"backend": backend}}
        fewer = {"num_envs": size.ale_consoles} if backend == "ale" else {}
        for agent, steps in STEPS.items():
            for capture in (True, False):
                arm = arm_of(agent, PONG, size, label, capture=capture, **settings, **fewer)
                yield time_training(arm, size, steps // 2 if fewer else steps)


def report(arms: list[Arm]) -> str:
    lines = ["| Agent | Emulator | Captured | Not captured | Ratio |", "|---" * 5 + "|"]
    for captured, plain in zip(arms[::2], arms[1::2], strict=False):
        cells = f"{speed(captured):,.0f} | {speed(plain):,.0f} | {speed(captured) / speed(plain):.1f}x"
        lines.append(f"| {captured.agent} | {captured.label} | {cells} |")
    return "\n".join(lines)
