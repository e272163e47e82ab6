"""Layouts of encoders and heads."""

from collections.abc import Sequence

import torch
from gymnasium import Space
from torch import Tensor, nn

from reverie.core.parts import Part
from reverie.core.tree import Tree
from reverie.nets.encoders import build_encoders
from reverie.nets.layers import MLP, Activation


class Network(nn.Module):
    """An encoder and an MLP. A critic's action joins the features in between."""

    def __init__(self, encoder: nn.Module, head: MLP) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(self, inputs: Tree, action: Tensor | None = None) -> Tensor:
        features = self.encoder(inputs)
        return self.head(features if action is None else torch.cat([features, action], dim=1))


class ActorCritic(nn.Module):
    """Gives a distribution's parameters and a value. Each has its own hidden layers."""

    shared: bool

    def __init__(
        self, encoder: Part, space: Space, outputs: int, hidden: Sequence[int], activation: Activation
    ) -> None:
        super().__init__()
        encoders, features = build_encoders(encoder, space, 1 if self.shared else 2)
        self.encoder = encoders[0]
        self.critic_encoder = None if self.shared else encoders[1]
        self.actor = MLP(features, hidden, outputs, activation=activation, output_gain=0.01)
        self.critic = MLP(features, hidden, 1, activation=activation)

    def policy(self, inputs: Tree) -> Tensor:
        return self.actor(self.encoder(inputs))

    def value(self, inputs: Tree) -> Tensor:
        encoder = self.encoder if self.critic_encoder is None else self.critic_encoder
        return self.critic(encoder(inputs)).squeeze(1)

    def forward(self, inputs: Tree) -> tuple[Tensor, Tensor]:
        if not self.shared:
            return self.policy(inputs), self.value(inputs)
        features = self.encoder(inputs)
        return self.actor(features), self.critic(features).squeeze(1)


class SharedActorCritic(ActorCritic):
    shared = True


class SeparateActorCritic(ActorCritic):
    shared = False


ACTOR_CRITICS = {"shared": SharedActorCritic, "separate": SeparateActorCritic}
