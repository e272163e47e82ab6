"""What the agents share that learn a policy and a state's value from fresh rollouts."""

from typing import Any, ClassVar

from torch import Tensor
from torch.nn import functional

from reverie.agents.base import Agent
from reverie.agents.configs import OnPolicyConfig
from reverie.agents.rollouts import RolloutRows
from reverie.core import tree
from reverie.core.errors import ReverieError
from reverie.core.masks import mask_of
from reverie.core.options import option
from reverie.core.parts import Part, part
from reverie.core.records import Decision, Metrics, Rollout, Spec, Step
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.distributions import DISTRIBUTIONS
from reverie.nets.layers import Activation
from reverie.nets.networks import ACTOR_CRITICS, ActorCritic
from reverie.nets.optim import Adam, Rate


class PolicyGradientConfig(OnPolicyConfig):
    rollout_steps: int = option(512)
    gae_lambda: float = option(0.9, "How far advantages look ahead.", low=0, high=1)
    entropy_bonus: Schedule = option(0.0, "Weight of the policy's entropy.", low=0)
    normalize_advantage: bool = option(True, "Standardise each rollout's advantages.")
    activation: Activation = option("tanh", "Activation of the hidden layers.")
    network: Part = part(
        "auto", {"auto": None} | ACTOR_CRITICS, "One encoder, or one each for actor and critic."
    )
    distribution: Part = part("auto", DISTRIBUTIONS, "The policy's distribution over actions.")


class ClippingConfig(PolicyGradientConfig):
    """For the agents that take several steps on a rollout, with PPO's clipped loss."""

    lr: Schedule = option("linear:2e-3:0")
    batch_size: int = option(128)
    max_grad_norm: float | None = option(0.5)
    epochs: int = option(4, "The policy's passes over each rollout.", low=1, high=1000)
    clip: Schedule = option(0.2, "How far an action's probability may move, as a ratio.", low=0)


class InvarianceConfig(ClippingConfig):
    invariance: float = option(
        0.0,
        "Above 0, learn from clean observations, and weigh how far augmented ones move the outputs.",
        low=0,
    )

    @property
    def augments(self) -> bool:
        return self.invariance > 0

    def check(self) -> None:
        if self.augments and self.augment.name == "none":
            raise ReverieError("invariance needs an augmentation. Name one, or set invariance to 0 as well.")


class PolicyGradient(Agent):
    """A subclass writes `improve`."""

    Config: ClassVar[Any] = PolicyGradientConfig
    can_share_encoder: ClassVar[bool] = False
    takes_padded_rollouts = True
    default_steps = 200_000
    default_num_envs = 8

    def __init__(self, spec: Spec, config: PolicyGradientConfig | None = None) -> None:
        super().__init__(spec, config)
        # Convolutions are too costly to run twice; on vectors, sharing only makes the two losses compete.
        self.settle("network", "shared" if self.inputs.layouts and self.can_share_encoder else "separate")
        config = self.config
        self.distribution = self.build_distribution()
        self.network: ActorCritic = config.network.build(
            config.encoder, self.inputs.space, self.distribution.inputs, config.hidden, config.activation
        )
        if not isinstance(self.network, ActorCritic):
            raise ReverieError(f"The network {config.network.name} is not a subclass of reverie.ActorCritic.")
        if not self.can_share_encoder and self.network.shared:
            raise ReverieError(
                f"{type(self).__name__} trains actor and critic apart, so its network is 'separate'."
            )
        self.entropy_bonus = Rate(config.entropy_bonus)

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        return self.distribution.decide(self.policy(self.inputs(step.obs), mask_of(step)), explore), carry

    def policy(self, inputs: Tree, mask: Tensor | None) -> Tensor:
        return self.distribution.apply_mask(self.network.policy(inputs), mask)

    def value(self, obs: Tree) -> Tensor:
        """The critic's value of raw observations, in the units of the rewards that it learns from."""
        return self.network.value(self.inputs(obs))

    def update(self, batch: Rollout) -> Metrics:
        rows = RolloutRows(batch, self.graphs)
        if not rows.size:
            return {}
        # By itself, for the agents whose `improve` cannot be recorded whole.
        columns = rows.graphs_for_columns.loop(self._columns, batch)
        explained_variance = rows.explained_variance(columns.pop("value"), columns["target"])
        return self.improve(rows, columns) | {"explained_variance": explained_variance}

    def _columns(self, batch: Rollout) -> dict[str, Tensor]:
        config, rows = self.config, RolloutRows(batch)
        with self.acting():
            advantage, target, value = rows.advantages(
                self.value, self.rewards, config.gamma, config.gae_lambda, config.normalize_advantage
            )
        return {"advantage": advantage, "target": target, "value": value} | rows.at_ends(
            batch.decisions.extras
        )

    def improve(self, rows: RolloutRows, columns: dict[str, Tensor]) -> Metrics:
        """`columns` has each transition's `advantage`, value `target`, `sample` and its `log_prob`."""
        raise NotImplementedError

    def plain_gradient_step(
        self, minibatch: dict[str, Tree], optimizer: Adam, value_weight: float
    ) -> tuple[Tensor, Metrics]:
        """The step of A2C and IMPALA. Returns the policy's parameters, and the losses."""
        params, value = self.network(self.inputs(minibatch["obs"]))
        params = self.distribution.apply_mask(params, minibatch["mask"])
        policy_loss = -(
            self.distribution.log_prob(params, minibatch["sample"]) * minibatch["advantage"]
        ).mean()
        value_loss = functional.mse_loss(value, minibatch["target"])
        optimizer.minimize(self.with_entropy_bonus(policy_loss + value_weight * value_loss, params))
        return params.detach(), {"policy_loss": policy_loss.detach(), "value_loss": value_loss.detach()}

    def with_entropy_bonus(self, loss: Tensor, params: Tensor) -> Tensor:
        if self.config.entropy_bonus.is_zero:
            return loss
        return loss - self.entropy_bonus.value * self.distribution.entropy(params).mean()

    def policy_drift(self, params: Tensor, moved: Tensor) -> Tensor:
        """The mean KL divergence from the policy of `params`, which gets no gradient, to that of `moved`."""
        describe = self.distribution.describe
        return self.distribution.kl(tree.map_leaves(Tensor.detach, describe(params)), describe(moved)).mean()

    def policy_metrics(self, params: Tensor, log_ratio: Tensor, clip: Tensor | None = None) -> Metrics:
        log_ratio = log_ratio.detach()
        entropy = self.distribution.entropy(params.detach()).detach()
        metrics: Metrics = {"entropy": entropy.mean(), "kl": (log_ratio.expm1() - log_ratio).mean()}
        if clip is not None:
            metrics["clip_fraction"] = (log_ratio.expm1().abs() > clip).float().mean()
        return metrics
