"""The embeddings that bonuses measure in, and the networks that learn to predict them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from reverie.core.options import option
from reverie.core.parts import Part
from reverie.core.records import Metrics, Moves
from reverie.core.tree import Tree
from reverie.explore.intrinsic.base import Adaptive, BonusConfig, Senses
from reverie.nets.encoders import Combined, build_encoders
from reverie.nets.layers import MLP
from reverie.nets.optim import Adam

HIDDEN = (64, 64)
IMAGE_FEATURES = 128


class EmbeddingConfig(BonusConfig):
    features: int = option(32, "The size of the embedding.", low=1, high=1024)


class LearningConfig(EmbeddingConfig):
    lr: float = option(1e-3, "Learning rate of the bonus's networks.", low=0)


class Embedding(nn.Module):
    """Raw observations -> `[B, features]`."""

    def __init__(self, senses: Senses, features: int) -> None:
        super().__init__()
        self.inputs = senses.inputs
        choice = Part("encoder", "combined", Combined, {"features": IMAGE_FEATURES})
        (self.encoder,), width = build_encoders(choice, senses.inputs.space, 1)
        self.head = MLP(width, HIDDEN, features)

    def forward(self, obs: Tree) -> Tensor:
        return self.head(self.encoder(self.inputs(obs)))


class RandomEmbedding(Embedding):
    """It never learns."""

    def __init__(self, senses: Senses, features: int) -> None:
        super().__init__(senses, features)
        for name, weight in self.head.named_parameters():
            if name.startswith("bias"):
                # Without biases it would be linear along every ray, and far states as easy as near ones.
                nn.init.uniform_(weight, -0.5, 0.5)
        self.requires_grad_(False)


class InverseEmbedding(Adaptive):
    """Trained by inverse dynamics (the action from two observations), so it keeps what the agent controls."""

    def __init__(self, senses: Senses, features: int, lr: float) -> None:
        super().__init__()
        self.actions = senses.actions
        self.embed = Embedding(senses, features)
        self.guess = MLP(2 * features, HIDDEN, self.actions.size)
        self.optimizer = Adam(self.parameters(), lr)

    def forward(self, obs: Tree) -> Tensor:
        return self.embed(obs)

    def learn(self, moves: Moves) -> Metrics:
        before, after = self.embed(moves.obs), self.embed(moves.next_obs)
        loss = self.inverse_loss(before, after, self.actions(moves.action))
        self.optimizer.minimize(loss)
        return {"inverse_loss": loss}

    def inverse_loss(self, before: Tensor, after: Tensor, action: Tensor) -> Tensor:
        return functional.mse_loss(self.guess(torch.cat([before, after - before], dim=1)), action)


class DynamicsEmbedding(InverseEmbedding):
    """Also trained so that a forward model can predict it, so it drops what is only noise."""

    def __init__(
        self, senses: Senses, features: int, lr: float, forward_weight: float, inverse_weight: float
    ) -> None:
        super().__init__(senses, features, lr)
        self.forward_weight = forward_weight
        self.inverse_weight = inverse_weight
        self.dynamics = MLP(features + self.actions.size, HIDDEN, features)
        self.optimizer = Adam(self.parameters(), lr)

    def learn(self, moves: Moves) -> Metrics:
        before, after = self.embed(moves.obs), self.embed(moves.next_obs)
        action = self.actions(moves.action)
        inverse_loss = self.inverse_loss(before, after, action)
        forward_loss = (self.dynamics(torch.cat([before, action], dim=1)) - after).norm(dim=1).mean()
        self.optimizer.minimize(self.forward_weight * forward_loss + self.inverse_weight * inverse_loss)
        return {"inverse_loss": inverse_loss, "forward_loss": forward_loss}


class Distillation(Adaptive):
    """The squared error of a network that learns to copy a random embedding."""

    def __init__(self, senses: Senses, features: int, lr: float) -> None:
        super().__init__()
        self.target = senses.shared(RandomEmbedding, features)
        self.predictor = Embedding(senses, features)
        self.optimizer = Adam(self.predictor.parameters(), lr)

    def forward(self, obs: Tree) -> Tensor:
        return squared_error(self.predictor(obs), self.target(obs))

    def learn(self, moves: Moves) -> Metrics:
        loss = self(moves.next_obs).mean()
        self.optimizer.minimize(loss)
        return {"distillation_loss": loss}


def squared_error(predicted: Tensor, target: Tensor) -> Tensor:
    return (predicted - target).square().mean(1)
