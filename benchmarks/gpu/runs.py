"""The two ways in which the check trains: for its speed, and for its returns."""

import gc
import tempfile
import time
from collections.abc import Callable
from typing import Any

import reverie as rv
from benchmarks.gpu.size import Size
from benchmarks.results import Arm, Trial, thin
from benchmarks.trials import REVERIE
from reverie.experiment.recipe import merge

PONG = "atari/pong"
# By then every graph has been captured.
WARM_CYCLES = 5


def arm_of(agent: str, env: str, size: Size, label: str = "", **settings: Any) -> Arm:
    settings = merge(settings | {"device": size.device}, size.settings.get(agent, {}))
    return Arm(library=REVERIE, agent=agent, env=env, label=label, settings=settings)


def time_training(arm: Arm, size: Size) -> Arm:
    """The steps and updates of a stretch of `rv.train`, once it learns at its full pace."""
    marks = []

    def mark(event: rv.Event) -> None:
        if not event.status.updates:
            return
        marks.append((event.status.steps, event.status.updates, time.perf_counter()))
        if len(marks) > WARM_CYCLES and marks[-1][2] - marks[WARM_CYCLES - 1][2] >= size.training_seconds:
            event.stop()

    _train(arm, 0, mark, steps=10**8, eval_episodes=0)
    steps, updates, seconds = (
        end - start for start, end in zip(marks[WARM_CYCLES - 1], marks[-1], strict=True)
    )
    arm.trials.append(Trial(seed=0, steps=steps, seconds=round(seconds, 4), measures={"updates": updates}))
    return arm


def follow_returns(arm: Arm, seed: int, limit: float, target: float | None = None) -> None:
    """Train until the last 20 games average `target`, or for `limit` seconds, start-up included."""
    began = time.perf_counter()
    trial = Trial(seed=seed, steps=0, seconds=0.0, reached=None if target is None else False)
    curve = []

    def follow(event: rv.Event) -> None:
        trial.steps = event.status.steps
        trial.seconds = round(time.perf_counter() - began, 2)
        if event.status.episodes >= 20:
            curve.append([trial.steps, trial.seconds, event.metrics["return"]])
            if target is not None and event.metrics["return"] >= target:
                trial.reached = True
        if trial.reached or trial.seconds >= limit:
            event.stop()

    trial.score = _train(arm, seed, follow, eval_episodes=0 if target is None else 20)["eval_return"]
    trial.curve = thin(curve)
    arm.trials.append(trial)


def _train(arm: Arm, seed: int, callback: Callable[[rv.Event], None], **options: Any) -> dict[str, Any]:
    # The last run's replay must leave the card first.
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        options |= arm.settings | {"seed": seed, "out": folder, "quiet": True}
        return rv.train(arm.agent, arm.env, callbacks=[callback], **options).summary
