"""A run from start to end. Between a flow's cycles it logs, evaluates, calls back and saves."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Literal

from reverie.core.errors import EnvLost, warn
from reverie.core.files import WriteError
from reverie.core.imports import is_built_in
from reverie.core.metrics import check_finite
from reverie.core.process_settings import keeping_settings
from reverie.core.protocols import State
from reverie.core.records import Metrics
from reverie.core.seeding import child_seed, forked
from reverie.core.state import overriding
from reverie.core.status import next_multiple
from reverie.core.stop_signals import Stuck, interruptible
from reverie.envs.commands import EnvHandle
from reverie.experiment import config_file
from reverie.experiment.events import Callback, Event
from reverie.experiment.report import Report
from reverie.experiment.run_state import RunState
from reverie.experiment.saving import Saver
from reverie.experiment.scoring import metrics_of, results_of
from reverie.experiment.signals import Aborted, Signals
from reverie.flows.distributed import Distributed
from reverie.flows.estimation import NoEstimateError, estimate_on
from reverie.flows.evaluation import Cancelled, Evaluation
from reverie.flows.offline import Offline
from reverie.monitor.logger import Logger
from reverie.monitor.progress import Progress
from reverie.monitor.trackers import Trackers
from reverie.monitor.writers import MetricFiles

LONG_EPISODE = 2000
# The progress bar moves between cycles.
SECONDS_IN_A_CYCLE = 0.05
STATUS_AFTER = {
    "steps": "finished",
    "seconds": "finished",
    "target_return": "finished",
    "callback": "stopped",
}


class Runner:
    """Its periodic tasks are placed by step counts, so where a run was interrupted leaves no trace in it."""

    def __init__(
        self, state: RunState, callbacks: Sequence[Callback], trackers: Trackers, logger: Logger
    ) -> None:
        self.state = state
        self.callbacks = callbacks
        self.trackers = trackers
        self.logger = logger
        self.flow = state.flow
        self.status = state.status
        self.config = config = state.config
        self.recorder = state.recorder
        self.scorer = state.scorer
        self.signals = Signals(self.status, self._rescue)
        self.saver = Saver(state, self.signals, logger)
        self.report = Report(state, logger)
        self.metric_files = MetricFiles(state.folder.path)
        self.intervals = {"log": config.log_every, "eval": config.eval_every, "save": config.checkpoint_every}
        self._has_warned = False
        self._is_in_cycle = False

    def run(
        self, load: Callable[[], State | None] | None, close_envs: Callable[[], object]
    ) -> dict[str, Any]:
        """Returns the summary. To resume, `load` gives the checkpoint, so that no caller keeps it."""
        state, folder = self.state, self.state.folder
        summary: dict[str, Any] = {}
        checkpoint = None if load is None else load()
        if load is None:
            config_file.write_config(folder.config, state.settings)
        self.logger.open(folder.log)
        folder.remove_partial_files()
        with suppress(Stuck), self.signals, ExitStack() as stack:
            # While a signal can still end a `close` that hangs.
            stack.callback(close_envs)
            if state.is_real_time:
                # A robot must not hold its last command while a step is compiled.
                stack.enter_context(overriding(self.flow.graphs, "is_busy", self.flow.collector.in_episode))
            state.begin(checkpoint, is_resumed=load is not None)
            del checkpoint
            self.saver.note_saved()
            self.metric_files.update(self.recorder.rows)
            stack.enter_context(state.recording(self.logger))
            self.report.write("running")
            config_file.write_config(folder.config, state.settings)
            self.report.announce()
            stack.callback(lambda: self.trackers.close(folder.read_summary()))
            try:
                with forked(self.flow.env.spec.device):
                    self.trackers.open(folder.path, config_file.flatten(state.settings))
                summary = self._end(self._train())
            except BaseException as error:
                summary = self._leave(error)
            finally:
                self.metric_files.catch_up(self.recorder.rows)
        self.signals.pass_on()
        return summary

    def _train(self) -> str:
        """Run cycles until something ends the run, and say what did."""
        flow, status = self.flow, self.status
        self.state.observe_migrated_ticks()
        flow.learns_between_episodes = self.config.train_between == "episodes"
        with Progress(status, self.recorder, self.logger) as progress:
            self._do_periodic_tasks()
            while not (reason := self._reason_to_stop()):
                status.pause_at = min(status.total_steps or math.inf, *map(self._due_at, self.intervals))
                if self.config.train_between == "auto":
                    self._wait_for_ending_if_due()
                if not self._watches_each_cycle():
                    status.let_cycle_last(SECONDS_IN_A_CYCLE)
                flow.agent.step_schedules(flow.collector.counters)
                self._is_in_cycle = True
                with keeping_settings():
                    metrics = flow.advance()
                self._is_in_cycle = False
                self._after_cycle(metrics)
                self._do_periodic_tasks()
                progress.refresh()
        return reason

    def _end(self, reason: str) -> dict[str, Any]:
        self.saver.save_last()
        if reason in STATUS_AFTER:
            with suppress(Cancelled):
                return self.report.finish(STATUS_AFTER[reason], reason, self._conclude(reason))
        return self.report.interrupt(self.signals.received)

    def _leave(self, error: BaseException) -> dict[str, Any]:
        """The way out after any error: save, close the env, and say what is on the disk."""
        saver = self.saver
        try:
            if not isinstance(error, Aborted):
                saver.save_after_error(in_mid_cycle=self._is_in_cycle)
        except (Exception, Stuck) as failure:
            self.logger.note(f"While saving: {type(failure).__name__}: {failure}")
        try:
            self.flow.close()
        except (Exception, Stuck) as failure:
            self.logger.note(f"While closing the env: {type(failure).__name__}: {failure}")
        was_told_to_stop = self._interrupted() and isinstance(error, Stuck | EnvLost)
        if was_told_to_stop and (saver.has_written_last or not saver.has_unsaved_work):
            return self.report.interrupt(self.signals.received)
        self.report.fail(error, saver.describe_disk())
        if not isinstance(error, WriteError):
            error.add_note(saver.describe_disk())
        raise error

    def _rescue(self) -> None:
        """For the watchdog's thread, while a call that cannot be interrupted holds the main one."""
        self.saver.save_after_error(in_mid_cycle=True, may_close=False)
        self.report.interrupt(self.signals.received)

    def _conclude(self, reason: str) -> Evaluation | None:
        """What follows the last checkpoint. A run that is resumed from there has seen none of it."""
        if reason in ("steps", "seconds"):
            self.recorder.log_all(self.flow.finish() or {})
            self.saver.write_policy()
            if not self.status.updates and self.config.init_from is None:
                self.logger.say("The run ended before the agent's first update, so its policy is untrained.")
        if self.recorder.has_unwritten_values or self.state.done_at["log"] < self.status.steps:
            self._write_row()
        for key in self.flow.env.spec.info_keys:
            if self.status.episodes and not any(f"info/{key}" in row for row in self.recorder.rows):
                warn(f"log_info names '{key}', but no episode's info had that key.")
        score = self.scorer.score("final", self._interrupted)
        if score is not None:
            self._keep_if_best(score)
        elif self.scorer.best is None and self.scorer.cost_limit is None:
            self.saver.write_best(None)
        if isinstance(self.flow, Offline) and self.scorer.env is None and self.config.eval_episodes:
            self._estimate(self.flow)
        return score

    def _estimate(self, flow: Offline) -> None:
        seed = child_seed(self.config.seed, "estimate")
        try:
            self.report.estimate = estimate_on(flow.storage, flow.agent, None, seed, self._interrupted)
        except NoEstimateError as error:
            warn(f"The policy gets no score, since there is no copy of an env. {error} Name an eval_env.")

    def _keep_if_best(self, score: Evaluation) -> None:
        best = self.scorer.best
        is_better = (best is None or score.mean >= best) and self.scorer.keeps_limit(score)
        if is_better and self.saver.write_best(score.mean):
            self.scorer.best = score.mean

    def _wait_for_ending_if_due(self) -> None:
        """Learning and saves wait for an episode's end, but not for one that may never come."""
        spec, status = self.flow.env.spec, self.status
        waits = spec.num_envs == 1
        if waits and spec.max_episode_steps is None:
            usual = max((episode.length for episode in self.recorder.recent), default=0)
            patience = max(self._patience_for_ending(), 2 * usual)
            steps_left = patience - int(self.flow.collector.episodes.length[0])
            waits = steps_left > 0 or not self.flow.collector.in_episode
            if steps_left > 0:
                status.pause_at = min(status.pause_at, status.steps + steps_left)
        self.flow.learns_between_episodes = waits

    def _patience_for_ending(self) -> float:
        return min(LONG_EPISODE, (self.status.total_steps or math.inf) / 2)

    def _watches_each_cycle(self) -> bool:
        """If so, a cycle ends with the first updates. Otherwise it may run on to the next task."""
        has_target = self.config.target_return is not None and self.scorer.env is None
        return (
            bool(self.callbacks)
            or has_target
            or self.config.train_between != "steps"
            or not is_built_in(type(self.flow))
        )

    def _reason_to_stop(self) -> str | None:
        status = self.status
        if status.stop_reason is not None:
            return status.stop_reason
        if status.total_steps is not None and status.steps >= status.total_steps:
            return "steps"
        return "seconds" if status.out_of_time else None

    def _due_at(self, task: str) -> float:
        return next_multiple(self.state.done_at[task], self.intervals[task])

    def _is_due(self, task: str) -> bool:
        return self.status.steps >= self._due_at(task)

    def _interrupted(self) -> bool:
        return self.signals.received is not None

    def _after_cycle(self, metrics: Metrics | None) -> None:
        metrics = check_finite(metrics or {}, self.status)
        self.recorder.log_all(metrics)
        episodes = self.flow.collector.episodes.take_finished()
        self.recorder.log_episodes(episodes)
        if episodes and self.scorer.training_meets_target():
            self.status.stop_reason = "target_return"
        if self.callbacks:
            recent = self.recorder.recent_return
            self._call_back("cycle", metrics if recent is None else metrics | {"return": recent})

    def _do_periodic_tasks(self) -> None:
        if self.flow.must_act:
            self._warn_of_endless_episode()
            return
        evaluating = self._is_due("eval")
        if evaluating:
            try:
                self._evaluate()
            except Cancelled:
                # It is still due, so a resumed run does it first.
                return
        if evaluating or self._is_due("log"):
            self._write_row()
        if (self.saver.is_wanted or self._is_due("save")) and not self._reason_to_stop():
            self.saver.save()

    def _warn_of_endless_episode(self) -> None:
        status = self.status
        unlimited = self.flow.env.spec.max_episode_steps is None and self.config.train_between == "episodes"
        is_overdue = not status.episodes and status.steps >= self._patience_for_ending()
        if unlimited and is_overdue and not self._has_warned:
            self._has_warned = True
            warn(
                f"No episode has ended in {status.steps:,} steps, so with train_between='episodes' nothing "
                "has been learned or saved. If the env never ends one, set max_episode_steps."
            )

    def _evaluate(self) -> None:
        steps = self.status.steps
        score = self.scorer.score(steps, self._interrupted)
        self.state.done_at["eval"] = steps
        if score is None:
            return
        metrics = metrics_of(score)
        self.recorder.log_all(metrics)
        self.logger.say(f"step {steps:,}  evaluation {score.mean:,.5g} ± {score.std:,.3g}{results_of(score)}")
        self._keep_if_best(score)
        if self.scorer.meets_target(score):
            self.status.stop_reason = "target_return"
        if self.callbacks:
            self._call_back("evaluation", dict(metrics))

    @interruptible
    def _call_back(self, kind: Literal["cycle", "evaluation"], metrics: Metrics) -> None:
        event = Event(
            kind=kind,
            status=self.status,
            metrics={name: float(value) for name, value in metrics.items()},
            agent=self.flow.agent,
            env=EnvHandle(
                self.flow.env, "its copies are in the actors" if isinstance(self.flow, Distributed) else None
            ),
            eval_env=EnvHandle(self.scorer.env),
            log=self.recorder.log,
            save=self.signals.request_save,
        )
        with forked(self.flow.env.spec.device):
            for callback in self.callbacks:
                callback(event)

    def _write_row(self) -> None:
        self.state.done_at["log"] = self.status.steps
        for hook in self.flow.attached_hooks:
            self.recorder.log_all(hook.take_metrics())
        self.recorder.log_all(self.flow.collector.stepper.take_metrics())
        self.recorder.close_row(self.status, self.flow.row_sums.take_means())
        self.metric_files.update(self.recorder.rows)
        self.trackers.write(self.recorder.rows[-1])
