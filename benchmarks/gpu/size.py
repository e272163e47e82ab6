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
    training_seconds: float = 4.0
    pong_seconds: float = 150.0
    pong_seeds: int = 2
    scaling_seconds: float = 30.0
    scaling_consoles: tuple[int, ...] = (128, 512, 2048)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each agent, what to lay over the check's own settings."""


_SMALL_GAME = {
    "preset": "none",
    "num_envs": 2,
    "encoder": {"name": "nature", "channels": [2, 2, 2], "features": 8},
    "batch_size": 4,
    "eval_max_steps": 2,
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
    training_seconds=0.05,
    pong_seconds=0.5,
    pong_seeds=1,
    scaling_seconds=0.5,
    scaling_consoles=(1, 2),
    settings={
        "ppo": _SMALL_GAME | {"rollout_steps": 8, "epochs": 1},
        "dqn": _SMALL_GAME | _SMALL_REPLAY,
        "iqn": _SMALL_GAME | _SMALL_REPLAY,
        "sac": _SMALL_REPLAY | {"num_envs": 2, "batch_size": 4},
    },
)
