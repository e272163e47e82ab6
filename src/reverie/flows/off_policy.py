"""Collect into a replay, and pay the updates that those decisions are owed."""

from typing import Any

from reverie.agents.base import Agent
from reverie.agents.configs import OffPolicyConfig
from reverie.core.protocols import Env
from reverie.core.records import Metrics, Transitions
from reverie.flows.base import Flow, config_of
from reverie.flows.warmup import RandomPolicy, Warmup


class OffPolicy(Flow):
    def __init__(self, env: Env, agent: Agent, storage: Any = None) -> None:
        self.config = self.learning_config(agent)
        super().__init__(env, agent, self.config.storage.build(env.spec) if storage is None else storage)
        self.collector.policy = Warmup(RandomPolicy(env.spec), agent, self.config.warmup_steps, self.status)

    def learning_config(self, agent: Agent) -> OffPolicyConfig:
        return config_of(agent, OffPolicyConfig, "off-policy")

    def advance(self) -> Metrics | None:
        while True:
            self.observe(self.collect())
            if self.owed() > 0 and len(self.storage):
                return self.pay(self.owed())
            if self.status.paused:
                return None

    def owed(self) -> int:
        """Updates are owed for real decisions, never for ticks, so idle time changes nothing."""
        config = self.config
        counted = self.status.steps - self.status.steps % config.train_every
        return int((counted - config.warmup_steps) * config.updates_per_step + 1e-9) - self.status.updates

    def pay(self, updates: int) -> Metrics:
        return self.learn(self.sample() for _ in range(updates))

    def sample(self) -> Transitions:
        return self.sample_from(self.storage, self.config.batch_size)

    def sample_from(self, storage: Any, n: int) -> Transitions:
        # A user's storage need not know of n-step windows.
        return storage.sample(n) if self.config.n_step == 1 else storage.sample(n, self.config.n_step)
