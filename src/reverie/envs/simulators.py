"""Stepping single simulators one after another, and bringing them back to a checkpoint."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from reverie.core.errors import warn
from reverie.core.protocols import State
from reverie.core.seeding import child_seed
from reverie.envs.petting_zoo import petting_world
from reverie.envs.seats import Seat
from reverie.envs.slot_arrays import SlotArrays
from reverie.envs.worlds import GymWorld, World

# An episode that never ends must not fill the memory with its actions.
MAX_REPLAYED_STEPS = 1_000_000


@dataclass
class EpisodeLog:
    """What it takes to play an episode again, and to know that it came out the same."""

    number: int = -1
    length: int = 0
    fingerprint: int = 0
    over: bool = True
    actions: bytearray = field(default_factory=bytearray)
    idle: int = 0
    """The ticks so far of a pause that is under way."""


def world_kind(env: Any) -> type[World] | None:
    """None for an env that is already batched."""
    return GymWorld if isinstance(env, gymnasium.Env) else petting_world(env)


class Simulators:
    """Each episode is reset with a seed of its own, so a checkpoint can restore it by replaying it.

    `first` counts the simulators that other processes hold before these.
    """

    def __init__(
        self, envs: Sequence[Any], arrays: SlotArrays, seats: int, first: int = 0, live: bool = False
    ) -> None:
        self.arrays = arrays
        self.first = first
        self.live = live
        self.seed = 0
        self.logs = [EpisodeLog() for _ in envs]
        starts = range(first * seats, (first + len(envs)) * seats, seats)
        self._slots = [slice(start, start + seats) for start in starts]
        self._actions = [arrays.actions[slots] for slots in self._slots]
        self.worlds: list[World] = []
        for env, start in zip(envs, starts, strict=True):
            kind = world_kind(env) or GymWorld
            self.worlds.append(kind(env, [Seat(arrays, slot) for slot in range(start, start + seats)]))

    def abandon(self, seed: int) -> None:
        """The next tick begins, in each simulator, the episode after the one in `arrays.episode`."""
        self.seed = seed
        self.logs = [EpisodeLog(int(self.arrays.episode[slots.start])) for slots in self._slots]

    def tick(self) -> None:
        for index, log in enumerate(self.logs):
            if log.over:
                self._begin(index, log.number + 1)
            else:
                self._advance(index)

    def close(self) -> None:
        worlds, self.worlds = self.worlds, []
        with ExitStack() as stack:
            for world in worlds:
                stack.callback(world.env.close)

    def plain_logs(self) -> list[State]:
        return [vars(log) | {"actions": bytes(log.actions)} for log in self.logs]

    def restore(self, seed: int, logs: list[State], obstacle: str | None) -> list[str]:
        """Returns a cause for each unfinished episode that had to be abandoned."""
        self.seed = seed
        causes = []
        for index, plain in enumerate(logs):
            saved = EpisodeLog(**plain)
            cause = None if saved.over else obstacle or self._replay(index, saved)
            if saved.over or cause:
                self.logs[index] = EpisodeLog(saved.number)
                self.arrays.episode[self._slots[index].start] = saved.number
            if cause:
                causes.append(cause)
        return causes

    def _begin(self, index: int, number: int) -> None:
        world = self.worlds[index]
        # Noted first, so that a seed whose reset crashes the process is not tried again.
        self.arrays.episode[self._slots[index].start] = number
        self.logs[index] = EpisodeLog(number)
        for seat in world.seats:
            seat.vacate()
        self._note(index, world.begin(child_seed(self.seed, self.first + index, number)))

    def _advance(self, index: int) -> None:
        log = self.logs[index]
        # How long a pause lasts may depend on the clock, so its ticks are not logged.
        if not log.idle:
            log.length += 1
            if not self.live and log.length <= MAX_REPLAYED_STEPS:
                log.actions += self._actions[index].tobytes()
        self._note(index, self.worlds[index].advance())

    def _note(self, index: int, over: bool) -> None:
        log = self.logs[index]
        log.over = over
        log.idle += 1
        for seat in self.worlds[index].seats:
            if self.arrays.ready[seat.slot]:
                log.idle = 0
                log.fingerprint = self.arrays.fingerprint(seat.slot, log.fingerprint)

    def _replay(self, index: int, saved: EpisodeLog) -> str | None:
        """Bring a simulator back to where it was, or say why that cannot be done."""
        if saved.length > MAX_REPLAYED_STEPS:
            return f"an episode of over {MAX_REPLAYED_STEPS:,} steps is not replayed"
        self._begin(index, saved.number)
        log = self.logs[index]
        actions = self._actions[index]
        for records in np.frombuffer(saved.actions, actions.dtype).reshape(-1, len(actions)):
            self._wait_out_pause(index, MAX_REPLAYED_STEPS)
            if not log.over:
                actions[...] = records
                self._advance(index)
        self._wait_out_pause(index, saved.idle or MAX_REPLAYED_STEPS)
        if (log.fingerprint, log.length, log.idle) != (saved.fingerprint, saved.length, saved.idle):
            return "the same seed and actions gave other results than before"
        return None

    def _wait_out_pause(self, index: int, ticks: int) -> None:
        log = self.logs[index]
        while 0 < log.idle < ticks and not log.over:
            self._advance(index)


def warn_of_abandoned(causes: list[str]) -> None:
    if causes:
        warn(f"Abandoned {len(causes)} unfinished episodes, so this resume is not exact: {causes[0]}.")


def obstacle_to_replay(state: State, live: bool = False) -> str | None:
    if live or state["live"]:
        return "a live env or an env instance is never replayed"
    return state.get("unlogged")
