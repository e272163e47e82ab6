"""Keeping to where an ensemble's members agree, as MOPO does (Yu et al. 2020), in the task's own units."""

import math

import torch
from torch import Tensor, nn

from reverie.core import tree
from reverie.core.records import Transitions
from reverie.core.tree import Tree
from reverie.models.world import WorldModel

MOST_ROWS = 10_000
# So many of the real transitions go without a penalty.
TRUSTED_SHARE = 0.98


class Caution(nn.Module):
    """Each doubling of the disagreement, beyond what is usual in the data, costs the rewards' range."""

    def __init__(self, world: WorldModel) -> None:
        super().__init__()
        # In a tuple, so that the model is not saved a second time.
        self._world = (world,)
        self.weights = nn.Buffer(torch.zeros(len(world.state_extent.low) + 1))
        """Of the variances of the next state's numbers and of the reward. The sum is 1 at the limit."""
        self.reward_range = nn.Buffer(torch.zeros(()))

    @torch.no_grad()
    def fit(self, data: Transitions) -> None:
        (world,) = self._world
        stride = math.ceil(len(data.reward) / MOST_ROWS)
        obs, action = tree.map_leaves(lambda leaf: leaf[::stride], (data.obs, data.action))
        variances = self._variances(world.encode(obs), action)
        # Rounding is all that they differ by in a number that only moves, as an older frame does.
        deviation = torch.cat([world.state_extent.deviation, world.reward_extent.deviation])
        weights = 1 / (variances.mean(0) + 1e-8 * deviation.square())
        self.weights.copy_(weights / (variances @ weights).quantile(TRUSTED_SHARE).clamp(min=1e-3))
        low, high = data.reward.aminmax()
        self.reward_range.copy_(high - low if high > low else high.abs())

    def penalty(self, state: Tree, action: Tree) -> Tensor:
        excess = (self._variances(state, action) * self.weights).sum(1)
        doublings = torch.where(excess < math.inf, excess, 1e30).clamp(min=1).log() / math.log(4)
        return self.reward_range * doublings

    def _variances(self, state: Tree, action: Tree) -> Tensor:
        (world,) = self._world
        predicted = world.predict_members(*tree.tile((state, action), world.members))
        outcomes = tree.flatten_rows((predicted.state, predicted.reward)).unflatten(0, (world.members, -1))
        return (outcomes - outcomes.mean(0)).square().mean(0)
