"""The one format in which every benchmark keeps its settings, per-seed scores and thinned curves."""

import json
import platform
import re
import time
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reverie.core.devices import usable_cores
from reverie.hub import recorded

FOLDER = Path(__file__).parent / "results"
VERSION = 1
CURVE_POINTS = 50
PACKAGES = ("reverie-rl", "torch", "gymnasium", "stable-baselines3")


@dataclass(kw_only=True)
class Trial:
    """One seed of one arm."""

    seed: int
    steps: int
    seconds: float
    score: float | None = None
    """The final policy's mean return on fresh episodes."""
    reached: bool | None = None
    """Whether it met the benchmark's target. If not, `steps` and `seconds` are the whole budget's."""
    curve: list[list[float]] = field(default_factory=list)
    """Points of steps, seconds and return."""
    measures: dict[str, float] = field(default_factory=dict)


@dataclass(kw_only=True)
class Arm:
    """One library, agent and env, with the settings that repeat it."""

    library: str
    agent: str
    env: str
    settings: dict[str, Any]
    label: str = ""
    trials: list[Trial] = field(default_factory=list)


def thin(curve: list[list[float]]) -> list[list[float]]:
    """At most 50 evenly spread points, the first and the last among them."""
    kept = np.unique(np.linspace(0, len(curve) - 1, min(len(curve), CURVE_POINTS)).round().astype(int))
    return [[int(curve[index][0]), round(curve[index][1], 3), round(curve[index][2], 3)] for index in kept]


def save(name: str, method: str, arms: list[Arm], folder: Path = FOLDER) -> Path:
    record = {
        "version": VERSION,
        "name": name,
        "method": method,
        "date": time.strftime("%Y-%m-%d"),
        "machine": machine(),
        "versions": {package: metadata.version(package) for package in PACKAGES},
        "arms": [asdict(arm) for arm in arms],
    }
    return write(_path(name, folder), record)


def write(path: Path, record: dict[str, Any]) -> Path:
    # A list of numbers goes on one line, so that a curve reads as a table.
    text = re.sub(
        r"\[[-+\de.,\s]+\]", lambda match: json.dumps(json.loads(match[0])), json.dumps(record, indent=1)
    )
    path.write_text(text + "\n", encoding="utf-8")
    return path


def stored(folder: Path = FOLDER) -> list[str]:
    shipped = recorded.REPEATABLE if folder == FOLDER else ()
    # The GPU check keeps a record of its own here.
    return sorted({*shipped, *(path.stem for path in folder.glob("*.json"))} - {"gpu"})


def _path(name: str, folder: Path) -> Path:
    """Those that `reverie hub` reads lie in the package."""
    is_shipped = folder == FOLDER and name in recorded.REPEATABLE
    return (recorded.FOLDER if is_shipped else folder) / f"{name}.json"


def load(name: str, folder: Path = FOLDER) -> list[Arm]:
    return arms_in(json.loads(_path(name, folder).read_text(encoding="utf-8")))


def arms_in(record: dict[str, Any]) -> list[Arm]:
    return [Arm(**arm | {"trials": [Trial(**trial) for trial in arm["trials"]]}) for arm in record["arms"]]


def machine() -> dict[str, Any]:
    return {"processor": _processor(), "cores": usable_cores()}


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{match[1] if match else platform.processor()} ({torch.backends.cpu.get_cpu_capability()})"
