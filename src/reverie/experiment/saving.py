"""Writing a run's checkpoints and policies, and saying what is on the disk."""

import math

from reverie.core.files import WriteError, warning_if_unwritable
from reverie.core.protocols import State
from reverie.envs.wrappers import is_unrepeatable
from reverie.experiment.policy_file import check_weights, save_policy
from reverie.experiment.run_state import RunState
from reverie.experiment.signals import Signals
from reverie.monitor.logger import Logger

# Hardware may need this long to come to rest. A scheduler usually waits 30 seconds.
CLOSING_HARDWARE_SECONDS = 20.0


class Saver:
    def __init__(self, state: RunState, signals: Signals, logger: Logger) -> None:
        self.state = state
        self.signals = signals
        self.logger = logger
        self.folder = state.folder
        self.status = state.status
        self.has_written_last = False
        """What is learned after the last checkpoint must not get into another."""
        self._saved_at = (0, 0)
        self._tried_at_second = 0.0
        self._policy_steps: int | None = None

    @property
    def is_wanted(self) -> bool:
        """Whether a signal, a callback or the clock asks for a checkpoint."""
        waited = self.status.seconds - self._tried_at_second
        return self.signals.save_requested or waited >= (self.state.config.checkpoint_seconds or math.inf)

    @property
    def has_unsaved_work(self) -> bool:
        return self._saved_at != (self.status.steps, self.status.updates)

    def note_saved(self) -> None:
        self._saved_at = (self.status.steps, self.status.updates)
        self._tried_at_second = self.status.seconds

    def save(self) -> None:
        """A disk that is full now may have room at the next save."""
        checkpoint = self._take_checkpoint()
        self._tried_at_second = self.status.seconds
        with warning_if_unwritable("The run goes on, and tries again at the next save."):
            self._write(checkpoint)

    def save_and_close(self) -> None:
        """Hardware is closed first, so that it does not hold its last command through the save."""
        flow, watchdog = self.state.flow, self.signals.watchdog
        checkpoint = self._take_checkpoint()
        if not is_unrepeatable(flow.env):
            self._write(checkpoint)
            flow.close()
            return
        patience, watchdog.patience = watchdog.patience, CLOSING_HARDWARE_SECONDS
        try:
            flow.close()
        finally:
            watchdog.patience = patience
            self._write(checkpoint)

    def save_last(self) -> None:
        self.save_and_close()
        self.has_written_last = True

    def save_after_error(self, *, in_mid_cycle: bool, may_close: bool = True) -> None:
        """Without `may_close`, the env's code is still running on another thread."""
        is_first_and_asked_for = self.signals.received is not None and not self.folder.checkpoint_files()
        if self.has_written_last or not (self.has_unsaved_work or is_first_and_asked_for):
            return
        collector = self.state.flow.collector
        self.state.recorder.log_episodes(collector.episodes.take_finished())
        if in_mid_cycle:
            collector.abandon()
        if may_close:
            self.save_and_close()
        else:
            self._write(self._take_checkpoint())

    def _take_checkpoint(self) -> State:
        check_weights(self.state.agent, self.status.steps)
        self.state.done_at["save"] = self.status.steps
        self.signals.save_requested = False
        return self.state.state_dict()

    def _write(self, checkpoint: State) -> None:
        """The policy is tried even if the checkpoint fails, since it is far smaller."""
        try:
            try:
                path = self.folder.save_checkpoint(self.status.steps, checkpoint)
                self._saved_at = (self.status.steps, self.status.updates)
                self.logger.note(f"saved {path.name}")
            finally:
                self.write_policy()
        except WriteError as error:
            raise WriteError(f"{error} {self.describe_disk()}") from error

    def write_policy(self) -> None:
        save_policy(self.folder.policy, self.state.agent, self.state.settings, self.status.steps)
        self._policy_steps = self.status.steps
        if (league := self.state.flow.attached_hooks.get("league")) is not None:
            league.write(self.folder.league, self.state.settings)

    def write_best(self, score: float | None) -> bool:
        """Its score goes into the summary at once. A checkpoint may be older, or never come."""
        with warning_if_unwritable("The earlier best policy stays."):
            save_policy(self.folder.best, self.state.agent, self.state.settings, self.status.steps)
            self.folder.write_summary(self.folder.read_summary() | {"best_return": score})
            return True
        return False

    def describe_disk(self) -> str:
        files = self.folder.checkpoint_files()
        newest = int(files[-1].stem.removeprefix("step-")) if files else None
        words = "No checkpoint is saved." if newest is None else f"The last checkpoint is of step {newest:,}."
        if self._policy_steps not in (None, newest):
            words += f" The policy of step {self._policy_steps:,} is saved."
        return words
