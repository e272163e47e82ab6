"""A rollout's transitions as rows that can be shuffled into minibatches."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from reverie.core import masks, tree
from reverie.core.records import Rollout
from reverie.core.returns import gae
from reverie.core.tree import Tree

# Rows that are valued in one pass. More would only push a convolution's activations out of the cache.
NUMBERS_AT_ONCE = 2**21
NUMBERS_AT_ONCE_ON_A_CARD = 2**26


class RolloutRows:
    def __init__(self, rollout: Rollout) -> None:
        self.steps = rollout.steps
        self.valid = rollout.valid
        self.obs = tree.map_leaves(lambda leaf: leaf.flatten(0, 1), rollout.steps.obs)
        mask = masks.mask_of(rollout.steps)
        self.mask = None if mask is None else masks.or_all(mask.flatten(0, 1))
        self.ends = self.valid.flatten().nonzero().squeeze(1)
        self.starts = self.ends - self.valid.shape[1]

    def at_ends(self, rows: Tree) -> Tree:
        """Of `[T, N, ...]` rows, those that end a transition. The decisions lie there."""
        return tree.map_leaves(lambda leaf: leaf.flatten(0, 1).index_select(0, self.ends), rows)

    def at_starts(self) -> dict[str, Tree]:
        """The `obs` and the `mask` that each transition was decided on."""
        return tree.take({"obs": self.obs, "mask": self.mask}, self.starts)

    def values(self, value_of: Callable[[Tree, Tensor | None], Tensor]) -> Tensor:
        """`[T, N]` values of the observations and masks that start or end a transition, and 0 elsewhere."""
        needed = (self.valid | self.valid.roll(-1, dims=0)).flatten().nonzero().squeeze(1)
        size = rows_at_once(self.obs)
        if not needed.is_cpu:
            # cuDNN makes a plan for each new shape, so the parts have one size.
            size = min(size, self.valid.numel())
            needed = _cycled(needed, math.ceil(len(needed) / size) * size)
        values = torch.cat([value_of(*tree.take((self.obs, self.mask), rows)) for rows in needed.split(size)])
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
        values = self.values(lambda obs, _: value_of(obs))
        rewards = scaled(self.steps.reward)
        advantage = self.at_ends(gae(rewards, self.steps.cont, values, self.valid, gamma, gae_lambda))
        target = advantage + values.take(self.starts)
        if standardize and len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        return advantage, target

    def minibatches(
        self, columns: dict[str, Tensor], epochs: int, batch_size: int, fixed_size: int | None = None
    ) -> Iterator[dict[str, Tree]]:
        """`columns` have a row a transition. Each minibatch also gets its `obs` and `mask`."""
        shuffle = shuffled if fixed_size is None else shuffled_to_size
        for chosen in shuffle(len(self.ends), epochs, fixed_size or batch_size, self.ends.device):
            seen = tree.take({"obs": self.obs, "mask": self.mask}, self.starts.index_select(0, chosen))
            yield seen | tree.take(columns, chosen)


def rows_at_once(obs: Tree) -> int:
    leaves = tree.leaves(obs)
    row_size = sum(leaf[0].numel() for leaf in leaves)
    if not leaves[0].is_cpu:
        return min(max(NUMBERS_AT_ONCE_ON_A_CARD // row_size, 64), 65_536)
    return min(max(NUMBERS_AT_ONCE // row_size, 64), 4096)


def shuffled(count: int, epochs: int, batch_size: int, device: torch.device) -> Iterator[Tensor]:
    """The row numbers of each minibatch. They are even, so that none is a remainder of a row or two."""
    parts = max(round(count / batch_size), 1)
    for _ in range(epochs):
        yield from torch.randperm(count, device=device).tensor_split(parts)


def shuffled_to_size(count: int, epochs: int, batch_size: int, device: torch.device) -> Iterator[Tensor]:
    """Minibatches of exactly that size. To fill them, each pass repeats or leaves out a few random rows."""
    parts = max(round(count / batch_size), 1)
    for _ in range(epochs):
        yield from _cycled(torch.randperm(count, device=device), parts * batch_size).split(batch_size)


def _cycled(rows: Tensor, length: int) -> Tensor:
    return rows.repeat(math.ceil(length / len(rows)))[:length]
