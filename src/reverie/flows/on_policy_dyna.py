"""Dyna with an on-policy learner, which only ever learns from fresh imagined episodes."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reverie.agents.configs import OnPolicyConfig
from reverie.agents.dyna import Dyna, DynaConfig
from reverie.core import tree
from reverie.core.protocols import Env
from reverie.core.records import Metrics, Prediction, Spec
from reverie.core.tree import Tree
from reverie.flows.base import config_of
from reverie.flows.collector import Collector
from reverie.flows.imagination import Imagination
from reverie.flows.model_flow import ModelFlow
from reverie.flows.modeller import Modeller
from reverie.flows.on_policy import drain
from reverie.models.base import Model
from reverie.models.env import ModelEnv
from reverie.models.world import WorldModel


class OnPolicyDynaFlow(ModelFlow):
    """After each fit, an on-policy learner imagines episodes and learns from them."""

    agent: Dyna
    config: DynaConfig

    def __init__(self, env: Env, agent: Dyna, storage: Any = None) -> None:
        config_of(agent, DynaConfig, "on-policy-dyna")
        self._learner_config = config_of(agent.learner, OnPolicyConfig, "on-policy-dyna")
        super().__init__(env, agent, storage)
        self._imagination: Imagination | None = None
        if self.bonuses is not None:
            self.bonuses.real_source = self.storage.sample_evenly

    def use_model(self) -> Metrics:
        config = self.config
        horizon = round(config.horizon(self.status))

        def build_storage(spec: Spec) -> Any:
            return self._learner_config.storage.build(spec, spec.num_envs * horizon)

        self.agent.begin_rounds()
        imagination = self._imagine_anew(horizon, build_storage)
        # It scores the task's reward, which a reward-free run must not learn from.
        validates = config.validate_every and not self._learner_config.reward_free
        validation = Validation(self.agent, self.modeller, horizon) if validates else None
        metrics: Metrics = {}
        counts: Counter[str] = Counter(horizon=horizon)
        # A request to stop waits for the last round, or a resumed run would have missed the others.
        while counts["iterations"] < config.iterations:
            counts["iterations"] += 1
            counts["model_diverged"] += imagination.play()
            rollout = drain(imagination.storage, self.agent)
            if rollout.valid.any():
                metrics |= self.learn([rollout])
            if validation is not None and counts["iterations"] % (config.validate_every or 1) == 0:
                metrics["members_improved"] = validation.share_improved()
                if metrics["members_improved"] < config.validate_share:
                    break
        return metrics | counts

    def _imagine_anew(self, horizon: int, build_storage: Callable[[Spec], Any]) -> Imagination:
        """One that leaves no trace is used again, since a new one would have to be recorded again."""
        imagination = self._imagination
        if imagination is None or imagination.horizon != horizon or self.bonuses is not None:
            self.graphs.release()
            self._imagination = imagination = Imagination(self.agent, self.modeller, horizon, build_storage)
            self.prepare_for_bonuses(imagination.collector)
        imagination.env.action_mask = self.modeller.legality
        return imagination


class Validation:
    """Scores the policy in each member of the model, always from the same real observations."""

    def __init__(self, agent: Dyna, modeller: Modeller, horizon: int) -> None:
        self.members = agent.world.members
        self.horizon = horizon
        self.forfeit = agent.world.forfeit
        starts = tree.tile(
            modeller.starts(agent.config.rollouts or 1, agent.config.first_share), self.members
        )
        env = ModelEnv(EachMember(agent.world), lambda: starts, horizon, action_mask=modeller.legality)
        self.collector = Collector(env, agent, explore=False)
        self.returns = self._play()

    def share_improved(self) -> float:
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


class EachMember(Model):
    """The slots are equal blocks, and each block follows the mean of its own member."""

    def __init__(self, world: WorldModel) -> None:
        super().__init__(world.spec)
        self.world = world

    def predict(self, state: Tree, action: Tree) -> Prediction:
        return self.world.predict_members(state, action)

    def encode(self, obs: Tree) -> Tree:
        return self.world.encode(obs)

    def decode(self, state: Tree) -> Tree:
        return self.world.decode(state)

    def plausible(self, prediction: Prediction) -> Tensor:
        return self.world.plausible(prediction)
