"""Stepping single simulators one after another, and bringing them back to a checkpoint."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from reverie.core.errors import warn
from reverie.core.protocols import State
from reverie.core.seeding import child_seed
from reverie.envs import frozen
from reverie.envs.attributes import Attributes, names_of
from reverie.envs.entropy import Entropy
from reverie.envs.faults import Fault
from reverie.envs.generators import SeededGenerators
from reverie.envs.gym_wrappers import is_gymnasiums_own
from reverie.envs.petting_zoo import petting_world
from reverie.envs.sandbox import Sandbox
from reverie.envs.seats import Seat
from reverie.envs.slot_arrays import SlotArrays
from reverie.envs.worlds import GymWorld, World

# An episode that never ends must not fill the memory with its actions.
MAX_REPLAYED_STEPS = 1_000_000
# Each reset is watched for changes to the process. Steps are only at first: a run undoes later ones itself.
WATCHED_TICKS = 100


@dataclass
class EpisodeLog:
    """What it takes to play an episode again, and to know that it came out the same."""

    number: int = -1
    seeded_at: int | None = None
    """The episode whose number gave the env its seed. None until it has one."""
    length: int = 0
    fingerprint: int = 0
    over: bool = True
    is_abandoned: bool = True
    actions: bytearray = field(default_factory=bytearray)
    idle: int = 0
    """The ticks so far of a pause that is under way."""
    start: Any = None
    """The env's attributes and generators before its reset. None if that reset had a seed."""


@dataclass
class Loss:
    """What a restore could not bring back."""

    cause: str | None = None
    """Why an episode was not replayed."""
    is_unfinished: bool = False
    attributes: list[str] = field(default_factory=list)


def world_kind(env: Any) -> type[World] | None:
    """None for an env that is already batched."""
    return GymWorld if isinstance(env, gymnasium.Env) else petting_world(env)


