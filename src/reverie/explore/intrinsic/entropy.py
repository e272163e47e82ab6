"""Bonuses for states that lie far from the visited ones, in a random embedding. They learn nothing."""

import torch
from torch import Tensor

from reverie.core.options import option
from reverie.core.records import Moves
from reverie.explore.intrinsic.archives import Recent, Reservoir, kth_distance, nearest
from reverie.explore.intrinsic.base import Bonus, Senses
from reverie.explore.intrinsic.embeddings import EmbeddingConfig

OFF_POLICY_WINDOW = 512
LARGEST_MEMORY = 2**20


class RE3Config(EmbeddingConfig):
    k: int = option(5, "The distance to the k-th nearest neighbour counts.", low=1, high=1000)
    memory: int = option(2048, "Observations kept, a uniform sample of the run.", low=1, high=LARGEST_MEMORY)


class RE3(Bonus):
    """State entropy with a random encoder (Seo et al. 2021)."""

    Config = RE3Config

    def __init__(self, senses: Senses, config: RE3Config | None = None) -> None:
        super().__init__(senses, config)
        self.archive = senses.shared(Reservoir, self.config.features, self.config.memory)

    def lifelong(self, moves: Moves) -> Tensor:
        return self.distance(moves).log1p()

    def distance(self, moves: Moves) -> Tensor:
        return kth_distance(self.archive.embed(moves.next_obs), self.archive.held(), self.config.k)


class RISEConfig(RE3Config):
    alpha: float = option(0.5, "The order of the Renyi entropy.", low=0, high=0.99)


class RISE(RE3):
    """Renyi state entropy (Yuan et al. 2022)."""

    Config = RISEConfig

    def lifelong(self, moves: Moves) -> Tensor:
        return self.distance(moves) ** (1 - self.config.alpha)


class REVDConfig(EmbeddingConfig):
    k: int = option(5, "The distance to the k-th nearest neighbour counts.", low=1, high=1000)
    alpha: float = option(0.5, "The order of the Renyi divergence.", low=0, high=0.99)
    memory: int | None = option(
        None, "Observations in each of the two windows: a rollout, or else 512.", low=2, high=LARGEST_MEMORY
    )


class REVD(Bonus):
    """How far the latest window of the run has moved from the one before (Yuan et al. 2022)."""

    Config = REVDConfig

    def __init__(self, senses: Senses, config: REVDConfig | None = None) -> None:
        super().__init__(senses, config)
        window = self.config.memory or senses.rollout_steps or OFF_POLICY_WINDOW
        self.archive = senses.shared(Recent, self.config.features, 2 * window)

    def lifelong(self, moves: Moves) -> Tensor:
        config = self.config
        points = self.archive.embed(moves.next_obs)
        previous, latest = self.archive.halves()
        # A point of the latest window is its own nearest neighbour there.
        within = nearest(points.unsqueeze(0), latest.unsqueeze(0), config.k + 1)[0].sqrt()
        spacing = within[:, :2].amax(1).mean()
        # In proportion to the spacing, or standing still in one new state would earn without limit.
        floor = spacing + torch.finfo(spacing.dtype).eps
        ratio = kth_distance(points, previous, config.k) / (within[:, -1] + floor)
        return spacing.tanh() * ratio ** (1 - config.alpha)
