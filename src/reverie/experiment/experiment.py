"""One run, from its parts to its folder."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from reverie.agents import AGENTS
from reverie.agents.base import Agent
from reverie.core.devices import (
    allowing_tf32,
    keep_freed_memory,
    refusing_overflow,
    usable_cores,
    using_threads,
)
from reverie.core.errors import EnvLost, ReverieError, warn
from reverie.core.files import WriteError
from reverie.core.imports import name_of
from reverie.core.parts import Part
from reverie.core.process_settings import in_float32
from reverie.core.protocols import Env, State
from reverie.core.seeding import forked
from reverie.core.space_format import check_fit
from reverie.core.stop_signals import Stuck
from reverie.envs.config import EnvConfig
from reverie.experiment import config_file, tensor_file
from reverie.experiment.building import make_flow
from reverie.experiment.events import Callback
from reverie.experiment.folder import RunFolder
from reverie.experiment.policy import TrainedPolicy
from reverie.experiment.policy_file import restore_policy
from reverie.experiment.recordings import start_recording
from reverie.experiment.report import Report
from reverie.experiment.run_config import CHANGEABLE_ON_RESUME, MACHINE_SETTINGS, UNRECORDED, RunConfig
from reverie.experiment.runner import Runner, same_goal
from reverie.experiment.signals import Aborted
from reverie.experiment.taken_keys import refusing_unknown_keys
from reverie.experiment.warm_start import warm_start
from reverie.flows import FLOWS
from reverie.flows.base import Flow
from reverie.flows.evaluation import Cancelled
from reverie.monitor.logger import Logger
from reverie.monitor.trackers import Trackers
from reverie.storage.datasets import check_destination

# Below this many weights, a second thread costs more in hand-overs than it saves.
SMALL_AGENT = 100_000
STATUS_AFTER = {
    "steps": "finished",
    "seconds": "finished",
    "target_return": "finished",
    "callback": "stopped",
}


@dataclass
class Run:
    """A run's folder, its final policy, and what its summary.json holds."""

    path: Path
    policy: TrainedPolicy
    summary: dict[str, Any]


