"""One copy of a Gymnasium or PettingZoo env: its episodes, and bringing it back to a checkpoint."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from reverie.core.protocols import State
from reverie.core.seeding import child_seed
from reverie.envs import snapshots
from reverie.envs.adapters import GymAdapter, adapter_for
from reverie.envs.attributes import Attributes, without_generators
from reverie.envs.commands import Command, EnvSettings, repeat
from reverie.envs.faults import Fault
from reverie.envs.generators import Entropy, SeededGenerators
from reverie.envs.gym_wrappers import is_gymnasiums_own
from reverie.envs.reset_options import AT_THE_END, ResetOptions
from reverie.envs.sandbox import Sandbox
from reverie.envs.step_arrays import SlotArrays, SlotWriter

# An episode that never ends must not fill the memory with its actions.
MAX_REPLAYED_STEPS = 1_000_000
# Of an episode's log: what only `reset_options` and callbacks fill.
STEERING = ("progress", "settings", "commands")
EMPTY_STATE: State = {"small": {}, "large": {}, "opaque": {}, "first": {}, "lost": (), "tied": ()}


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
    progress: tuple[float, ...] | None = None
    """The run's, at its reset."""
    settings: tuple[Any, ...] = ()
    """The commands that held at its reset."""
    commands: list[tuple[int, Any]] = field(default_factory=list)
    """Those that came during it, each with its length by then."""

    @classmethod
    def of(cls, stored: State) -> "EpisodeLog":
        steering = {name: snapshots.load(stored[name]) for name in STEERING if name in stored}
        return cls(**{name: value for name, value in stored.items() if name != "own"} | steering)


@dataclass
class RestoreReport:
    """What a restore could not bring back."""

    cause: str | None = None
    """Why an episode was not replayed."""
    is_unfinished: bool = False
    attributes: list[str] = field(default_factory=list)


