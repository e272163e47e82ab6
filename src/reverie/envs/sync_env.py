"""Copies of a Gymnasium or PettingZoo env, stepped one after another: a synchronous vector env."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from reverie.core.errors import ReverieError, warn
from reverie.core.protocols import State
from reverie.core.records import Spec, Step
from reverie.core.status import Status
from reverie.core.tree import Tree
from reverie.envs.adapters import GymAdapter, PettingZooAdapter, adapter_for
from reverie.envs.attributes import names_of
from reverie.envs.commands import Command
from reverie.envs.config import EnvConfig
from reverie.envs.faults import Fault, FaultTracker
from reverie.envs.gym_wrappers import warn_of_wrappers
from reverie.envs.registry import Request
from reverie.envs.reset_options import ResetOptions, progress_of
from reverie.envs.sandbox import Sandbox
from reverie.envs.step_arrays import SlotArrays
from reverie.envs.sub_env import EpisodeLog, RestoreReport, SubEnv

T = TypeVar("T")
# Each reset is watched for changes to the process. Steps are only at first: a run undoes later ones itself.
WATCHED_TICKS = 100
MAX_COPIES = 4096
NO_OPTIONS = ResetOptions({})


class SubEnvGroup:
    """The copies in one process. `first` counts those that other processes hold before these."""

    def __init__(
        self,
        envs: Sequence[Any],
        arrays: SlotArrays,
        agents: int,
        sandbox: Sandbox,
        first: int = 0,
        live: bool = False,
        options: ResetOptions = NO_OPTIONS,
    ) -> None:
        self.sandbox = sandbox
        self._watched_ticks = 0
        self._needs_no_sandbox = False
        self.sub_envs = [
            SubEnv(env, arrays, range(index * agents, (index + 1) * agents), index, sandbox, live, options)
            for index, env in enumerate(envs, start=first)
        ]

    def abandon(self, seed: int) -> None:
        self._watch_again()
        for sub_env in self.sub_envs:
            sub_env.abandon(seed)

    def _watch_again(self) -> None:
        """Seeding installs generators, whatever the env."""
        self._watched_ticks = min(self._watched_ticks, WATCHED_TICKS - 1)
        self._needs_no_sandbox = False

    def tick(self) -> list[Fault]:
        """A sub-env that fails idles for this tick, and then begins a new episode."""
        if self._needs_no_sandbox:
            return [fault for sub_env in self.sub_envs if (fault := sub_env.bare_tick()) is not None]
        if self._watched_ticks >= WATCHED_TICKS:
            return self.sandbox.run(self._tick)
        self._watched_ticks += 1
        faults = self.sandbox.run(self.sandbox.watch, self._tick)
        self._needs_no_sandbox = not faults and all(sub_env.is_trusted for sub_env in self.sub_envs)
        return faults

    def _tick(self) -> list[Fault]:
        return [fault for sub_env in self.sub_envs if (fault := sub_env.tick()) is not None]

    def close(self) -> None:
        closing, self.sub_envs = self.sub_envs, []
        with ExitStack() as stack:
            for sub_env in closing:
                stack.callback(self.sandbox.run, self.sandbox.watch, sub_env.adapter.env.close)

    def logs(self) -> list[State]:
        return [sub_env.state_dict() for sub_env in self.sub_envs]

    def restore(self, seed: int, logs: list[State], obstacle: str | None) -> list[RestoreReport]:
        states = [sub_env.unpack(log["own"]) for sub_env, log in zip(self.sub_envs, logs, strict=True)]
        saved = list(map(EpisodeLog.of, logs))
        # All first, in the order of the run, since the copies may share something.
        for sub_env, state, log in zip(self.sub_envs, states, saved, strict=True):
            sub_env.seed = seed
            is_replayed = obstacle is None and not log.is_abandoned
            self._in_sandbox(sub_env.repeat_first_reset, state, log.number if is_replayed else None)
        triples = zip(self.sub_envs, saved, states, strict=True)
        return [self._in_sandbox(sub_env.restore, log, state, obstacle) for sub_env, log, state in triples]

    def own_state(self) -> list[bytes | None]:
        return [sub_env.own_state() for sub_env in self.sub_envs]

    def load_own_state(self, stored: list[bytes | None], seeds_anew: bool) -> list[str]:
        pairs = [(sub_env, sub_env.unpack(own)) for sub_env, own in zip(self.sub_envs, stored, strict=False)]
        for sub_env, state in pairs:
            self._in_sandbox(sub_env.repeat_first_reset, state)
        return [key for sub_env, state in pairs for key in self._in_sandbox(sub_env.adopt, state, seeds_anew)]

    def restart(self, seed: int, stored: list[bytes | None]) -> None:
        self.abandon(seed)
        for sub_env, own in zip(self.sub_envs, stored, strict=True):
            if (state := sub_env.unpack(own)) is None:
                self._in_sandbox(sub_env.repeat_first_reset, None)
            else:
                self._in_sandbox(sub_env.restart, state)

    def obey(self, command: Command) -> list[Any]:
        return [self._in_sandbox(sub_env.obey, command) for sub_env in self.sub_envs]

    def _in_sandbox(self, function: Callable[..., T], *arguments: Any) -> T:
        self._watch_again()
        return self.sandbox.run(self.sandbox.watch, function, *arguments)


class SyncEnv(SubEnvGroup):
    """A group as an `Env`. A `live` env is never replayed: after a restore it starts a new episode."""

    def __init__(
        self,
        envs: Sequence[Any],
        spec: Spec,
        action_masks: bool,
        sandbox: Sandbox,
        live: bool,
        options: ResetOptions = NO_OPTIONS,
        follows_schedules: bool = False,
    ) -> None:
        self.spec = spec
        self.live = live
        self.arrays = SlotArrays(spec, action_masks)
        super().__init__(envs, self.arrays, spec.num_envs // len(envs), sandbox, live=live, options=options)
        self.faults = FaultTracker(len(envs), live)
        self._seed = 0
        self._follows_schedules = follows_schedules
        self._status: Status | None = None

    def follow(self, status: Status) -> None:
        self._status = status if self._follows_schedules else None

    def tick(self) -> list[Fault]:
        if self._status is not None:
            self.arrays.progress[:] = progress_of(self._status)
        return super().tick()

    def reset(self, seed: int) -> Step:
        self._seed = seed
        self.arrays.episode[:] = -1
        self.abandon(seed)
        self.faults.judge(self.tick())
        return self.arrays.step()

    def step(self, action: Tree) -> Step:
        self.arrays.put_actions(action)
        self.faults.note_tick(self.tick(), self.arrays)
        return self.arrays.step()

    def step_in_place(self, action: Tree) -> Step:
        """As `step`, for the CPU. It gives the same `Step` again, and so copies nothing."""
        self.arrays.put_reused_actions(action)
        self.faults.note_tick(self.tick(), self.arrays)
        return self.arrays.shared_step()

    def state_dict(self) -> State:
        return {"seed": self._seed, "logs": self.logs(), "live": self.live}

    def load_state_dict(self, state: State) -> None:
        self._seed = state["seed"]
        for sub_env in self.sub_envs:
            sub_env.may_be_hardware |= state["live"]
        obstacle = obstacle_to_replay(state, self.live)
        warn_if_inexact(self.restore(state["seed"], state["logs"], obstacle))


def inspect_env(env: Any, config: EnvConfig) -> Spec:
    """The spec of one copy. It warns of what would not work as the user expects."""
    adapter = adapter_for(env)
    if adapter is None:
        raise already_batched()
    spec = adapter.spec_of(env)
    if config.central_state and issubclass(adapter, PettingZooAdapter):
        spec = adapter.with_state(env, spec)
    warn_of_wrappers(env)
    max_episode_steps = config.max_episode_steps
    if max_episode_steps in (None, spec.max_episode_steps):
        return spec
    if adapter is not GymAdapter:
        raise ReverieError("max_episode_steps cannot end one agent of a PettingZoo env. Limit it inside.")
    warn(
        f"max_episode_steps is {max_episode_steps:,}, but the env's own limit of "
        f"{spec.max_episode_steps:,} steps ends its episodes first. Raise that limit where it is built."
    )
    return spec


def count_copies(request: Request, agents: int, at_least: int = 1) -> int:
    """The copies for `request`, where each has so many agents."""
    slots = request.num_envs * (agents if request.counts_games else 1)
    count = max(slots // agents, at_least)
    if request.is_explicit and slots % agents:
        raise ReverieError(
            f"Each of the env's {agents} agents is a slot, so num_envs must be a multiple of {agents}, "
            f"not {slots}."
        )
    if request.is_explicit and count * agents != slots:
        raise ReverieError(f"workers is {at_least}, but num_envs={slots} is only {slots // agents} envs.")
    if count > MAX_COPIES:
        raise ReverieError(f"num_envs is at most {MAX_COPIES * agents:,} for this env, not {slots:,}.")
    return count


def already_batched() -> ReverieError:
    return ReverieError("workers step Gymnasium or PettingZoo envs. This one is already a batch of slots.")


def warn_if_inexact(reports: list[RestoreReport]) -> None:
    inexact = [report for report in reports if report.cause is not None]
    if abandoned := sum(report.is_unfinished for report in inexact):
        warn(f"Abandoned {abandoned} unfinished episodes, so this resume is not exact: {inexact[0].cause}.")
    elif inexact:
        warn(f"This resume is not exact: {inexact[0].cause}.")
    warn_of_lost_attributes([key for report in reports for key in report.attributes])


def warn_of_lost_attributes(keys: list[str]) -> None:
    if keys:
        warn(f"This resume is not exact: these attributes of the env do not come back: {names_of(keys)}.")


def obstacle_to_replay(state: State, live: bool = False) -> str | None:
    if live or state["live"]:
        return "a live env or an env instance is never replayed"
    return state.get("unlogged")
