"""Collectors that play an agent in its own model: to learn from, and to validate its policy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reverie.agents.dyna import Dyna
from reverie.compile.control import repeat
from reverie.core import tree
from reverie.core.records import Prediction, Spec
from reverie.core.tree import Tree
from reverie.flows.collector import Collector
from reverie.flows.hooks import Hooks
from reverie.flows.model_trainer import ModelTrainer
from reverie.models.env import ImaginedEnv, ModelEnv


class Imagination:
    def __init__(
        self,
        agent: Dyna,
        trainer: ModelTrainer,
        horizon: int,
        build_storage: Callable[[Spec], Any],
        hooks: Hooks,
    ) -> None:
        rollouts = agent.config.rollouts or 1
        self.horizon = horizon
        self._trainer = trainer
        starts = partial(trainer.starts, rollouts, agent.config.first_share)
        self.env = ImaginedEnv(agent.world, starts, horizon, rollouts, trainer.mask_predictor)
        self.env.penalty = None if agent.caution is None else agent.caution.penalty
        self.storage = build_storage(self.env.spec)
        self.collector = Collector(self.env, agent, self.storage)
        self.collector.run_on(agent.graphs)
        hooks.follow_into_model(self.collector)

    @torch.no_grad()
    def play(self) -> int:
        """Store one episode for each slot. Returns how many diverged."""
        self.env.diverged.zero_()
        self.env.action_mask = self._trainer.mask_predictor
        self.collector.forget()
        self.collector.begin(0)
        self.collector.graphs.loop(self._play)
        self.collector.episodes.take_finished()
        return int(self.env.diverged)

    def _play(self) -> None:
        for _ in repeat(1 + self.horizon):
            self.collector.advance()


class Validation:
    """Scores the policy in each member of the model, always from the same real observations."""

    def __init__(self, agent: Dyna, trainer: ModelTrainer, horizon: int) -> None:
        self.members = agent.world.members
        self.horizon = horizon
        self.forfeit = agent.world.forfeit
        starts = tree.tile(trainer.starts(agent.config.rollouts or 1, agent.config.first_share), self.members)
        env = EachMemberEnv(agent.world, lambda: starts, horizon, action_mask=trainer.mask_predictor)
        self.collector = Collector(env, agent, explore=False)
        self.returns = self._play()

    def fraction_improved(self) -> float:
        before, self.returns = self.returns, self._play()
        return float((self.returns > before).float().mean())

    def _play(self) -> Tensor:
        """Each member's mean return. An episode that diverges earns the forfeit from there on."""
        step = self.collector.reset(0)
        reach = torch.ones_like(step.reward)
        total = torch.zeros_like(reach)
        for _ in range(self.horizon):
            step = self.collector.tick()
            total += reach * torch.where(step.ready, step.reward, self.forfeit)
            reach = torch.where(step.last, 0.0, reach * step.cont)
        self.collector.episodes.take_finished()
        return total.view(self.members, -1).mean(1)


class EachMemberEnv(ModelEnv):
    """The slots are equal blocks, and each block follows the mean of its own member."""

    def _predict(self, action: Tree) -> Prediction:
        return self.model.predict_members(self._state, action)
