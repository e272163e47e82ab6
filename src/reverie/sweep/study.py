"""The Optuna study: which trials there are, what each tries, and how it ended."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import FrozenTrial, TrialState

from reverie.core.errors import ReverieError
from reverie.core.files import writing
from reverie.core.seeding import child_seed
from reverie.core.sharing import shareable
from reverie.sweep.config import scrubbed, without_secrets
from reverie.sweep.folder import SweepFolder
from reverie.sweep.plan import Plan, Point, step_budget_of
from reverie.sweep.space import Axis, ChoiceAxis

STATES = {TrialState.COMPLETE: "finished", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


class Study:
    """A trial's `index` is its place in the sweep. Optuna numbers trials as they happen to start."""

    def __init__(self, plan: Plan, folder: SweepFolder, name: str) -> None:
        self.plan = plan
        self.folder = folder
        self.name = name
        with self._storage_errors():
            if plan.config.study is not None:
                self.storage = optuna.storages.get_storage(plan.config.study)
            else:
                # Unlike the default lock, it needs no symbolic links. It is safe on NFS 3 and later.
                lock = JournalFileOpenLock(str(folder.journal))
                self.storage = optuna.storages.JournalStorage(JournalFileBackend(str(folder.journal), lock))

    def create(self) -> None:
        with self._storage_errors():
            optuna.create_study(
                storage=self.storage, study_name=self.name, direction="maximize", load_if_exists=True
            )

    def trials(self) -> dict[int, FrozenTrial]:
        """By index. A trial that was retried has its latest attempt."""
        with self._storage_errors():
            found = self.storage.get_all_trials(self._id(), deepcopy=False)
        return {each.user_attrs["index"]: each for each in found if "index" in each.user_attrs}

    def is_pending(self, trial: FrozenTrial | None) -> bool:
        if trial is None or not trial.state.is_finished():
            return True
        return trial.state == TrialState.FAIL and self.plan.config.retry_failed

    def take(self, index: int) -> tuple[optuna.Trial, Point]:
        """Start a trial, or go on with one that was interrupted. The caller holds its lock."""
        earlier = self.trials().get(index)
        with self._storage_errors():
            if earlier is None or earlier.state.is_finished():
                number = self.storage.create_new_trial(self._id(), self._template(index, earlier))
            else:
                number = self.storage.get_trial_id_from_study_id_trial_number(self._id(), earlier.number)
            study = optuna.load_study(
                study_name=self.name, storage=self.storage, sampler=self._sampler(index)
            )
            trial = optuna.Trial(study, number)
            # What a trial has been given once, it is given again.
            point = {name: _suggest(trial, name, axis) for name, axis in self.plan.axes.items()}
        study.pruner = self._pruner()
        return trial, point

    def should_prune(self, trial: optuna.Trial, steps: int, score: float) -> bool:
        with self._storage_errors():
            # A resumed run passes the steps since its last checkpoint a second time.
            if steps not in self.trials()[trial.user_attrs["index"]].intermediate_values:
                trial.report(score, steps)
            return trial.should_prune()

    def finish(self, trial: optuna.Trial, score: float | None) -> None:
        """A trial without a score was pruned."""
        with self._storage_errors():
            trial.study.tell(trial, score, TrialState.PRUNED if score is None else None)

    def fail(self, trial: optuna.Trial, message: str) -> None:
        with self._storage_errors():
            given = {"file": self.plan.file, "options": self.plan.options, "varied": trial.params}
            trial.set_user_attr("error", shareable(scrubbed(message, self.plan.config.study), given))
            trial.study.tell(trial, state=TrialState.FAIL)

    def _id(self) -> int:
        try:
            return self.storage.get_study_id_from_name(self.name)
        except KeyError:
            raise ValueError(f"it has no study named {self.name}") from None

    def _template(self, index: int, failed: FrozenTrial | None) -> FrozenTrial:
        """One write makes the trial and gives it its index, so that a kill cannot come between."""
        point = {} if failed is None else failed.params
        if self.plan.is_grid:
            point = dict(self.plan.grid_point(index))
        return optuna.trial.create_trial(
            state=TrialState.RUNNING,
            params=point,
            distributions={name: _distribution(self.plan.axes[name]) for name in point},
            user_attrs={"index": index},
        )

    def _sampler(self, index: int) -> optuna.samplers.BaseSampler:
        # With one seed for all, every process would draw the same setting.
        seed = child_seed(self.plan.seeds[0], "sampler", index)
        if self.plan.config.sampler == "tpe":
            return optuna.samplers.TPESampler(n_startup_trials=self.plan.config.startup_trials, seed=seed)
        return optuna.samplers.RandomSampler(seed)

    def _pruner(self) -> optuna.pruners.BasePruner:
        config = self.plan.config
        if config.pruner == "none":
            return optuna.pruners.NopPruner()
        after = config.prune_after or max(step_budget_of(self.plan.recipe(self.plan.first_point)) // 4, 1)
        if config.pruner == "halving":
            return optuna.pruners.SuccessiveHalvingPruner(min_resource=after, reduction_factor=2)
        return optuna.pruners.MedianPruner(config.startup_trials, n_warmup_steps=after)

    @contextmanager
    def _storage_errors(self) -> Iterator[None]:
        """Each database's driver has errors of its own, and they may quote the URL."""
        url = self.plan.config.study
        try:
            with quiet_optuna():
                yield
        except Exception as error:
            cause = error.__cause__ or error
            reason = scrubbed(str(cause).partition("\n")[0].rstrip("."), url)
            where = self.folder.journal if url is None else without_secrets(url)
            fix = "Install its driver" if isinstance(cause, ImportError) else "Fix that"
            raise StudyError(f"Cannot use the study at {where}: {reason}. {fix}, and start again.") from None


class StudyError(ReverieError):
    """The study cannot be read or written, which is no fault of a trial."""


@contextmanager
def quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def drop_torn_line(folder: SweepFolder) -> None:
    """A full disk can leave half a line, and Optuna would write the next one onto it."""
    with writing(folder.journal), folder.journal.open("rb+") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        if file.read() in (b"", b"\n"):
            return
        lock = JournalFileOpenLock(str(folder.journal))
        lock.acquire()
        try:
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)
        finally:
            lock.release()


def _distribution(axis: Axis) -> BaseDistribution:
    if isinstance(axis, ChoiceAxis):
        return CategoricalDistribution(axis.points())
    if axis.is_whole:
        return IntDistribution(axis.low, axis.high, log=axis.is_log, step=axis.step or 1)
    return FloatDistribution(axis.low, axis.high, log=axis.is_log, step=axis.step)


def _suggest(trial: optuna.Trial, name: str, axis: Axis) -> Any:
    if isinstance(axis, ChoiceAxis):
        return trial.suggest_categorical(name, axis.points())
    if axis.is_whole:
        return trial.suggest_int(name, axis.low, axis.high, log=axis.is_log, step=axis.step or 1)
    return trial.suggest_float(name, axis.low, axis.high, log=axis.is_log, step=axis.step)
