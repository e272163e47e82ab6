"""Deep deterministic policy gradient (Lillicrap et al. 2016), with the switches of TD3 and its kin."""

from functools import partial
from typing import Any, ClassVar

import torch
from gymnasium.spaces import Box
from torch import Tensor

from reverie.agents.anchor import Anchor, AnchorOptions, anchor_for
from reverie.agents.base import OffPolicyConfig
from reverie.agents.capturing import captured, graphs_for
from reverie.agents.memory import CriticOptions, RememberingAgent, ReplayedMemoryOptions, has_memory
from reverie.agents.modes import eval_mode
from reverie.agents.preprocessing import with_shared_encoder
from reverie.agents.sac import SACConfig
from reverie.core import spaces
from reverie.core.errors import ReverieError
from reverie.core.losses import squared_td_loss
from reverie.core.metrics import metrics_when
from reverie.core.options import option
from reverie.core.parts import Part, part
from reverie.core.records import Decision, Metrics, Spec, Step, Transitions
from reverie.core.returns import bootstrap, n_step_return
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.explore.noise import NOISES, build_noise
from reverie.nets.actions import ActionFeatures, check_bounded
from reverie.nets.layers import Target
from reverie.nets.networks import ACTOR_WITH_CRITICS, Network, TwinCritics, build_actor_with_critics
from reverie.nets.optim import Rate, build_adam

# A deterministic actor's drift counts as the KL divergence of Gaussians with this standard deviation.
ANCHOR_STD = 0.2


class DDPGConfig(AnchorOptions, CriticOptions, ReplayedMemoryOptions, OffPolicyConfig):
    batch_size: int = option(128)
    hidden: tuple[int, ...] = option((128, 128))
    tau: float = SACConfig.tau
    network: Part = part("single-critic", ACTOR_WITH_CRITICS, "How many critics and actors there are.")
    layer_norm: bool = SACConfig.layer_norm
    shared_encoder: bool | None = SACConfig.shared_encoder
    noise: Part = part("normal", NOISES, "Action noise, added while it explores.")
    actor_every: int = option(1, "Policy delay: critic updates for each of the actor and targets.", low=1)
    target_noise: Schedule = option(
        0.0, "Target policy smoothing: its standard deviation, for actions in -1..1.", low=0
    )
    target_noise_clip: float = option(0.5, "That noise is clipped to this size.", low=0)
    target_actor: bool = option(True, "A target's action comes from a target network of the actor.")
    cautious_actor: bool = option(False, "Score the actor as a target is: with noise, by the lower critic.")
    actor_trunk: bool = option(False, "Of a shared image encoder, the actor trains a last layer of its own.")
    cloning: float = option(
        0.0,
        "Weight of the actor's distance from the batch's actions, beside its value over the usual one.",
        low=0,
    )

    def check(self) -> None:
        if self.actor_trunk and "actor_trunk" in self.given and has_memory(self):
            raise ReverieError(
                "actor_trunk does not work with memory, which follows the encoder's last layer. "
                "Set it to false."
            )


