"""The cells that PPO visits in a rewardless grid of 49 rooms, alone and with each bonus at its defaults.

The clock is the processor time of the whole run, on one thread.
"""

import tempfile
import time

import reverie as rv
from benchmarks.results import Arm, Trial
from benchmarks.rooms import Rooms
from benchmarks.trials import REVERIE, per_seed, typical
from reverie.explore.intrinsic import BONUSES

SEEDS = 3
STEPS = 30_000


def measure(seeds: int = SEEDS) -> list[Arm]:
    settings = {"steps": STEPS, "threads": 1}
    arms = [
        Arm(library=REVERIE, agent="ppo", env="Rooms", label=name, settings=settings | {"intrinsic": name})
        for name in BONUSES
    ]
    for seed in range(seeds):
        for arm in arms:
            arm.trials.append(run_trial(arm, seed))
    return arms


def run_trial(arm: Arm, seed: int) -> Trial:
    """Its score is the number of cells."""
    rooms = Rooms()
    train = rv.train
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        run = train(arm.agent, rooms, seed=seed, out=folder, quiet=True, **arm.settings)
        seconds = round(time.process_time() - began, 3)
    return Trial(seed=seed, steps=run.summary["steps"], seconds=seconds, score=int(rooms.visited.sum()))


def report(arms: list[Arm]) -> str:
    lines = ["| `intrinsic` | Cells by seed | Beside none | Steps a second | Beside none |", "|---" * 5 + "|"]
    alone = arms[0]
    for arm in arms:
        cells = f"{per_seed(arm, 'score', ',.0f')} | {typical(arm, 'score') / typical(alone, 'score'):.2f}x"
        speed = typical(arm, "steps") / typical(arm, "seconds")
        ratio = typical(alone, "seconds") / typical(arm, "seconds")
        lines.append(f"| `{arm.label}` | {cells} | {speed:,.0f} | {ratio:.2f}x |")
    return "\n".join(lines)
