"""Time and memory from a CSV log of six columns to the first update, by the log's length."""

import resource
import tempfile
import time
from pathlib import Path

import reverie as rv
from benchmarks.plant_tasks import POOR, Crane, write_log
from benchmarks.results import Arm, Trial
from benchmarks.trials import REVERIE, run_arms

SEEDS = 1
SIZES = (100_000, 1_000_000, 12_000_000)
BLOCK = 100_000


def run_trial(arm: Arm, seed: int) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log.csv"
        columns = write_log(path, Crane(), POOR, 0.7, BLOCK, seed)
        rows = path.read_text().partition("\n")[2]
        with path.open("a") as file:
            file.writelines([rows] * (arm.settings["rows"] // BLOCK - 1))
        began = time.perf_counter()
        options = {"steps": 1, "eval_episodes": 0, "capture": False, "quiet": True}
        run = rv.train("iql", demos=path, columns=columns, out=f"{folder}/run", **options)
        measures = {
            "file": path.stat().st_size,
            "peak": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            "checkpoint": max(each.stat().st_size for each in (run.path / "checkpoints").iterdir()),
        }
        return Trial(seed=seed, steps=0, seconds=round(time.perf_counter() - began, 2), measures=measures)


def measure(seeds: int = SEEDS) -> list[Arm]:
    arms = [Arm(library=REVERIE, agent="iql", env="Crane", settings={"rows": rows}) for rows in SIZES]
    return run_arms(arms, range(seeds), run_trial)


def report(arms: list[Arm]) -> str:
    lines = ["| Rows | File, MB | Seconds | The process's peak, MB | Checkpoint, MB |", "|---" * 5 + "|"]
    for arm in arms:
        trial = arm.trials[0]
        file, peak, checkpoint = (trial.measures[name] / 1e6 for name in ("file", "peak", "checkpoint"))
        rows = arm.settings["rows"]
        lines.append(f"| {rows:,} | {file:,.0f} | {trial.seconds:.1f} | {peak:,.0f} | {checkpoint:.1f} |")
    return "\n".join(lines)
