"""Pong's return against steps and seconds, at three numbers of consoles. All else is as in the presets."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.gpu.runs import PONG, arm_of, train_and_score
from benchmarks.gpu.size import Size
from benchmarks.results import Arm


def measure(size: Size) -> Iterator[Arm]:
    for agent in ("dqn", "ppo"):
        for count in size.scaling_consoles:
            arm = arm_of(agent, PONG, size)
            arm.settings["num_envs"] = count
            yield train_and_score(arm, 0, size, seconds=size.scaling_seconds)


def report(arms: list[Arm]) -> str:
    lines = ["| Agent | Consoles | Seconds | Steps | Final policy |", "|---" * 5 + "|"]
    for arm in arms:
        (trial,) = arm.trials
        cells = f"{arm.settings['num_envs']:,} | {trial.seconds:.0f} | {trial.steps:,} | {trial.score:.1f}"
        lines.append(f"| {arm.agent} | {cells} |")
    return "\n".join(lines)


def plot(arms: list[Arm], path: Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for column, (panel, name) in enumerate(zip(panels, ["Steps", "Seconds"], strict=True)):
        for arm in arms:
            curve = np.reshape(arm.trials[0].curve, (-1, 3))
            label = f"{arm.agent}, {arm.settings['num_envs']:,} consoles"
            panel.plot(curve[:, column], curve[:, 2], "-" if arm.agent == "ppo" else "--", label=label)
        panel.set_xlabel(name)
    panels[0].set_ylabel("Return of the training games")
    panels[1].legend(fontsize="small")
    figure.savefig(path, dpi=100)
