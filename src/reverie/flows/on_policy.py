"""Fill a rollout, learn from it, throw it away."""

from typing import Any

from reverie.agents.base import Agent
from reverie.agents.configs import OnPolicyConfig
from reverie.core.protocols import Env
from reverie.core.records import Metrics
from reverie.flows.base import Flow, config_of

# Several epochs on a handful of rows would harm the final policy.
SMALLEST_LAST_ROLLOUT = 0.25


class OnPolicy(Flow):
    def __init__(self, env: Env, agent: Agent, storage: Any = None) -> None:
        self.config = config_of(agent, OnPolicyConfig, "on-policy")
        if storage is None:
            storage = self.config.storage.build(env.spec, self.config.rollout_steps)
        super().__init__(env, agent, storage)

    def advance(self) -> Metrics | None:
        while True:
            self.collect()
            if self.storage.full:
                return self._learn_from_rollout()
            if self.status.paused:
                return None

    def finish(self) -> Metrics | None:
        worthwhile = len(self.storage) >= SMALLEST_LAST_ROLLOUT * self.config.rollout_steps
        return self._learn_from_rollout() if worthwhile or not self.status.updates else None

    def _learn_from_rollout(self) -> Metrics | None:
        rollout = self.storage.drain()
        self.agent.observe(rollout.steps)
        return self.learn([rollout]) if rollout.valid.any() else None
