"""SAC's updates a second on Pendulum, with two layers of 256, batches of 256 and an update a step."""

from collections.abc import Iterator

from benchmarks.gpu.runs import arm_of, time_training
from benchmarks.gpu.size import Size
from benchmarks.results import Arm

SETTINGS = {"preset": "none", "hidden": [256, 256], "batch_size": 256, "updates_per_step": 1, "num_envs": 16}
WAYS = {
    "Not captured": {"capture": False},
    "Captured": {"capture": True},
    "Captured and compiled": {"capture": True, "compile": True},
}


def measure(size: Size) -> Iterator[Arm]:
    for label, way in WAYS.items():
        # Compiling for a CPU takes minutes, and tells nothing of a GPU.
        if size.device != "cpu" or "compile" not in way:
            yield time_training(arm_of("sac", "Pendulum-v1", size, label, **SETTINGS, **way), size, 3000)


def report(arms: list[Arm]) -> str:
    lines = ["| SAC | Updates a second |", "|---|---|"]
    lines += [
        f"| {arm.label} | {arm.trials[0].measures['updates'] / arm.trials[0].seconds:,.0f} |" for arm in arms
    ]
    return "\n".join(lines)
