"""Frames a second of the whole env step under random actions, beside ale-py's vector env on all cores.

Each batch first plays 100 steps, so that its consoles have drifted apart.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import ale_py
import torch

import reverie as rv
from benchmarks.gpu.size import Size
from benchmarks.results import Arm, Trial
from benchmarks.trials import REVERIE
from reverie.core.devices import usable_cores
from reverie.envs.atari.games import FRAME_SKIP

DRIFTING_STEPS = 100
ALE = "ale-py"


def measure(size: Size) -> Iterator[Arm]:
    for game in size.games:
        yield _ale(game, size)
        played = drifted(game, max(size.consoles), size)
        for count in size.consoles:
            for shape in size.consoles_per_block:
                yield time_ours(game, count, shape, played, size)


def drifted(game: str, count: int, size: Size) -> dict[str, Any]:
    env = _open(game, count, size)
    env.reset(0)
    for _ in range(DRIFTING_STEPS):
        env.step(torch.randint(env.spec.action_space.n, [count], device=size.device))
    return dict(env.state_dict())


def _open(game: str, count: int, size: Size, **options: int) -> Any:
    return rv.make_env(f"atari/{game}", num_envs=count, device=size.device, backend="native", **options)


def time_ours(game: str, count: int, shape: int | None, played: dict[str, Any], size: Size) -> Arm:
    env = _open(game, count, size, **{} if shape is None else {"consoles_per_block": shape})
    env.load_state_dict(
        {
            "game": game,
            "stacks": played["stacks"][:count],
            "consoles": {name: field[:count] for name, field in played["consoles"].items()},
            "slots": {name: field[:count] for name, field in played["slots"].items()},
        }
    )

    def step() -> None:
        # Reading a result waits for the GPU.
        env.step(torch.randint(env.spec.action_space.n, [count], device=size.device)).reward[0].item()

    settings = {"num_envs": count, "consoles_per_block": shape}
    return Arm(
        library=REVERIE, agent="random", env=game, settings=settings, trials=[_time(step, count, size)]
    )


def _ale(game: str, size: Size) -> Arm:
    count = size.ale_consoles
    env = ale_py.AtariVectorEnv(game, count, num_threads=usable_cores(), use_fire_reset=False)
    env.reset()

    def step() -> None:
        env.step(env.action_space.sample())

    for _ in range(DRIFTING_STEPS):
        step()
    settings = {"num_envs": count, "threads": usable_cores()}
    return Arm(library=ALE, agent="random", env=game, settings=settings, trials=[_time(step, count, size)])


def _time(step: Callable[[], None], count: int, size: Size) -> Trial:
    step()
    began = time.perf_counter()
    steps = 0
    while (seconds := time.perf_counter() - began) < size.emulating_seconds or not steps:
        step()
        steps += count
    return Trial(seed=0, steps=steps, seconds=round(seconds, 5))


def _frames(arm: Arm) -> float:
    return FRAME_SKIP * arm.trials[0].steps / arm.trials[0].seconds


def report(arms: list[Arm]) -> str:
    peers = {arm.env: _frames(arm) for arm in arms if arm.library == ALE}
    rows: dict[tuple[str, int], dict[int, float]] = {}
    for arm in arms:
        if arm.library == REVERIE:
            speeds = rows.setdefault((arm.env, arm.settings["num_envs"]), {})
            speeds[arm.settings["consoles_per_block"]] = _frames(arm)
    shapes = [f"{shape} a block" for shape in next(iter(rows.values()))]
    header = ["Game", "Consoles", *shapes, "ale-py", "Best beside ale-py"]
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    for (game, count), speeds in rows.items():
        cells = " | ".join(f"{speed:,.0f}" for speed in [*speeds.values(), peers[game]])
        lines.append(f"| {game} | {count:,} | {cells} | {max(speeds.values()) / peers[game]:.1f}x |")
    return "\n".join(lines)
