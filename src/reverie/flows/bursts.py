"""Many ticks of an env on a GPU between two reads by the host.

A tick adds at most one step for each slot. So the host can tell, without looking, how many ticks will pass
before anything else is due. It launches those, one graph each, and only then reads their counts.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from reverie.agents.base import Agent
from reverie.core import tree
from reverie.core.counters import Counters
from reverie.core.errors import NonFiniteError
from reverie.core.imports import is_built_in
from reverie.core.records import Step
from reverie.flows.collector import Collector

DEVICES = ("cuda",)
# A stop is heard only between two bursts.
MOST_TICKS = 32


class Bursts:
    """Where a burst ends changes nothing that is learned, since schedules follow counts on the device."""

    def __init__(self, collector: Collector, agent: Agent) -> None:
        device = collector.env.spec.device
        self._collector = collector
        self._agent = agent
        self._counters = Counters(collector.status, device)
        self._are_sound = torch.ones(2, dtype=torch.bool, device=device)
        """Whether all actions, and all of the env's steps, have been finite."""
        collector.episodes.expect(MOST_TICKS)

    def can_start(self, waits_for_endings: bool) -> bool:
        """An env's reset is taken in by a tick of the usual kind."""
        collector = self._collector
        return not (waits_for_endings or collector.step is None or collector.stepper.has_arrived)

    def run(self, steps: float, observe: Callable[[Step], None] | None = None) -> None:
        """Tick once, and go on while neither so many `steps` nor a pause can have been reached."""
        collector, status = self._collector, self._collector.status
        steps = min(steps, status.pause_at - status.steps, MOST_TICKS * collector.env.spec.num_envs)
        collector.prepare()
        self._counters.fetch()
        with torch.no_grad():
            for _ in range(max(math.ceil(steps / collector.env.spec.num_envs), 1)):
                collector.graphs.call(self._tick)
                if observe is not None:
                    observe(tree.map_leaves(lambda leaf: leaf[None], collector.step))
        self._read()

    def _tick(self) -> None:
        for rate in self._agent.changing_rates:
            rate.step_schedules(self._counters)
        ready, first, last, _ = self._collector.tick_unread(*self._are_sound)
        self._counters.steps += ready - first
        self._counters.episodes += last

    def _read(self) -> None:
        collector, counters = self._collector, self._counters
        deciding = (collector.step.ready & ~collector.step.last).sum()
        found = (counters.steps, counters.episodes, deciding, *self._are_sound)
        *counts, steps_are_sound = torch.stack([each.long() for each in found]).tolist()
        self._are_sound.fill_(True)
        collector.take_counts(*counts)
        if not steps_are_sound:
            raise NonFiniteError(
                f"The env gave a number that is not finite at step {collector.status.steps:,}."
            )


def bursts_for(flow: Any, kind: type[Any]) -> Bursts | None:
    """None unless every tick is the same operations, and no subclass's method expects a call in each."""
    is_possible = flow.env.spec.device.type in DEVICES and getattr(flow.env, "never_idles", False)
    is_plain = is_built_in(type(flow.agent)) and is_built_in(type(flow.storage)) and type(flow) is kind
    return Bursts(flow.collector, flow.agent) if is_possible and is_plain else None