class DDPG(RememberingAgent):
    """Deep deterministic policy gradient: off-policy, for bounded Box actions. It explores by `noise`."""

    Config: ClassVar[Any] = DDPGConfig
    config: DDPGConfig
    anchor: Anchor | None
    action_spaces = (Box,)
    default_steps = 30_000

    @classmethod
    def resolve_config(cls, spec: Spec, config: Any) -> Any:
        return with_shared_encoder(spec, super().resolve_config(spec, config))

    def __init__(self, spec: Spec, config: DDPGConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.noise = build_noise(config.noise, spec.action_space)
        for _, leaf in spaces.leaves(spec.action_space):
            check_bounded(leaf, type(self).__name__)
        self.actions = ActionFeatures(spec.action_space)
        size = self.actions.size
        self.network = network = build_actor_with_critics(
            config,
            self.encoding,
            self.inputs.space,
            size,
            size,
            is_deterministic=True,
            actor_trunk=config.actor_trunk,
        )
        self.target = Target(network)
        self.register_module("anchor", anchor_for(config, network))
        self.target_noise = Rate(config.target_noise)
        self.actor_optimizer = build_adam(config, network.actor.parameters())
        self.critic_optimizer = build_adam(config, network.critics.parameters())
        self.updates = torch.tensor(0)

    def initial_noise(self, n: int) -> Tree:
        return self.noise.initial(n)

    def decide(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        units = self._best_action(self.inputs(step.obs))
        if explore:
            units, carry = self.noise(units, step, carry)
        return Decision(self.actions.action(units)), carry

    def update(self, batch: Transitions) -> Metrics:
        self.updates += 1
        metrics, seen = self._step_critics(batch)
        step_actor = partial(graphs_for(self, batch).update, self._step_actor, *seen)
        return metrics | metrics_when(self.updates % self.config.actor_every == 0, step_actor)

    @captured
    def _step_critics(self, batch: Transitions) -> tuple[Metrics, tuple[Tree, Tensor, Tensor, Tensor]]:
        """Also returns the inputs, their features and the actions, for the actor."""
        critics = self.network.critics
        obs = self.inputs(batch.obs)
        target = self.target_values(batch)
        features, shared = self.network.encode(obs)
        taken = self.actions(batch.action)
        loss = squared_td_loss(batch, critics.score(features, taken).squeeze(2) - target)
        self.critic_optimizer.minimize(loss)
        metrics = {"critic_loss": loss.detach(), "q": target.mean(), **self.noise.metrics()}
        return metrics, (obs, features.detach(), shared.detach(), taken)

    @torch.no_grad()
    def target_values(self, batch: Transitions) -> Tensor:
        next_obs = self.inputs(batch.next_obs)
        slow: Any = self.target.network
        features, shared = slow.encode(next_obs)
        with eval_mode(self):
            proposals = _proposals(slow if self.config.target_actor else self.network, next_obs, shared)
        next_value = _lowest_values(slow.critics, features, self._with_target_noise(proposals)).amax(0)
        rewards = self.rewards(batch.reward)
        return bootstrap(*n_step_return(rewards, batch.cont, batch.valid, self.config.gamma), next_value)

    def value(self, obs: Tree) -> Tensor:
        """Its action's value for raw observations, in the units of the rewards that it learns from."""
        inputs = self.inputs(obs)
        return self.network.critics(inputs, self._best_action(inputs)).amin(0).squeeze(1)

    def _step_actor(self, obs: Tree, features: Tensor, shared: Tensor, taken: Tensor) -> Metrics:
        network = self.network
        proposals = _proposals(network, obs, shared)
        if self.config.cautious_actor:
            values = _lowest_values(network.critics, features, self._with_target_noise(proposals))
        else:
            # Each actor follows the critic of its own number.
            paired = proposals.expand(network.critic_count, -1, -1)
            values = network.critics.score(features, paired)[: network.actor_count]
        loss = -values.mean()
        if self.config.cloning:
            loss = (
                loss / (values.detach().abs().mean() + 1e-8)
                + self.config.cloning * (proposals - taken).square().mean()
            )
        if self.anchor is not None:
            drift = proposals - self.anchor.actor_forward(obs).tanh().view_as(proposals)
            loss = loss + self.anchor.weight * (drift / ANCHOR_STD).square().sum(2).mean() / 2
        self.actor_optimizer.minimize(loss)
        self.target.soft_update(self.config.tau)
        return {"actor_loss": loss.detach()}

    def _best_action(self, inputs: Tree) -> Tensor:
        if self.network.actor_count == 1:
            return self.network.actor_forward(inputs).tanh()
        features, shared = self.network.encode(inputs)
        proposals = _proposals(self.network, inputs, shared)
        best = _lowest_values(self.network.critics, features, proposals).argmax(0)
        return proposals.gather(0, best.view(1, -1, 1).expand(-1, -1, proposals.shape[2])).squeeze(0)

    def _with_target_noise(self, units: Tensor) -> Tensor:
        """With clipped noise, and back within the bounds. The gradient passes as if nothing were cut."""
        if self.config.target_noise.is_zero:
            return units
        reach = self.config.target_noise_clip
        noise = (self.target_noise.value * torch.randn_like(units)).clamp(-reach, reach)
        return units + ((units + noise).clamp(-1, 1) - units).detach()


def _proposals(network: TwinCritics, inputs: Tree, shared: Tensor) -> Tensor:
    """`[actors, B, size]` actions from -1 to 1."""
    return network.actor_forward(inputs, shared).tanh().view(network.actor_count, shared.shape[0], -1)


def _lowest_values(critics: Network, features: Tensor, proposals: Tensor) -> Tensor:
    """`[actors, B]`: the lower critic's value of each proposal."""
    values = critics.score(features.repeat(len(proposals), 1), proposals.flatten(0, 1))
    return values.amin(0).view(proposals.shape[:2])


class TD3Config(DDPGConfig):
    network: Part = option("twin-critics")
    actor_every: int = option(2)
    target_noise: Schedule = option(0.2)
    tau: float = option(0.02)


class TD3(DDPG):
    """DDPG with twin critics, a delayed actor and noise on the targets (Fujimoto et al. 2018)."""

    Config = TD3Config


class TD3BCConfig(DDPGConfig):
    network: Part = TD3Config.network
    actor_every: int = TD3Config.actor_every
    target_noise: Schedule = TD3Config.target_noise
    tau: float = TD3Config.tau
    batch_size: int = option(256)
    cloning: float = option(0.4)


class TD3BC(DDPG):
    """TD3 whose actor stays near the logged actions: offline, for Box actions (Fujimoto and Gu 2021)."""

    Config = TD3BCConfig
    flow = "offline"
    default_steps = 20_000


class DrQV2Config(DDPGConfig):
    network: Part = option("twin-critics")
    shared_encoder: bool | None = option(True)
    n_step: int = option(3)
    batch_size: int = option(64)
    updates_per_step: float = option(0.5)
    noise: Part = option({"name": "normal", "scale": "linear:1:0.1:50%"})
    target_noise: Schedule = option("linear:1:0.1:50%")
    target_noise_clip: float = option(0.3)
    target_actor: bool = option(False)
    cautious_actor: bool = option(True)
    actor_trunk: bool = option(True)

    @property
    def augments(self) -> bool:
        return True


class DrQV2(DDPG):
    """DDPG for pixels: shifted images, twin critics, 3-step returns and fading noise (Yarats et al. 2022)."""

    Config = DrQV2Config
    image_encoder = "tassa"
    memory_defaults: ClassVar = {"actor_trunk": False}
