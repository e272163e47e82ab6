"""Everything that a checkpoint holds: the flow and its agent, and what the run keeps around them."""

import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from reverie.core import tree
from reverie.core.errors import ReverieError, warn
from reverie.core.files import writing
from reverie.core.protocols import Env, State
from reverie.core.records import Step
from reverie.core.seeding import GlobalGenerators, child_seed
from reverie.core.space_format import check_fit, describe_spec, rebuild_spec
from reverie.core.state import check_taken, refusing_unknown_keys, unsaved_attributes
from reverie.envs.opponents import AUTO
from reverie.envs.wrappers import is_unrepeatable, share_status
from reverie.experiment.folder import RunFolder
from reverie.experiment.kept_opponents import keep_opponents
from reverie.experiment.policy_file import fitting
from reverie.experiment.resuming import same_goal
from reverie.experiment.run_config import RunConfig
from reverie.experiment.scoring import Scorer, window_of
from reverie.flows.base import Flow
from reverie.flows.deadline import Deadline
from reverie.flows.hooks import RecordingHook
from reverie.monitor.logger import Logger
from reverie.monitor.recorder import Recorder
from reverie.storage.datasets import DatasetWriter
from reverie.storage.recording import Recording


class RunState:
    def __init__(
        self, flow: Flow, eval_env: Env | None, config: RunConfig, settings: dict[str, Any], folder: RunFolder
    ) -> None:
        self.flow = flow
        self.agent = flow.agent
        self.status = flow.status
        self.config = config
        self.settings = settings
        self.folder = folder
        self.recorder = Recorder(window_of(config, flow.env.spec.num_envs, eval_env))
        self.scorer = Scorer(self.agent, eval_env, config, self.recorder)
        self.done_at = dict.fromkeys(("log", "eval", "save"), 0)
        """The step at which each periodic task was last done."""
        self.deadline = (
            None if config.control_period is None else Deadline(config.control_period, self.status)
        )
        self.is_real_time = settings.get("live") or (self.deadline is not None and is_unrepeatable(flow.env))
        self.resumed_from: int | None = None
        self._generators = GlobalGenerators(flow.env.spec.device)
        self._recording: Recording | None = None
        self._stored_recording: State | None = None
        self._unobserved_ticks: list[State] = []
        """Those of a migrated checkpoint that the normalisers have yet to see."""
        # A user's flow may have put a collector of its own in that place.
        flow.collector.hooks = flow.attached_hooks
        flow.attached_hooks.set("deadline", self.deadline)
        if eval_env is not None:
            share_status(eval_env, self.status)

    def begin(self, checkpoint: State | None, is_resumed: bool) -> None:
        self.status.total_steps = self.config.steps
        self.status.total_seconds = self.config.seconds
        self.status.seconds = 0.0
        self._generators.seed(child_seed(self.config.seed, "training"))
        self.flow.collector.stepper.seed = child_seed(self.config.seed, "env")
        if checkpoint is not None:
            with refusing_unknown_keys(self.folder.checkpoints):
                self.load_state_dict(checkpoint)
        self.resumed_from = self.status.steps if is_resumed else None
        self._recall_best()
        keep_opponents(self.folder, self.settings)
        if checkpoint is not None and _eval_opponent(checkpoint["settings"]) != _eval_opponent(self.settings):
            self._set_best_aside()

    def observe_migrated_ticks(self) -> None:
        while self._unobserved_ticks:
            step = Step(**self._unobserved_ticks.pop(0))
            self.flow.observe(tree.to_device(step, self.flow.env.spec.device))

    @contextmanager
    def recording(self, logger: Logger) -> Iterator[None]:
        stored, self._stored_recording = self._stored_recording, None
        if not self.config.record:
            yield
            return
        with closing(self._open_recording(stored)) as self._recording:
            self.flow.attached_hooks.set("recording", RecordingHook(self._recording))
            logger.say(f"Recording in {self._recording_path}")
            yield

    @property
    def _recording_path(self) -> Path:
        return self.folder.recording if self.config.record is True else Path(self.config.record)

    def _open_recording(self, stored: State | None) -> Recording:
        """No step gets in twice. But a real system plays nothing again, so what it recorded since is kept."""
        path, settings, collector = self._recording_path, self.settings, self.flow.collector
        is_own = self.config.record is True
        owner = "its own" if is_own else f"{zlib.crc32(bytes(self.folder.path) + bytes(path)):08x}"
        about = {"algorithm_name": settings["agent"], "description": f"Training on {settings['env']}."}
        writer = DatasetWriter(path, collector.env.spec, about, append=self.resumed_from is not None)
        recording = Recording(writer)
        plays_again = writer.owner == owner and not is_unrepeatable(collector.env)
        if plays_again and stored is not None and stored["name"] == owner:
            recording.load_state_dict(stored)
        else:
            if plays_again and (size := writer.size_when_opened_at(self.status.steps)):
                writer.cut_back(*size)
            if collector.step is not None:
                recording.add(collector.pending, collector.step)
        writer.claim(owner, self.status.steps)
        return recording

    def _recall_best(self) -> None:
        """The best policy may have come after the checkpoint, as the final one does."""
        scores = [self.scorer.best, self.folder.read_summary().get("best_return")]
        known = [score for score in scores if isinstance(score, int | float)]
        self.scorer.best = max(known, default=None) if self.folder.best.exists() else None

    def _set_best_aside(self) -> None:
        """Its score was against another opponent, so no later one can be compared with it."""
        earlier = self.folder.best.with_stem(f"best-until-{self.status.steps}")
        if self.folder.best.exists() and not earlier.exists():
            with writing(earlier):
                self.folder.best.rename(earlier)
            warn(
                f"The run has another eval_opponent now, so its best policy so far is kept as {earlier.name}."
            )
        self.scorer.best = None

    def state_dict(self) -> State:
        return {
            "settings": self.settings,
            "spec": describe_spec(self.agent.spec),
            "agent": self.agent.state_dict(),
            "flow": self.flow.state_dict(),
            "unobserved_ticks": self._unobserved_ticks,
            "recorder": self.recorder.state_dict(),
            "scorer": self.scorer.state_dict(),
            "recording": self._stored_recording if self._recording is None else self._recording.state_dict(),
            "unsaved": [*unsaved_attributes(self.agent.unwrapped), *unsaved_attributes(self.flow)],
            "done_at": self.done_at,
            "late_decisions": 0 if self.deadline is None else self.deadline.late,
            "reached_target": self.status.stop_reason == "target_return",
            "generators": self._generators.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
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
        self._stored_recording = state["recording"]
        if state["unsaved"]:
            warn(
                f"This resume is not exact: {', '.join(state['unsaved'])} held tensors in a container, "
                "which is not saved. Keep them in an object with state_dict and load_state_dict."
            )
        self.done_at = {task: state["done_at"][task] for task in self.done_at}
        if self.deadline is not None:
            self.deadline.late = state["late_decisions"]
        if state["reached_target"] and same_goal(state["settings"], self.settings):
            self.status.stop_reason = "target_return"
        # Last, because replaying an episode may draw from them.
        self._generators.load_state_dict(state["generators"])
        check_taken(state, self.state_dict() | {"settings": state["settings"]})


def _eval_opponent(settings: dict[str, Any]) -> str:
    name: str = settings.get("eval_opponent", AUTO)
    return "none" if name == AUTO else name
