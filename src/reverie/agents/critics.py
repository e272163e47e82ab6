"""What the agents share whose actor learns from critics of its actions."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from reverie.agents.base import Agent
from reverie.agents.configs import CriticConfig, SoftConfig
from reverie.core.errors import ReverieError
from reverie.core.records import Spec, Transitions
from reverie.core.returns import bootstrap, n_step_return
from reverie.core.tree import Tree
from reverie.explore.noise import build_noise
from reverie.nets.networks import Heads, TwinCritics


class CriticLearner(Agent):
    Config: ClassVar[Any] = CriticConfig
    can_have_twin_actors: ClassVar[bool] = False
    default_steps = 30_000

    def __init__(self, spec: Spec, config: CriticConfig | None = None) -> None:
        super().__init__(spec, config)
        if self.config.shared_encoder is None:
            self.config = self.config.replace(shared_encoder=bool(self.inputs.layouts))
        self.noise = build_noise(self.config.noise, spec.action_space)

    def build_network(
        self, actor_outputs: int, action_size: int, critic_outputs: int = 1, actor_trunk: bool = False
    ) -> TwinCritics:
        config = self.config
        heads = Heads(
            hidden=config.hidden,
            actor_outputs=actor_outputs,
            action_size=action_size,
            critic_outputs=critic_outputs,
            layer_norm=config.layer_norm,
            shared_encoder=config.shared_encoder,
            actor_trunk=actor_trunk,
        )
        network = config.network.build(config.encoder, self.inputs.space, heads)
        if not isinstance(network, TwinCritics):
            raise ReverieError(f"The network {config.network.name} is not a subclass of reverie.TwinCritics.")
        if network.actor_count > 1 and not self.can_have_twin_actors:
            raise ReverieError(f"The network '{config.network.name}' needs deterministic actors, as td3 has.")
        return network

    def initial(self, n: int) -> Tree:
        return self.noise.initial(n)

    def returns(self, batch: Transitions, next_value: Tensor) -> Tensor:
        rewards, discount = n_step_return(
            self.rewards(batch.reward), batch.cont, batch.valid, self.config.gamma
        )
        return bootstrap(rewards, discount, next_value)


def critic_loss(batch: Transitions, errors: Tensor) -> Tensor:
    """The mean square of `[critics, B]` errors."""
    return batch.weighted_mean(errors.square().mean(0), errors.detach().abs().mean(0))


def log_temperature(config: SoftConfig) -> nn.Parameter:
    """At a temperature of 0 it is finite, and its exponential is 0."""
    return nn.Parameter(torch.tensor(config.temperature).log().clamp(min=-200), config.tune_temperature)
