"""Collect into a replay, and fit the model at intervals."""

from typing import Any

import torch

from reverie.agents.model_based import ModelBasedAgent, ModelBasedConfig
from reverie.agents.mpc import MPC, MPCConfig
from reverie.core import tree
from reverie.core.protocols import Env
from reverie.core.records import Metrics
from reverie.core.seeding import forked
from reverie.flows.base import Flow, config_of
from reverie.flows.modeller import Modeller
from reverie.flows.warmup import Warmup, warmup_policy
from reverie.storage.residence import spec_for_storage


class ModelFlow(Flow):
    """Warms up, collects and fits the model. A subclass writes `use_model`."""

    takes_demos = True

    def __init__(self, env: Env, agent: ModelBasedAgent, storage: Any = None) -> None:
        self.config: Any = config_of(agent, ModelBasedConfig, "model-based")
        if storage is None:
            storage = self.config.storage.build(spec_for_storage(env.spec, self.config))
        super().__init__(env, agent, storage)
        self.modeller = Modeller(agent, self.storage, self.status)
        self._needs_data = bool(agent.world.learned_outcomes())
        self.collector.use(
            Warmup(warmup_policy(self.config.warmup_policy, env.spec), agent, self._warming_up)
        )

    def use_model(self) -> Metrics:
        """Learn from the model, after each fit, and return numbers to log."""
        raise NotImplementedError

    def advance(self) -> Metrics | None:
        if self.demo_steps and not self.modeller.fits:
            return self._fit()
        while True:
            self.observe(self.collect())
            if self.modeller.due and self._can_fit() and not self.must_act:
                return self._fit()
            if self.status.paused:
                return None

    def finish(self) -> Metrics | None:
        """The final policy has learned from every real step."""
        return self._fit() if self._can_fit() and self.status.steps > self.modeller.fitted_at else None

    def _warming_up(self) -> bool:
        """A model that has never been fitted must not steer."""
        if self.starts_trained and self.config.warmup_policy.source is None:
            return False
        return not self._has_enough_steps() or (self._needs_data and not self.modeller.fits)

    def _has_enough_steps(self) -> bool:
        return self.status.steps + self.demo_steps >= self.config.warmup_steps

    def _can_fit(self) -> bool:
        return self._has_enough_steps() and len(self.storage) > 0

    def _fit(self) -> Metrics:
        return self.checked(self.modeller.fit()) | self.use_model()


class PlanningFlow(ModelFlow):
    """A planner has nothing to learn but its model, so each fit counts as its update."""

    agent: MPC

    def __init__(self, env: Env, agent: MPC, storage: Any = None) -> None:
        config_of(agent, MPCConfig, "planning")
        super().__init__(env, agent, storage)
        self.diverged = agent.planner.lookahead.diverged.clone()

    def collect(self) -> Any:
        # The planner also counts the rollouts of evaluations, which must leave no trace in a run.
        counter = self.agent.planner.lookahead.diverged.zero_()
        step = super().collect()
        self.diverged += counter
        return step

    def use_model(self) -> Metrics:
        self.status.updates += 1
        if self.graphs.is_busy is not None and not self.graphs.is_busy:
            self._rehearse()
        diverged = int(self.diverged)
        self.diverged.zero_()
        return {"model_diverged": diverged}

    def _rehearse(self) -> None:
        """Have the planner compiled now, while no robot waits for it."""
        with forked(self.env.spec.device), torch.no_grad():
            carry = tree.to_device(self.agent.initial(self.env.spec.num_envs), self.env.spec.device)
            self.agent.act(self.collector.latest(), carry, explore=True)
