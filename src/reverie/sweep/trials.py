"""What happens in a trial's own process."""

import statistics
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import optuna

from reverie.core.errors import EnvLost, ReverieError
from reverie.core.files import write_text
from reverie.experiment.events import Callback, Event
from reverie.experiment.seeds import train_apart
from reverie.sweep.config import scrubbed
from reverie.sweep.folder import SweepFolder, holding_lock
from reverie.sweep.plan import Plan, Point, labels_of
from reverie.sweep.study import Study, StudyError

LONGEST_ERROR = 500


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that another process needs to run any trial of a sweep."""

    plan: Plan
    folder: SweepFolder
    study_name: str
    callbacks: list[Callback]
    registered: dict[str, Any]
    cores: int = 1

    def run_trial(self, index: int) -> StudyError | None:
        """The study gets the outcome, so none is lost if the sweep's own process dies."""
        self._check_shared()
        with holding_lock(self.folder.trial(index)):
            try:
                self._run_if_pending(index)
            except StudyError as error:
                # Raised, it would reach the sweep as a plain ReverieError, and count against the trial.
                return error
        return None

    def run_fresh(self, index: int, point: Point, seed: int) -> None:
        self._check_shared()
        folder = self.folder.fresh(index)
        with holding_lock(folder, str(seed)):
            try:
                self._train(point, seed, folder, self.callbacks)
            except Exception as error:
                raise ReverieError(self._explain(error, folder, f"error-{seed}.txt")) from None

    def _run_if_pending(self, index: int) -> None:
        study = Study(self.plan, self.folder, self.study_name)
        if not study.is_pending(study.trials().get(index)):
            return
        trial, point = study.take(index)
        try:
            score = self._train_seeds(index, point, study, trial)
        except StudyError:
            raise
        except Exception as error:
            study.fail(trial, self._explain(error, self.folder.trial(index)))
        else:
            study.finish(trial, score)

    def _train_seeds(self, index: int, point: Point, study: Study, trial: optuna.Trial) -> float | None:
        """The mean of the seeds' final evaluations, or None if the first was pruned."""
        self.folder.write_trial(index, labels_of(self.plan.values(point)))
        run = self.plan.recipe(point).run_config
        # A run that only `seconds` limits has no known number of steps to take a quarter of.
        is_timed = run.steps is None and self.plan.config.prune_after is None
        pruning = Pruning(study, trial, run.eval_every, 0.25 if is_timed else 0)
        watchers = [] if self.plan.config.pruner == "none" else [pruning]
        scores = []
        for seed in self.plan.seeds_of(index):
            summary = self._train(point, seed, self.folder.trial(index), [*self.callbacks, *watchers])
            if pruning.has_pruned:
                return None
            if summary["eval_return"] is None:
                raise ReverieError(f"The run was {summary['status']} before it had a score.")
            scores.append(summary["eval_return"])
            watchers = []
        return statistics.fmean(scores)

    def _train(self, point: Point, seed: int, parent: Path, callbacks: list[Any]) -> dict[str, Any]:
        recipe = self.plan.recipe(point)
        out = parent / f"seed-{seed}"
        config = recipe.run_config.replace(seed=seed, out=out, resume_if_exists=True, quiet=True)
        return train_apart(replace(recipe, run_config=config), callbacks, self.cores, self.registered)

    def _explain(self, error: Exception, folder: Path, name: str = "error.txt") -> str:
        # An env that fails too often ends its run with an error that has the env's own for its cause.
        if isinstance(error, ReverieError) and not (isinstance(error, EnvLost) and error.__cause__):
            return str(error)
        write_text(folder / name, scrubbed(traceback.format_exc(), self.plan.config.study))
        return f"{type(error).__name__}: {error}"[:LONGEST_ERROR] + f" (see {name})"

    def _check_shared(self) -> None:
        if not self.folder.holds_sweep:
            raise ReverieError(f"This node has no {self.folder.record}. Put out on a disk that all share.")


@dataclass
class Pruning:
    """A callback that shows each evaluation to the pruner."""

    study: Study
    trial: optuna.Trial
    eval_every: int | None
    least_progress: float = 0
    has_pruned: bool = False

    def __call__(self, event: Event) -> None:
        status = event.status
        if event.kind != "evaluation":
            return
        # Runs with different numbers of slots evaluate a few steps apart.
        steps = status.steps - status.steps % (self.eval_every or 1)
        is_poor = self.study.should_prune(self.trial, steps, event.metrics["eval_return"])
        if is_poor and self.least_progress <= status.progress < 1 and status.stop_reason is None:
            self.has_pruned = True
            event.stop()
