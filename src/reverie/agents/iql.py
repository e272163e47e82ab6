"""Implicit Q-learning (Kostrikov et al. 2022): it improves on a log, and values no action outside it."""

from typing import Any, ClassVar

import torch
from gymnasium.spaces import Box
from torch import Tensor

from reverie.agents.base import OffPolicyConfig
from reverie.agents.capturing import captured
from reverie.agents.memory import CriticOptions, RememberingAgent, ReplayedMemoryOptions
from reverie.agents.preprocessing import with_shared_encoder
from reverie.agents.sac import SACConfig
from reverie.core.losses import advantage_weights, expectile_loss, squared_td_loss
from reverie.core.masks import mask_of
from reverie.core.options import option
from reverie.core.parts import Part
from reverie.core.records import Decision, Metrics, Spec, Step, Transitions
from reverie.core.returns import bootstrap, n_step_return
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.actions import ActionFeatures
from reverie.nets.distributions import SquashedNormal, usual_distribution
from reverie.nets.layers import MLP, Target
from reverie.nets.networks import build_actor_with_critics
from reverie.nets.optim import build_adam

# The standard deviation only serves to explore online. A small weight spares the layers that it shares.
SPREAD_WEIGHT = 0.01
# Of the noise in the logged actions. A policy that is better than the log should not be as erratic.
NOISE_SHARE = 0.5
LEAST_LOG_STD = -4.0


class IQLConfig(CriticOptions, ReplayedMemoryOptions, OffPolicyConfig):
    lr: Schedule = option("cosine:1e-3:1e-5")
    hidden: tuple[int, ...] = option((128, 128))
    expectile: float = option(
        0.7,
        "Of the logged actions' values, that a state's value aims at. 0.5 is their mean.",
        low=0.5,
        high=0.99,
    )
    beta: float = option(
        3.0, "How strongly better actions are preferred, for each typical advantage. 0 clones.", low=0
    )
    tau: float = option(0.02, SACConfig.tau.help, above=0, high=1)  # type: ignore[attr-defined]
    network: Part = SACConfig.network
    layer_norm: bool = SACConfig.layer_norm
    shared_encoder: bool | None = SACConfig.shared_encoder


class IQL(RememberingAgent):
    """Implicit Q-learning: offline, for Box or discrete actions. It clones the log's better actions."""

    Config = IQLConfig
    config: IQLConfig
    flow = "offline"
    joint_actions = False
    default_steps = 20_000
    weight_roles: ClassVar = {"critic": ("state_value",)}

    @classmethod
    def resolve_config(cls, spec: Spec, config: Any) -> Any:
        return with_shared_encoder(spec, super().resolve_config(spec, config))

    def __init__(self, spec: Spec, config: IQLConfig | None = None) -> None:
        super().__init__(spec, config)
        config, space = self.config, spec.action_space
        # As SAC's, so that SAC can go on from its weights.
        self.distribution = SquashedNormal(space) if isinstance(space, Box) else usual_distribution(space)
        self.actions = ActionFeatures(space)
        self.network = network = build_actor_with_critics(
            config, self.encoding, self.inputs.space, self.distribution.inputs, self.actions.size
        )
        self.state_value = MLP(
            network.features, config.hidden, 1, layer_norm=config.layer_norm, output_gain=0.1
        )
        self.target = Target(network.critics)
        self.actor_optimizer = build_adam(config, network.actor.parameters())
        self.critic_optimizer = build_adam(
            config, [*network.critics.parameters(), *self.state_value.parameters()]
        )

    def decide(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        distribution = self.distribution
        params = distribution.apply_mask(self.network.actor_forward(self.inputs(step.obs)), mask_of(step))
        chosen = distribution.sample(params) if explore else distribution.mode(params)
        return Decision(distribution.action(chosen)), carry

    def value(self, obs: Tree) -> Tensor:
        """The value of raw observations, in the units of the rewards that it learns from."""
        return self.state_value(self.network.critics.encoder(self.inputs(obs))).squeeze(1)

    @captured
    def update(self, batch: Transitions) -> Metrics:
        config, critics = self.config, self.network.critics
        obs = self.inputs(batch.obs)
        action = self.actions(batch.action)
        with torch.no_grad():
            logged_q = self.target(obs, action).amin(0).squeeze(1)
            window = n_step_return(self.rewards(batch.reward), batch.cont, batch.valid, config.gamma)
            target = bootstrap(*window, self.value(batch.next_obs))

        features = critics.encoder(obs)
        advantage = logged_q - self.state_value(features.detach()).squeeze(1)
        value_loss = expectile_loss(advantage, config.expectile)
        critic_loss = squared_td_loss(batch, critics.score(features, action).squeeze(2) - target)
        # The two losses share no weights, so one step serves both.
        self.critic_optimizer.minimize(critic_loss + value_loss)

        params = self.distribution.apply_mask(self.network.actor_forward(obs, features), batch.action_mask)
        weights = advantage_weights(advantage.detach(), config.beta)
        actor_loss = (weights * self._cloning_losses(params, batch.action)).mean()
        self.actor_optimizer.minimize(actor_loss)

        self.target.soft_update(config.tau)
        losses: Metrics = {"critic_loss": critic_loss.detach(), "value_loss": value_loss.detach()}
        return losses | {"actor_loss": actor_loss.detach(), "q": target.mean()}

    def _cloning_losses(self, params: Tensor, action: Tree) -> Tensor:
        distribution = self.distribution
        if not isinstance(distribution, SquashedNormal):
            return -distribution.log_prob(params, distribution.sample_of(action))
        # Both are fitted after the squash. Before it, an action on a bound would lie far out.
        mean, log_std = params.chunk(2, dim=1)
        squares = (mean.tanh() - self.actions(action)).square()
        log_std = log_std.clamp(min=LEAST_LOG_STD)
        surprise = log_std + 0.5 * NOISE_SHARE**2 * squares.detach() * (-2 * log_std).exp()
        return (squares + SPREAD_WEIGHT * surprise).sum(1)
