"""A rollout's transitions as rows that can be shuffled into minibatches."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from reverie.core import tree
from reverie.core.records import Rollout
from reverie.core.returns import gae
from reverie.core.tree import Tree

# Rows that are valued in one pass. More would only push a convolution's activations out of the cache.
NUMBERS_AT_ONCE = 2**21


class RolloutRows:
    def __init__(self, rollout: Rollout) -> None:
        self.steps = rollout.steps
        self.valid = rollout.valid
        self.obs = tree.map_leaves(lambda leaf: leaf.flatten(0, 1), rollout.steps.obs)
        self.ends = self.valid.flatten().nonzero().squeeze(1)
        self.starts = self.ends - self.valid.shape[1]

    def at_ends(self, rows: Tree) -> Tree:
        """Of `[T, N, ...]` rows, those that end a transition. The decisions lie there."""
        return tree.map_leaves(lambda leaf: leaf.flatten(0, 1).index_select(0, self.ends), rows)

    def values(self, value_of: Callable[[Tree], Tensor]) -> Tensor:
        """`[T, N]` values of the observations that start or end a transition, and 0 elsewhere."""
        needed = (self.valid | self.valid.roll(-1, dims=0)).flatten().nonzero().squeeze(1)
        row_size = sum(leaf[0].numel() for _, leaf in tree.named_leaves(self.obs))
        parts = needed.split(min(max(NUMBERS_AT_ONCE // row_size, 64), 4096))
        values = torch.cat([value_of(tree.take(self.obs, rows)) for rows in parts])
        return values.new_zeros(self.valid.numel()).index_copy_(0, needed, values).view(self.valid.shape)

    @torch.no_grad()
    def advantages(
        self,
        value_of: Callable[[Tree], Tensor],
        scaled: Callable[[Tensor], Tensor],
        gamma: float,
        gae_lambda: float,
        standardize: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """Each transition's generalised advantage, on the `scaled` rewards, and the target of its value."""
        values = self.values(value_of)
        rewards = scaled(self.steps.reward)
        advantage = self.at_ends(gae(rewards, self.steps.cont, values, self.valid, gamma, gae_lambda))
        target = advantage + values.take(self.starts)
        if standardize and len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        return advantage, target

    def minibatches(
        self, columns: dict[str, Tensor], epochs: int, batch_size: int
    ) -> Iterator[dict[str, Tree]]:
        """`columns` have a row a transition. Each minibatch also gets the `obs` that was decided on."""
        count = len(self.ends)
        # Even parts, so that no minibatch is a remainder of a row or two.
        parts = max(round(count / batch_size), 1)
        for _ in range(epochs):
            for chosen in torch.randperm(count, device=self.ends.device).tensor_split(parts):
                obs = tree.take(self.obs, self.starts.index_select(0, chosen))
                yield {"obs": obs} | tree.take(columns, chosen)
