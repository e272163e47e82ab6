"""The loop between a flow's cycles: log, evaluate, call back, save and stop."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from reverie.core import tree
from reverie.core.errors import ReverieError, warn
from reverie.core.files import warning_if_unwritable
from reverie.core.imports import is_built_in
from reverie.core.process_settings import keeping_settings
from reverie.core.protocols import Env, State
from reverie.core.records import Metrics, Step
from reverie.core.seeding import GlobalGenerators, child_seed, forked
from reverie.core.space_format import check_fit, describe_spec, rebuild_spec
from reverie.core.state import unsaved_attributes
from reverie.core.status import next_multiple
from reverie.core.stop_signals import interruptible
from reverie.envs.wrappers import is_unrepeatable, share_status
from reverie.experiment.events import Callback, Event
from reverie.experiment.folder import RunFolder
from reverie.experiment.policy_file import check_weights, fitting
from reverie.experiment.run_config import RunConfig
from reverie.experiment.saving import Saver
from reverie.experiment.scoring import Scorer, metrics_of
from reverie.experiment.signals import Signals
from reverie.experiment.taken_keys import check_taken
from reverie.flows.base import Flow
from reverie.flows.deadline import Deadline
from reverie.flows.evaluation import Cancelled, Evaluation
from reverie.monitor.logger import Logger
from reverie.monitor.progress import Progress
from reverie.monitor.recorder import Recorder
from reverie.monitor.trackers import Trackers
from reverie.monitor.writers import MetricFiles
from reverie.storage.recording import Recording

LONG_EPISODE = 2000
# The progress bar moves between cycles.
SECONDS_IN_A_CYCLE = 0.05
# Hardware may need this long to come to rest. A scheduler usually waits 30 seconds.
CLOSING_HARDWARE_SECONDS = 20.0


class Runner:
    """Its duties fall due at step counts, so where a run was interrupted leaves no trace in it."""

    def __init__(
        self,
        flow: Flow,
        eval_env: Env | None,
        config: RunConfig,
        settings: dict[str, Any],
        folder: RunFolder,
        logger: Logger,
        callbacks: Sequence[Callback],
        trackers: Trackers,
        rescue: Callable[[], object],
    ) -> None:
        self.flow = flow
        self.agent = flow.agent
        self.status = flow.status
        self.config = config
        self.settings = settings
        self.folder = folder
        self.logger = logger
        self.callbacks = callbacks
        self.trackers = trackers
        self.device = flow.env.spec.device
        self.generators = GlobalGenerators(self.device)
        self.signals = Signals(self.status, rescue)
        self.recorder = Recorder()
        self.scorer = Scorer(self.agent, eval_env, config, self.recorder)
        if eval_env is not None:
            share_status(eval_env, self.status)
        self.saver = Saver(folder, self.agent, self.status, settings, logger)
        self.metric_files = MetricFiles(folder.path)
        self.intervals = {"log": config.log_every, "eval": config.eval_every, "save": config.checkpoint_every}
        self.done_at = dict.fromkeys(self.intervals, 0)
        self._saved_at_second = 0.0
        self._has_warned = False
        self._is_in_cycle = False
        self.is_concluding = False
        """Whether the last checkpoint is written. What is learned after it must not get into one."""
        self.stored_recording: State | None = None
        self._unobserved_ticks: list[State] = []
        """Those that a migrated checkpoint still owes the normalisers."""
        flow.learns_between_episodes = config.train_between == "episodes"
        self.deadline = None if config.control_period is None else Deadline(config.control_period)
        flow.collector.deadline = self.deadline
        if settings.get("live") or (self.deadline is not None and is_unrepeatable(flow.env)):
            # A robot must not hold its last command while a step is compiled.
            flow.graphs.is_busy = flow.collector.in_episode

    def begin(self, checkpoint: State | None) -> None:
        self.status.total_steps = self.config.steps
        self.status.total_seconds = self.config.seconds
        self.status.seconds = 0.0
        self.generators.seed(child_seed(self.config.seed, "training"))
        self.flow.collector.seed = child_seed(self.config.seed, "env")
        if checkpoint is not None:
            self._restore(checkpoint)
        self.saver.note_saved()
        self._recall_best()
        self.metric_files.update(self.recorder.rows)

    def _recall_best(self) -> None:
        """The best policy may have come after the checkpoint, as the final one does."""
        scores = [self.scorer.best, self.folder.read_summary().get("best_return")]
        known = [score for score in scores if isinstance(score, int | float)]
        self.scorer.best = max(known, default=None) if self.folder.best.exists() else None

    def train(self) -> str:
        """Run cycles until something ends the run, and say what did."""
        status = self.status
        while self._unobserved_ticks:
            self.flow.observe(tree.to_device(Step(**self._unobserved_ticks.pop(0)), self.device))
        with Progress(status, self.recorder, self.logger) as progress:
            self._do_duties()
            while not (reason := self._reason_to_stop()):
                status.pause_at = min(status.total_steps or math.inf, *map(self._due_at, self.intervals))
                if self.config.train_between == "auto":
                    self._wait_for_ending_if_due()
                if not self._watches_each_cycle():
                    status.let_cycle_last(SECONDS_IN_A_CYCLE)
                self.agent.step_schedules(self.flow.collector.counters)
                self._is_in_cycle = True
                with keeping_settings():
                    metrics = self.flow.advance()
                self._is_in_cycle = False
                self._after_cycle(metrics)
                self._do_duties()
                progress.refresh()
        return reason

    def save(self) -> None:
        """A disk that is full now may have room at the next save."""
        state = self._take_checkpoint()
        self._saved_at_second = self.status.seconds
        with warning_if_unwritable("The run goes on, and tries again at the next save."):
            self.saver.write(state)

    def save_and_close(self) -> None:
        """Hardware is closed first, so that it does not hold its last command through the save."""
        state = self._take_checkpoint()
        if not is_unrepeatable(self.flow.env):
            self.saver.write(state)
            self.flow.close()
            return
        watchdog = self.signals.watchdog
        patience, watchdog.patience = watchdog.patience, CLOSING_HARDWARE_SECONDS
        try:
            self.flow.close()
        finally:
            watchdog.patience = patience
            self.saver.write(state)

    def save_after_error(self, *, may_close: bool = True) -> None:
        """Without `may_close`, the env's code is still running on another thread."""
        is_first_and_asked_for = self._interrupted() and not self.folder.checkpoint_files()
        if self.is_concluding or not (self.saver.has_unsaved_work or is_first_and_asked_for):
            return
        collector = self.flow.collector
        self.recorder.log_episodes(collector.episodes.take_finished())
        if self._is_in_cycle or not may_close:
            collector.abandon()
        if may_close:
            self.save_and_close()
        else:
            self.saver.write(self._take_checkpoint())

    def _take_checkpoint(self) -> State:
        check_weights(self.agent, self.status.steps)
        self.done_at["save"] = self.status.steps
        self.signals.save_requested = False
        return self._state()

    def conclude(self, reason: str) -> Evaluation | None:
        """What follows the last checkpoint. A run that is resumed from there has seen none of it."""
        if reason in ("steps", "seconds"):
            self.recorder.log_all(self.flow.finish() or {})
            self.saver.write_policy()
            if not self.status.updates and self.config.init_from is None:
                self.logger.say("The run ended before the agent's first update, so its policy is untrained.")
        if self.recorder.has_unwritten_values or self.done_at["log"] < self.status.steps:
            self._write_row()
        for key in self.flow.env.spec.info_keys:
            if self.status.episodes and not any(f"info/{key}" in row for row in self.recorder.rows):
                warn(f"log_info names '{key}', but no episode's info had that key.")
        score = self.scorer.score("final", self._interrupted)
        if score is not None:
            self._keep_if_best(score)
        elif self.scorer.best is None:
            self.saver.write_best(None)
        return score

    def _keep_if_best(self, score: Evaluation) -> None:
        if self.scorer.is_new_best(score) and self.saver.write_best(score.mean):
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
        """If so, a cycle ends with the first bout of learning. Otherwise it may run on to the next duty."""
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

    def _due_at(self, duty: str) -> float:
        return next_multiple(self.done_at[duty], self.intervals[duty])

    def _is_due(self, duty: str) -> bool:
        return self.status.steps >= self._due_at(duty)

    def _interrupted(self) -> bool:
        return self.signals.received is not None

    def _after_cycle(self, metrics: Metrics | None) -> None:
        metrics = self.flow.checked(metrics or {})
        self.recorder.log_all(metrics)
        episodes = self.flow.collector.episodes.take_finished()
        self.recorder.log_episodes(episodes)
        if episodes and self.scorer.training_meets_target():
            self.status.stop_reason = "target_return"
        if self.callbacks:
            recent = self.recorder.recent_return
            self._call_back("cycle", metrics if recent is None else metrics | {"return": recent})

    def _do_duties(self) -> None:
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
        waited = self.status.seconds - self._saved_at_second
        overdue = waited >= (self.config.checkpoint_seconds or math.inf)
        if (overdue or self.signals.save_requested or self._is_due("save")) and not self._reason_to_stop():
            self.save()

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
        self.done_at["eval"] = steps
        if score is None:
            return
        metrics = metrics_of(score)
        self.recorder.log_all(metrics)
        self.logger.say(f"step {steps:,}  evaluation {score.mean:,.5g} ± {score.std:,.3g}")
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
            agent=self.agent,
            log=self.recorder.log,
            save=self.signals.request_save,
        )
        with forked(self.device):
            for callback in self.callbacks:
                callback(event)

    def _write_row(self) -> None:
        self.done_at["log"] = self.status.steps
        if self.deadline is not None:
            self.recorder.log_all(self.deadline.take_metrics())
        self.recorder.log_all(self.flow.vitals.take_metrics() | self.flow.collector.take_metrics())
        self.recorder.close_row(self.status, self.flow.row_sums.take_means())
        self.metric_files.update(self.recorder.rows)
        self.trackers.write(self.recorder.rows[-1])

    def _state(self) -> State:
        recording = self.flow.collector.recording
        return {
            "settings": self.settings,
            "spec": describe_spec(self.agent.spec),
            "agent": self.agent.state_dict(),
            "flow": self.flow.state_dict(),
            "unobserved_ticks": self._unobserved_ticks,
            "recorder": self.recorder.state_dict(),
            "scorer": self.scorer.state_dict(),
            "recording": recording.state_dict()
            if isinstance(recording, Recording)
            else self.stored_recording,
            "unsaved": [*unsaved_attributes(self.agent.unwrapped), *unsaved_attributes(self.flow)],
            "done_at": self.done_at,
            "late_decisions": 0 if self.deadline is None else self.deadline.late,
            "reached_target": self.status.stop_reason == "target_return",
            "generators": self.generators.state_dict(),
        }

    def _restore(self, state: State) -> None:
        check_fit(rebuild_spec(state["spec"]), self.flow.env.spec, "the env")
        with fitting(self.folder.checkpoints):
            self.agent.load_state_dict(state["agent"])
        # Before the training env, which has the last word on whatever the two share.
        is_same_eval_env = state["settings"].get("eval_env") == self.settings.get("eval_env")
        self.scorer.load_state_dict(state["scorer"] | ({} if is_same_eval_env else {"env_attributes": None}))
        try:
            self.flow.load_state_dict(state["flow"])
        except KeyError as error:
            raise ReverieError(
                f"The checkpoint of {self.folder.path} lacks {error}: it was saved with another kind of "
                f"env, flow or storage. Resume with those that it was trained with ({self.settings['env']})."
            ) from error
        self._unobserved_ticks = state["unobserved_ticks"]
        self.recorder.load_state_dict(state["recorder"])
        self.stored_recording = state["recording"]
        if state["unsaved"]:
            warn(
                f"This resume is not exact: {', '.join(state['unsaved'])} held tensors in a container, "
                "which is not saved. Keep them in an object with state_dict and load_state_dict."
            )
        self.done_at = {duty: state["done_at"][duty] for duty in self.intervals}
        if self.deadline is not None:
            self.deadline.late = state["late_decisions"]
        if state["reached_target"] and same_goal(state["settings"], self.settings):
            self.status.stop_reason = "target_return"
        # Last, because replaying an episode may draw from them.
        self.generators.load_state_dict(state["generators"])
        check_taken(state, self._state() | {"settings": state["settings"]})
        self._saved_at_second = self.status.seconds


def same_goal(before: dict[str, Any], after: dict[str, Any]) -> bool:
    return all(before.get(name) == after.get(name) for name in ("steps", "seconds", "target_return"))
