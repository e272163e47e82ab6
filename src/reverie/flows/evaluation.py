"""Scoring a policy over whole episodes."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from reverie.core.devices import allowing_tf32
from reverie.core.errors import warn
from reverie.core.protocols import Env, Policy
from reverie.core.seeding import child_seed, forked
from reverie.flows.collector import Collector
from reverie.flows.episodes import Episode
from reverie.storage.recording import Recording

DEFAULT_MAX_STEPS = 10_000
STALLED_TICKS = 2000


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

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std(self) -> float:
        return float(np.std(self.returns))

    @classmethod
    def of(cls, episodes: list[Episode], capped: int = 0) -> "Evaluation":
        info = {key: [episode.info[key] for episode in episodes] for key in episodes[0].info}
        return cls([each.total for each in episodes], [each.length for each in episodes], capped, info)


def run_episodes(
    policy: Policy,
    env: Env,
    episodes: int,
    seed: int,
    *,
    max_steps: int | None = None,
    explore: bool = False,
    cancelled: Callable[[], bool] = lambda: False,
    recording: Recording | None = None,
) -> Evaluation:
    """Each slot plays a fixed share of the episodes, so that short ones are not over-counted.

    It draws nothing from the caller's random generators.
    """
    slots = env.spec.num_envs
    cap = max_steps or env.spec.max_episode_steps or DEFAULT_MAX_STEPS
    owed = [len(range(slot, episodes, slots)) for slot in range(slots)]
    played: list[Episode] = []
    capped = 0
    with forked(env.spec.device, child_seed(seed, "policy")), allowing_tf32(env.spec.device, False):
        collector = Collector(env, policy, explore=explore)
        collector.recording = recording
        # Only a reset of every slot frees one that has reached the cap, so that takes another round.
        while any(owed):
            playing = {slot for slot, count in enumerate(owed) if count}
            if recording is not None:
                recording.slots = playing
            collector.reset(child_seed(seed, "env", len(played)))
            capped += _play_round(collector, owed, playing, played, cap, cancelled)
    if capped:
        warn(
            f"Evaluation stopped episodes at its cap of {cap:,} steps, and counts their return so far. "
            "Raise eval_max_steps (max_steps in evaluate) to let them finish."
        )
    return Evaluation.of(sorted(played, key=lambda episode: episode.slot), capped)


def _play_round(
    collector: Collector,
    owed: list[int],
    playing: set[int],
    played: list[Episode],
    cap: int,
    cancelled: Callable[[], bool],
) -> int:
    """Play until each slot has paid what it owes or reached the cap. Returns how many reached it."""
    totals = collector.episodes
    capped = ticks = 0
    watch = None
    while playing:
        if cancelled():
            raise Cancelled
        step = collector.tick()
        ticks += 1
        if ticks % STALLED_TICKS == 0:
            before, watch = (
                watch,
                (len(played), totals.length[sorted(playing)].tolist(), collector.status.steps),
            )
            # A world that pauses as a whole is waited for. Slots that idle while others play are not.
            if before is not None and before[:2] == watch[:2] and before[2] < watch[2]:
                _hand_over(owed, playing)
                break
        ended = [(episode, False) for episode in totals.take_finished()]
        if ticks >= cap:
            totals.finish(torch.logical_and(totals.length == cap, step.ready & ~step.last))
            ended += [(episode, True) for episode in totals.take_finished()]
        for episode, stuck in ended:
            if episode.slot in playing:
                played.append(episode)
                owed[episode.slot] -= 1
                capped += stuck
                if stuck or not owed[episode.slot]:
                    playing.remove(episode.slot)
    return capped


def _hand_over(owed: list[int], stalled: set[int]) -> None:
    warn(f"Evaluation gave up on the slots {sorted(stalled)}, which stayed idle. Others play their episodes.")
    others = [slot for slot in range(len(owed)) if slot not in stalled]
    for turn in range(sum(owed[slot] for slot in stalled)):
        owed[others[turn % len(others)]] += 1
    for slot in stalled:
        owed[slot] = 0