class Experiment:
    """Trains `agent` in `env` and keeps the records. `run()` closes both envs, however it ends.

    The options are those of a run: `steps`, `seed`, `out`, `eval_every` and so on. Without an
    `eval_env`, scores come from the last 20 training episodes.
    """

    def __init__(
        self,
        env: Env,
        agent: Agent,
        flow: Any = "auto",
        *,
        eval_env: Env | None = None,
        callbacks: Sequence[Callback] = (),
        **options: Any,
    ) -> None:
        _check_parts(env, agent, eval_env)
        self.env = env
        self.agent = agent
        self.eval_env = eval_env
        self.callbacks = check_callbacks(callbacks)
        self.config = RunConfig(**options).completed(agent.default_steps)
        if self.config.train_between == "episodes" and env.spec.num_envs > 1:
            raise ReverieError(
                f"train_between='episodes' needs one slot, not {env.spec.num_envs}: "
                "the others would be in mid-episode whenever one ends."
            )
        self.flow = flow if isinstance(flow, Flow) else make_flow(flow, env, agent)
        if self.flow.env is not env or self.flow.agent is not agent:
            raise ReverieError("The flow was built on another env or agent than the experiment's.")
        self.threads = _choose_threads(self.config.threads, agent)
        self.trackers = Trackers(self.config.log_to)
        self.logger = Logger(self.config.quiet)
        self.settings = self._describe(type(flow) if isinstance(flow, Flow) else flow)
        """What `config.toml` will hold."""
        self.may_differ: tuple[str, ...] = MACHINE_SETTINGS
        """The settings in which a run that is found in `out` may differ from this one."""
        self._has_run = False
        self._open_envs = ExitStack()

    def run(self) -> Run:
        """Train until a limit is reached. It can be called once."""
        if self._has_run:
            raise ReverieError("An experiment runs once. To go on with it, use resume or resume_if_exists.")
        self._has_run = True
        with ExitStack() as stack:
            if self.eval_env is not None:
                self._open_envs.callback(self.eval_env.close)
            self._open_envs.callback(self.flow.close)
            stack.callback(self._open_envs.close)
            stack.callback(self.flow.graphs.release)
            stack.callback(setattr, self.flow.graphs, "is_busy", None)
            stack.enter_context(in_float32())
            stack.enter_context(refusing_overflow())
            stack.enter_context(self.logger.catching_warnings())
            check_out(self.config)
            # Before the folder is made, so that what is refused leaves nothing behind.
            if self.config.out is None or not RunFolder(self.config.out).checkpoint_files():
                with using_threads(self.threads):
                    warm_start(self.flow, self.config, self.settings, self.logger)
            if self.flow.is_offline and self.eval_env is None and self.config.eval_episodes:
                warn("The policy gets no score, since the env cannot be copied. Name an eval_env for that.")
            folder = self._claim_folder(stack)
            stored = self._check_resumable(folder) if folder.holds_run else None
            summary = folder.read_summary()
            finished = summary.get("status") == "finished" and folder.policy.is_file()
            if stored is not None and finished and same_goal(stored, self.settings):
                if changed := config_file.differences(stored, self.settings, MACHINE_SETTINGS):
                    raise ReverieError(
                        f"{folder.path} is finished, so this needs more steps: {'; '.join(changed)}."
                    )
                self.logger.say(f"{folder.path} is already finished. Resume it with more steps to go on.")
                restore_policy(self.agent, tensor_file.load(folder.policy, "policy"), folder.policy)
            else:
                stack.enter_context(using_threads(self.threads))
                stack.enter_context(forked(self.env.spec.device))
                stack.enter_context(allowing_tf32(self.env.spec.device, False))
                summary = self._train(folder, resuming=stored is not None)
        return Run(folder.path, TrainedPolicy(self.agent, self.settings), summary)

    def _describe(self, flow: Any) -> dict[str, Any]:
        spec = self.env.spec
        flow_part = Part.choose("flow", FLOWS, flow, "auto")
        env_config = EnvConfig(num_envs=spec.num_envs, frame_stack=spec.frame_stack, log_info=spec.info_keys)
        run = self.config.replace(threads=self.threads).plain_values()
        settings = {
            "agent": Part.choose("agent", AGENTS, type(self.agent)).name,
            "env": name_of(self.env),
            "eval_env": "none" if self.eval_env is None else name_of(self.eval_env),
            "preset": "none",
            **{name: value for name, value in run.items() if name not in UNRECORDED},
            **env_config.replace(device=spec.device).record(),
            "flow": {"name": flow_part.name, **flow_part.options},
            **self.agent.config.record(),
        }
        return dict(config_file.storable(settings))

    def _claim_folder(self, stack: ExitStack) -> RunFolder:
        if self.config.out is None:
            folder = RunFolder.create_unnamed(self.settings["agent"], self.settings["env"])
        else:
            folder = RunFolder(self.config.out)
        stack.enter_context(folder.locked())
        # Again, as another process may have had the lock in between.
        if not (self.config.resume_if_exists and folder.holds_run):
            folder.check_empty()
        return folder

    def _check_resumable(self, folder: RunFolder) -> dict[str, Any]:
        stored = folder.read_config()
        changed = config_file.differences(stored, self.settings, self.may_differ)
        if changed:
            raise ReverieError(
                f"{folder.path} holds a run with other settings: {'; '.join(changed)}. "
                "Name another out, or extend that run with `reverie resume` or reverie.resume()."
            )
        return stored

    def _load_checkpoint(self, folder: RunFolder) -> State | None:
        checkpoint = folder.load_checkpoint()
        if checkpoint is None:
            warn(f"{folder.path} has no checkpoint yet, so its run starts again from step 0.")
            return None
        changed = config_file.differences(
            checkpoint["settings"], self.settings, (*CHANGEABLE_ON_RESUME, *self.may_differ)
        )
        if changed:
            raise ReverieError(
                f"{folder.config} was edited, and a resume cannot change this: {'; '.join(changed)}."
            )
        if not same_goal(checkpoint["settings"], self.settings):
            self._check_new_goal(checkpoint["settings"], checkpoint["flow"]["status"])
        return checkpoint

    def _check_new_goal(self, before: dict[str, Any], done: State) -> None:
        """Refuse a new goal that would silently come to nothing, because a limit is already spent."""
        for name, limit in {"steps": self.config.steps, "seconds": self.config.seconds}.items():
            if limit is None:
                continue
            if limit != before[name] and done[name] > limit:
                raise ReverieError(
                    f"{name} is the run's new total, and it has already done {round(done[name], 1):,}."
                )
            if limit == before[name] and done[name] >= limit:
                raise ReverieError(
                    f"The run has spent its {limit:,} {name}. To go on, also raise {name} or set it to none."
                )

    def _train(self, folder: RunFolder, resuming: bool) -> dict[str, Any]:
        checkpoint = self._load_checkpoint(folder) if resuming else None
        if not resuming:
            config_file.write_config(folder.config, self.settings)
        self.logger.open(folder.log)
        folder.remove_partial_files()
        keep_freed_memory()
        runner = Runner(
            self.flow,
            self.eval_env,
            self.config,
            self.settings,
            folder,
            self.logger,
            self.callbacks,
            self.trackers,
            rescue=lambda: self._rescue(runner, report),
        )
        report = Report(runner)
        summary: dict[str, Any] = {}
        with suppress(Stuck), runner.signals, ExitStack() as stack:
            # While a signal can still end a `close` that hangs.
            stack.callback(self._open_envs.close)
            with refusing_unknown_keys(folder.checkpoints):
                runner.begin(checkpoint)
            del checkpoint
            if self.config.record:
                stack.enter_context(closing(start_recording(runner, resuming)))
            runner.stored_recording = None
            report.resumed_from = runner.status.steps if resuming else None
            report.write("running")
            config_file.write_config(folder.config, self.settings)
            self._announce(folder, report.resumed_from)
            stack.callback(lambda: self.trackers.close(folder.read_summary()))
            try:
                with forked(self.env.spec.device):
                    self.trackers.open(folder.path, config_file.flatten(self.settings))
                summary = self._train_and_conclude(runner, report)
            except BaseException as error:
                summary = self._leave(error, runner, report)
            finally:
                runner.metric_files.catch_up(runner.recorder.rows)
        runner.signals.pass_on()
        return summary

    def _train_and_conclude(self, runner: Runner, report: Report) -> dict[str, Any]:
        reason = runner.train()
        runner.save_and_close()
        runner.is_concluding = True
        if reason in STATUS_AFTER:
            with suppress(Cancelled):
                return report.finish(STATUS_AFTER[reason], reason, runner.conclude(reason))
        return report.interrupt()

    def _leave(self, error: BaseException, runner: Runner, report: Report) -> dict[str, Any]:
        """The way out after any error: save, close the env, and say what is on the disk."""
        try:
            if not isinstance(error, Aborted):
                runner.save_after_error()
        except (Exception, Stuck) as failure:
            self.logger.note(f"While saving: {type(failure).__name__}: {failure}")
        try:
            self.flow.close()
        except (Exception, Stuck) as failure:
            self.logger.note(f"While closing the env: {type(failure).__name__}: {failure}")
        was_told_to_stop = runner.signals.received is not None and isinstance(error, Stuck | EnvLost)
        if was_told_to_stop and (runner.is_concluding or not runner.saver.has_unsaved_work):
            return report.interrupt()
        report.fail(error)
        if not isinstance(error, WriteError):
            error.add_note(runner.saver.describe_disk())
        raise error

    def _rescue(self, runner: Runner, report: Report) -> None:
        """For the watchdog's thread, while a call that cannot be interrupted holds the main one."""
        runner.save_after_error(may_close=False)
        report.interrupt()

    def _announce(self, folder: RunFolder, resumed_from: int | None) -> None:
        spec = self.env.spec
        verb = "Training" if resumed_from is None else f"Resuming from step {resumed_from:,}:"
        self.logger.say(
            f"{verb} {self.settings['agent']} on {self.settings['env']} in {folder.path} "
            f"(slots: {spec.num_envs}, device: {spec.device}, threads: {self.threads})"
        )


