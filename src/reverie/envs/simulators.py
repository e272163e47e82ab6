"""Stepping single simulators one after another, within one sandbox."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from reverie.core.errors import warn
from reverie.core.protocols import State
from reverie.envs import frozen
from reverie.envs.attributes import names_of
from reverie.envs.faults import Fault
from reverie.envs.sandbox import Sandbox
from reverie.envs.simulator import EpisodeLog, Loss, Simulator
from reverie.envs.slot_arrays import SlotArrays

T = TypeVar("T")
# Each reset is watched for changes to the process. Steps are only at first: a run undoes later ones itself.
WATCHED_TICKS = 100


class Simulators:
    """The copies in one process. `first` counts those that other processes hold before these."""

    def __init__(
        self,
        envs: Sequence[Any],
        arrays: SlotArrays,
        seats: int,
        sandbox: Sandbox,
        first: int = 0,
        live: bool = False,
    ) -> None:
        self.sandbox = sandbox
        self._watched_ticks = 0
        self._needs_no_sandbox = False
        self.copies = [
            Simulator(env, arrays, range(index * seats, (index + 1) * seats), index, sandbox, live)
            for index, env in enumerate(envs, start=first)
        ]

    def abandon(self, seed: int) -> None:
        self._watch_again()
        for copy in self.copies:
            copy.abandon(seed)

    def _watch_again(self) -> None:
        """Seeding installs generators, whatever the env."""
        self._watched_ticks = min(self._watched_ticks, WATCHED_TICKS - 1)
        self._needs_no_sandbox = False

    def tick(self) -> list[Fault]:
        """A copy that fails idles for this tick, and then begins a new episode."""
        if self._needs_no_sandbox:
            return [fault for copy in self.copies if (fault := copy.tick_as_it_is()) is not None]
        if self._watched_ticks >= WATCHED_TICKS:
            return self.sandbox.run(self._tick)
        self._watched_ticks += 1
        faults = self.sandbox.run(self.sandbox.watch, self._tick)
        self._needs_no_sandbox = not faults and all(copy.is_harmless for copy in self.copies)
        return faults

    def _tick(self) -> list[Fault]:
        return [fault for copy in self.copies if (fault := copy.tick()) is not None]

    def close(self) -> None:
        copies, self.copies = self.copies, []
        with ExitStack() as stack:
            for copy in copies:
                stack.callback(self.sandbox.run, self.sandbox.watch, copy.world.env.close)

    def logs(self) -> list[State]:
        return [copy.state_dict() for copy in self.copies]

    def restore(self, seed: int, logs: list[State], obstacle: str | None) -> list[Loss]:
        states = [_loaded(log["own"]) for log in logs]
        saved = [EpisodeLog(**{name: value for name, value in log.items() if name != "own"}) for log in logs]
        # All first, in the order of the run, since the copies may share something.
        for copy, state, log in zip(self.copies, states, saved, strict=True):
            copy.seed = seed
            is_replayed = obstacle is None and not log.is_abandoned
            self._apart(copy.repeat_first_reset, state, log.number if is_replayed else None)
        triples = zip(self.copies, saved, states, strict=True)
        return [self._apart(copy.restore, log, state, obstacle) for copy, log, state in triples]

    def own_state(self) -> list[bytes | None]:
        return [copy.own_state() for copy in self.copies]

    def load_own_state(self, stored: list[bytes | None], seeds_anew: bool) -> list[str]:
        pairs = list(zip(self.copies, map(_loaded, stored), strict=False))
        for copy, state in pairs:
            self._apart(copy.repeat_first_reset, state)
        return [key for copy, state in pairs for key in self._apart(copy.adopt, state, seeds_anew)]

    def start_again(self, seed: int, stored: list[bytes | None]) -> None:
        self.abandon(seed)
        for copy, state in zip(self.copies, map(_loaded, stored), strict=True):
            if state is not None:
                self._apart(copy.start_again, state)

    def _apart(self, function: Callable[..., T], *arguments: Any) -> T:
        self._watch_again()
        return self.sandbox.run(self.sandbox.watch, function, *arguments)


def _loaded(stored: bytes | None) -> State | None:
    return None if stored is None else frozen.load(stored)


def warn_of_losses(losses: list[Loss]) -> None:
    inexact = [loss for loss in losses if loss.cause is not None]
    if abandoned := sum(loss.is_unfinished for loss in inexact):
        warn(f"Abandoned {abandoned} unfinished episodes, so this resume is not exact: {inexact[0].cause}.")
    elif inexact:
        warn(f"This resume is not exact: {inexact[0].cause}.")
    warn_of_lost_attributes([key for loss in losses for key in loss.attributes])


def warn_of_lost_attributes(keys: list[str]) -> None:
    if keys:
        warn(f"This resume is not exact: these attributes of the env do not come back: {names_of(keys)}.")


def obstacle_to_replay(state: State, live: bool = False) -> str | None:
    if live or state["live"]:
        return "a live env or an env instance is never replayed"
    return state.get("unlogged")
