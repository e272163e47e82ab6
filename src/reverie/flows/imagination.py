"""A second collector, which plays an agent in its own model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from reverie.agents.dyna import Dyna
from reverie.compile.control import repeat
from reverie.core.records import Spec
from reverie.flows.collector import Collector
from reverie.flows.modeller import Modeller
from reverie.models.env import ImaginedEnv


class Imagination:
    def __init__(
        self, agent: Dyna, modeller: Modeller, horizon: int, build_storage: Callable[[Spec], Any]
    ) -> None:
        rollouts = agent.config.rollouts or 1
        self.horizon = horizon
        starts = partial(modeller.starts, rollouts, agent.config.first_share)
        self.env = ImaginedEnv(agent.world, starts, horizon, rollouts, modeller.legality)
        self.storage = build_storage(self.env.spec)
        self.collector = Collector(self.env, agent, self.storage)
        self.collector.run_on(agent.graphs)

    @torch.no_grad()
    def play(self) -> int:
        """Store one episode for each slot. Returns how many diverged."""
        self.env.diverged.zero_()
        self.collector.forget()
        self.collector.begin(0)
        self.collector.graphs.loop(self._play)
        self.collector.episodes.take_finished()
        return int(self.env.diverged)

    def _play(self) -> None:
        for _ in repeat(1 + self.horizon):
            self.collector.advance()
