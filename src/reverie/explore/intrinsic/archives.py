"""Bounded memories of a run's real observations in a random embedding, and k-nearest-neighbour search."""

import torch
from torch import Tensor, nn

from reverie.core import spaces, tree
from reverie.core.devices import check_fits
from reverie.core.protocols import State
from reverie.core.tree import Tree
from reverie.explore.intrinsic.base import Adaptive, Senses
from reverie.explore.intrinsic.embeddings import RandomEmbedding

ROWS_AT_ONCE = 512
PAIRS_AT_ONCE = 2**20


class Archive(Adaptive):
    """Holds `size` observations. A subclass says where each new one goes."""

    def __init__(self, senses: Senses, features: int, size: int) -> None:
        super().__init__()
        spec = senses.spec
        self.size = size
        self.embed = senses.shared(RandomEmbedding, features)
        self.paths = [path for path, _ in spaces.leaves(spec.observation_space)]
        blank = spaces.blank(spec.observation_space, 1, torch.device("cpu"))
        needed = size * sum(leaf.nbytes for leaf in tree.leaves(blank))
        check_fits(needed, spec.device, f"A bonus's memory of {size:,} observations", "Lower its memory.")
        for index, path in enumerate(self.paths):
            self.register_buffer(f"leaf{index}", spaces.at(blank, path).repeat_interleave(size, dim=0))
        self.embeddings = nn.Buffer(torch.zeros(size, features))
        self.seen = 0

    def places(self, numbers: Tensor) -> Tensor:
        """Where the observations with these numbers go. From `size` up, they are not kept."""
        raise NotImplementedError

    def observe(self, obs: Tree) -> None:
        count = tree.count_rows(obs)
        rows = torch.arange(count)
        # Of several that go to one place, the newest stays.
        winners = torch.full((self.size + 1,), -1)
        winners.scatter_reduce_(0, self.places(self.seen + rows).clamp(max=self.size), rows, "amax")
        places = (winners[:-1] >= 0).nonzero().squeeze(1)
        kept = tree.take(obs, winners[places].to(self.embeddings.device))
        places = places.to(self.embeddings.device)
        for index, path in enumerate(self.paths):
            self.get_buffer(f"leaf{index}")[places] = spaces.at(kept, path)
        self.seen += count
        self._embed(places)

    def refresh_embeddings(self) -> None:
        self._embed(torch.arange(min(self.seen, self.size), device=self.embeddings.device))

    def _embed(self, places: Tensor) -> None:
        leaves = [self.get_buffer(f"leaf{index}") for index in range(len(self.paths))]
        held = spaces.assemble(self.paths, leaves)
        for part in places.split(ROWS_AT_ONCE) if len(places) else ():
            self.embeddings[part] = self.embed(tree.take(held, part))

    def get_extra_state(self) -> State:
        return {"seen": self.seen}

    def set_extra_state(self, state: State) -> None:
        self.seen = state["seen"]


class Reservoir(Archive):
    """Reservoir sampling: a uniform sample of the whole run (Vitter 1985)."""

    def places(self, numbers: Tensor) -> Tensor:
        drawn = torch.randint_like(numbers, 2**62) % (numbers + 1)
        return torch.where(numbers < self.size, numbers, drawn)

    def held(self) -> Tensor:
        return self.embeddings[: self.seen]


class Recent(Archive):
    """The newest observations."""

    def places(self, numbers: Tensor) -> Tensor:
        return numbers % self.size

    def halves(self) -> tuple[Tensor, Tensor]:
        """The older half and the newer one. While there is no older half, it is the newer one too."""
        ordered = self.embeddings.roll(-self.seen, dims=0)[-self.seen :]
        newer = ordered[-(self.size // 2) :]
        return ordered[: -len(newer)] if len(ordered) > len(newer) else newer, newer


def nearest(queries: Tensor, memory: Tensor, k: int, held: Tensor | None = None) -> Tensor:
    """Squared distances from `[G, Q, D]` queries to their k nearest of `[G, M, D]`, as `[G, Q, k]`.

    They are in rising order. Only the entries where `[G, M]` `held` is true count, and the place of a
    neighbour that is missing holds infinity. There are fewer columns if M is less than k.
    """
    lengths = memory.square().sum(2)
    if held is not None:
        lengths = torch.where(held, lengths, torch.inf)
    parts = queries.split(max(PAIRS_AT_ONCE // lengths.numel(), 1), dim=1)
    return torch.cat([_search(part, memory, lengths, min(k, memory.shape[1])) for part in parts], dim=1)


def _search(queries: Tensor, memory: Tensor, lengths: Tensor, k: int) -> Tensor:
    # A query's own length changes no ranking, so it is left out.
    ranks, places = torch.baddbmm(lengths.unsqueeze(1), queries, memory.mT, alpha=-2).topk(k, largest=False)
    found = memory.gather(1, places.flatten(1).unsqueeze(2).expand(-1, -1, memory.shape[2]))
    # Worked out again, because the product rounds: a state must lie at exactly 0 from itself.
    distances = (found.unflatten(1, (-1, k)) - queries.unsqueeze(2)).square().sum(3)
    return torch.where(ranks.isfinite(), distances, torch.inf).sort().values


def kth_distance(queries: Tensor, memory: Tensor, k: int) -> Tensor:
    """From each of `[Q, D]` to its k-th nearest of `[M, D]`; to the farthest, if there are fewer."""
    return nearest(queries.unsqueeze(0), memory.unsqueeze(0), k)[0, :, -1].sqrt()
