"""Soft actor-critic with a tuned temperature (Haarnoja et al. 2018)."""

import torch
from gymnasium.spaces import Box
from torch import Tensor

from reverie.agents.capturing import captured
from reverie.agents.configs import SoftConfig
from reverie.agents.critics import CriticLearner, critic_loss, log_temperature
from reverie.core.options import option
from reverie.core.parts import Part, part
from reverie.core.records import Decision, Metrics, Spec, Step, Transitions
from reverie.core.tree import Tree
from reverie.nets.actions import ActionFeatures
from reverie.nets.distributions import SquashedNormal
from reverie.nets.layers import Target
from reverie.nets.optim import Adam
from reverie.nets.value_rescaling import ValueRange, relative_errors, unscale_values


class SACConfig(SoftConfig):
    target_entropy: float = option(-1.0, "The entropy aimed at, for each dimension of the action.")
    value_knee: float | None = option(
        None, "Learn values above this size to a relative precision, and without the entropy.", above=0
    )
    distribution: Part = part(
        "squashed-normal", {"squashed-normal": SquashedNormal}, "The policy's distribution over actions."
    )


class SAC(CriticLearner):
    """Soft actor-critic: off-policy, for bounded Box actions."""

    Config = SACConfig
    config: SACConfig
    action_spaces = (Box,)

    def __init__(self, spec: Spec, config: SACConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.distribution = self.build_distribution()
        self.actions = ActionFeatures(spec.action_space)
        self.network = network = self.build_network(self.distribution.inputs, self.actions.size)
        self.target = Target(network.critics)
        self.log_temperature = log_temperature(config)
        if config.value_knee is not None:
            self.value_range = ValueRange(config.gamma)
        actor_weights = [*network.actor.parameters(), *self.distribution.parameters(), self.log_temperature]
        self.actor_optimizer = Adam(actor_weights, config.lr, max_grad_norm=config.max_grad_norm)
        self.critic_optimizer = Adam(
            network.critics.parameters(), config.lr, max_grad_norm=config.max_grad_norm
        )

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        distribution = self.distribution
        params = self.network.actor_forward(self.inputs(step.obs))
        action = distribution.action(distribution.sample(params) if explore else distribution.mode(params))
        if explore and self.config.noise.members:
            units, carry = self.noise(self.actions(action), step, carry)
            action = self.actions.action(units)
        return Decision(action), carry

    @captured
    def update(self, batch: Transitions) -> Metrics:
        critics = self.network.critics
        obs = self.inputs(batch.obs)
        temperature = self.log_temperature.detach().exp()

        target = self.target_values(batch, temperature)
        features = critics.encoder(obs)
        outputs = critics.score(features, self.actions(batch.action)).squeeze(2)
        knee = self.config.value_knee
        loss = critic_loss(
            batch, outputs - target if knee is None else relative_errors(outputs, target, knee)
        )
        self.critic_optimizer.minimize(loss)

        action, log_prob = self.distribution.rsample(self.network.actor_forward(obs, features))
        entropy = -log_prob.mean()
        actor_loss = -critics.score(features.detach(), action).amin(0).mean() - temperature * entropy
        surplus = entropy.detach() - self.config.target_entropy * self.actions.size
        # The two terms share no weights, so one step serves both.
        self.actor_optimizer.minimize(actor_loss + self.log_temperature * surplus)

        self.target.soft_update(self.config.tau)
        return {
            "critic_loss": loss.detach(),
            "actor_loss": actor_loss.detach(),
            "q": target.mean(),
            "entropy": entropy.detach(),
            "temperature": temperature,
        }

    @torch.no_grad()
    def target_values(self, batch: Transitions, temperature: Tensor) -> Tensor:
        following = self.inputs(batch.next_obs)
        with self.acting():
            action, log_prob = self.distribution.rsample(self.network.actor_forward(following))
        output = self.target(following, action).amin(0).squeeze(1)
        knee = self.config.value_knee
        if knee is None:
            return self.returns(batch, output - temperature * log_prob)
        # With a knee, the temperature is in the units of the outputs, and means nothing in those of values.
        self.value_range.widen(torch.where(batch.valid, self.rewards(batch.reward), 0.0))
        return self.returns(batch, self.value_range(unscale_values(output, knee)))

    def value(self, obs: Tree) -> Tensor:
        """The likeliest action's value for raw observations, in the units of the rewards it learns from."""
        inputs = self.inputs(obs)
        action = self.distribution.action(self.distribution.mode(self.network.actor_forward(inputs)))
        output = self.network.critics(inputs, self.actions(action)).amin(0).squeeze(1)
        return output if self.config.value_knee is None else unscale_values(output, self.config.value_knee)
