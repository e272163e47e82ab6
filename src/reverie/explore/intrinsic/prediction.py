"""Bonuses for what a network fails to predict."""

import torch
from torch import Tensor
from torch.nn import functional

from reverie.core.options import option
from reverie.core.records import Metrics, Moves
from reverie.explore.intrinsic.base import Bonus, Senses
from reverie.explore.intrinsic.embeddings import (
    HIDDEN,
    Distillation,
    InverseEmbedding,
    LearningConfig,
    RandomEmbedding,
    squared_error,
)
from reverie.nets.layers import MLP
from reverie.nets.optim import Adam


class RNDConfig(LearningConfig):
    pass


class RND(Bonus):
    """Random network distillation (Burda et al. 2019)."""

    Config = RNDConfig

    def __init__(self, senses: Senses, config: RNDConfig | None = None) -> None:
        super().__init__(senses, config)
        self.error = senses.shared(Distillation, self.config.features, self.config.lr)

    def lifelong(self, moves: Moves) -> Tensor:
        return self.error(moves.next_obs)


class ICMConfig(LearningConfig):
    pass


class ICM(Bonus):
    """Curiosity: the error of a forward model, in an inverse-dynamics embedding (Pathak et al. 2017)."""

    Config = ICMConfig

    def __init__(self, senses: Senses, config: ICMConfig | None = None) -> None:
        super().__init__(senses, config)
        features = self.config.features
        self.actions = senses.actions
        self.embed = senses.shared(InverseEmbedding, features, self.config.lr)
        self.dynamics = MLP(features + self.actions.size, HIDDEN, features)
        self.optimizer = Adam(self.dynamics.parameters(), self.config.lr)

    def lifelong(self, moves: Moves) -> Tensor:
        # With a gradient, the embedding could make itself easy to predict by collapsing.
        with torch.no_grad():
            before, after = self.embed(moves.obs), self.embed(moves.next_obs)
        return squared_error(self.dynamics(torch.cat([before, self.actions(moves.action)], dim=1)), after)

    def learn(self, moves: Moves) -> Metrics:
        loss = self.lifelong(moves).mean()
        self.optimizer.minimize(loss)
        return {"forward_loss": loss}


class GIRMConfig(LearningConfig):
    true_share: float = option(0.5, "Weight of the true action in the decoder's input.", low=0, high=1)
    kl_weight: float = option(1e-3, "Weight of the latent's KL divergence from a unit normal.", low=0)


class GIRM(Bonus):
    """The error of a conditional VAE whose latent is the action (Yu et al. 2020).

    It reconstructs a random embedding of the next observation, so that one decoder suits every space.
    """

    Config = GIRMConfig

    def __init__(self, senses: Senses, config: GIRMConfig | None = None) -> None:
        super().__init__(senses, config)
        features = self.config.features
        self.actions = senses.actions
        self.embed = senses.shared(RandomEmbedding, features)
        self.encoder = MLP(2 * features, HIDDEN, 2 * self.actions.size, output_gain=0.1)
        self.decoder = MLP(features + self.actions.size, HIDDEN, features)
        self.optimizer = Adam(self.parameters(), self.config.lr)

    def lifelong(self, moves: Moves) -> Tensor:
        before, after = self.embed(moves.obs), self.embed(moves.next_obs)
        inferred, _ = self._infer(before, after)
        mixed = inferred.lerp(self.actions(moves.action), self.config.true_share)
        return squared_error(self.decoder(torch.cat([before, mixed], dim=1)), after)

    def learn(self, moves: Moves) -> Metrics:
        before, after = self.embed(moves.obs), self.embed(moves.next_obs)
        mean, log_std = self._infer(before, after)
        latent = torch.addcmul(mean, torch.randn_like(mean), log_std.exp())
        reconstruction = squared_error(self.decoder(torch.cat([before, latent], dim=1)), after).mean()
        kl = (0.5 * ((2 * log_std).expm1() + mean.square()) - log_std).mean()
        action_loss = functional.mse_loss(mean, self.actions(moves.action))
        self.optimizer.minimize(reconstruction + action_loss + self.config.kl_weight * kl)
        return {"reconstruction_loss": reconstruction}

    def _infer(self, before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.encoder(torch.cat([before, after - before], dim=1)).chunk(2, dim=1)
        return mean, log_std.clamp(-5, 1)