def check_out(config: RunConfig) -> None:
    """Refuse a folder that is taken. It needs no env, so a robot is not woken for nothing."""
    resuming = config.resume_if_exists and RunFolder(config.out or "").holds_run
    if config.record:
        check_destination(None if config.record is True else Path(config.record), append=resuming)
    if config.out is None:
        return
    folder = RunFolder(config.out)
    folder.check_unlocked()
    if not resuming:
        folder.check_empty()


def check_callbacks(callbacks: Any) -> list[Callback]:
    if callbacks is None:
        return []
    listed = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    if not all(map(callable, listed)):
        raise ReverieError(f"callbacks must be a list of functions that take an event, not {callbacks!r}.")
    return listed


def _check_parts(env: Any, agent: Any, eval_env: Any) -> None:
    if not isinstance(agent, Agent):
        raise ReverieError(f"Experiment takes a built agent, such as make_agent gives, not {agent!r}.")
    for name, each in {"env": env, "eval_env": env if eval_env is None else eval_env}.items():
        if not isinstance(each, Env) or not hasattr(each.spec, "num_envs"):
            raise ReverieError(f"Experiment takes a reverie.Env as {name}. Wrap yours with make_env.")
        check_fit(agent.spec, each.spec, f"the {name}")
    if eval_env is env:
        raise ReverieError("eval_env must not be the training env, whose episodes an evaluation would cut.")
    if agent.spec.num_envs != env.spec.num_envs:
        raise ReverieError(f"The agent was built for {agent.spec.num_envs} slots, not {env.spec.num_envs}.")


def _choose_threads(asked: int | None, agent: Agent) -> int:
    cores = usable_cores()
    if asked is None:
        weights = sum(weight.numel() for weight in agent.parameters() if weight.requires_grad)
        # PyTorch's own number counts physical cores, and obeys OMP_NUM_THREADS.
        return 1 if weights < SMALL_AGENT else min(cores, torch.get_num_threads())
    if asked > cores:
        warn(f"threads is {asked}, but this process may use only {cores} cores, so it takes {cores}.")
    return min(asked, cores)
