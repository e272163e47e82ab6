"""Peak memory of a process that trains for some steps, and of one that trains ten times as long.

The replays are small enough to be full in both, and the cache of machine code is warm.
"""

import resource
import tempfile
import time

import reverie as rv
from benchmarks.results import Arm, Trial
from benchmarks.trials import REVERIE, run_arms

SEEDS = 1
FACTOR = 10
SHARED = {"threads": 1, "quiet": True}
RUNS = [
    ("ppo", "CartPole-v1", 200_000, {}),
    ("ppo", "gym/CartPole-v1", 20_000, {}),
    ("sac", "Pendulum-v1", 20_000, {"storage.capacity": 10_000}),
    ("dyna", "Pendulum-v1", 1000, {"storage.capacity": 500, "updates_per_step": 1, "fit_every": 200}),
]


def measure(seeds: int = SEEDS) -> list[Arm]:
    arms = [
        Arm(library=REVERIE, agent=agent, env=env, settings=SHARED | own | {"steps": factor * steps})
        for agent, env, steps, own in RUNS
        for factor in (1, FACTOR)
    ]
    run_arms([Arm(**vars(arm) | {"trials": []}) for arm in arms[::2]], [seeds], run_trial)
    return run_arms(arms, range(seeds), run_trial)


def run_trial(arm: Arm, seed: int) -> Trial:
    train = rv.train
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        summary = train(arm.agent, arm.env, seed=seed, out=folder, **arm.settings).summary
    seconds = round(time.perf_counter() - began, 3)
    # Linux counts it in KiB.
    measures = {"peak_mb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6, 1)}
    return Trial(
        seed=seed, steps=summary["steps"], seconds=seconds, score=summary["eval_return"], measures=measures
    )


def report(arms: list[Arm]) -> str:
    lines = ["| Task | Steps | Peak MB by seed | Ten times as long |", "|---" * 4 + "|"]
    for short, long in zip(arms[::2], arms[1::2], strict=True):
        peaks = [
            " / ".join(f"{trial.measures['peak_mb']:.0f}" for trial in arm.trials) for arm in (short, long)
        ]
        lines.append(f"| {short.agent} {short.env} | {short.settings['steps']:,} | {' | '.join(peaks)} |")
    return "\n".join(lines)
