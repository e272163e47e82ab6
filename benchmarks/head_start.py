"""The real steps that SAC needs for -200 on Pendulum-v1 from nothing, from demos and from a reward-free run.

For each seed, an expert is trained to its preset's end, and 20 of its episodes are recorded. bc clones
those, and is scored on the same 100 new episodes as the expert. The reward-free runs use re3: SAC's takes
2,000 steps, and MBPO's 500.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import reverie as rv
from benchmarks.results import Arm, Trial
from benchmarks.trials import REVERIE, per_seed, typical

SEEDS = 3
ENV = "Pendulum-v1"
EXPERT_STEPS = 10_000
FREE_STEPS = 2000
QUIET = {"quiet": True, "threads": 1}
RACE = {"target_return": -200, "eval_every": 200, "steps": 10_000}
# A value that is a key of `prepare`'s result stands for that folder.
ARMS = {
    "From nothing": ("sac", RACE),
    "`--demos`, 20 expert episodes": ("sac", RACE | {"demos": "recording"}),
    "`--demos`, the reward-free run": ("sac", RACE | {"demos": "free"}),
    "`--init-from`, the reward-free run": ("sac", RACE | {"init_from": "free"}),
    "MBPO from nothing": ("mbpo", RACE | {"eval_every": 100, "steps": 2000}),
    "MBPO, `--init-from` its reward-free run": (
        "mbpo",
        RACE | {"eval_every": 100, "steps": 2000, "init_from": "free-model", "init_parts": "model"},
    ),
}


def measure(seeds: int = SEEDS) -> list[Arm]:
    arms = [
        Arm(library=REVERIE, agent=agent, env=ENV, label=name, settings=own)
        for name, (agent, own) in ARMS.items()
    ]
    clone = Arm(library=REVERIE, agent="bc", env=ENV, label="bc", settings={"demos": "recording"})
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            sources = prepare(Path(folder), seed)
            for arm in arms:
                arm.trials.append(run_trial(arm, seed, sources)[0])
            trial, policy = run_trial(clone, seed, sources)
            scoring = {"episodes": 100, "seed": 1000 + seed}
            trial.score = rv.evaluate(policy, **scoring).mean
            trial.measures = {"expert": rv.evaluate(sources["expert"], **scoring).mean}
            clone.trials.append(trial)
    return [*arms, clone]


def prepare(folder: Path, seed: int) -> dict[str, Path]:
    sources = {name: folder / name for name in ("expert", "recording", "free", "free-model")}
    options = QUIET | {"seed": 100 + seed, "eval_episodes": 0}
    rv.train("sac", ENV, steps=EXPERT_STEPS, out=sources["expert"], **options)
    rv.evaluate(sources["expert"], episodes=20, seed=seed, record=sources["recording"])
    free = options | {"intrinsic": "re3", "reward_free": True}
    rv.train("sac", ENV, steps=FREE_STEPS, out=sources["free"], **free)
    rv.train("mbpo", ENV, steps=FREE_STEPS // 4, out=sources["free-model"], **free)
    return sources


def run_trial(arm: Arm, seed: int, sources: dict[str, Path]) -> tuple[Trial, Any]:
    settings = {name: sources.get(value, value) for name, value in arm.settings.items()}
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run = rv.train(arm.agent, arm.env, seed=seed, out=folder, **QUIET | settings)
        seconds = round(time.perf_counter() - began, 3)
    summary = run.summary
    reached = summary["stopped_by"] == "target_return" if "target_return" in settings else None
    trial = Trial(
        seed=seed, steps=summary["steps"], seconds=seconds, score=summary["eval_return"], reached=reached
    )
    print(arm.label, trial, flush=True)
    return trial, run.policy


def report(arms: list[Arm]) -> str:
    *races, clone = arms
    lines = ["| Start | Real steps by seed | Beside from nothing | Final return |", "|---" * 4 + "|"]
    for arm in races:
        alone = next(each for each in races if each.agent == arm.agent)
        share = typical(arm, "steps") / typical(alone, "steps")
        lines.append(
            f"| {arm.label} | {per_seed(arm, 'steps', ',')} | {share:.0%} | {per_seed(arm, 'score', '.0f')} |"
        )
    experts = " / ".join(f"{trial.measures['expert']:.1f}" for trial in clone.trials)
    return "\n".join(
        [*lines, "", f"`bc` scores {per_seed(clone, 'score', '.1f')}, and its experts {experts}."]
    )
