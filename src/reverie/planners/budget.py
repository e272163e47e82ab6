"""A planner's cost limit: a learned cost, and what is left of an episode's budget."""

import torch
from torch import Tensor, nn

from reverie.core import tree
from reverie.core.records import Transitions
from reverie.core.tree import Tree
from reverie.models.outcomes import LearnedReward
from reverie.models.world import WorldModel
from reverie.nets.actions import ActionFeatures


class Budget(nn.Module):
    """Each plan may spend its share of what is left. It counts learned costs, so it needs no `info`."""

    def __init__(self, world: WorldModel, limit: float) -> None:
        super().__init__()
        self._world = (world,)
        self.limit = limit
        self.actions = ActionFeatures(world.spec.action_space)
        self.model = LearnedReward(len(world.state_extent.low) + self.actions.size)
        self.least = nn.Buffer(torch.zeros(()))
        """The lowest real cost of a step."""
        self.episode_steps = nn.Buffer(torch.zeros((), dtype=torch.int64))
        """0 until the first fit."""

    def fit(self, data: Transitions, episode_steps: int) -> None:
        assert data.cost is not None
        cost = data.cost[:, 0].nan_to_num(0.0)
        self.model.fit(self._features(self._world[0].encode(data.obs), data.action), cost)
        self.least.copy_(cost.min())
        self.episode_steps.fill_(episode_steps)

    def cost(self, state: Tree, action: Tree) -> Tensor:
        """The expected cost of each step."""
        return self.model(self._features(state, action)).maximum(self.least)

    def initial(self, n: int) -> dict[str, Tensor]:
        return {"spent": torch.zeros(n), "elapsed": torch.zeros(n, dtype=torch.int64)}

    def opened(self, account: dict[str, Tensor], first: Tensor) -> dict[str, Tensor]:
        return {name: value * ~first for name, value in account.items()}

    def allowance(self, account: dict[str, Tensor], horizon: int) -> Tensor:
        """What each slot's next plan may cost. An episode that outlasts those of training gets no more."""
        steps_left = (self.episode_steps - account["elapsed"]).clamp(min=1)
        return (self.limit - account["spent"]) * horizon / steps_left

    def charged(self, account: dict[str, Tensor], obs: Tree, action: Tree) -> dict[str, Tensor]:
        cost = self.cost(self._world[0].encode(obs), action)
        return {"spent": account["spent"] + cost, "elapsed": account["elapsed"] + 1}

    def _features(self, state: Tree, action: Tree) -> Tensor:
        return torch.cat([tree.flatten_rows(state), self.actions(action)], dim=1)


def within_allowance(returns: Tensor, costs: Tensor, allowance: Tensor) -> Tensor:
    """Scores of `[slots, count]` plans. Those that cost too much come last, in order of their cost."""
    excess = costs - allowance.unsqueeze(1)
    worst = returns.amin(1, keepdim=True)
    spread = returns.amax(1, keepdim=True) - worst + 1e-3 * worst.abs() + 1e-30
    shortfall = 1 + excess / excess.amax(1, keepdim=True).clamp(min=1e-30)
    return torch.where(excess > 0, worst - spread * shortfall, returns)
