"""Advantage actor-critic, the synchronous form of Mnih et al. 2016."""

from torch import Tensor

from reverie.agents.base import OnPolicyConfig
from reverie.agents.policy_gradient import PolicyGradient, PolicyGradientOptions
from reverie.agents.ppo import PPOConfig
from reverie.core.options import option
from reverie.core.records import Metrics, Spec
from reverie.core.schedules import Schedule
from reverie.nets.optim import build_adam
from reverie.storage.rollout import RolloutRows


class A2CConfig(PolicyGradientOptions, OnPolicyConfig):
    lr: Schedule = option("linear:3e-3:0")
    rollout_steps: int = option(64)
    batch_size: int | None = option(  # type: ignore[assignment]
        None, "Transitions in each gradient step; by default the whole rollout.", low=1, high=2**20
    )
    max_grad_norm: float | None = option(0.5)
    value_weight: float = PPOConfig.value_weight


class A2C(PolicyGradient):
    """Advantage actor-critic: one plain gradient step for each short rollout, for every kind of action."""

    Config = A2CConfig
    config: A2CConfig
    can_share_encoder = True

    def __init__(self, spec: Spec, config: A2CConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.optimizer = build_adam(config, self.parameters(), eps=1e-5)

    def optimize(self, rows: RolloutRows, columns: dict[str, Tensor]) -> Metrics:
        params, losses = rows.run_epochs(self.plain_gradient_step, columns, 1, self.config.batch_size)
        return losses | {"entropy": self.distribution.entropy(params).detach().mean()}
