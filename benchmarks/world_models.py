"""Returns after few real steps: TD-MPC2, Dreamer and XQC, from states and from pixels.

Each run has one thread, and others run beside it. The final return is the mean of fresh episodes.
One run is added to the stored ones by: python -m benchmarks.world_models AGENT TASK SEED
"""

import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from matplotlib.figure import Figure

from benchmarks import results
from benchmarks.results import Arm
from benchmarks.trials import REVERIE, per_seed, run_arms

SEEDS = 3
# No setting may be tuned on these seeds.
FIRST_SEED = 100
FRAMES_A_STEP = 2
CONTROL = {
    "env_kwargs": {"action_repeat": FRAMES_A_STEP},
    "steps": 50_000,
    "eval_every": 10_000,
    "eval_episodes": 10,
}
PIXELS = "benchmarks.pixel_tasks:"
# Mean returns at 100,000 frames, from the result files of nicklashansen/tdmpc2 and danielpalenicek/xqc.
PUBLISHED = {
    "dmc/walker-walk": {"td-mpc2": 962, "xqc": 955, "sac": 708},
    "dmc/cheetah-run": {"td-mpc2": 519, "xqc": 722, "sac": 310},
    "dmc/finger-spin": {"td-mpc2": 948, "xqc": 637, "sac": 762},
    "dmc/reacher-easy": {"td-mpc2": 937, "xqc": 934, "sac": 540},
    "Hopper-v5": {"xqc": 2735, "sac": 530},
}
RUNS: list[tuple[str, str, dict[str, Any]]] = [
    *((agent, env, CONTROL) for env in PUBLISHED if env.startswith("dmc/") for agent in ("td-mpc2", "xqc")),
    ("xqc", "Hopper-v5", {"steps": 50_000, "eval_every": 10_000, "eval_episodes": 10}),
    ("td-mpc2", PIXELS + "pixel_pendulum", {"steps": 10_000, "frame_stack": 3, "eval_every": 2500}),
    ("dreamer", PIXELS + "pixel_pendulum", {"steps": 20_000, "eval_every": 2500}),
    ("dreamer", PIXELS + "Catch", {"steps": 15_000, "eval_every": 2500, "eval_episodes": 100}),
    *(
        (agent, PIXELS + "minatar_breakout", {"steps": 100_000, "eval_every": 20_000, "eval_episodes": 50})
        for agent in ("dreamer", "ppo", "rainbow")
    ),
]
COLOURS = {"td-mpc2": "tab:blue", "xqc": "tab:orange", "sac": "tab:gray"}


def all_arms() -> list[Arm]:
    return [
        Arm(library=REVERIE, agent=agent, env=env, settings=own | {"threads": 1}) for agent, env, own in RUNS
    ]


def measure(seeds: int = SEEDS) -> list[Arm]:
    return run_arms(all_arms(), range(FIRST_SEED, FIRST_SEED + seeds))


def add_run(agent: str, task: str, seed: int, folder: Path = results.FOLDER) -> None:
    (arm,) = [each for each in all_arms() if (each.agent, task_of(each)) == (agent, task)]
    run_arms([arm], [seed])
    with FileLock(Path(tempfile.gettempdir()) / "reverie-world-models.lock"):
        stored = results.load("world_models", folder) if "world_models" in results.stored(folder) else []
        arms = merged([*stored, arm])
        results.save("world_models", " ".join(__doc__.split("One run")[0].split()), arms, folder)
        plot(arms, folder / "world_models.png")


def merged(arms: list[Arm]) -> list[Arm]:
    """In the order of `RUNS`. A later trial replaces one of its seed, and other settings drop out."""
    found = []
    for wanted in all_arms():
        trials = {
            trial.seed: trial for arm in arms if replace(arm, trials=[]) == wanted for trial in arm.trials
        }
        if trials:
            found.append(replace(wanted, trials=[trials[seed] for seed in sorted(trials)]))
    return found


def task_of(arm: Arm) -> str:
    return arm.env.removeprefix(PIXELS)


def report(arms: list[Arm]) -> str:
    lines = [
        "| Task | Agent | Real steps | Final return by seed | Published | Minutes on one core |",
        "|---" * 6 + "|",
    ]
    for arm in arms:
        published = PUBLISHED.get(arm.env, {}).get(arm.agent)
        is_small = max(abs(trial.score or 0) for trial in arm.trials) < 50
        cells = [
            task_of(arm),
            arm.agent,
            f"{arm.settings['steps']:,}",
            per_seed(arm, "score", ".2f" if is_small else ",.0f"),
            "" if published is None else f"{published:,}",
            f"{statistics.fmean(trial.seconds for trial in arm.trials) / 60:.1f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(arms: list[Arm], path: Path) -> None:
    tasks = [env for env in PUBLISHED if env.startswith("dmc/") and any(arm.env == env for arm in arms)]
    if not tasks:
        return
    figure = Figure(figsize=(3.2 * len(tasks) + 1.6, 3.2), layout="constrained")
    for env, axes in zip(tasks, figure.subplots(1, len(tasks), sharey=True, squeeze=False)[0], strict=True):
        for arm in (each for each in arms if each.env == env):
            for trial in arm.trials:
                steps, _, returns = zip(*trial.curve, strict=True)
                frames = [FRAMES_A_STEP * each / 1000 for each in steps]
                axes.plot(frames, returns, color=COLOURS[arm.agent], label=f"Reverie's {arm.agent}")
        for agent, score in PUBLISHED[env].items():
            axes.plot(
                100, score, "D", color=COLOURS[agent], markeredgecolor="black", label=f"published {agent}"
            )
        axes.set(
            title=env.removeprefix("dmc/"), xlabel="thousands of real frames", xlim=(0, 105), ylim=(0, 1020)
        )
    figure.axes[0].set_ylabel("return")
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), lines.keys(), loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    add_run(sys.argv[1], sys.argv[2], int(sys.argv[3]))
