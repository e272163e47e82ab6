"""Drawing leaves in proportion to their weights, a whole batch at a time."""

import math

import torch
from torch import Tensor

# A call costs far more than a sum of 32 numbers, so a wide, shallow tree is quicker than a binary one.
FAN_OUT = 32


class SumTree:
    def __init__(self, size: int, device: torch.device) -> None:
        self.levels: list[Tensor] = []
        """From the leaves up, each as `[parents, FAN_OUT]`. The last has the root's children."""
        while not self.levels or size > 1:
            size = math.ceil(size / FAN_OUT)
            self.levels.append(torch.zeros(size, FAN_OUT, device=device))

    @property
    def weights(self) -> Tensor:
        return self.levels[0].view(-1)

    def set(self, leaves: Tensor, weights: Tensor) -> None:
        """A leaf that is named twice gets the larger weight, on any device and any number of threads."""
        self.weights.scatter_reduce_(0, leaves, weights, "amax", include_self=False)
        nodes = leaves
        for below, above in zip(self.levels, self.levels[1:], strict=False):
            nodes = nodes // FAN_OUT
            # Summed afresh rather than adjusted, so that rounding never builds up.
            above.view(-1).index_copy_(0, nodes, below.index_select(0, nodes).sum(1))

    def draw(self, n: int) -> Tensor:
        """`n` leaves, with replacement. One of weight 0 is never drawn."""
        device = self.weights.device
        nodes = torch.zeros(n, dtype=torch.int64, device=device)
        for level in reversed(self.levels):
            weights = level.index_select(0, nodes)
            # A GPU adds in another order for each entry, so a weight of 0 can seem to raise the sum.
            running = torch.where(weights > 0, weights.cumsum(1), 0.0)
            # A new draw on each level keeps float32 exact enough for any number of leaves.
            mark = running.amax(1, keepdim=True) * (1 - torch.rand(n, 1, device=device))
            nodes = nodes * FAN_OUT + (running >= mark).byte().argmax(1)
        return nodes

    def fill(self, weights: Tensor) -> None:
        """Set the first leaves to `weights`, and the rest to 0."""
        for level in self.levels:
            level.zero_().view(-1)[: len(weights)] = weights
            weights = level.sum(1)
