"""Preprocessed steps a second under random actions, beside ale-py's vector env and EnvPool.

All three have a thread for each core, the same protocol and the same actions, and take turns in one process.
Memory is what that process grows by when the consoles are opened and played.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import ale_py
import envpool
import numpy as np
import psutil
import torch

import reverie as rv
from benchmarks.results import Arm, Trial
from benchmarks.trials import REVERIE, typical
from reverie.core.devices import usable_cores

SEEDS = 3
GAMES = (
    "pong",
    "breakout",
    "ms_pacman",
    "seaquest",
    "qbert",
    "space_invaders",
    "montezuma_revenge",
    "enduro",
)
STEPS_A_TURN = {16: 150, 256: 10, 4096: 2}
PEERS_GAMES_AT_4096 = ("seaquest",)
"""A peer takes a tenth of a second to open each console, so all eight games would take it an hour."""

Stepper = Callable[[np.ndarray], Any]


def _reverie(game: str, count: int) -> Stepper:
    env = rv.make_env(f"atari/{game}", num_envs=count, backend="native")
    env.reset(0)
    return lambda actions: env.step(torch.from_numpy(actions))


def _ale(game: str, count: int) -> Stepper:
    env = ale_py.AtariVectorEnv(game, count, num_threads=usable_cores(), use_fire_reset=False)
    env.reset()
    return env.step


def _envpool(game: str, count: int) -> Stepper:
    name = f"{game.title().replace('_', '')}-v5"
    env = envpool.make_gymnasium(name, num_envs=count, num_threads=usable_cores(), use_fire_reset=False)
    env.reset()
    return env.step


LIBRARIES = {REVERIE: _reverie, "ale-py": _ale, "envpool": _envpool}


def measure(seeds: int = SEEDS) -> list[Arm]:
    arms = []
    for count in STEPS_A_TURN:
        for game in GAMES:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                arms += process.submit(race, game, count, seeds).result()
    return arms


def race(game: str, count: int, turns: int) -> list[Arm]:
    choices = rv.make_env(f"atari/{game}").spec.action_space.n
    actions = np.random.default_rng(0).integers(choices, size=(turns + 1, STEPS_A_TURN[count], count))
    process = psutil.Process()
    arms = []
    steppers = []
    sizes = []
    for library in LIBRARIES if count < 4096 or game in PEERS_GAMES_AT_4096 else [REVERIE]:
        # What a library needs once is not a console's.
        LIBRARIES[library](game, 1)
        before = process.memory_info().rss
        steppers.append(LIBRARIES[library](game, count))
        for action in actions[0]:
            steppers[-1](action)
        sizes.append((process.memory_info().rss - before) / count)
        arms.append(Arm(library=library, agent="random", env=game, settings={"num_envs": count}))
    for turn in range(turns):
        for arm, step, size in zip(arms, steppers, sizes, strict=True):
            seconds = time_steps(step, actions[turn + 1])
            measures = {"bytes_each": round(size)}
            arm.trials.append(Trial(seed=turn, steps=actions[0].size, seconds=seconds, measures=measures))
    return arms


def time_steps(step: Stepper, actions: np.ndarray) -> float:
    began = time.perf_counter()
    for action in actions:
        step(action)
    return round(time.perf_counter() - began, 5)


def report(arms: list[Arm]) -> str:
    lines = ["| Consoles | Game | Reverie | ale-py | EnvPool | Ratio to the faster |", "|---" * 6 + "|"]
    counts = dict.fromkeys(arm.settings["num_envs"] for arm in arms)
    for count in counts:
        ratios = []
        for game in GAMES:
            raced = [arm for arm in arms if (arm.env, arm.settings["num_envs"]) == (game, count)]
            ours, *peers = speeds = [arm.trials[0].steps / typical(arm, "seconds") for arm in raced]
            cells = [f"{speed:,.0f}" for speed in speeds]
            if peers:
                ratios.append(ours / max(peers))
                cells.append(f"{ratios[-1]:.2f}x")
            lines.append(f"| {count:,} | {game} | {' | '.join(cells + [''] * (4 - len(cells)))} |")
        if len(ratios) > 1:
            lines.append(
                f"| {count:,} | geometric mean | | | | **{statistics.geometric_mean(ratios):.2f}x** |"
            )
    if 4096 in counts:
        lines += ["", f"Memory for each of 4,096 consoles: {_memory(arms)}."]
    return "\n".join(lines)


def _memory(arms: list[Arm]) -> str:
    largest = [arm for arm in arms if arm.settings["num_envs"] == 4096 and arm.env in PEERS_GAMES_AT_4096]
    return ", ".join(f"{arm.library} {arm.trials[0].measures['bytes_each'] / 1e3:,.0f} kB" for arm in largest)
