"""How large a check is. The tiny one tries the check's own logic, and needs no card."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Size:
    device: str = "cuda"
    tests: str = "tests"
    games: tuple[str, ...] = ("pong", "breakout", "seaquest")
    consoles: tuple[int, ...] = (256, 1024, 4096, 16_384)
    consoles_per_block: tuple[int, ...] = (1, 4, 32)
    ale_consoles: int = 64
    """ale-py takes a tenth of a second to open each."""
    emulating_seconds: float = 0.3
    smoke_consoles: int = 4096
    training_steps: int | None = None
    """In place of what each part would take."""
    every_choice: int = 1
    pong_seeds: tuple[int, ...] = (100, 101, 102)
    scored_games: int = 100
    scaling_seconds: float = 30.0
    scaling_consoles: tuple[int, ...] = (128, 512, 2048)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each agent, and for each env, what to lay over the check's own settings."""


_SMALL_RUN = {
    "preset": "none",
    "num_envs": 2,
    "batch_size": 4,
}
_SMALL_PONG = {
    "encoder": {"name": "nature", "channels": [2, 2, 2], "features": 8},
    "env_kwargs": {"max_frames": 16},
}
_SMALL_REPLAY = {"warmup_steps": 8, "storage.capacity": 64, "updates_per_step": 0.5, "hidden": [8]}

TINY = Size(
    device="cpu",
    tests="tests/core",
    games=("pong",),
    consoles=(1, 2),
    consoles_per_block=(1, 2),
    ale_consoles=2,
    emulating_seconds=0.01,
    smoke_consoles=2,
    training_steps=400,
    every_choice=4,
    pong_seeds=(0,),
    scored_games=1,
    scaling_seconds=0.5,
    scaling_consoles=(1, 2),
    settings={
        "atari/pong": _SMALL_PONG,
        "ppo": _SMALL_RUN | {"rollout_steps": 8, "epochs": 1},
        "dqn": _SMALL_RUN | _SMALL_REPLAY,
        "iqn": _SMALL_RUN | _SMALL_REPLAY | {"steps": 40},
        "sac": _SMALL_REPLAY | {"num_envs": 2, "batch_size": 4},
    },
)
