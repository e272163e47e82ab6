"""Bonuses for what is new within an episode. Each slot has a bounded memory of its own."""

import torch
from torch import Tensor, nn

from reverie.core import spaces, tree
from reverie.core.options import option
from reverie.core.records import Moves, Step
from reverie.explore.intrinsic.archives import nearest
from reverie.explore.intrinsic.base import Bonus, Moments, Senses
from reverie.explore.intrinsic.embeddings import (
    Distillation,
    DynamicsEmbedding,
    InverseEmbedding,
    LearningConfig,
)
from reverie.nets.outliers import LARGEST

Memory = dict[str, Tensor]
# The constants of Badia et al. 2020.
SAME_STATE = 0.008
KERNEL_WIDTH = 1e-4
LEAST_SIMILARITY = 1e-3
MOST_SIMILARITY = 8.0
# The embedding learns, so the running mean forgets older ones.
DISTANCES_REMEMBERED = 100_000


class RingConfig(LearningConfig):
    memory: int = option(1000, "The newest observations of its episode that a slot keeps.", low=1, high=10**5)


def new_ring(slots: int, length: int, *shape: int) -> Memory:
    return {"ring": torch.zeros(slots, length, *shape), "written": torch.zeros(slots, dtype=torch.int64)}


def held_in(memory: Memory, step: Step) -> Tensor:
    """Forget the episodes that are over, and say which `[N, length]` entries are filled."""
    written = memory["written"].masked_fill_(step.first, 0)
    return torch.arange(memory["ring"].shape[1], device=written.device) < written.unsqueeze(1)


def remember(memory: Memory, step: Step, values: Tensor) -> None:
    ring, written = memory["ring"], memory["written"]
    places = (torch.arange(len(ring), device=ring.device), written % ring.shape[1])
    ring[places] = tree.select(step.ready, values, ring[places])
    written += step.ready


class PseudoCountsConfig(RingConfig):
    k: int = option(10, "Nearest neighbours in the pseudo-count.", low=1, high=1000)


class PseudoCounts(Bonus):
    """One over the square root of a pseudo-count of the episode's visits (Badia et al. 2020)."""

    Config = PseudoCountsConfig

    def __init__(self, senses: Senses, config: PseudoCountsConfig | None = None) -> None:
        super().__init__(senses, config)
        self.embed = senses.shared(InverseEmbedding, self.config.features, self.config.lr)

    def initial(self, slots: int, longest: int | None) -> Memory:
        length = min(self.config.memory, longest or self.config.memory)
        running = {"mean_distance": torch.zeros(()), "distances": torch.zeros(())}
        return new_ring(slots, length, self.config.features) | running

    def episodic(self, step: Step, memory: Memory) -> Tensor:
        points = self.embed(step.obs)
        held = held_in(memory, step)
        distances = nearest(points.unsqueeze(1), memory["ring"], self.config.k, held).squeeze(1)
        remember(memory, step, points)
        counted = distances.isfinite() & step.ready.unsqueeze(1)
        mean = memory["mean_distance"]
        total = memory["distances"].clamp_(max=DISTANCES_REMEMBERED).add_(counted.sum())
        mean += torch.where(counted, distances - mean, 0.0).sum() / total.clamp(min=1)
        return pseudo_count_bonus(distances / (mean + 1e-20))


def pseudo_count_bonus(distances: Tensor) -> Tensor:
    """From `[N, k]` squared distances, in units of their mean."""
    kernel = KERNEL_WIDTH / ((distances - SAME_STATE).clamp(min=0) + KERNEL_WIDTH)
    similarity = kernel.sum(1).sqrt() + LEAST_SIMILARITY
    return torch.where(similarity > MOST_SIMILARITY, 0.0, 1 / similarity)


class NGUConfig(PseudoCountsConfig):
    most: float = option(5.0, "The largest factor that lifelong novelty may give.", low=1)


class NGU(PseudoCounts):
    """Pseudo-counts, magnified where random network distillation finds a state new (Badia et al. 2020)."""

    Config = NGUConfig

    def __init__(self, senses: Senses, config: NGUConfig | None = None) -> None:
        super().__init__(senses, config)
        self.error = senses.shared(Distillation, self.config.features, self.config.lr)
        self.standardize = Moments()

    def lifelong(self, moves: Moves) -> Tensor:
        return (1 + self.standardize(self.error(moves.next_obs))).clamp(1, self.config.most)


class RIDEConfig(RingConfig):
    forward_weight: float = option(10.0, "Weight of a forward model's error in the embedding's loss.", low=0)
    inverse_weight: float = option(0.1, "Weight of the inverse model's error beside it.", above=0)


class RIDE(Bonus):
    """Change of the embedding, over the square root of the visit count (Raileanu and Rocktäschel 2020)."""

    Config = RIDEConfig

    def __init__(self, senses: Senses, config: RIDEConfig | None = None) -> None:
        super().__init__(senses, config)
        config = self.config
        weights = (config.forward_weight, config.inverse_weight) if config.forward_weight else ()
        kind = DynamicsEmbedding if weights else InverseEmbedding
        self.embed = senses.shared(kind, config.features, config.lr, *weights)
        blank = spaces.blank(senses.spec.observation_space, 1, torch.device("cpu"))
        self.key = nn.Buffer(torch.randn_like(tree.flatten_rows(blank)))

    def initial(self, slots: int, longest: int | None) -> Memory:
        return new_ring(slots, min(self.config.memory, longest or self.config.memory))

    def episodic(self, step: Step, memory: Memory) -> Tensor:
        """Only equal observations count as a visit, and one number of each is enough to tell."""
        fingerprints = (tree.flatten_rows(step.obs).clamp(-LARGEST, LARGEST) * self.key).sum(1)
        earlier = held_in(memory, step) & (memory["ring"] == fingerprints.unsqueeze(1))
        remember(memory, step, fingerprints)
        return (1.0 + earlier.sum(1)).rsqrt()

    def lifelong(self, moves: Moves) -> Tensor:
        return (self.embed(moves.next_obs) - self.embed(moves.obs)).norm(dim=1)


class E3BConfig(LearningConfig):
    ridge: float = option(0.1, "Ridge term on the diagonal of the episode's covariance.", above=0)


class E3B(Bonus):
    """How far an embedding lies outside the ellipse of its episode so far (Henaff et al. 2022)."""

    Config = E3BConfig

    def __init__(self, senses: Senses, config: E3BConfig | None = None) -> None:
        super().__init__(senses, config)
        self.embed = senses.shared(InverseEmbedding, self.config.features, self.config.lr)
        self.prior = nn.Buffer(torch.eye(self.config.features) / self.config.ridge)

    def initial(self, slots: int, longest: int | None) -> Memory:
        return {"inverse": torch.zeros(slots, *self.prior.shape)}

    def episodic(self, step: Step, memory: Memory) -> Tensor:
        points = torch.where(step.ready.unsqueeze(1), self.embed(step.obs), 0.0).unsqueeze(2)
        inverse = torch.where(step.first.view(-1, 1, 1), self.prior, memory["inverse"])
        weighted = inverse @ points
        bonus = (points.mT @ weighted).clamp(min=0)
        # Sherman and Morrison's update, which needs no inversion.
        memory["inverse"].copy_(inverse - weighted @ weighted.mT / (1 + bonus))
        return bonus.flatten()
