"""Proximal policy optimisation (Schulman et al. 2017). DrAC configures it."""

from typing import Any, ClassVar

import torch
from gymnasium.spaces import Box
from torch import Tensor
from torch.nn import functional

from reverie.agents.base import OnPolicyConfig
from reverie.agents.costs import CostOptions, multiplier_for
from reverie.agents.memory import CriticOptions, MemoryOptions, RememberingAgent
from reverie.agents.modes import eval_mode
from reverie.agents.preprocessing import has_images
from reverie.core import spaces, tree
from reverie.core.errors import ReverieError
from reverie.core.losses import clipped_surrogate, ratio_metrics
from reverie.core.masks import mask_of
from reverie.core.options import option
from reverie.core.parts import Part, if_auto, part
from reverie.core.records import Decision, Metrics, Rollout, Spec, Step
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.distributions import DISTRIBUTIONS
from reverie.nets.layers import Activation
from reverie.nets.networks import ACTOR_CRITICS, build_actor_critic
from reverie.nets.optim import Rate, adapted_rate, build_adam

# Standardised advantages are as large when they are only luck, and a choice that has lost all its probability
# is never tried again. A Gaussian's standard deviation falls too slowly for that.
ENTROPY_FOR_CHOICES = "linear:0.1:0:100000steps"


class PPOConfig(CostOptions, CriticOptions, MemoryOptions, OnPolicyConfig):
    lr: Schedule = option("linear:2e-3:0")
    rollout_steps: int = option(512)
    batch_size: int = option(128)
    max_grad_norm: float | None = option(0.5)
    epochs: int = option(4, "The policy's passes over each rollout.", low=1, high=1000)
    clip: Schedule = option(0.2, "The clip range of the ratio of new to old probabilities.", low=0)
    desired_kl: float | None = option(
        None,
        "Adapt the learning rate, from lr on, so that updates move the policy by this KL divergence.",
        above=0,
    )
    gae_lambda: float = option(0.9, "The lambda of generalised advantage estimation.", low=0, high=1)
    normalize_advantage: bool = option(True, "Standardise each rollout's advantages.")
    value_weight: float = option(0.5, "Coefficient of the value loss.", low=0)
    entropy_bonus: Schedule | None = option(
        None, f"Coefficient of the entropy; by default {ENTROPY_FOR_CHOICES}, or 0 with a Box.", low=0
    )
    activation: Activation = option("tanh", "Activation of the hidden layers.")
    network: Part = part("auto", ACTOR_CRITICS, "One encoder, or one each for actor and critic.")
    distribution: Part = part("auto", DISTRIBUTIONS, "The policy's distribution over actions.")
    invariance: float = option(
        0.0, "DrAC's regulariser: learn from clean observations, and hold augmented ones to them.", low=0
    )

    @property
    def augments(self) -> bool:
        return self.invariance > 0

    def check(self) -> None:
        check_invariance(self.invariance, self.augment)
        if self.desired_kl is not None and "lr" in self.given and self.lr.changes:
            raise ReverieError(
                f"desired_kl sets the learning rate, so lr is only its start, and no schedule: {self.lr}."
            )


def check_invariance(invariance: float, augment: Part) -> None:
    if invariance and augment.name == "none":
        raise ReverieError("invariance needs an augmentation. Name one, or set invariance to 0 as well.")


