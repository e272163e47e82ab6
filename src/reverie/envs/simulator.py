"""One copy of a Gymnasium or PettingZoo env: its episodes, and bringing it back to a checkpoint."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from reverie.core.protocols import State
from reverie.core.seeding import child_seed
from reverie.envs import frozen
from reverie.envs.attributes import Attributes, without_generators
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
NOTHING_KEPT: State = {"small": {}, "large": {}, "opaque": {}, "first": {}, "lost": (), "tied": ()}


@dataclass
class EpisodeLog:
    """What it takes to play an episode again, and to know that it came out the same."""

    number: int = -1
    is_seeded: bool = False
    length: int = 0
    fingerprint: int = 0
    over: bool = True
    is_abandoned: bool = True
    actions: bytearray = field(default_factory=bytearray)
    idle: int = 0
    """The ticks so far of a pause that is under way."""
    start: Any = None
    """The env's attributes and generators before its reset. None for its very first."""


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
        self.may_be_hardware = live
        """A restore then moves nothing. It also holds if only the stored run's env was live."""
        self.is_harmless = is_gymnasiums_own(env)
        """Whether its code is known to leave the process alone."""
        self.seed = 0
        self.log = EpisodeLog()
        self.attributes = Attributes(env)
        self._actions = arrays.actions[slots.start : slots.stop]
        self._generators = SeededGenerators(0)
        self._entropy = Entropy()
        self._first_seed: int | None = None
        self._was_over = False
        self._needs_seed = True
        self._goes_on = False
        """Whether the env has just been given back its state, which a new seed would wipe."""
        self._owed: State | None = None
        """What hardware gets back before its next episode."""

    def abandon(self, seed: int) -> None:
        """The next tick seeds the env, and begins the episode after the one in `arrays.episode`."""
        self.seed = seed
        self.log = EpisodeLog(int(self.arrays.episode[self.slots.start]))
        self._needs_seed = not self._goes_on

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
        self.log = log = EpisodeLog(number, self._needs_seed, is_abandoned=False)
        owed, self._owed, self._goes_on = self._owed, None, False
        restored = {} if owed is None else self.attributes.safe_for_hardware(owed)
        self.attributes.restore(restored)
        if self.attributes.has_started:
            log.start = (self.attributes.before_reset(), self._generators.state())
        over = self._reset_with(self._seed_of(number)) if log.is_seeded else self._reset(None)
        self._needs_seed = False
        if owed is not None:
            self.attributes.mark_start()
            self.attributes.keep_counting(owed, restored)
        if self.live:
            self.attributes.after_reset()
        self._note(over)

    def _seed_of(self, number: int) -> int:
        return child_seed(self.seed, self.index, number)

    def _use(self, generators: SeededGenerators) -> None:
        self._generators = generators
        generators.install()

    def _reset_with(self, seed: int) -> bool:
        self._use(SeededGenerators(seed))
        over = self._reset(seed)
        self._generators.take()
        if not self.attributes.has_started:
            self._first_seed = seed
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
                arrays.check_mask(slot)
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
        others = {"first_seed": self._first_seed, "generators": self._generators.state()}
        return frozen.dump(self.attributes.all_changes() | others)

    def state_dict(self) -> State:
        log = self.log
        start = None if log.start is None or self.live else frozen.dump(log.start)
        return vars(log) | {"actions": bytes(log.actions), "start": start, "own": self.own_state()}

    def repeat_first_reset(self, state: State | None, number: int | None = None) -> None:
        """It builds what the env works with, and the stored attributes count from it."""
        seed = None if state is None else state["first_seed"]
        if seed is None and number is not None:
            seed = self._seed_of(number)
        self._was_over = seed is not None and not self.may_be_hardware and self._reset_with(seed)

    def adopt(self, state: State | None, seeds_anew: bool = False) -> list[str]:
        """Take stored attributes, with no episode. Returns those that do not come back."""
        if state is None:
            return []
        stored = state["small"] | state["large"]
        self._generators = SeededGenerators.from_state(state["generators"])
        if self.may_be_hardware:
            self._owed = state
            self.attributes.mark_start()
            taken = self.attributes.safe_for_hardware(state)
            lost = [key for key in stored if key not in taken]
        else:
            taken = self.attributes.portable(state, stored)
            lost = self.attributes.restore(taken) + [key for key in state["tied"] if key in stored]
        self._goes_on = bool(taken or state["generators"][1]) and not seeds_anew
        self._needs_seed = not self._goes_on
        return [*state["lost"], *lost]

    def start_again(self, state: State) -> None:
        """After a crash of the process. Its random numbers are new, or they might lead to the same crash."""
        self.repeat_first_reset(state)
        self.arrays.episode[self.slots.start] = self.log.number = self.log.number + 1
        self._reset_with(self._seed_of(self.log.number))
        self.adopt(
            state | {"small": without_generators(state["small"]), "generators": self._generators.state()}
        )

    def restore(self, saved: EpisodeLog, state: State | None, obstacle: str | None) -> Loss:
        """Replay the latest episode. One that is over is replayed too, to see that nothing is amiss."""
        if saved.length > MAX_REPLAYED_STEPS:
            obstacle = f"an episode of over {MAX_REPLAYED_STEPS:,} steps is not replayed"
        loss = Loss(obstacle, not saved.over)
        self.arrays.episode[self.slots.start] = saved.number
        if obstacle is None and not saved.is_abandoned:
            known = state or NOTHING_KEPT
            try:
                loss.attributes = self._replay(saved, known)
                if _outcome(self.log) == _outcome(saved):
                    self._needs_seed = False
                    loss.attributes += [*self.attributes.finish_replay(known), *known["lost"]]
                    return loss
                loss.cause = "the same start and actions gave other results than before"
                loss.attributes += known["opaque"]
                # Or a simulator with a generator of its own would play its first episodes again.
                self._reset_with(self._seed_of(saved.number + 1))
            except Exception as error:
                # What was put back may be the cause, and would then break every later resume too.
                loss.cause = f"in the replay, {Fault.of(error).cause.rstrip('.')}"
                loss.attributes, state = [*known["small"], *known["large"]], None
                self._needs_seed = True
            self.attributes.go_back_to_start(keep=dict.fromkeys(known["first"] if state else ()))
        self.log = EpisodeLog(saved.number)
        loss.attributes += self.adopt(state)
        return loss

    def _replay(self, saved: EpisodeLog, state: State) -> list[str]:
        lost, over = [], self._was_over
        self.log = log = EpisodeLog(saved.number, saved.is_seeded, is_abandoned=False)
        self._generators.install()
        if saved.start is not None:
            attributes, generators = frozen.load(saved.start)
            attributes = self.attributes.portable(state, attributes)
            log.start = (attributes, generators)
            lost = self.attributes.restore(self.attributes.portable(state, state["large"]))
            lost += self.attributes.restore(attributes)
            self._use(SeededGenerators.from_state(generators))
            over = self._reset_with(self._seed_of(saved.number)) if saved.is_seeded else self._reset(None)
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
