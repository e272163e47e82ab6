"""Two collectors: one in the real env, one in the model."""

from typing import Any

import torch

from reverie.agents.base import Agent
from reverie.agents.configs import OffPolicyConfig
from reverie.agents.dyna import Dyna, DynaConfig
from reverie.core.protocols import Env
from reverie.core.records import Metrics, Transitions
from reverie.core.tree import Tree
from reverie.flows.base import config_of
from reverie.flows.collector import Collector
from reverie.flows.off_policy import OffPolicy
from reverie.models.env import ModelEnv
from reverie.storage.replay import Replay


class DynaFlow(OffPolicy):
    agent: Dyna

    def __init__(self, env: Env, agent: Dyna, storage: Any = None) -> None:
        self.dyna = dyna = config_of(agent, DynaConfig, "dyna")
        super().__init__(env, agent, storage)
        self._model_env = ModelEnv(agent.model, self._real_starts, dyna.horizon, dyna.rollouts)
        capacity = dyna.rollouts * (dyna.horizon + 1) * dyna.keep_fits
        build = self.prioritized if hasattr(self.storage, "reprioritize") else Replay
        self.imagined = build(self._model_env.spec, capacity=capacity)
        self._dreamer = Collector(self._model_env, agent, self.imagined)
        self.next_fit = 0

    def learning_config(self, agent: Agent) -> OffPolicyConfig:
        return agent.learner.config  # type: ignore[union-attr, return-value]

    def pay(self, updates: int) -> Metrics:
        metrics: Metrics = {}
        if self.status.steps >= self.next_fit:
            self.next_fit = self.status.steps + self.dyna.fit_every
            metrics = self._fit() | self._imagine()
        return metrics | super().pay(updates)

    def sources(self) -> list[tuple[Any, int]]:
        size = self.config.batch_size
        real = round(size * self.dyna.real_share) if len(self.imagined) else size
        return [
            (storage, rows) for storage, rows in [(self.storage, real), (self.imagined, size - real)] if rows
        ]

    def _fit(self) -> Metrics:
        limit = self.dyna.fit_limit
        data = self.storage.everything() if len(self.storage) <= limit else self._sample_real(limit)
        with self.agent.learning(), torch.enable_grad():
            return self.checked(self.agent.model.fit(data) or {})

    def _imagine(self) -> Metrics:
        self._model_env.diverged.zero_()
        self._dreamer.reset(int(torch.randint(2**31, ())))
        for _ in range(self.dyna.horizon):
            self._dreamer.tick()
        self._dreamer.episodes.take_finished()
        return {"model_diverged": float(self._model_env.diverged)}

    def _real_starts(self) -> Tree:
        """A transition's first observation is never a final one."""
        return self._sample_real(self.dyna.rollouts).obs

    def _sample_real(self, n: int) -> Transitions:
        """The learner's priorities say nothing about what the model should see."""
        return getattr(self.storage, "sample_evenly", self.storage.sample)(n)
