"""Layouts of encoders and heads."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, runtime_checkable

import torch
from gymnasium import Space
from torch import Tensor, nn

from reverie.core.errors import ReverieError
from reverie.core.parts import Part
from reverie.core.tree import Tree
from reverie.nets.batch_norm import NormalizedMLP
from reverie.nets.encoders import build_acting_and_critic_encoders
from reverie.nets.image_encoders import ImageEncoder
from reverie.nets.layers import MLP, Activation


@runtime_checkable
class FeedForward(Protocol):
    """A network that can say which of its layers choose an action, for an export to plain lists."""

    def policy_layers(self) -> tuple[nn.Module, nn.Module] | None:
        """The encoder and the head, if one pass through them is all that it takes."""


class Actor(nn.Module):
    """A policy alone. An `ActorCritic` has the same names for its parts, and so can start from one."""

    weight_roles: ClassVar[dict[str, tuple[str, ...]]] = {"encoder": ("encoder",)}
    encoder: nn.Module
    actor: MLP

    def policy(self, inputs: Tree) -> Tensor:
        return self.actor(self.encoder(inputs))

    def policy_layers(self) -> tuple[nn.Module, nn.Module]:
        return self.encoder, self.actor


class Network(nn.Module):
    """An encoder and an MLP. A critic's action joins the features in between."""

    weight_roles: ClassVar = {"encoder": ("encoder",)}

    def __init__(self, encoder: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(self, inputs: Tree, action: Tensor | None = None) -> Tensor:
        return self.score(self.encoder(inputs), action)

    def score(self, features: Tensor, action: Tensor | None = None) -> Tensor:
        """An `action` of `[members, B, size]` has other rows for each member of a stack."""
        if action is None:
            return self.head(features)
        if action.dim() == 3:
            features = features.expand(len(action), -1, -1)
        return self.head(torch.cat([features, action], dim=-1))


class ActorCritic(Actor):
    """Gives a distribution's parameters and a value. Each has its own hidden layers."""

    shared = False
    """Whether actor and critic have one encoder."""
    weight_roles: ClassVar = {
        "encoder": ("encoder", "critic_encoder"),
        "critic": ("critic", "critic_encoder"),
    }

    def __init__(
        self, encoder: Part, space: Space, outputs: int, hidden: Sequence[int], activation: Activation
    ) -> None:
        super().__init__()
        encoders, features = build_acting_and_critic_encoders(encoder, space, self.shared)
        self.encoder = encoders[0]
        self.critic_encoder = None if self.shared else encoders[1]
        self.actor = MLP(features[0], hidden, outputs, activation=activation, output_gain=0.01)
        self.critic = MLP(features[-1], hidden, 1, activation=activation)

    def policy_and_features(self, inputs: Tree) -> tuple[Tensor, Tensor]:
        """With the actor's last hidden layer, for a further head that is to shape it."""
        return self.actor.with_features(self.encoder(inputs))

    def actor_weights(self) -> list[nn.Parameter]:
        return [*self.encoder.parameters(), *self.actor.parameters()]

    def critic_weights(self) -> list[nn.Parameter]:
        """Those that the actor does not share."""
        return [weight for name, weight in self.named_parameters() if name.startswith("critic")]

    def value(self, inputs: Tree) -> Tensor:
        encoder = self.encoder if self.critic_encoder is None else self.critic_encoder
        return self.critic(encoder(inputs)).squeeze(1)

    def forward(self, inputs: Tree) -> tuple[Tensor, Tensor]:
        if not self.shared:
            return self.policy(inputs), self.value(inputs)
        features = self.encoder(inputs)
        return self.actor(features), self.critic(features).squeeze(1)


class SharedActorCritic(ActorCritic):
    """Actor and critic share one encoder."""

    shared = True


class SeparateActorCritic(ActorCritic):
    """Actor and critic have an encoder each."""

    shared = False


ACTOR_CRITICS = {"auto": None, "shared": SharedActorCritic, "separate": SeparateActorCritic}


def build_actor_critic(config: Any, encoder: Part, space: Space, outputs: int) -> ActorCritic:
    return config.network.build_a(ActorCritic, encoder, space, outputs, config.hidden, config.activation)


@dataclass(frozen=True, kw_only=True)
class Heads:
    """What an off-policy agent needs of its actor and its critics."""

    hidden: Sequence[int]
    actor_outputs: int
    action_size: int
    """What a critic takes beside the features. With 0, it values each of `critic_outputs` choices."""
    critic_outputs: int = 1
    critic_gain: float = 0.1
    """Of the first weights of a critic's last layer."""
    layer_norm: bool = False
    batch_norm: bool = False
    """Whether actor and critics are `NormalizedMLP`s."""
    shared_encoder: bool = False
    actor_trunk: bool = False
    """Whether the actor shares only an image encoder's convolutions."""


class TwinCritics(nn.Module):
    """An actor, and critics of its actions that share one encoder and are evaluated as one stack."""

    critic_count = 2
    actor_count = 1
    weight_roles: ClassVar = {"critic": ("critics",)}

    def __init__(self, encoder: Part, space: Space, heads: Heads) -> None:
        super().__init__()
        self.shared_encoder = heads.shared_encoder
        encoders, features = build_acting_and_critic_encoders(encoder, space, self.shared_encoder)
        self.features = features[-1]
        """Of the critics' encoder."""
        actors = self.actor_count if self.actor_count > 1 else None
        actor_sizes = (features[0], heads.hidden, heads.actor_outputs)
        critic_sizes = (features[-1] + heads.action_size, heads.hidden, heads.critic_outputs)
        actor: nn.Module
        critics: nn.Module
        if heads.batch_norm:
            actor = NormalizedMLP(*actor_sizes, members=actors)
            critics = NormalizedMLP(*critic_sizes, members=self.critic_count)
        else:
            actor = MLP(*actor_sizes, output_gain=0.01, members=actors)
            critics = MLP(
                *critic_sizes,
                layer_norm=heads.layer_norm,
                output_gain=heads.critic_gain,
                members=self.critic_count,
            )
        self.actor = Network(nn.Sequential() if self.shared_encoder else encoders[0], actor)
        self.critics = Network(encoders[-1], critics)
        self.has_trunk = heads.actor_trunk and self.shared_encoder and isinstance(encoders[0], ImageEncoder)
        if self.has_trunk:
            self.actor.trunk = copy.deepcopy(encoders[0].projection)

    def encode(self, inputs: Tree) -> tuple[Tensor, Tensor]:
        """The critics' features, and what an actor that shares their encoder reads."""
        encoder: Any = self.critics.encoder
        shared = encoder.maps(inputs) if self.has_trunk else encoder(inputs)
        return encoder.projection(shared) if self.has_trunk else shared, shared

    def actor_forward(self, inputs: Tree, shared: Tensor | None = None) -> Tensor:
        """The actor's outputs. What `encode` gave it for the same inputs may save a pass."""
        if not self.shared_encoder:
            return self.actor(inputs)
        actor: Any = self.actor
        shared = (self.encode(inputs)[1] if shared is None else shared).detach()
        return actor.head(actor.trunk(shared) if self.has_trunk else shared)

    def policy_layers(self) -> tuple[nn.Module, nn.Module] | None:
        encoder = (self.critics if self.shared_encoder else self.actor).encoder
        return (encoder, self.actor.head) if self.actor_count == 1 else None


class SingleCritic(TwinCritics):
    """An actor and one critic."""

    critic_count = 1


class TwinActors(TwinCritics):
    """An actor for each critic. Of their two actions, the better one counts (Lyu et al. 2022)."""

    actor_count = 2


ACTOR_WITH_CRITICS = {"twin-critics": TwinCritics, "single-critic": SingleCritic, "twin-actors": TwinActors}


def build_actor_with_critics(
    config: Any,
    encoder: Part,
    space: Space,
    actor_outputs: int,
    action_size: int,
    *,
    is_deterministic: bool = False,
    **more: Any,
) -> TwinCritics:
    """`more` are the other fields of `Heads`."""
    heads = Heads(
        hidden=config.hidden,
        actor_outputs=actor_outputs,
        action_size=action_size,
        layer_norm=config.layer_norm,
        shared_encoder=config.shared_encoder,
        **more,
    )
    network = config.network.build_a(TwinCritics, encoder, space, heads)
    if network.actor_count > 1 and not is_deterministic:
        raise ReverieError(f"The network '{config.network.name}' needs deterministic actors, as td3 has.")
    return network
