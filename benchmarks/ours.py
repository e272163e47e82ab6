"""One trial of Reverie."""

import csv
import tempfile
import time
from pathlib import Path

import reverie as rv
from benchmarks.results import Arm, Trial, thin


def run_trial(arm: Arm, seed: int) -> Trial:
    """The clock covers all of `rv.train`: building, evaluating, logging, saving and plotting."""
    train = rv.train
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run = train(arm.agent, arm.env, seed=seed, out=folder, quiet=True, **arm.settings)
        seconds = time.perf_counter() - began
        curve = read_curve(run.path)
    summary = run.summary
    return Trial(
        seed=seed,
        steps=summary["steps"],
        seconds=round(seconds, 3),
        score=summary["eval_return"],
        reached=summary["stopped_by"] == "target_return" if "target_return" in arm.settings else None,
        curve=thin(curve),
    )


def read_curve(folder: Path) -> list[list[float]]:
    """The evaluations or, if there were none, the training returns."""
    with (folder / "metrics.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    column = "eval_return" if any(row.get("eval_return") for row in rows) else "return"
    return [[float(row[name]) for name in ("steps", "seconds", column)] for row in rows if row.get(column)]
