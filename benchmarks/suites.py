"""One run of a preset on each of four larger tasks, on one thread and for at most 30 minutes.

The score is the final policy's, over 20 new episodes, or 100 where episodes are short.
"""

import tempfile
import time

import reverie as rv
from benchmarks.ours import read_curve
from benchmarks.results import Arm, Trial, thin
from benchmarks.trials import REVERIE, run_arms

SEEDS = 1
SHARED = {"seconds": 1740, "threads": 1}
TASKS = {
    ("sac", "dmc/cartpole-swingup"): {"steps": 100_000},
    ("td3", "HalfCheetah-v5"): {"steps": 200_000},
    ("ppo", "minigrid/DoorKey-6x6"): {"steps": 300_000, "eval_episodes": 100},
    ("sac", "highway/parking"): {"steps": 50_000, "eval_episodes": 100},
}
PUBLISHED = {
    "dmc/cartpole-swingup": "835 at 100,000 (SAC, in TD-MPC2's results)",
    "HalfCheetah-v5": "9,583 at 1,000,000 (CleanRL)",
}


def arms_to_run() -> list[Arm]:
    return [
        Arm(library=REVERIE, agent=agent, env=env, settings=SHARED | own)
        for (agent, env), own in TASKS.items()
    ]


def measure(seeds: int = SEEDS) -> list[Arm]:
    return run_arms(arms_to_run(), range(seeds), run_trial)


def run_trial(arm: Arm, seed: int) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run = rv.train(arm.agent, arm.env, seed=seed, out=folder, **arm.settings)
        seconds = time.perf_counter() - began
        curve = thin(read_curve(run.path))
    summary = run.summary
    success = summary.get("eval_info/is_success")
    return Trial(
        seed=seed,
        steps=summary["steps"],
        seconds=round(seconds, 3),
        score=summary["eval_return"],
        curve=curve,
        measures={} if success is None else {"success": success},
    )


def report(arms: list[Arm]) -> str:
    lines = ["| Agent | Task | Steps | Return | Published |", "|---" * 5 + "|"]
    for arm in arms:
        for trial in arm.trials:
            score = f"{trial.score:,.0f}" if abs(trial.score) >= 100 else f"{trial.score:.2f}"
            if "success" in trial.measures:
                score += f", {trial.measures['success']:.0%} parked"
            cells = [arm.agent, arm.env, f"{trial.steps:,}", score]
            lines.append(f"| {' | '.join(cells)} | {PUBLISHED.get(arm.env, '')} |")
    return "\n".join(lines)
