"""Advantage actor-critic, the synchronous form of Mnih et al. 2016."""

from torch import Tensor

from reverie.agents.policy_gradient import PolicyGradient, PolicyGradientConfig
from reverie.agents.rollouts import RolloutRows
from reverie.core.options import option
from reverie.core.records import Metrics, Spec
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.optim import Adam


class A2CConfig(PolicyGradientConfig):
    lr: Schedule = option("linear:3e-3:0")
    rollout_steps: int = option(64)
    batch_size: int | None = option(  # type: ignore[assignment]
        None, "Transitions in each optimiser step; by default the whole rollout.", low=1, high=2**20
    )
    max_grad_norm: float | None = option(0.5)
    value_weight: float = option(0.5, "Weight of the value loss.", low=0)


class A2C(PolicyGradient):
    """Advantage actor-critic: one plain gradient step for each short rollout, for every kind of action."""

    Config = A2CConfig
    config: A2CConfig
    can_share_encoder = True

    def __init__(self, spec: Spec, config: A2CConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.optimizer = Adam(self.parameters(), config.lr, max_grad_norm=config.max_grad_norm, eps=1e-5)

    def improve(self, rows: RolloutRows, columns: dict[str, Tensor]) -> Metrics:
        params, losses = rows.descend(self._step, columns, 1, self.config.batch_size)
        return losses | {"entropy": self.distribution.entropy(params).detach().mean()}

    def _step(self, minibatch: dict[str, Tree]) -> tuple[Tensor, Metrics]:
        return self.plain_gradient_step(minibatch, self.optimizer, self.config.value_weight)
