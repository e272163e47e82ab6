"""Soft actor-critic with a tuned temperature (Haarnoja et al. 2018)."""

from typing import Any, ClassVar, Literal

import torch
from gymnasium.spaces import Box
from torch import Tensor

from reverie.agents.anchor import Anchor, AnchorOptions, anchor_for
from reverie.agents.base import OffPolicyConfig
from reverie.agents.capturing import captured
from reverie.agents.costs import CostOptions, multiplier_for
from reverie.agents.memory import CriticOptions, RememberingAgent, ReplayedMemoryOptions
from reverie.agents.modes import eval_mode
from reverie.agents.preprocessing import with_shared_encoder
from reverie.core.errors import ReverieError
from reverie.core.losses import squared_td_loss
from reverie.core.options import option
from reverie.core.parts import Part, part
from reverie.core.records import Decision, Metrics, Spec, Step, Transitions
from reverie.core.returns import bootstrap, n_step_return
from reverie.core.tree import Tree
from reverie.explore.noise import NOISES, build_noise
from reverie.nets.actions import ActionFeatures
from reverie.nets.distributions import SquashedNormal
from reverie.nets.layers import Target, log_parameter
from reverie.nets.networks import ACTOR_WITH_CRITICS, build_actor_with_critics
from reverie.nets.optim import build_adam
from reverie.nets.value_codecs import Asinh, TwoHot, ValueCodec

USUAL_KNEE = 0.02


class SACConfig(AnchorOptions, CostOptions, CriticOptions, ReplayedMemoryOptions, OffPolicyConfig):
    batch_size: int = option(128)
    hidden: tuple[int, ...] = option((128, 128))
    tau: float = option(0.01, "Polyak averaging: how far the targets move in each update.", above=0, high=1)
    temperature: float = option(0.02, "Alpha, the entropy's weight; its first value if tuned.", low=0)
    tune_temperature: bool = option(True, "Tune the temperature towards the target entropy.")
    target_entropy: float = option(-1.0, "The entropy aimed at, for each dimension of the action.")
    network: Part = part(
        "twin-critics", ACTOR_WITH_CRITICS, "The critics; twin-actors is only for ddpg and its kin."
    )
    layer_norm: bool = option(False, "Layer normalisation in the critics' hidden layers.")
    shared_encoder: bool | None = option(
        None, "The actor reads the critics' features, and does not train them; by default for images."
    )
    distribution: Part = part(
        "squashed-normal", {"squashed-normal": SquashedNormal}, "The policy's distribution over actions."
    )
    noise: Part = part("none", NOISES, "Action noise, added while it explores.")
    value_codec: Literal["auto", "scalar", "asinh", "two-hot"] = option(
        "auto", "What the critics' outputs stand for; auto is asinh with a value_knee, and else scalar."
    )
    value_knee: float | None = option(
        None, "Value rescaling, as symlog: critics give asinh(value / knee), without the entropy.", above=0
    )

    def check(self) -> None:
        check_temperature(self.temperature, self.tune_temperature)
        if self.value_knee is not None and self.value_codec not in ("auto", "asinh"):
            raise ReverieError(f"value_knee is for the value_codec asinh, not {self.value_codec}.")

    def build_codec(self) -> ValueCodec:
        if self.value_codec == "asinh" or self.value_knee is not None:
            return Asinh(self.value_knee or USUAL_KNEE, self.gamma)
        return TwoHot.for_rewards(self.normalize_reward) if self.value_codec == "two-hot" else ValueCodec()


def check_temperature(temperature: float, is_tuned: bool) -> None:
    if is_tuned and temperature == 0:
        raise ReverieError("A temperature of 0 cannot be tuned. Set tune_temperature to false as well.")


