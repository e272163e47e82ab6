"""Peak memory of a process that fills an Atari replay and saves it, and the time that a batch of 32 takes.

The replay is filled by repeating 200 real ticks of Pong. The peer's default buffer keeps whole stacks
twice, so it is measured at 100,000 transitions only, and is not saved.
"""

import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

import reverie as rv
from benchmarks.results import Arm, Trial
from benchmarks.trials import PEER, REVERIE, run_arms
from reverie.core import tree
from reverie.experiment import tensor_file

SEEDS = 1
ENV = "atari/pong"
SLOTS = 16
BATCHES = 500
SIZES = [(REVERIE, 100_000), (REVERIE, 1_000_000), (PEER, 100_000)]


def measure(seeds: int = SEEDS) -> list[Arm]:
    arms = [
        Arm(library=library, agent="dqn", env=ENV, settings={"capacity": size}) for library, size in SIZES
    ]
    return run_arms(arms, range(seeds), run_trial)


def run_trial(arm: Arm, seed: int) -> Trial:
    capacity = arm.settings["capacity"]
    env = rv.make_env(ENV, num_envs=SLOTS)
    actions = torch.zeros(SLOTS, dtype=torch.int64)
    ticks = [tree.clone(env.reset(seed)), *(tree.clone(env.step(actions)) for _ in range(199))]
    fill = _fill_ours if arm.library == REVERIE else _fill_peer
    before = _peak_gb()
    began = time.perf_counter()
    samplers = fill(env.spec, capacity, islice(cycle(ticks), capacity // SLOTS), actions)
    seconds = time.perf_counter() - began
    measures = {"peak_gb": _peak_gb(), "added_gb": _peak_gb() - before}
    measures |= {name: _milliseconds(sample) for name, sample in samplers.items()}
    rounded = {name: round(value, 3) for name, value in measures.items()}
    return Trial(seed=seed, steps=capacity, seconds=round(seconds, 3), measures=rounded)


def _fill_ours(spec: rv.Spec, capacity: int, steps: Any, actions: torch.Tensor) -> dict[str, Callable]:
    replay = rv.PrioritizedReplay(spec, capacity=capacity)
    for step in steps:
        replay.add(rv.Decision(actions), step)
    with tempfile.TemporaryDirectory() as folder:
        tensor_file.save(Path(folder, "replay.safetensors"), "checkpoint", replay.state_dict())
    return {"even_ms": partial(replay.sample_evenly, 32), "prioritized_ms": partial(replay.sample, 32)}


def _fill_peer(spec: rv.Spec, capacity: int, steps: Any, actions: torch.Tensor) -> dict[str, Callable]:
    from stable_baselines3.common.buffers import ReplayBuffer

    buffer = ReplayBuffer(capacity, spec.observation_space, spec.action_space, "cpu", SLOTS)
    for step in steps:
        frames = step.obs.numpy()
        buffer.add(frames, frames, actions.numpy(), step.reward.numpy(), np.zeros(SLOTS), [{}] * SLOTS)
    return {"even_ms": partial(buffer.sample, 32)}


def _peak_gb() -> float:
    """Linux counts it in KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def _milliseconds(sample: Callable[[], object]) -> float:
    began = time.perf_counter()
    for _ in range(BATCHES):
        sample()
    return 1000 * (time.perf_counter() - began) / BATCHES


def report(arms: list[Arm]) -> str:
    lines = [
        "| Library | Transitions | Peak GB | Of that, the replay | Even batch, ms | Prioritised batch, ms |"
    ]
    lines.append("|---" * 6 + "|")
    for arm in arms:
        for trial in arm.trials:
            names = ("peak_gb", "added_gb", "even_ms", "prioritized_ms")
            cells = [f"{trial.measures[name]:.2f}" if name in trial.measures else "" for name in names]
            lines.append(f"| {arm.library} | {trial.steps:,} | {' | '.join(cells)} |")
    return "\n".join(lines)
