"""What A2C, DAAC, IMPALA, PPG and TRPO share: an actor and a critic that learn from fresh rollouts."""

from typing import Any, ClassVar

from torch import Tensor
from torch.nn import functional

from reverie.agents.memory import CriticOptions, MemoryOptions, RememberingAgent
from reverie.agents.modes import eval_mode
from reverie.agents.ppo import PPOConfig
from reverie.agents.preprocessing import has_images
from reverie.core.errors import ReverieError
from reverie.core.losses import ratio_metrics
from reverie.core.masks import mask_of
from reverie.core.options import option
from reverie.core.parts import Part, if_auto, part
from reverie.core.records import Decision, Metrics, Rollout, Spec, Step
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.layers import Activation
from reverie.nets.networks import ACTOR_CRITICS, build_actor_critic
from reverie.nets.optim import Adam, Rate
from reverie.storage.rollout import RolloutRows


class PolicyGradientOptions(CriticOptions, MemoryOptions):
    gae_lambda: float = PPOConfig.gae_lambda
    normalize_advantage: bool = PPOConfig.normalize_advantage
    entropy_bonus: Schedule = option(0.0, "Coefficient of the entropy.", low=0)
    activation: Activation = PPOConfig.activation
    network: Part = part("auto", ACTOR_CRITICS, "An encoder each or, for a2c and impala, a shared one.")
    distribution: Part = PPOConfig.distribution


class PolicyGradient(RememberingAgent):
    """A subclass writes `optimize`."""

    can_share_encoder: ClassVar[bool] = False
    takes_padded_rollouts = True
    default_steps = 200_000
    default_num_envs = 8
    optimizer: Adam

    @classmethod
    def resolve_config(cls, spec: Spec, config: Any) -> Any:
        shares = cls.can_share_encoder and has_images(spec) and not config.critic_only
        network = "shared" if shares else "separate"
        return super().resolve_config(spec, config.replace(**if_auto(config, network=network)))

    def __init__(self, spec: Spec, config: Any = None) -> None:
        super().__init__(spec, config)
        self.distribution = self.build_distribution()
        self.network = build_actor_critic(
            self.config, self.encoding, self.inputs.space, self.distribution.inputs
        )
        if not self.can_share_encoder and self.network.shared:
            raise ReverieError(
                f"{type(self).__name__} trains actor and critic apart, so its network is 'separate'."
            )
        self.entropy_bonus = Rate(self.config.entropy_bonus)

    def decide(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        return self.distribution.decide(self.policy(self.inputs(step.obs), mask_of(step)), explore), carry

    def policy(self, inputs: Tree, mask: Tensor | None) -> Tensor:
        return self.distribution.apply_mask(self.network.policy(inputs), mask)

    def value(self, obs: Tree) -> Tensor:
        """The critic's value of raw observations, in the units of the rewards that it learns from."""
        return self.network.value(self.inputs(obs))

    def update(self, batch: Rollout) -> Metrics:
        rows = self.rows_of(batch, self.graphs)
        if not rows.size:
            return {}
        # By itself, for the agents whose `optimize` cannot be recorded whole.
        columns = rows.graphs.loop(self._estimate_advantages, batch)
        explained_variance = rows.explained_variance(columns.pop("value"), columns["target"])
        metrics = self.optimize(rows, columns)
        self.finish_rollout(batch)
        return metrics | {"explained_variance": explained_variance}

    def _estimate_advantages(self, batch: Rollout) -> dict[str, Tensor]:
        config = self.config
        with eval_mode(self):
            return self.rows_of(batch).advantages(
                self.value, self.rewards, config.gamma, config.gae_lambda, config.normalize_advantage
            )

    def optimize(self, rows: RolloutRows, columns: dict[str, Tensor]) -> Metrics:
        """`columns` has each transition's `advantage`, value `target`, `sample` and its `log_prob`."""
        raise NotImplementedError

    def plain_gradient_step(self, minibatch: dict[str, Tree]) -> tuple[Tensor, Metrics]:
        """The step of A2C and IMPALA. Returns the policy's parameters, and the losses."""
        params, value = self.network(self.inputs(minibatch["obs"]))
        params = self.distribution.apply_mask(params, minibatch["mask"])
        log_prob = self.distribution.log_prob(params, minibatch["sample"])
        policy_loss = -(log_prob * minibatch["advantage"]).mean()
        value_loss = functional.mse_loss(value, minibatch["target"])
        loss = policy_loss + self.config.value_weight * value_loss
        self.optimizer.minimize(self.with_entropy_bonus(loss, params))
        return params.detach(), {"policy_loss": policy_loss.detach(), "value_loss": value_loss.detach()}

    def with_entropy_bonus(self, loss: Tensor, params: Tensor) -> Tensor:
        if self.config.entropy_bonus.is_zero:
            return loss
        return loss - self.entropy_bonus.value * self.distribution.entropy(params).mean()

    def policy_metrics(self, params: Tensor, log_ratio: Tensor, clip: Tensor | None = None) -> Metrics:
        entropy = self.distribution.entropy(params.detach()).detach()
        return {"entropy": entropy.mean(), **ratio_metrics(log_ratio, clip)}