class SoftActor(RememberingAgent):
    """How SAC and XQC act. A subclass builds the `network` and the `codec`, and writes `update`."""

    codec: ValueCodec
    action_spaces = (Box,)
    default_steps = 30_000
    weight_roles: ClassVar = {"setting": ("log_temperature",)}

    @classmethod
    def resolve_config(cls, spec: Spec, config: Any) -> Any:
        return with_shared_encoder(spec, super().resolve_config(spec, config))

    def __init__(self, spec: Spec, config: Any = None) -> None:
        super().__init__(spec, config)
        self.noise = build_noise(self.config.noise, spec.action_space)
        self.distribution = self.build_distribution()
        self.actions = ActionFeatures(spec.action_space)

    def initial_noise(self, n: int) -> Tree:
        return self.noise.initial(n)

    def decide(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        distribution = self.distribution
        params = self.network.actor_forward(self.inputs(step.obs))
        action = distribution.action(distribution.sample(params) if explore else distribution.mode(params))
        if explore and self.config.noise.members:
            units, carry = self.noise(self.actions(action), step, carry)
            action = self.actions.action(units)
        return Decision(action), carry

    def value(self, obs: Tree) -> Tensor:
        """The likeliest action's value for raw observations, in the units of the rewards it learns from."""
        inputs = self.inputs(obs)
        action = self.distribution.action(self.distribution.mode(self.network.actor_forward(inputs)))
        return self.codec.values(self.network.critics(inputs, self.actions(action))).amin(0)


class SAC(SoftActor):
    """Soft actor-critic: off-policy, for bounded Box actions."""

    Config = SACConfig
    config: SACConfig
    anchor: Anchor | None

    def __init__(self, spec: Spec, config: SACConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.codec = config.build_codec()
        sizes = (self.distribution.inputs, self.actions.size)
        self.network = build_actor_with_critics(
            config,
            self.encoding,
            self.inputs.space,
            *sizes,
            critic_outputs=self.codec.width,
            critic_gain=self.codec.first_gain,
        )
        critics = self.network.critics
        self.target = Target(critics)
        self.register_module("anchor", anchor_for(config, self.network))
        self.register_module("multiplier", multiplier_for(config))
        self.log_temperature = log_parameter(config.temperature, learns=config.tune_temperature)
        actor = [*self.network.actor.parameters(), *self.distribution.parameters(), self.log_temperature]
        self.actor_optimizer = build_adam(config, actor)
        self.critic_optimizer = build_adam(config, critics.parameters())

    @captured
    def update(self, batch: Transitions) -> Metrics:
        critics = self.network.critics
        obs = self.inputs(batch.obs)
        temperature = self.log_temperature.detach().exp()

        target = self.target_values(batch, temperature)
        features = critics.encoder(obs)
        td_errors = self.codec.errors(critics.score(features, self.actions(batch.action)), target)
        critic_loss = self.compute_critic_loss(batch, td_errors)
        self.critic_optimizer.minimize(critic_loss)

        params = self.network.actor_forward(obs, features)
        action, log_prob = self.distribution.rsample(params)
        action_q = self.codec.scores(critics.score(features.detach(), action))
        actor_loss = self.compute_actor_loss(action_q, log_prob, temperature)
        if self.anchor is not None:
            drift = self.distribution.kl(self.anchor.actor_forward(obs), params).mean()
            actor_loss = actor_loss + self.anchor.weight * drift
        entropy = -log_prob.detach().mean()
        # The two losses share no weights, so one step serves both.
        self.actor_optimizer.minimize(actor_loss + self.compute_temperature_loss(entropy))

        self.target.soft_update(self.config.tau)
        losses: Metrics = {"critic_loss": critic_loss.detach(), "actor_loss": actor_loss.detach()}
        return losses | {"q": target.mean(), "entropy": entropy, "temperature": temperature}

    @torch.no_grad()
    def target_values(self, batch: Transitions, temperature: Tensor) -> Tensor:
        """The `[B]` Bellman targets: the rewards, plus the discounted value of the next state."""
        config = self.config
        next_obs = self.inputs(batch.next_obs)
        with eval_mode(self):
            action, log_prob = self.distribution.rsample(self.network.actor_forward(next_obs))
        rewards = self.rewards(batch.reward)
        next_q = self.codec.next_values(self.target(next_obs, action), torch.where(batch.valid, rewards, 0.0))
        next_value = self.compute_next_value(next_q, log_prob, self.codec.entropy_weight * temperature)
        return bootstrap(*n_step_return(rewards, batch.cont, batch.valid, config.gamma), next_value)

    def compute_next_value(self, next_q: Tensor, log_prob: Tensor, temperature: Tensor) -> Tensor:
        """The soft value of the next states, from the target critics' `[critics, B]` values of an action."""
        return next_q.amin(0) - temperature * log_prob

    def compute_critic_loss(self, batch: Transitions, td_errors: Tensor) -> Tensor:
        """The mean square of the `[critics, B]` values less their targets."""
        return squared_td_loss(batch, td_errors)

    def compute_actor_loss(self, q: Tensor, log_prob: Tensor, temperature: Tensor) -> Tensor:
        """Of fresh actions, from their `[critics, B]` values and `[B]` log-probabilities."""
        return temperature * log_prob.mean() - q.amin(0).mean()

    def compute_temperature_loss(self, entropy: Tensor) -> Tensor:
        """It lowers the temperature while the policy's mean entropy is above its target."""
        return self.log_temperature * (entropy - self.config.target_entropy * self.actions.size)
