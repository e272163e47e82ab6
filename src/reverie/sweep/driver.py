"""A sweep from its folder to its report. The trials themselves run in other processes."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from reverie.core.errors import ReverieError, warn
from reverie.core.imports import name_of
from reverie.envs.registry import registered_envs
from reverie.experiment.events import Callback
from reverie.experiment.folder import RunFolder
from reverie.experiment.processes import Stopped, pack
from reverie.monitor.logger import Logger
from reverie.sweep.executors import Executor, executor_for
from reverie.sweep.folder import SweepFolder, holding_lock
from reverie.sweep.plan import Plan
from reverie.sweep.results import Result
from reverie.sweep.space import ChoiceAxis
from reverie.sweep.study import Study, StudyError, drop_torn_line
from reverie.sweep.trials import Job
from reverie.sweep.validation import one_at_a_time


class Driver:
    def __init__(self, plan: Plan, callbacks: list[Callback]) -> None:
        self.plan = plan
        self.config = plan.config
        self.first = plan.recipe(plan.first_point)
        self.logger = Logger(self.config.quiet)
        self._stack = ExitStack()
        self._executor: Executor | None = None
        # What cannot be sent to the trials is refused before there is a folder.
        pack(partial(print, plan, callbacks))
        if self.config.out is None:
            self.folder = SweepFolder(RunFolder.create_unnamed("sweep", name_of(self.first.env)).path)
        else:
            self.folder = SweepFolder(self.config.out)
        self.study = self._open_study()
        self.logger.open(self.folder.log)
        self.job = Job(
            plan=plan,
            folder=self.folder,
            study_name=self.study.name,
            callbacks=callbacks,
            registered=registered_envs(self._envs()),
        )

    def run_one(self, index: int) -> dict[str, Any]:
        """A task of a job array. Others may be at work in the same folder."""
        with self._stack:
            if self.study.is_pending(self.study.trials().get(index)):
                self._run_trials([index])
            else:
                self.logger.say(f"Already done: {self._result(index)}")
        result = self._result(index)
        if result.state == "failed":
            raise ReverieError(f"Trial {index} failed. {result.error} To run it again, add --retry-failed.")
        self.logger.say("Once every task has ended, run this without --index for the report.")
        return result.as_dict() | {"path": str(self.folder.trial(index))}

    def run_all(self) -> dict[str, Any]:
        # Matplotlib takes a second to import, which a task of a job array need not spend.
        from reverie.sweep.report import SweepReport

        with RunFolder(self.folder.path).locked(), self._stack:
            trials = self.study.trials()
            pending = [index for index in range(self.plan.size) if self.study.is_pending(trials.get(index))]
            if done := self.plan.size - len(pending):
                self.logger.say(f"{done:,} of the {self.plan.size:,} trials in {self.folder.path} are done.")
            if pending:
                self._run_trials(pending)
            results = [Result.of(self.plan, each) for _, each in sorted(self.study.trials().items())]
            report = SweepReport(self.plan, self.folder, results)
            report.write_trials()
            seeds = [seed for seed, score in report.fresh_returns().items() if score is None]
            if report.best is not None and seeds:
                self._run_fresh(report.best.first, seeds)
            summary = report.write_summary()
        report.tell(self.logger)
        if "finished" not in report.counts:
            errors = [each.error for each in results if each.error]
            raise ReverieError(f"No trial in {self.folder.path} finished. {next(iter(errors), '')}".strip())
        return summary

    def _open_study(self) -> Study:
        folder = self.folder
        settings = self.plan.record()
        folder.check_free(self.config.study)
        with holding_lock(folder.path):
            if not folder.holds_sweep:
                name = folder.new_study_name(self.config.study is not None)
                Study(self.plan, folder, name).create()
                # Through a new connection, as the trials come: a database in memory must fail here.
                Study(self.plan, folder, name).trials()
                folder.write_record(name, settings)
            name = folder.check_same(settings)
            if folder.journal.is_file():
                drop_torn_line(folder)
            return Study(self.plan, folder, name)

    def _run_trials(self, indices: list[int]) -> None:
        executor, job = self._executor_and_job(len(indices))
        what = f"trial {indices[0]}" if len(indices) == 1 else f"{len(indices):,} trials"
        self.logger.say(f"Running {what} in {self.folder.path}, {executor.describe(len(indices))}")
        calls = [partial(job.run_trial, index) for index in indices]
        with self._explaining_a_stop(), closing(executor.run(calls)) as outcomes:
            stopped = []
            for number, outcome in outcomes:
                index = indices[number]
                if isinstance(outcome, Stopped):
                    stopped.append(f"Trial {index} was stopped from outside. {outcome}")
                    continue
                if isinstance(outcome, StudyError):
                    raise outcome
                if isinstance(outcome, ReverieError):
                    self._record_crash(index, outcome)
                self.logger.say(str(self._result(index)))
        if stopped:
            raise ReverieError(f"{stopped[0]} {self._how_to_resume()}")

    def _run_fresh(self, best: Result, seeds: list[int]) -> None:
        executor, job = self._executor_and_job(len(seeds))
        self.logger.say(f"Training the best setting on fresh seeds, in {self.folder.fresh(best.index)}")
        calls = [partial(job.run_fresh, best.index, best.point, seed) for seed in seeds]
        with self._explaining_a_stop(), closing(executor.run(calls)) as outcomes:
            for number, outcome in outcomes:
                if isinstance(outcome, ReverieError):
                    warn(f"The best setting has no score on the fresh seed {seeds[number]}. {outcome}")

    def _executor_and_job(self, calls: int) -> tuple[Executor, Job]:
        """Ray starts only once there is work for it."""
        if self._executor is None:
            recipes = [self.plan.recipe(point) for point in one_at_a_time(self.plan)]
            self._executor = self._stack.enter_context(executor_for(self.config, recipes))
        return self._executor, replace(self.job, cores=self._executor.cores_each(calls))

    def _record_crash(self, index: int, error: ReverieError) -> None:
        with holding_lock(self.folder.trial(index)):
            if self.study.is_pending(self.study.trials().get(index)):
                trial, _ = self.study.take(index)
                self.study.fail(trial, str(error))

    def _result(self, index: int) -> Result:
        return Result.of(self.plan, self.study.trials()[index])

    def _envs(self) -> list[Any]:
        axes = [self.plan.axes.get(name) for name in ("env", "eval_env")]
        varied = [env for axis in axes if isinstance(axis, ChoiceAxis) for env in axis.by_label.values()]
        return [self.first.env, self.first.eval_env, *varied]

    def _how_to_resume(self) -> str:
        return f"To go on, start the same sweep again, with out={self.folder.path}"

    @contextmanager
    def _explaining_a_stop(self) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            self.logger.say(f"Stopped. {self._how_to_resume()}")
            raise
