"""Proximal policy optimisation (Schulman et al. 2017). DrAC configures it."""

from typing import Any, ClassVar

import torch
from gymnasium.spaces import Box
from torch import Tensor
from torch.nn import functional

from reverie.agents.policy_gradient import InvarianceConfig, PolicyGradient
from reverie.agents.rollouts import RolloutRows
from reverie.core import spaces
from reverie.core.losses import clipped_surrogate
from reverie.core.options import option
from reverie.core.records import Metrics, Spec
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.optim import Adam, Rate

# Standardised advantages are as loud when they are only luck, and a choice that has lost all its probability
# is never tried again. A Gaussian's deviation falls too slowly for that.
ENTROPY_FOR_CHOICES = "linear:0.1:0:100000steps"


class PPOConfig(InvarianceConfig):
    entropy_bonus: Schedule | None = option(  # type: ignore[assignment]
        None, f"Weight of the policy's entropy; by default {ENTROPY_FOR_CHOICES}, or 0 with a Box.", low=0
    )
    value_weight: float = option(0.5, "Weight of the value loss.", low=0)


class PPO(PolicyGradient):
    """Proximal policy optimisation: on-policy, for every kind of action."""

    Config: ClassVar[Any] = PPOConfig
    config: PPOConfig
    can_share_encoder = True

    def __init__(self, spec: Spec, config: PPOConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        if config.invariance:
            self.distribution.check_has_kl()
        self.clip = Rate(config.clip)
        self.optimizer = Adam(self.parameters(), config.lr, max_grad_norm=config.max_grad_norm, eps=1e-5)

    def _build_scaling(self) -> None:
        super()._build_scaling()
        config = self.config
        if config.entropy_bonus is None:
            has_box = any(isinstance(leaf, Box) for _, leaf in spaces.leaves(self.spec.action_space))
            needs_bonus = config.normalize_advantage and not has_box
            self.config = config.replace(entropy_bonus=ENTROPY_FOR_CHOICES if needs_bonus else 0.0)

    def improve(self, rows: RolloutRows, columns: dict[str, Tensor]) -> Metrics:
        config = self.config
        return rows.descend(self._step, columns, config.epochs, config.batch_size)

    def _step(self, minibatch: dict[str, Tree]) -> Metrics:
        config = self.config
        obs, mask = minibatch["obs"], minibatch["mask"]
        params, value = self.network(self.inputs(obs, clean=config.invariance > 0))
        params = self.distribution.apply_mask(params, mask)
        log_ratio = self.distribution.log_prob(params, minibatch["sample"]) - minibatch["log_prob"]
        losses = {
            "policy_loss": clipped_surrogate(log_ratio, minibatch["advantage"], self.clip.value),
            "value_loss": functional.mse_loss(value, minibatch["target"]),
        }
        loss = torch.add(losses["policy_loss"], losses["value_loss"], alpha=config.value_weight)
        if config.invariance:
            moved_params, moved_value = self.network(self.inputs(obs))
            drift = self.policy_drift(params, self.distribution.apply_mask(moved_params, mask))
            losses["invariance_loss"] = drift + 0.5 * functional.mse_loss(moved_value, value.detach())
            loss = loss + config.invariance * losses["invariance_loss"]
        self.optimizer.minimize(self.with_entropy_bonus(loss, params))
        metrics = self.policy_metrics(params, log_ratio, self.clip.value)
        return metrics | {name: each.detach() for name, each in losses.items()}


class DrACConfig(PPOConfig):
    invariance: float = option(0.1)


class DrAC(PPO):
    """PPO whose policy and value must not move when an observation is augmented (Raileanu et al. 2021)."""

    Config = DrACConfig
