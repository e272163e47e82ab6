"""Decisions a second under random actions, with 16 copies of CartPole-v1 on 16 processes, beside Gymnasium's
AsyncVectorEnv. The two take turns of two seconds. A reset is not a decision.
"""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch

import reverie as rv
from benchmarks.results import Arm, Trial
from benchmarks.trials import REVERIE, typical

SEEDS = 5
COPIES = 16
TURN_SECONDS = 2.0
CASES = [("any", 0.1), ("all", 0.0)]

Tick = Callable[[np.ndarray], int]
"""Takes the actions, and returns how many decisions came back."""


class SlowReset(gymnasium.Wrapper):
    def __init__(self, seconds: float) -> None:
        super().__init__(gymnasium.make("CartPole-v1", disable_env_checker=True))
        self.seconds = seconds

    def reset(self, **options: Any) -> Any:
        if self.seconds:
            time.sleep(self.seconds)
        return self.env.reset(**options)


def measure(seeds: int = SEEDS) -> list[Arm]:
    return [arm for wait, seconds in CASES for arm in race(wait, seconds, seeds)]


def race(wait: str, reset_seconds: float, turns: int) -> list[Arm]:
    build = partial(SlowReset, reset_seconds)
    settings = {"wait": wait, "reset_seconds": reset_seconds}
    arms = [
        Arm(library=name, agent="random", env="CartPole-v1", settings=settings)
        for name in (REVERIE, "gymnasium")
    ]
    with (
        closing(gymnasium.vector.AsyncVectorEnv([build] * COPIES)) as theirs,
        closing(rv.make_env(build, num_envs=COPIES, workers=COPIES, wait=wait)) as ours,
    ):
        for seed in range(turns):
            for arm, tick in zip(
                arms, (partial(_our_ticks, ours), partial(_their_ticks, theirs)), strict=True
            ):
                arm.trials.append(_take_turn(tick(seed), seed))
    return arms


def _our_ticks(env: Any, seed: int) -> Tick:
    env.reset(seed)

    def tick(actions: np.ndarray) -> int:
        step = env.step(torch.from_numpy(actions))
        return int((step.ready & ~step.first).sum())

    return tick


def _their_ticks(env: Any, seed: int) -> Tick:
    env.reset(seed=seed * COPIES)
    # CartPole pays 1 for a decision, and the tick of a reset pays 0.
    return lambda actions: int(env.step(actions)[1].sum())


def _take_turn(tick: Tick, seed: int) -> Trial:
    generator = np.random.default_rng(seed)
    decisions = 0
    began = time.perf_counter()
    while (seconds := time.perf_counter() - began) < TURN_SECONDS:
        decisions += tick(generator.integers(2, size=COPIES))
    return Trial(seed=seed, steps=decisions, seconds=round(seconds, 4))


def report(arms: list[Arm]) -> str:
    lines = [
        "| A reset takes | `wait` | Reverie, by turn | AsyncVectorEnv, by turn | Ratio |",
        "|---" * 5 + "|",
    ]
    for pair in zip(arms[::2], arms[1::2], strict=True):
        speeds = [" / ".join(f"{each.steps / each.seconds:,.0f}" for each in arm.trials) for arm in pair]
        ours, theirs = (typical(arm, "steps") / typical(arm, "seconds") for arm in pair)
        case = "{reset_seconds:g} s | {wait}".format(**pair[0].settings)
        lines.append(f"| {case} | {' | '.join(speeds)} | {ours / theirs:.2f}x |")
    return "\n".join(lines)
