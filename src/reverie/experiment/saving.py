"""Writing a run's checkpoints and policies, and saying what is on the disk."""

from typing import Any

from reverie.agents.base import Agent
from reverie.core.files import WriteError, warning_if_unwritable
from reverie.core.protocols import State
from reverie.core.status import Status
from reverie.experiment.folder import RunFolder
from reverie.experiment.policy_file import save_policy
from reverie.monitor.logger import Logger


class Saver:
    def __init__(
        self, folder: RunFolder, agent: Agent, status: Status, settings: dict[str, Any], logger: Logger
    ) -> None:
        self.folder = folder
        self.agent = agent
        self.status = status
        self.settings = settings
        self.logger = logger
        self._saved_at = (0, 0)
        self._policy_steps: int | None = None

    @property
    def has_unsaved_work(self) -> bool:
        return self._saved_at != (self.status.steps, self.status.updates)

    def note_saved(self) -> None:
        self._saved_at = (self.status.steps, self.status.updates)

    def write(self, state: State) -> None:
        """The policy is tried even if the checkpoint fails, since it is far smaller."""
        try:
            try:
                path = self.folder.save_checkpoint(self.status.steps, state)
                self.note_saved()
                self.logger.note(f"saved {path.name}")
            finally:
                self.write_policy()
        except WriteError as error:
            raise WriteError(f"{error} {self.describe_disk()}") from error

    def write_policy(self) -> None:
        save_policy(self.folder.policy, self.agent, self.settings, self.status.steps)
        self._policy_steps = self.status.steps

    def write_best(self, score: float | None) -> bool:
        """Its score goes into the summary at once. A checkpoint may be older, or never come."""
        with warning_if_unwritable("The earlier best policy stays."):
            save_policy(self.folder.best, self.agent, self.settings, self.status.steps)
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
