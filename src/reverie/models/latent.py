"""The model of TD-MPC2: its own next latent state, the reward and termination. It has no decoder."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from reverie.core.records import Prediction, Spec
from reverie.core.tree import Tree
from reverie.models.base import Model
from reverie.nets.actions import ActionFeatures
from reverie.nets.features import Inputs
from reverie.nets.layers import MLP
from reverie.nets.value_codecs import TwoHot

SIMPLEX = 8
# Added to the logit of going on, since most episodes do.
CONT_BIAS = 5.0


class SimNorm(nn.Module):
    """Layer norm, then a softmax over each group of 8. A latent state so stays bounded, and is sparse."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(size)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x).unflatten(1, (SIMPLEX, -1)).softmax(1).flatten(1)


class LatentModel(nn.Module):
    weight_roles: ClassVar = {"encoder": ("encoder",)}

    def __init__(
        self,
        encoder: nn.Module,
        features: int,
        action_size: int,
        hidden: Sequence[int],
        size: int,
        codec: TwoHot,
    ) -> None:
        super().__init__()
        layers: dict[str, Any] = {"activation": "silu", "layer_norm": True}
        self.size = size
        self.codec = codec
        self.encoder = encoder
        self.embedding = nn.Sequential(MLP(features, hidden[:1], size, **layers), SimNorm(size))
        self.dynamics = nn.Sequential(MLP(size + action_size, hidden, size, **layers), SimNorm(size))
        self.outcomes = MLP(size + action_size, hidden, codec.width + 1, output_gain=0, **layers)

    def encode(self, inputs: Tree) -> Tensor:
        return self.embedding(self.encoder(inputs))

    def step(self, latents: Tensor, actions: Tensor) -> Tensor:
        return self.dynamics(torch.cat([latents, actions], dim=1))

    def outcome(self, latents: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the reward, and the logit of going on."""
        outputs = self.outcomes(torch.cat([latents, actions], dim=1))
        return outputs[:, :-1], outputs[:, -1] + CONT_BIAS

    def unroll(self, start: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The `[B * T, size]` latent states before each of `[B, T, ...]` actions, and those after."""
        latents = [start]
        for action in actions.unbind(1):
            latents.append(self.step(latents[-1], action))
        return torch.stack(latents[:-1], dim=1).flatten(0, 1), torch.stack(latents[1:], dim=1).flatten(0, 1)


class LatentWorld(Model):
    """A `LatentModel` as a planner sees it. Its rewards are in the units that the agent learns from."""

    forfeit = 0.0

    def __init__(self, spec: Spec, inputs: Inputs, actions: ActionFeatures, model: LatentModel) -> None:
        super().__init__(spec)
        self.inputs = inputs
        self.actions = actions
        self.model = model

    def encode(self, obs: Tree) -> Tensor:
        return self.model.encode(self.inputs(obs))

    def predict(self, state: Tensor, action: Tree) -> Prediction:
        actions = self.actions(action)
        reward_logits, cont_logit = self.model.outcome(state, actions)
        reward = self.model.codec.values(reward_logits)
        return Prediction(state=self.model.step(state, actions), reward=reward, cont=cont_logit.sigmoid())

    def plausible(self, prediction: Prediction) -> Tensor:
        """A state on a simplex cannot diverge."""
        return prediction.reward.isfinite()
