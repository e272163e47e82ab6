"""Proximal policy optimisation (Schulman et al. 2017)."""

from collections.abc import Callable

import torch
from torch import Tensor

from reverie.agents.base import Agent
from reverie.agents.configs import OnPolicyConfig
from reverie.agents.rollouts import RolloutRows
from reverie.core.options import option
from reverie.core.parts import Part, part
from reverie.core.records import Decision, Metrics, Rollout, Spec, Step
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.distributions import DISTRIBUTIONS
from reverie.nets.layers import Activation
from reverie.nets.networks import ACTOR_CRITICS
from reverie.nets.optim import Adam, Rate


class PPOConfig(OnPolicyConfig):
    lr: Schedule = option("linear:2e-3:0")
    rollout_steps: int = option(512)
    batch_size: int = option(128)
    max_grad_norm: float | None = option(0.5)
    epochs: int = option(4, "Passes over each rollout.", low=1, high=1000)
    gae_lambda: float = option(0.9, "How far advantages look ahead.", low=0, high=1)
    clip: Schedule = option(0.2, "How far an action's probability may move, as a ratio.", low=0)
    entropy_bonus: Schedule = option(0.0, "Weight of the policy's entropy.", low=0)
    value_weight: float = option(0.5, "Weight of the value loss.", low=0)
    normalize_advantage: bool = option(True, "Standardise each rollout's advantages.")
    activation: Activation = option("tanh", "Activation of the hidden layers.")
    network: Part = part(
        "auto", {"auto": None} | ACTOR_CRITICS, "One encoder, or one each for actor and critic."
    )
    distribution: Part = part("auto", DISTRIBUTIONS, "The policy's distribution over actions.")


class PPO(Agent):
    """On-policy, for every kind of action."""

    Config = PPOConfig
    config: PPOConfig
    default_steps = 200_000
    default_num_envs = 8

    def __init__(self, spec: Spec, config: PPOConfig | None = None) -> None:
        super().__init__(spec, config)
        # Convolutions are too costly to run twice; on vectors, sharing only makes the two losses compete.
        self.settle("network", "shared" if self.inputs.layouts else "separate")
        config = self.config
        self.distribution = self.build_distribution()
        self.network = config.network.build(
            config.encoder, self.inputs.space, self.distribution.inputs, config.hidden, config.activation
        )
        self.clip = Rate(config.clip)
        self.entropy_bonus = Rate(config.entropy_bonus)
        self.optimizer = Adam(self.parameters(), config.lr, max_grad_norm=config.max_grad_norm, eps=1e-5)

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        return self.distribution.decide(self.network.policy(self.inputs(step.obs)), explore), carry

    def update(self, batch: Rollout) -> Metrics:
        if not batch.valid.any():
            return {}
        rows = RolloutRows(batch)
        config = self.config
        with self.acting():
            advantage, target = rows.advantages(
                self.value, self.rewards, config.gamma, config.gae_lambda, config.normalize_advantage
            )
        columns = {"advantage": advantage, "target": target} | rows.at_ends(batch.decisions.extras)
        for minibatch in rows.minibatches(columns, config.epochs, config.batch_size):
            report = self._improve(**minibatch)
        return report()

    def value(self, obs: Tree) -> Tensor:
        """The critic's value of raw observations, in the units of the rewards that it learns from."""
        return self.network.value(self.inputs(obs))

    def _improve(
        self, obs: Tree, sample: Tensor, log_prob: Tensor, advantage: Tensor, target: Tensor
    ) -> Callable[[], Metrics]:
        """Take one step. Its metrics are worked out on request, as only the last step's are logged."""
        params, value = self.network(self.inputs(obs))
        log_ratio = self.distribution.log_prob(params, sample) - log_prob
        ratio = log_ratio.exp()
        clip = self.clip.value
        policy_loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()
        value_loss = torch.nn.functional.mse_loss(value, target)
        loss = torch.add(policy_loss, value_loss, alpha=self.config.value_weight)
        if not self.config.entropy_bonus.is_zero:
            loss = loss - self.entropy_bonus.value * self.distribution.entropy(params).mean()
        self.optimizer.minimize(loss)

        @torch.no_grad()
        def report() -> Metrics:
            return {
                "policy_loss": policy_loss.detach(),
                "value_loss": value_loss.detach(),
                "entropy": self.distribution.entropy(params).mean(),
                "kl": (ratio - 1 - log_ratio).mean(),
            }

        return report
