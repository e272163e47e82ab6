"""The first observations of recent real episodes. A saved model starts its own episodes from them."""

import torch
from torch import Tensor, nn

from reverie.core import spaces, tree
from reverie.core.records import Spec, Step
from reverie.core.tree import Tree

KEPT = 128


class EpisodeStarts(nn.Module):
    count: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.paths = [path for path, _ in spaces.leaves(spec.observation_space)]
        blank = spaces.blank(spec.observation_space, KEPT, torch.device("cpu"))
        for index, path in enumerate(self.paths):
            self.register_buffer(f"leaf{index}", spaces.at(blank, path))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def observe(self, steps: Step) -> None:
        """Take in `[T, N]` steps."""
        ranks = (steps.first & steps.ready).flatten().cumsum(0)
        self.count += ranks[-1]
        # For each place of the ring: how many starts have come after the one that belongs there.
        age = (self.count - 1 - torch.arange(KEPT, device=ranks.device)) % KEPT
        rows = torch.searchsorted(ranks, ranks[-1] - age)
        for index, path in enumerate(self.paths):
            held = self.get_buffer(f"leaf{index}")
            new = spaces.at(steps.obs, path).flatten(0, 1).index_select(0, rows)
            held.copy_(tree.select(age < ranks[-1], new, held))

    def sample(self, n: int) -> Tree:
        held = spaces.assemble(
            self.paths, [self.get_buffer(f"leaf{index}") for index in range(len(self.paths))]
        )
        return tree.take(held, torch.randint(int(self.count.clamp(1, KEPT)), (n,), device=self.count.device))
