"""Proximal policy optimisation (Schulman et al. 2017). DrAC configures it."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from reverie.agents.policy_gradient import InvarianceConfig, PolicyGradient
from reverie.agents.rollouts import RolloutRows
from reverie.core.losses import clipped_surrogate
from reverie.core.options import option
from reverie.core.records import Metrics, Spec
from reverie.core.tree import Tree
from reverie.nets.optim import Adam, Rate


class PPOConfig(InvarianceConfig):
    value_weight: float = option(0.5, "Weight of the value loss.", low=0)


class PPO(PolicyGradient):
    """On-policy, for every kind of action."""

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

    def improve(self, rows: RolloutRows, columns: dict[str, Tensor]) -> Metrics:
        for minibatch in rows.minibatches(columns, self.config.epochs, self.config.batch_size):
            report = self._step(**minibatch)
        return report()

    def _step(
        self,
        obs: Tree,
        mask: Tensor | None,
        sample: Tensor,
        log_prob: Tensor,
        advantage: Tensor,
        target: Tensor,
    ) -> Callable[[], Metrics]:
        """Its metrics are worked out on request, as only the last step's are logged."""
        config = self.config
        params, value = self.network(self.inputs(obs, clean=config.invariance > 0))
        params = self.distribution.obeying(params, mask)
        log_ratio = self.distribution.log_prob(params, sample) - log_prob
        losses = {
            "policy_loss": clipped_surrogate(log_ratio, advantage, self.clip.value),
            "value_loss": functional.mse_loss(value, target),
        }
        loss = torch.add(losses["policy_loss"], losses["value_loss"], alpha=config.value_weight)
        if config.invariance:
            moved_params, moved_value = self.network(self.inputs(obs))
            drift = self.policy_drift(params, self.distribution.obeying(moved_params, mask))
            losses["invariance_loss"] = drift + 0.5 * functional.mse_loss(moved_value, value.detach())
            loss = loss + config.invariance * losses["invariance_loss"]
        self.optimizer.minimize(self.with_entropy_bonus(loss, params))
        return lambda: self.policy_metrics(params, log_ratio) | losses


class DrACConfig(PPOConfig):
    invariance: float = option(0.1)


class DrAC(PPO):
    """PPO whose policy and value must not move when an observation is augmented (Raileanu et al. 2021)."""

    Config = DrACConfig