class Simulator:
    """One copy of an env. As Gymnasium asks, it gets a seed in its first reset and in no later one."""

    def __init__(
        self, env: Any, arrays: SlotArrays, slots: range, index: int, sandbox: Sandbox, live: bool
    ) -> None:
        self.world = (world_kind(env) or GymWorld)(env, [Seat(arrays, slot) for slot in slots])
        self.arrays = arrays
        self.slots = slots
        self.index = index
        self.sandbox = sandbox
        self.live = live
        self.is_harmless = is_gymnasiums_own(env)
        """Whether its code is known to leave the process alone."""
        self.seed = 0
        self.log = EpisodeLog()
        self.attributes = Attributes(env)
        self._actions = arrays.actions[slots.start : slots.stop]
        self._generators = SeededGenerators(0)
        self._entropy = Entropy()
        self._owed: State | None = None
        """Attributes that come back before the next episode."""
        self._seeds_anew = False

    def abandon(self, seed: int) -> None:
        """The next tick seeds the env, and begins the episode after the one in `arrays.episode`."""
        self.seed = seed
        self.log = EpisodeLog(int(self.arrays.episode[self.slots.start]))

    def tick(self) -> Fault | None:
        self._generators.install()
        try:
            return self.tick_as_it_is()
        finally:
            self._generators.take()

    def tick_as_it_is(self) -> Fault | None:
        try:
            if self.log.over:
                self._begin(self.log.number + 1)
            else:
                self._advance()
        except Exception as error:
            self._drop_episode()
            with suppress(Exception):
                self.attributes.undo_non_finite((self.log.start or ({}, {}))[0])
            return Fault.of(error)
        return None

    def _begin(self, number: int) -> None:
        # Noted first, so that a seed whose reset crashes the process is not tried again.
        self.arrays.episode[self.slots.start] = number
        self.log = log = EpisodeLog(number, self.log.seeded_at, is_abandoned=False)
        restored = {} if self._owed is None else self._bring_back(self._owed)
        if log.seeded_at is None:
            over = self._reset_with_seed(number)
        else:
            log.start = (self.attributes.small_changes(), self._generators.drawn())
            over = self._reset(None)
        if self.live:
            if restored:
                self.attributes.mark_start()
                self.attributes.keep_counting(restored)
            log.start = (self.attributes.small_changes(), {})
        self._note(over)

    def _bring_back(self, state: State) -> State:
        """Hardware is not reset twice. A simulator is: its first reset may build what it works with."""
        log = self.log
        if self.live:
            restored = self.attributes.safe_for_hardware(state, state["after_reset"])
            self._use_generators(log.number)
        else:
            restored = state["small"] | state["large"]
            self._reset_with_seed(log.number)
        self.attributes.restore(restored)
        self._owed = None
        log.seeded_at = None if self._seeds_anew or not restored else log.number
        return restored

    def _use_generators(self, number: int) -> int:
        seed = child_seed(self.seed, self.index, number)
        self._generators = SeededGenerators(seed)
        self._generators.install()
        return seed

    def _reset_with_seed(self, number: int) -> bool:
        over = self._reset(self._use_generators(number))
        self._generators.take()
        self.log.seeded_at = number
        if not self.attributes.has_started:
            self.attributes.mark_start()
        return over

    def _reset(self, seed: int | None) -> bool:
        for seat in self.world.seats:
            seat.vacate()
        if self.is_harmless:
            return self.world.begin(seed)
        key = (self.seed, self.index, self.log.number)
        return self.sandbox.watch(self._entropy.during, self.world.begin, seed, key)

    def _advance(self) -> None:
        log = self.log
        # How long a pause lasts may depend on the clock, so its ticks are not logged.
        if not log.idle:
            log.length += 1
            if not self.live and log.length <= MAX_REPLAYED_STEPS:
                log.actions += self._actions.tobytes()
        self._note(self.world.advance())

    def _note(self, over: bool) -> None:
        log, arrays = self.log, self.arrays
        log.over = over
        log.idle += 1
        for slot in self.slots:
            if arrays.ready[slot]:
                log.idle = 0
                log.fingerprint = arrays.checked_fingerprint(slot, log.fingerprint)

    def _drop_episode(self) -> None:
        self.log.over = self.log.is_abandoned = True
        for seat in self.world.seats:
            seat.vacate()

    def own_state(self) -> bytes | None:
        """What outlives an episode."""
        if self._owed is not None:
            return frozen.dump(self._owed)
        if not self.attributes.has_started:
            return None
        after_reset = self.log.start[0] if self.live and self.log.start else {}
        others = {"after_reset": after_reset, "generators": self._generators.drawn()}
        return frozen.dump(self.attributes.all_changes() | others)

    def load_own_state(self, stored: bytes | None, seeds_anew: bool = False) -> list[str]:
        """It comes back before the next episode. Returns the attributes that do not."""
        self._seeds_anew = seeds_anew
        self._owed = state = None if stored is None else frozen.load(stored)
        if state is None:
            return []
        if not self.live:
            return list(state["lost"])
        self.attributes.mark_start()
        safe = self.attributes.safe_for_hardware(state, state["after_reset"])
        return [*state["lost"], *(key for key in state["small"] | state["large"] if key not in safe)]

    def state_dict(self) -> State:
        log = self.log
        start = None if log.start is None or self.live else frozen.dump(log.start)
        return vars(log) | {"actions": bytes(log.actions), "start": start, "own": self.own_state()}

    def restore(self, seed: int, stored: State, obstacle: str | None) -> Loss:
        """Replay the latest episode. One that is over is replayed too, to see that nothing is amiss."""
        self.seed = seed
        own = stored["own"]
        saved = EpisodeLog(**{name: value for name, value in stored.items() if name != "own"})
        if saved.length > MAX_REPLAYED_STEPS:
            obstacle = f"an episode of over {MAX_REPLAYED_STEPS:,} steps is not replayed"
        state = {"small": {}, "large": {}, "lost": (), "opaque": ()} if own is None else frozen.load(own)
        loss = Loss(obstacle, not saved.over)
        if obstacle is None and not saved.is_abandoned:
            try:
                loss.attributes = [*self._replay(saved, state), *state["lost"]]
                if _outcome(self.log) == _outcome(saved):
                    loss.attributes += self.attributes.restore(self.attributes.beyond_replay(state))
                    return loss
                loss.cause = "the same start and actions gave other results than before"
            except Exception as error:
                loss.cause = f"in the replay, {Fault.of(error).cause.rstrip('.')}"
            loss.attributes += state["opaque"]
        elif obstacle is None and saved.seeded_at is not None and own is not None:
            with suppress(Exception):
                self._restore_between_episodes(saved, state)
                return Loss(attributes=list(state["lost"]))
        # A new seed, or a simulator with a generator of its own would play its first episodes again.
        self.log = EpisodeLog(saved.number)
        self.arrays.episode[self.slots.start] = saved.number
        loss.attributes += self.load_own_state(own)
        return loss

    def _restore_between_episodes(self, saved: EpisodeLog, state: State) -> None:
        assert saved.seeded_at is not None
        self._reset_with_seed(saved.seeded_at)
        self.attributes.restore(state["small"] | state["large"])
        self._generators.load(state["generators"])
        self.log = EpisodeLog(saved.number, saved.seeded_at)
        self.arrays.episode[self.slots.start] = saved.number

    def _replay(self, saved: EpisodeLog, state: State) -> list[str]:
        assert saved.seeded_at is not None
        lost = []
        self.arrays.episode[self.slots.start] = saved.number
        self.log = log = EpisodeLog(saved.number, is_abandoned=False)
        over = self._reset_with_seed(saved.seeded_at)
        if saved.start is not None:
            log.start = attributes, generators = frozen.load(saved.start)
            lost = self.attributes.restore(state["large"] | attributes)
            self._generators.load(generators)
            self._generators.install()
            over = self._reset(None)
        self._note(over)
        for records in np.frombuffer(saved.actions, self._actions.dtype).reshape(-1, len(self._actions)):
            self._wait_out_pause(MAX_REPLAYED_STEPS)
            if not log.over:
                self._actions[...] = records
                self._advance()
        self._wait_out_pause(saved.idle or MAX_REPLAYED_STEPS)
        self._generators.take()
        return lost

    def _wait_out_pause(self, ticks: int) -> None:
        while 0 < self.log.idle < ticks and not self.log.over:
            self._advance()


def _outcome(log: EpisodeLog) -> tuple[int, int, int]:
    return log.fingerprint, log.length, log.idle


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
        pairs = zip(self.copies, logs, strict=True)
        self._watch_again()
        sandbox = self.sandbox
        return [sandbox.run(sandbox.watch, copy.restore, seed, log, obstacle) for copy, log in pairs]

    def own_state(self) -> list[bytes | None]:
        return [copy.own_state() for copy in self.copies]

    def load_own_state(self, states: list[bytes | None], seeds_anew: bool) -> list[str]:
        self._watch_again()
        pairs = zip(self.copies, states, strict=False)
        return [key for copy, state in pairs for key in copy.load_own_state(state, seeds_anew)]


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