class PPO(RememberingAgent):
    """Proximal policy optimisation: on-policy, for every kind of action."""

    Config: ClassVar[Any] = PPOConfig
    config: PPOConfig
    takes_padded_rollouts = True
    default_steps = 200_000
    default_num_envs = 8

    @classmethod
    def resolve_config(cls, spec: Spec, config: Any) -> Any:
        # Convolutions are too costly to run twice; on vectors, sharing only makes the two losses compete.
        chosen = if_auto(
            config, network="shared" if has_images(spec) and not config.critic_only else "separate"
        )
        if config.desired_kl is not None:
            chosen["lr"] = config.lr.start
        if config.entropy_bonus is None:
            has_box = any(isinstance(leaf, Box) for _, leaf in spaces.leaves(spec.action_space))
            needs_bonus = config.normalize_advantage and not has_box
            chosen["entropy_bonus"] = ENTROPY_FOR_CHOICES if needs_bonus else 0.0
        return super().resolve_config(spec, config.replace(**chosen))

    def __init__(self, spec: Spec, config: PPOConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        assert config.entropy_bonus is not None
        self.distribution = self.build_distribution()
        if config.invariance:
            self.distribution.check_has_kl()
        self.network = build_actor_critic(config, self.encoding, self.inputs.space, self.distribution.inputs)
        self.entropy_bonus = Rate(config.entropy_bonus)
        self.clip = Rate(config.clip)
        self.register_module("multiplier", multiplier_for(config))
        self.optimizer = build_adam(config, self.parameters(), eps=1e-5)

    def decide(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        params = self.distribution.apply_mask(self.network.policy(self.inputs(step.obs)), mask_of(step))
        return self.distribution.decide(params, explore), carry

    def value(self, obs: Tree) -> Tensor:
        """The critic's value of raw observations, in the units of the rewards that it learns from."""
        return self.network.value(self.inputs(obs))

    def update(self, batch: Rollout) -> Metrics:
        config = self.config
        rows = self.rows_of(batch, self.graphs)
        if not rows.size:
            return {}
        columns = rows.graphs.loop(self._estimate_advantages, batch)
        explained_variance = rows.explained_variance(columns["value"], columns["target"])
        metrics = rows.run_epochs(self._update_minibatch, columns, config.epochs, config.batch_size)
        self.finish_rollout(batch)
        return metrics | {"explained_variance": explained_variance}

    def _estimate_advantages(self, batch: Rollout) -> dict[str, Tensor]:
        config = self.config
        with eval_mode(self):
            return self.rows_of(batch).advantages(
                self.value, self.rewards, config.gamma, config.gae_lambda, config.normalize_advantage
            )

    def _update_minibatch(self, minibatch: dict[str, Tree]) -> Metrics:
        """It has `obs`, `mask`, `advantage`, `target`, and the rollout's `sample`, `log_prob` and `value`."""
        config, distribution = self.config, self.distribution
        params, value = self.network(self.inputs(minibatch["obs"], clean=config.invariance > 0))
        params = distribution.apply_mask(params, minibatch["mask"])
        log_ratio = distribution.log_prob(params, minibatch["sample"]) - minibatch["log_prob"]
        losses = {
            "policy_loss": self.compute_policy_loss(log_ratio, minibatch["advantage"]),
            "value_loss": self.compute_value_loss(value, minibatch["target"], minibatch["value"]),
        }
        loss = torch.add(losses["policy_loss"], losses["value_loss"], alpha=config.value_weight)
        if config.invariance:
            losses["invariance_loss"] = self.compute_invariance_loss(minibatch, params, value)
            loss = loss + config.invariance * losses["invariance_loss"]
        if not self.entropy_bonus.schedule.is_zero:
            loss = loss - self.entropy_bonus.value * distribution.entropy(params).mean()
        ratios = ratio_metrics(log_ratio, self.clip.value)
        if config.desired_kl is not None:
            self.optimizer.lr.value.copy_(
                adapted_rate(self.optimizer.lr.value, ratios["kl"], config.desired_kl)
            )
        self.optimizer.minimize(loss)
        metrics = {"entropy": distribution.entropy(params.detach()).mean(), **losses}
        return ratios | tree.map_leaves(Tensor.detach, metrics)

    def compute_policy_loss(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        """The clipped surrogate objective, negated. `log_ratio` is each action's log(pi / pi_old)."""
        return clipped_surrogate(log_ratio, advantage, self.clip.value)

    def compute_value_loss(self, value: Tensor, target: Tensor, old_value: Tensor) -> Tensor:
        """The mean squared error of `[B]` values against their lambda returns.

        `old_value` is from before the update, for a variant that clips the change.
        """
        return functional.mse_loss(value, target)

    def compute_invariance_loss(self, minibatch: dict[str, Tree], params: Tensor, value: Tensor) -> Tensor:
        """How far augmentation moves the policy and the value from those of the clean observations."""
        moved_params, moved_value = self.network(self.inputs(minibatch["obs"]))
        kl = self.distribution.mean_kl(params, self.distribution.apply_mask(moved_params, minibatch["mask"]))
        return kl + 0.5 * functional.mse_loss(moved_value, value.detach())


class DrACConfig(PPOConfig):
    invariance: float = option(0.1)


class DrAC(PPO):
    """PPO whose policy and value must not move when an observation is augmented (Raileanu et al. 2021)."""

    Config = DrACConfig
