"""Soft actor-critic with a tuned temperature (Haarnoja et al. 2018)."""

import math

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from reverie.agents.base import Agent
from reverie.agents.configs import OffPolicyConfig
from reverie.core.errors import ReverieError
from reverie.core.options import option
from reverie.core.parts import Part, part
from reverie.core.records import Decision, Metrics, Spec, Step, Transitions
from reverie.core.returns import bootstrap, n_step_return
from reverie.core.tree import Tree
from reverie.nets.actions import ActionFeatures
from reverie.nets.compression import expanded, relative_errors
from reverie.nets.distributions import SquashedNormal
from reverie.nets.layers import MLP, Target
from reverie.nets.networks import Network
from reverie.nets.optim import Adam


class SACConfig(OffPolicyConfig):
    batch_size: int = option(128)
    hidden: tuple[int, ...] = option((128, 128))
    tau: float = option(
        0.01, "Share of the way that the target critics follow in each update.", above=0, high=1
    )
    temperature: float = option(0.02, "Weight of the policy's entropy, or its first value if tuned.", low=0)
    tune_temperature: bool = option(True, "Tune the temperature towards the target entropy.")
    target_entropy: float = option(-1.0, "The entropy aimed at, for each dimension of the action.")
    layer_norm: bool = option(False, "Normalise the critics' hidden layers.")
    value_knee: float | None = option(
        None, "Learn values above this size to a relative precision, and without the entropy.", above=0
    )
    distribution: Part = part(
        "squashed-normal", {"squashed-normal": SquashedNormal}, "The policy's distribution over actions."
    )

    def check(self) -> None:
        if self.tune_temperature and self.temperature == 0:
            raise ReverieError("A temperature of 0 cannot be tuned. Set tune_temperature to false as well.")


class SAC(Agent):
    """Off-policy, for bounded Box actions."""

    Config = SACConfig
    config: SACConfig
    action_spaces = (Box,)
    default_steps = 30_000

    def __init__(self, spec: Spec, config: SACConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.distribution = self.build_distribution()
        self.actions = ActionFeatures(spec.action_space)
        (actor_encoder, critic_encoder), features = self.build_encoders(2)
        actor = MLP(features, config.hidden, self.distribution.inputs, output_gain=0.01)
        twins = MLP(
            features + self.actions.size,
            config.hidden,
            1,
            layer_norm=config.layer_norm,
            output_gain=0.1,
            members=2,
        )
        self.actor = Network(actor_encoder, actor)
        self.critics = Network(critic_encoder, twins)
        self.target = Target(self.critics)
        log_temperature = torch.tensor(math.log(config.temperature) if config.temperature else -math.inf)
        self.log_temperature = nn.Parameter(log_temperature.clamp(min=-200), config.tune_temperature)
        actor_weights = [*self.actor.parameters(), *self.distribution.parameters(), self.log_temperature]
        self.actor_optimizer = Adam(actor_weights, config.lr, max_grad_norm=config.max_grad_norm)
        self.critic_optimizer = Adam(self.critics.parameters(), config.lr, max_grad_norm=config.max_grad_norm)

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        distribution = self.distribution
        params = self.actor(self.inputs(step.obs))
        sample = distribution.sample(params) if explore else distribution.mode(params)
        return Decision(distribution.action(sample)), carry

    def update(self, batch: Transitions) -> Metrics:
        obs = self.inputs(batch.obs)
        temperature = self.log_temperature.detach().exp()

        target = self.target_values(batch, temperature)
        outputs = self.critics(obs, self.actions(batch.action)).squeeze(2)
        knee = self.config.value_knee
        errors = outputs - target if knee is None else relative_errors(outputs, target, knee)
        critic_loss = batch.weighted_mean(errors.square().mean(0), errors.detach().abs().mean(0))
        self.critic_optimizer.minimize(critic_loss)

        action, log_prob = self.distribution.unit_sample(self.actor(obs))
        entropy = -log_prob.mean()
        with self.acting():
            actor_loss = -self.critics(obs, action).amin(0).mean() - temperature * entropy
        surplus = entropy.detach() - self.config.target_entropy * self.actions.size
        # The two terms share no weights, so one step serves both.
        self.actor_optimizer.minimize(actor_loss + self.log_temperature * surplus)

        self.target.follow(self.config.tau)
        return {
            "critic_loss": critic_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "q": target.mean(),
            "entropy": entropy.detach(),
            "temperature": temperature,
        }

    @torch.no_grad()
    def target_values(self, batch: Transitions, temperature: Tensor) -> Tensor:
        following = self.inputs(batch.next_obs)
        with self.acting():
            action, log_prob = self.distribution.unit_sample(self.actor(following))
        output = self.target(following, action).amin(0).squeeze(1)
        # With a knee, the temperature is in the units of the outputs, and means nothing in those of values.
        knee = self.config.value_knee
        value = output - temperature * log_prob if knee is None else expanded(output, knee)
        rewards, discount = n_step_return(
            self.rewards(batch.reward), batch.cont, batch.valid, self.config.gamma
        )
        return bootstrap(rewards, discount, value)

    def value(self, obs: Tree) -> Tensor:
        """The likeliest action's value for raw observations, in the units of the rewards it learns from."""
        inputs = self.inputs(obs)
        action = self.distribution.action(self.distribution.mode(self.actor(inputs)))
        output = self.critics(inputs, self.actions(action)).amin(0).squeeze(1)
        return output if self.config.value_knee is None else expanded(output, self.config.value_knee)
