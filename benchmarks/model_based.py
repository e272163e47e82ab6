"""Real steps and seconds of training until 20 episodes of Pendulum-v1 average -200, with each agent's preset.

A policy is scored at fixed budgets, on the same 20 starts for every agent and seed, played at once and off
the clock. Each has one thread. The second SAC has every setting of MBPO's learner, and no model.
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import reverie as rv
from benchmarks.results import Arm, Trial
from benchmarks.trials import REVERIE, per_seed, run_arms
from reverie.experiment.presets import presets_of

SEEDS = 5
ENV = "Pendulum-v1"
TARGET = -200
PLANNER_BUDGETS = [400, 600, 1000, 1500]
BUDGETS = [*range(400, 2000, 200), *range(2000, 6001, 400)]
LONG_BUDGETS = [*range(400, 20_001, 400)]


def arms_to_run() -> list[Arm]:
    def arm(label: str, agent: str, budgets: list[int], **settings: Any) -> Arm:
        settings = {"budgets": budgets, **settings}
        return Arm(library=REVERIE, agent=agent, env=ENV, label=label, settings=settings)

    mbpo = presets_of("mbpo")[ENV]
    learner = rv.make_agent("mbpo", rv.make_env(ENV).spec, **_agent_options(mbpo)).learner.config.record()
    return [
        arm("MPC, Gaussian process", "mpc", [200, *PLANNER_BUDGETS], preset="Pendulum-v1-gp"),
        arm("MPC", "mpc", PLANNER_BUDGETS),
        arm("PETS", "pets", PLANNER_BUDGETS),
        arm("iLQR", "ilqr", PLANNER_BUDGETS),
        arm("MBPO", "mbpo", BUDGETS),
        arm("Dyna", "dyna", BUDGETS),
        arm("ME-TRPO", "me-trpo", BUDGETS),
        arm("SAC, MBPO's updates", "sac", BUDGETS, preset="none", **learner),
        arm("SAC", "sac", LONG_BUDGETS),
    ]


def _agent_options(preset: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in preset.items() if name.split(".")[0] in rv.MBPOConfig.fields}


def measure(seeds: int = SEEDS) -> list[Arm]:
    return run_arms(arms_to_run(), range(seeds), run_trial)


def run_trial(arm: Arm, seed: int) -> Trial:
    settings = dict(arm.settings)
    budgets = list(settings.pop("budgets"))
    curve: list[list[float]] = []
    began = time.perf_counter()

    def score_when_due(event: rv.Event) -> None:
        nonlocal began
        if not budgets or event.status.steps < budgets[0]:
            return
        del budgets[0]
        trained = time.perf_counter() - began
        score = rv.evaluate(event.agent, arm.env, episodes=20, seed=1000).mean
        curve.append([event.status.steps, round(trained, 3), round(score, 3)])
        began = time.perf_counter() - trained
        if score >= TARGET:
            event.stop()

    unscored = {"eval_every": None, "eval_episodes": 0, "threads": 1, "quiet": True, "steps": budgets[-1]}
    with tempfile.TemporaryDirectory() as folder:
        rv.train(arm.agent, arm.env, seed=seed, out=folder, callbacks=[score_when_due], **unscored | settings)
    steps, seconds, score = curve[-1]
    return Trial(
        seed=seed, steps=int(steps), seconds=seconds, score=score, reached=score >= TARGET, curve=curve
    )


def report(arms: list[Arm]) -> str:
    lines = ["| Agent | Real steps by seed | Median | Seconds by seed | Median |", "|---" * 5 + "|"]
    for arm in arms:
        steps = f"{per_seed(arm, 'steps', ',')} | {_median(arm, 'steps'):,.0f}"
        seconds = f"{per_seed(arm, 'seconds', '.1f')} | {_median(arm, 'seconds'):.1f}"
        lines.append(f"| {arm.label} | {steps} | {seconds} |")
    return "\n".join(lines)


def _median(arm: Arm, field: str) -> float:
    return statistics.median(getattr(trial, field) for trial in arm.trials)


def plot(arms: list[Arm], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle("Pendulum-v1 to a return of -200: the median, and each seed (a cross missed it)")
    panels = {"steps": "real steps", "seconds": "seconds of training"}
    for axes, (field, name) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        colours = ["#bbbbbb" if arm.agent == "sac" else "#8ab8dd" for arm in arms]
        axes.barh([arm.label for arm in arms], [_median(arm, field) for arm in arms], color=colours)
        for row, arm in enumerate(arms):
            for place, trial in enumerate(arm.trials):
                height = row + 0.12 * (place - (len(arm.trials) - 1) / 2)
                axes.plot(getattr(trial, field), height, "k." if trial.reached else "rx", markersize=4)
        axes.set_xlabel(name)
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(path, dpi=100)
