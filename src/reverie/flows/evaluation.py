"""Scoring a policy over whole episodes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.compile.control import keep_fresh, until
from reverie.core import notebook
from reverie.core.devices import allowing_tf32
from reverie.core.errors import EnvLost, warn
from reverie.core.graphs import EAGER
from reverie.core.players import OUTCOME
from reverie.core.process_settings import keeping_settings
from reverie.core.protocols import Env, Policy
from reverie.core.seeding import child_seed, forked
from reverie.envs.wrappers import count_faults, layer_with
from reverie.flows.collector import Collector
from reverie.flows.episodes import Episode
from reverie.flows.hooks import RecordingHook
from reverie.storage.recording import Recording

DEFAULT_MAX_STEPS = 10_000
STALLED_TICKS = 2000
MOST_FAULTS_AN_EPISODE = 10


class Cancelled(Exception):
    """An evaluation was given up, because the run was told to stop."""


@dataclass
class Evaluation:
    """Undiscounted, unclipped returns, one for each episode."""

    returns: list[float]
    lengths: list[int]
    capped: int = 0
    """Episodes that were stopped at `max_steps`, and count with the return they had by then."""
    info: dict[str, list[float]] = field(default_factory=dict)
    faults: int = 0
    """Episodes that a fault of the env cut off. Others were played in their place."""
    opponent: str | None = None
    """The name of whom `evaluate` played against."""
    costs: list[float] | None = None
    """Each episode's summed cost, with a `cost_limit` or a `cost_key`. NaN if it reported none."""
    video: Path | None = field(default=None, compare=False)
    name: str | None = field(default=None, compare=False)
    """What `compare` calls the policy."""
    task: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The `env`, its options and the `seed`, for `compare`."""

    def _repr_html_(self) -> str:
        cells = {
            "Return": f"{self.mean:,.5g} ± {self.std:,.3g}",
            "Episodes": f"{len(self.returns):,}",
            "Mean length": f"{np.mean(self.lengths):,.4g}",
        }
        if self.mean_cost is not None:
            cells["Cost"] = f"{self.mean_cost:,.4g}"
        if self.wins is not None:
            cells["Won, drawn and lost"] = f"{self.wins}, {self.draws}, {self.losses}"
        cells = ({"Policy": self.name} if self.name else {}) | cells
        return notebook.table([cells, cells.values()]) + (
            "" if self.video is None else notebook.embedded(self.video)
        )

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std(self) -> float:
        return float(np.std(self.returns))

    @property
    def mean_cost(self) -> float | None:
        """An episode that reported no cost had none. None if no episode reported any."""
        if self.costs is None or np.isnan(self.costs).all():
            return None
        return float(np.nansum(self.costs) / len(self.costs))

    @property
    def wins(self) -> int | None:
        """Against an opponent: the games in which the policy had the higher return. None without one."""
        return self.info[OUTCOME].count(1) if OUTCOME in self.info else None

    @property
    def losses(self) -> int | None:
        """As `wins`."""
        return self.info[OUTCOME].count(-1) if OUTCOME in self.info else None

    @property
    def draws(self) -> int | None:
        """As `wins`. A game that was stopped at `max_steps` is one."""
        return sum(abs(each) != 1 for each in self.info[OUTCOME]) if OUTCOME in self.info else None

    @classmethod
    def of(cls, episodes: list[Episode], capped: int = 0) -> "Evaluation":
        info = {key: [episode.info[key] for episode in episodes] for key in episodes[0].info}
        score = cls([each.total for each in episodes], [each.length for each in episodes], capped, info)
        if any(each.cost is not None for each in episodes):
            score.costs = [math.nan if each.cost is None else each.cost for each in episodes]
        return score


class Evaluator:
    """Plays a policy in an env. It can be used again, and its loop is then not recorded again."""

    def __init__(
        self, policy: Policy, env: Env, *, max_steps: int | None = None, explore: bool = False
    ) -> None:
        self.collector = Collector(env, policy, explore=explore)
        self.collector.run_on(getattr(policy, "graphs", EAGER))
        self.cap = max_steps or env.spec.max_episode_steps or DEFAULT_MAX_STEPS
        self._ticks = torch.tensor(0)
        self._most_faults = 0
        self._cancelled: Callable[[], bool] = bool
        self._is_cancelled = torch.tensor(False)
        self._walkovers: list[tuple[int, float, float]] = []
        if (versus := layer_with(env, "walkovers")) is not None:
            versus.walkovers = self._walkovers

    def run(
        self,
        episodes: int,
        seed: int,
        cancelled: Callable[[], bool] = lambda: False,
        recording: Recording | None = None,
    ) -> Evaluation:
        """Each slot plays a fixed number of the episodes, so that short ones are not over-counted.

        It draws nothing from the caller's random generators.
        """
        collector = self.collector
        spec = collector.env.spec
        remaining = [len(range(slot, episodes, spec.num_envs)) for slot in range(spec.num_envs)]
        if episodes < spec.num_envs and not spec.players:
            # A simulator's slots may differ, as terrains in order of difficulty do.
            chosen = set(np.linspace(0, spec.num_envs - 1, episodes).round())
            remaining = [int(slot in chosen) for slot in range(spec.num_envs)]
        played: list[Episode] = []
        capped = 0
        faults_before = count_faults(collector.env)
        self._most_faults = faults_before + MOST_FAULTS_AN_EPISODE * episodes
        with (
            keeping_settings(),
            forked(spec.device, child_seed(seed, "policy")),
            allowing_tf32(spec.device, False),
        ):
            collector.forget()
            self._cancelled = cancelled
            self._is_cancelled.fill_(False)
            collector.hooks.set("recording", None if recording is None else RecordingHook(recording))
            # Only a reset of every slot frees one that has reached the cap, so that takes another round.
            while any(remaining):
                playing = {slot for slot, count in enumerate(remaining) if count}
                if recording is not None:
                    recording.slots = playing
                collector.begin(child_seed(seed, "env", len(played)))
                capped += self._play_round(remaining, playing, played)
        if capped:
            warn(
                f"Evaluation stopped episodes at its cap of {self.cap:,} steps, and counts their return "
                "so far. Raise eval_max_steps (max_steps in evaluate) to let them finish."
            )
        score = Evaluation.of(sorted(played, key=lambda episode: episode.slot), capped)
        score.faults = count_faults(collector.env) - faults_before
        return score

    def _play_round(self, remaining: list[int], playing: set[int], played: list[Episode]) -> int:
        """Play until each slot has played its episodes or reached the cap. Returns how many reached it."""
        collector = self.collector
        totals = collector.episodes
        self._ticks.zero_()
        self._walkovers.clear()
        capped = 0
        last_progress, last_steps = None, 0
        while playing:
            if self._cancelled():
                raise Cancelled
            if count_faults(collector.env) > self._most_faults:
                raise EnvLost(
                    f"The env failed over {MOST_FAULTS_AN_EPISODE} times for each episode of an evaluation."
                )
            collector.graphs.loop(self._play)
            if self._ticks % STALLED_TICKS == 0:
                progress = (len(played), totals.length[sorted(playing)].tolist())
                # A world that pauses as a whole is waited for. Slots that idle while others play are not.
                if progress == last_progress and last_steps < collector.status.steps:
                    _hand_over(remaining, playing)
                    break
                last_progress, last_steps = progress, collector.status.steps
            ended = [(episode, False) for episode in [*self._take_walkovers(), *totals.take_finished()]]
            if (at_cap := self._at_cap()).any():
                totals.finish(EAGER, at_cap, at_cap.sum().cpu())
                ended += [(episode, True) for episode in totals.take_finished()]
            for episode, stuck in ended:
                if episode.slot in playing:
                    played.append(episode)
                    remaining[episode.slot] -= 1
                    capped += stuck
                    if stuck or not remaining[episode.slot]:
                        playing.remove(episode.slot)
        return capped

    def _take_walkovers(self) -> list[Episode]:
        """Games that were over before the policy's first turn count too."""
        unreported = dict.fromkeys(self.collector.env.spec.info_keys, math.nan)
        episodes = [
            Episode(slot, float(total), 0, unreported | {OUTCOME: float(outcome)})
            for slot, total, outcome in self._walkovers
        ]
        self._walkovers.clear()
        return episodes

    def _play(self) -> None:
        for _ in until(lambda: self.collector.graphs.loop(self._needs_a_look)):
            self.collector.advance()
            self._ticks += 1

    def _needs_a_look(self) -> Tensor:
        collector = self.collector
        keep_fresh(self._ask_whether_cancelled)
        has_ended = (collector.episodes.waiting > 0) | self._at_cap().any().cpu()
        return has_ended | (self._ticks % STALLED_TICKS == 0) | self._is_cancelled

    def _ask_whether_cancelled(self) -> None:
        if self._cancelled():
            self._is_cancelled.fill_(True)

    def _at_cap(self) -> Tensor:
        step = self.collector.step
        return (self.collector.episodes.length == self.cap) & step.ready & ~step.last


def run_episodes(
    policy: Policy,
    env: Env,
    episodes: int,
    seed: int,
    *,
    max_steps: int | None = None,
    explore: bool = False,
    recording: Recording | None = None,
) -> Evaluation:
    evaluator = Evaluator(policy, env, max_steps=max_steps, explore=explore)
    try:
        return evaluator.run(episodes, seed, recording=recording)
    finally:
        collector = evaluator.collector
        collector.graphs.release(evaluator, collector, collector.stepper, collector.episodes)


def _hand_over(remaining: list[int], stalled: set[int]) -> None:
    warn(f"Evaluation gave up on the slots {sorted(stalled)}, which stayed idle. Others play their episodes.")
    others = [slot for slot in range(len(remaining)) if slot not in stalled]
    for turn in range(sum(remaining[slot] for slot in stalled)):
        remaining[others[turn % len(others)]] += 1
    for slot in stalled:
        remaining[slot] = 0
