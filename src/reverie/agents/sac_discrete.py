"""Soft actor-critic for a choice of actions (Christodoulou 2019)."""

from typing import Any, ClassVar

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from reverie.agents.base import OffPolicyConfig
from reverie.agents.capturing import captured
from reverie.agents.memory import CriticOptions, RememberingAgent, ReplayedMemoryOptions
from reverie.agents.modes import eval_mode
from reverie.agents.preprocessing import with_shared_encoder
from reverie.agents.sac import SACConfig, check_temperature
from reverie.core.losses import squared_td_loss
from reverie.core.masks import mask_of, masked
from reverie.core.options import option
from reverie.core.parts import Part
from reverie.core.records import Decision, Metrics, Spec, Step, Transitions
from reverie.core.returns import bootstrap, n_step_return
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.explore.noise import build_noise
from reverie.nets.action_values import Chooser
from reverie.nets.distributions import Categorical
from reverie.nets.layers import Target, log_parameter
from reverie.nets.networks import build_actor_with_critics
from reverie.nets.optim import Rate, build_adam


class SACDiscreteConfig(CriticOptions, ReplayedMemoryOptions, OffPolicyConfig):
    batch_size: int = option(128)
    hidden: tuple[int, ...] = option((128, 128))
    n_step: int = option(3)
    updates_per_step: float = option(0.25)
    tau: float = option(0.02, "Polyak averaging: how far the targets move in each update.", above=0, high=1)
    temperature: float = SACConfig.temperature
    tune_temperature: bool = SACConfig.tune_temperature
    network: Part = SACConfig.network
    layer_norm: bool = option(True, "Layer normalisation in the critics' hidden layers.")
    shared_encoder: bool | None = SACConfig.shared_encoder
    noise: Part = SACConfig.noise
    entropy_share: Schedule = option(
        0.3, "The entropy aimed at, as a fraction of its maximum, ln(allowed actions).", low=0, high=1
    )

    def check(self) -> None:
        check_temperature(self.temperature, self.tune_temperature)


class SACDiscrete(RememberingAgent):
    """SAC for Discrete actions, with a policy that stays random where the choice matters little."""

    Config = SACDiscreteConfig
    config: SACDiscreteConfig
    action_spaces = (Discrete,)
    joint_actions = False
    default_num_envs = 4
    weight_roles: ClassVar = {"setting": ("log_temperature",)}

    @classmethod
    def resolve_config(cls, spec: Spec, config: Any) -> Any:
        return with_shared_encoder(spec, super().resolve_config(spec, config))

    def __init__(self, spec: Spec, config: SACDiscreteConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.noise = build_noise(config.noise, spec.action_space)
        self.distribution = Categorical(spec.action_space)  # type: ignore[arg-type]
        self.chooser = Chooser(spec.action_space)
        choices = self.chooser.choices
        self.network = network = build_actor_with_critics(
            config, self.encoding, self.inputs.space, choices, 0, critic_outputs=choices
        )
        self.target = Target(network.critics)
        self.log_temperature = log_parameter(config.temperature, learns=config.tune_temperature)
        self.entropy_share = Rate(config.entropy_share)
        actor_weights = [*network.actor.parameters(), self.log_temperature]
        self.actor_optimizer = build_adam(config, actor_weights)
        self.critic_optimizer = build_adam(config, network.critics.parameters())

    def initial_noise(self, n: int) -> Tree:
        return self.noise.initial(n)

    def decide(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        scores = masked(self.network.actor_forward(self.inputs(step.obs)), mask_of(step))
        if explore:
            drawn = torch.zeros_like(scores).scatter_(1, self.distribution.sample(scores).long(), 1.0)
            scores, carry = self.noise(drawn, step, carry)
        return self.chooser.best(scores, step), carry

    @captured
    def update(self, batch: Transitions) -> Metrics:
        critics = self.network.critics
        obs = self.inputs(batch.obs)
        temperature = self.log_temperature.detach().exp()

        target = self.target_values(batch, temperature)
        features = critics.encoder(obs)
        values = critics.score(features)
        taken = self.chooser.index(batch.action).view(1, -1, 1).expand(len(values), -1, -1)
        loss = squared_td_loss(batch, values.gather(2, taken).squeeze(2) - target)
        self.critic_optimizer.minimize(loss)

        logits = masked(self.network.actor_forward(obs, features), batch.action_mask)
        actor_loss = -self._soft_value(logits, values.detach(), temperature).mean()
        entropy = self.distribution.entropy(logits.detach()).mean()
        most = self.distribution.entropy(masked(torch.zeros_like(logits), batch.action_mask)).mean()
        surplus = entropy - self.entropy_share.value * most
        # The two terms share no weights, so one step serves both.
        self.actor_optimizer.minimize(actor_loss + self.log_temperature * surplus)

        self.target.soft_update(self.config.tau)
        losses: Metrics = {"critic_loss": loss.detach(), "actor_loss": actor_loss.detach()}
        return losses | {"q": target.mean(), "entropy": entropy, "temperature": temperature}

    @torch.no_grad()
    def target_values(self, batch: Transitions, temperature: Tensor) -> Tensor:
        next_obs = self.inputs(batch.next_obs)
        with eval_mode(self):
            logits = masked(self.network.actor_forward(next_obs), batch.next_action_mask)
        next_value = self._soft_value(logits, self.target(next_obs), temperature)
        rewards = self.rewards(batch.reward)
        return bootstrap(*n_step_return(rewards, batch.cont, batch.valid, self.config.gamma), next_value)

    def value(self, obs: Tree) -> Tensor:
        """The likeliest action's value for raw observations, in the units of the rewards it learns from."""
        inputs = self.inputs(obs)
        likeliest = self.network.actor_forward(inputs).argmax(1, keepdim=True)
        return self.network.critics(inputs).amin(0).gather(1, likeliest).squeeze(1)

    def _soft_value(self, logits: Tensor, values: Tensor, temperature: Tensor) -> Tensor:
        """The lower critic's exact mean over the policy's choices, plus the entropy's worth."""
        return (logits.softmax(1) * values.amin(0)).sum(1) + temperature * self.distribution.entropy(logits)
