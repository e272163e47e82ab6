"""Bounded memories of a run's real observations, in a random embedding."""

import torch
from torch import Tensor

from reverie.core import spaces, tree
from reverie.core.devices import check_fits
from reverie.core.protocols import State
from reverie.core.tree import Tree
from reverie.explore.intrinsic.base import Adaptive, Senses
from reverie.explore.intrinsic.embeddings import RandomEmbedding

ROWS_AT_ONCE = 512


class Archive(Adaptive):
    """Holds `size` observations. A subclass says where each new one goes."""

    embeddings: Tensor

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
        self.register_buffer("embeddings", torch.zeros(size, features))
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

    def follow_inputs(self) -> None:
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
    """An even sample of the whole run (Vitter 1985)."""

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