class SubEnv:
    """As Gymnasium asks, the env gets a seed in its first reset and in no later one."""

    def __init__(
        self,
        env: Any,
        arrays: SlotArrays,
        slots: range,
        index: int,
        sandbox: Sandbox,
        live: bool,
        options: ResetOptions,
    ) -> None:
        self.adapter = (adapter_for(env) or GymAdapter)(env, [SlotWriter(arrays, slot) for slot in slots])
        self.arrays = arrays
        self.slots = slots
        self.index = index
        self.sandbox = sandbox
        self.live = live
        self.may_be_hardware = live
        """A restore then moves nothing. It also holds if only the stored run's env was live."""
        self.is_trusted = is_gymnasiums_own(env)
        """Whether its code is known to leave the process alone."""
        self.seed = 0
        self.log = EpisodeLog()
        self.attributes = Attributes(env)
        self._options = options
        self._settings = EnvSettings()
        self._first = EpisodeLog()
        """Holds the `progress` and the `settings` of the very first reset."""
        self._actions = arrays.actions[slots.start : slots.stop]
        self._generators = SeededGenerators(0)
        self._entropy = Entropy()
        self._was_over = False
        self._phase: Literal["unseeded", "restored", "running"] = "unseeded"
        """A restored env keeps its state through `abandon`, since a new seed would wipe it."""
        self._pending_state: State | None = None
        """What hardware gets back before its next episode."""

    def abandon(self, seed: int) -> None:
        """The next tick seeds the env, and begins the episode after the one in `arrays.episode`."""
        self.seed = seed
        self.log = EpisodeLog(int(self.arrays.episode[self.slots.start]))
        if self._phase == "running":
            self._phase = "unseeded"

    def tick(self) -> Fault | None:
        self._generators.install()
        try:
            return self.bare_tick()
        finally:
            self._generators.take()

    def bare_tick(self) -> Fault | None:
        """On the generators that are installed."""
        try:
            if self.log.over:
                self._begin(self.log.number + 1)
            else:
                self._advance()
        except Exception as error:
            self.log.over = self.log.is_abandoned = True
            self.adapter.clear()
            with suppress(Exception):
                self.attributes.undo_non_finite((self.log.start or ({}, {}))[0])
            return Fault.of(error)
        return None

    def _begin(self, number: int) -> None:
        # Noted first, so that a seed whose reset crashes the process is not tried again.
        self.arrays.episode[self.slots.start] = number
        self.log = log = EpisodeLog(number, self._phase == "unseeded", is_abandoned=False)
        log.progress = tuple(self.arrays.progress.tolist()) if self._options.has_schedules else None
        log.settings = self._settings.stored()
        if not self.attributes.has_started:
            self._first = EpisodeLog(progress=log.progress, settings=log.settings)
        pending, self._pending_state = self._pending_state, None
        restored = {} if pending is None else self.attributes.safe_for_hardware(pending)
        self.attributes.restore(restored)
        if self.attributes.has_started:
            log.start = (self.attributes.before_reset(), self._generators.state())
        over = self._reset_with(self._seed_of(number)) if log.is_seeded else self._reset(None)
        self._phase = "running"
        if pending is not None:
            self.attributes.mark_start()
            self.attributes.keep_counting(pending, restored)
        if self.live:
            self.attributes.after_reset()
        self._log_tick(over)

    def _seed_of(self, number: int) -> int:
        return child_seed(self.seed, self.index, number)

    def _use(self, generators: SeededGenerators) -> None:
        self._generators = generators
        generators.install()

    def _reset_with(self, seed: int) -> bool:
        self._use(SeededGenerators(seed))
        over = self._reset(seed)
        self._generators.take()
        self.attributes.after_seeded_reset(seed)
        return over

    def _reset(self, seed: int | None) -> bool:
        self.adapter.clear()
        reset: Any = self.adapter.reset
        if self._options:
            own_seed = child_seed(self._seed_of(self.log.number) if seed is None else seed, "options")
            reset = partial(reset, options=self._options.draw(own_seed, self.log.progress or AT_THE_END))
        if self.is_trusted:
            return reset(seed)
        key = (self.seed, self.index, self.log.number)
        return self.sandbox.watch(self._entropy.during, reset, seed, key)

    def obey(self, command: Command) -> Any:
        self._generators.install()
        try:
            result = command.run_on(self.adapter.env)
        finally:
            self._generators.take()
        if command.verb != "get":
            stored, log = command.stored(), self.log
            self._settings.note(command, stored)
            if stored is not None and not self.live and log.length <= MAX_REPLAYED_STEPS:
                log.commands.append((log.length, stored))
        return result

    def _repeat_settings(self, settings: tuple[Any, ...]) -> None:
        """For what no attribute shows. Those that do show go back, to be restored as any are."""
        repeat(settings, self.adapter.env, may_call=not self.may_be_hardware)
        if settings and not self.may_be_hardware:
            self.attributes.go_back_to_start(keep={})

    def _advance(self) -> None:
        log = self.log
        # How long a pause lasts may depend on the clock, so its ticks are not logged.
        if not log.idle:
            log.length += 1
            if not self.live and log.length <= MAX_REPLAYED_STEPS:
                log.actions += self._actions.tobytes()
        self._log_tick(self.adapter.step())

    def _log_tick(self, over: bool) -> None:
        log, arrays = self.log, self.arrays
        log.over = over
        log.idle += 1
        for slot in self.slots:
            if arrays.ready[slot]:
                log.idle = 0
                arrays.check_mask(slot)
                log.fingerprint = arrays.checked_fingerprint(slot, log.fingerprint)

    def own_state(self) -> bytes | None:
        """What outlives an episode."""
        first = {"first_progress": self._first.progress, "first_settings": self._first.settings}
        own = {
            name: value for name, value in (first | {"settings": self._settings.stored()}).items() if value
        }
        if self._pending_state is not None:
            return snapshots.dump(self._pending_state | own)
        if not self.attributes.has_started:
            return snapshots.dump(own) if own else None
        return self.attributes.dump(generators=self._generators.state(), **own)

    def unpack(self, stored: bytes | None) -> State | None:
        """Take the settings of an `own_state`. Returns its attributes, or None if the env never started."""
        state = {} if stored is None else snapshots.load(stored)
        self._settings = EnvSettings(state.get("settings", ()))
        self._first = EpisodeLog(
            progress=state.get("first_progress"), settings=state.get("first_settings", ())
        )
        if "first_seed" in state:
            return state
        self._first.settings = self._settings.stored()
        return None

    def state_dict(self) -> State:
        log = self.log
        start = None if log.start is None or self.live else snapshots.dump(log.start)
        state = {name: value for name, value in vars(log).items() if name not in STEERING}
        state |= {name: snapshots.dump(value) for name in STEERING if (value := getattr(log, name))}
        return state | {"actions": bytes(log.actions), "start": start, "own": self.own_state()}

    def repeat_first_reset(self, state: State | None, number: int | None = None) -> None:
        """It builds what the env works with, and the stored attributes count from it."""
        seed = None if state is None else state["first_seed"]
        if seed is None and number is not None:
            seed = self._seed_of(number)
        repeat(self._first.settings, self.adapter.env, may_call=not self.may_be_hardware)
        self.log.progress = self._first.progress
        self._was_over = seed is not None and not self.may_be_hardware and self._reset_with(seed)

    def adopt(self, state: State | None, seeds_anew: bool = False) -> list[str]:
        """Take stored attributes, with no episode. Returns those that do not come back."""
        if state is None:
            return []
        self._repeat_settings(self._settings.stored())
        self._generators = SeededGenerators.from_state(state["generators"])
        if self.may_be_hardware:
            self._pending_state = state
            self.attributes.mark_start()
            taken = self.attributes.safe_for_hardware(state)
            lost = [*state["lost"], *(key for key in state["small"] | state["large"] if key not in taken)]
        else:
            taken, lost = self.attributes.load(state)
        self._phase = "restored" if (taken or state["generators"][1]) and not seeds_anew else "unseeded"
        return lost

    def restart(self, state: State) -> None:
        """After a crash of the process. Its random numbers are new, or they might lead to the same crash."""
        self.repeat_first_reset(state)
        self.arrays.episode[self.slots.start] = self.log.number = self.log.number + 1
        self._reset_with(self._seed_of(self.log.number))
        self.adopt(
            state | {"small": without_generators(state["small"]), "generators": self._generators.state()}
        )

    def restore(self, saved: EpisodeLog, state: State | None, obstacle: str | None) -> RestoreReport:
        """Replay the latest episode. One that is over is replayed too, to see that nothing is amiss."""
        if saved.length > MAX_REPLAYED_STEPS:
            obstacle = f"an episode of over {MAX_REPLAYED_STEPS:,} steps is not replayed"
        report = RestoreReport(obstacle, not saved.over)
        self.arrays.episode[self.slots.start] = saved.number
        if obstacle is None and not saved.is_abandoned:
            known = state or EMPTY_STATE
            try:
                report.attributes = self._replay(saved, known)
                if _outcome(self.log) == _outcome(saved):
                    self._phase = "running"
                    report.attributes += [*self.attributes.finish_replay(known), *known["lost"]]
                    return report
                report.cause = "the same start and actions gave other results than before"
                report.attributes += known["opaque"]
                # Or a simulator with a generator of its own would play its first episodes again.
                self._reset_with(self._seed_of(saved.number + 1))
            except Exception as error:
                # What was put back may be the cause, and would then break every later resume too.
                report.cause = f"in the replay, {Fault.of(error).cause.rstrip('.')}"
                report.attributes, state = [*known["small"], *known["large"]], None
                self._phase = "unseeded"
            self.attributes.go_back_to_start(keep=dict.fromkeys(known["first"] if state else ()))
        self.log = EpisodeLog(saved.number)
        report.attributes += self.adopt(state)
        return report

    def _replay(self, saved: EpisodeLog, state: State) -> list[str]:
        lost, over = [], self._was_over
        self.log = log = EpisodeLog(saved.number, saved.is_seeded, is_abandoned=False)
        log.progress, log.settings, log.commands = saved.progress, saved.settings, list(saved.commands)
        due = defaultdict(list)
        for length, command in saved.commands:
            due[length].append(command)
        self._generators.install()
        if saved.start is not None:
            self._repeat_settings(saved.settings)
            attributes, generators = snapshots.load(saved.start)
            attributes = self.attributes.portable(state, attributes)
            log.start = (attributes, generators)
            lost = self.attributes.restore(self.attributes.portable(state, state["large"]))
            lost += self.attributes.restore(attributes)
            self._use(SeededGenerators.from_state(generators))
            over = self._reset_with(self._seed_of(saved.number)) if saved.is_seeded else self._reset(None)
        self._log_tick(over)
        for records in np.frombuffer(saved.actions, self._actions.dtype).reshape(-1, len(self._actions)):
            self._wait_out_pause(MAX_REPLAYED_STEPS)
            repeat(due.pop(log.length, ()), self.adapter.env)
            if not log.over:
                self._actions[...] = records
                self._advance()
        self._wait_out_pause(saved.idle or MAX_REPLAYED_STEPS)
        repeat(due.pop(log.length, ()), self.adapter.env)
        self._generators.take()
        return lost

    def _wait_out_pause(self, ticks: int) -> None:
        while 0 < self.log.idle < ticks and not self.log.over:
            self._advance()


def _outcome(log: EpisodeLog) -> tuple[int, int, int]:
    return log.fingerprint, log.length, log.idle
