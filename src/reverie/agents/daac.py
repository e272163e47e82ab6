"""Decoupled advantage actor-critic (Raileanu and Fergus 2021). DrDAAC configures it."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from reverie.agents.base import OnPolicyConfig
from reverie.agents.policy_gradient import PolicyGradient, PolicyGradientOptions
from reverie.agents.ppo import PPOConfig, check_invariance
from reverie.core import tree
from reverie.core.losses import clipped_surrogate
from reverie.core.options import option
from reverie.core.records import Metrics, Spec
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.actions import ActionFeatures
from reverie.nets.layers import MLP
from reverie.nets.optim import Rate, build_adam
from reverie.storage.rollout import RolloutRows

# A linear head could not say that an action is good in one state and bad in another.
ADVANTAGE_HIDDEN = (64,)


class DAACConfig(PolicyGradientOptions, OnPolicyConfig):
    lr: Schedule = option("linear:2e-3:0")
    rollout_steps: int = option(256)
    batch_size: int = option(64)
    max_grad_norm: float | None = option(0.5)
    epochs: int = option(1, "The policy's passes over each rollout.", low=1, high=1000)
    clip: Schedule = PPOConfig.clip
    value_epochs: int = option(9, "The critic's passes over each rollout.", low=1, high=1000)
    advantage_weight: float = option(0.25, "Weight of the actor's loss on predicting advantages.", low=0)
    invariance: float = PPOConfig.invariance

    @property
    def augments(self) -> bool:
        return self.invariance > 0

    def check(self) -> None:
        check_invariance(self.invariance, self.augment)


class DAAC(PolicyGradient):
    """Decoupled advantage actor-critic: on-policy, for every kind of action. Its actor sees no value."""

    Config: ClassVar[Any] = DAACConfig
    config: DAACConfig
    weight_roles: ClassVar = {"critic": ("advantage_head",)}

    def __init__(self, spec: Spec, config: DAACConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        if config.invariance:
            self.distribution.check_has_kl()
        self.clip = Rate(config.clip)
        self.actions = ActionFeatures(spec.action_space)
        self.advantage_head = MLP(
            self.network.actor.features + self.actions.size, ADVANTAGE_HIDDEN, 1, output_gain=0.1
        )
        actor = [*self.network.actor_weights(), *self.distribution.parameters()]
        actor += self.advantage_head.parameters()
        self.actor_optimizer = build_adam(config, actor, eps=1e-5)
        self.critic_optimizer = build_adam(config, self.network.critic_weights(), eps=1e-5)

    def optimize(self, rows: RolloutRows, columns: dict[str, Tensor]) -> Metrics:
        config = self.config
        targets = {"target": columns.pop("target")}
        metrics = rows.run_epochs(self._step_actor, columns, config.epochs, config.batch_size)
        value_loss = rows.run_epochs(self._step_critic, targets, config.value_epochs, config.batch_size)
        return metrics | {"value_loss": value_loss}

    def _step_actor(self, minibatch: dict[str, Tree]) -> Metrics:
        config, distribution = self.config, self.distribution
        obs, mask, sample, advantage = (minibatch[name] for name in ("obs", "mask", "sample", "advantage"))
        params, features = self.network.policy_and_features(self.inputs(obs, clean=config.invariance > 0))
        params = distribution.apply_mask(params, mask)
        log_ratio = distribution.log_prob(params, sample) - minibatch["log_prob"]
        action = self.actions(distribution.action(sample))
        predicted = self.advantage_head(torch.cat([features, action], dim=1))
        losses = {
            "policy_loss": clipped_surrogate(log_ratio, advantage, self.clip.value),
            "advantage_loss": functional.mse_loss(predicted.squeeze(1), advantage),
        }
        loss = losses["policy_loss"] + config.advantage_weight * losses["advantage_loss"]
        if config.invariance:
            losses["invariance_loss"] = self.distribution.mean_kl(params, self.policy(self.inputs(obs), mask))
            loss = loss + config.invariance * losses["invariance_loss"]
        self.actor_optimizer.minimize(self.with_entropy_bonus(loss, params))
        metrics = self.policy_metrics(params, log_ratio, self.clip.value)
        return metrics | tree.map_leaves(Tensor.detach, losses)

    def _step_critic(self, minibatch: dict[str, Tree]) -> Tensor:
        obs, target = minibatch["obs"], minibatch["target"]
        invariance = self.config.invariance
        value = self.network.value(self.inputs(obs, clean=invariance > 0))
        loss = value_loss = functional.mse_loss(value, target)
        if invariance:
            loss = loss + 0.5 * invariance * functional.mse_loss(self.value(obs), value.detach())
        self.critic_optimizer.minimize(loss)
        return value_loss.detach()


class DrDAACConfig(DAACConfig):
    invariance: float = option(0.1)


class DrDAAC(DAAC):
    """DAAC whose policy and value must not move when an observation is augmented."""

    Config = DrDAACConfig
