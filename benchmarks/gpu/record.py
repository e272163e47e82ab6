"""gpu.json: the parts that have been measured on one card."""

import json
import time
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import results
from benchmarks.results import Arm

NAME = "gpu.json"
PACKAGES = ("torch", "numba", "numba-cuda", "ale-py")


def read(folder: Path) -> dict[str, Any]:
    path = folder / NAME
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {"device": None, "parts": {}}


def add(folder: Path, device: str, part: str, method: str, seconds: float, arms: list[Arm]) -> None:
    """Figures from two cards do not mix, so another card's parts make way."""
    stored = read(folder)
    parts = stored["parts"] if stored["device"] == device else {}
    parts[part] = {
        "method": method,
        "date": time.strftime("%Y-%m-%d"),
        "machine": results.machine(),
        "versions": {package: metadata.version(package) for package in PACKAGES},
        "seconds": round(seconds),
        "arms": [asdict(arm) for arm in arms],
    }
    folder.mkdir(parents=True, exist_ok=True)
    results.write(folder / NAME, {"version": results.VERSION, "device": device, "parts": parts})


def arms_of(folder: Path) -> dict[str, list[Arm]]:
    return {name: results.arms_in(part) for name, part in read(folder)["parts"].items()}
