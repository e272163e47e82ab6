"""Steps a second of training on Pong with the presets for a card, with graphs and without.

ale-py has fewer consoles, since it is slow to open them and gains nothing from more.
"""

from benchmarks.gpu.runs import PONG, arm_of, time_training
from benchmarks.gpu.size import Size
from benchmarks.results import Arm

EMULATORS = {"native": "Reverie's, on the card", "ale": "ale-py, on the host"}


def measure(size: Size) -> list[Arm]:
    arms = []
    for agent in ("ppo", "dqn"):
        for backend, label in EMULATORS.items():
            settings = {"preset": "atari-gpu", "env_kwargs": {"backend": backend}}
            fewer = {"num_envs": size.ale_consoles} if backend == "ale" else {}
            for capture in (True, False):
                arm = arm_of(agent, PONG, size, label, capture=capture, **settings, **fewer)
                arms.append(time_training(arm, size))
    return arms


def report(arms: list[Arm]) -> str:
    lines = ["| Agent | Emulator | Captured | Not captured | Ratio |", "|---" * 5 + "|"]
    for pair in zip(arms[::2], arms[1::2], strict=True):
        captured, plain = (arm.trials[0].steps / arm.trials[0].seconds for arm in pair)
        cells = f"{captured:,.0f} | {plain:,.0f} | {captured / plain:.1f}x"
        lines.append(f"| {pair[0].agent} | {pair[0].label} | {cells} |")
    return "\n".join(lines)
