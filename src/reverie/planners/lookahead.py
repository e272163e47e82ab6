"""What every planner is given: a model, a horizon, and the return of any plan."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from reverie.compile.control import scan
from reverie.core import spaces, tree
from reverie.core.records import Prediction
from reverie.core.returns import bootstrap
from reverie.core.state import overriding
from reverie.core.tree import Tree
from reverie.models.caution import Caution
from reverie.models.world import WorldModel
from reverie.nets.actions import check_bounded
from reverie.nets.distributions import Joint, usual_distribution
from reverie.planners.budget import Budget, within_allowance


@dataclass(frozen=True)
class Guide:
    """A learned policy and its value. With them, a short plan can do what would take a long one."""

    value: Callable[[Tree], Tensor]
    """The return that follows each of a batch of the model's states."""
    action: Callable[[Tree, Tensor], Tensor]
    """From states and standard normal noise to the next step of each plan."""


class Lookahead(nn.Module):
    """A plan is `[horizon, width]` numbers from -1 to 1.

    For a Box they span its bounds. For a discrete action they are scores, and the highest one is taken.
    """

    def __init__(
        self, world: Any, horizon: int, gamma: float, particles: int, guide: Guide | None = None
    ) -> None:
        super().__init__()
        # In a tuple, so that the model is not registered, and saved, a second time.
        self._world = (world,)
        self.horizon = horizon
        self.guide = guide
        self.gamma = gamma
        self.copies = world.members * max(-(-particles // world.members), 1)
        """The particles of each candidate plan, the same number for each member of the ensemble."""
        self.draws = self.copies if particles else 0
        paths, leaves = zip(*spaces.leaves(world.spec.action_space), strict=True)
        for leaf in leaves:
            if isinstance(leaf, Box):
                check_bounded(leaf, "A planner")
        parts = [usual_distribution(leaf).requires_grad_(False) for leaf in leaves]
        self.decoder = parts[0] if paths == ((),) else Joint(list(paths), parts)
        self.width = self.decoder.inputs
        self._first_mask: Tensor | None = None
        self._allowance: Tensor | None = None
        self._limits: tuple[Caution | None, Budget | None] = (None, None)
        continuous = np.repeat([isinstance(leaf, Box) for leaf in leaves], [part.inputs for part in parts])
        self.continuous = nn.Buffer(torch.tensor(continuous), persistent=False)
        """Which columns of a plan belong to a Box."""
        self.discounts = nn.Buffer(gamma ** torch.arange(float(horizon)).unsqueeze(1), persistent=False)
        self.diverged = nn.Buffer(torch.zeros((), dtype=torch.int64), persistent=False)
        """The rollouts that were cut off since it was last cleared."""

    @property
    def world(self) -> WorldModel:
        return self._world[0]

    def within(self, caution: Caution | None, budget: Budget | None) -> Self:
        """From now on `returns` takes a penalty off for disagreement, and ranks plans by their cost too."""
        self._limits = (caution, budget)
        return self

    def allowing(self, allowance: Tensor | None) -> AbstractContextManager[None]:
        """Within it, each slot's plans may cost so much."""
        return overriding(self, "_allowance", allowance)

    def masking(self, mask: Tensor | None) -> AbstractContextManager[None]:
        """Within it, each slot's plans start with an allowed action. A model knows no later masks."""
        return overriding(self, "_first_mask", mask)

    def action(self, units: Tensor, mask: Tensor | None = None) -> Tree:
        """`[rows, width]` numbers as members of the action space."""
        return self.decoder.action(self.decoder.mode(self.decoder.apply_mask(units, mask)))

    def returns(self, state: Tree, candidates: Tensor) -> Tensor:
        """The `[slots, count]` expected returns of `[slots, count, horizon, width]` plans."""
        slots, count = candidates.shape[:2]
        state = tree.tile(
            tree.map_leaves(lambda leaf: leaf.repeat_interleave(count, dim=0), state), self.copies
        )
        units = candidates.flatten(0, 1).transpose(0, 1).repeat(1, self.copies, 1)
        if self._first_mask is not None:
            mask = self._first_mask.repeat_interleave(count, dim=0).repeat(self.copies, 1)
            units[0] = self.decoder.apply_mask(units[0], mask)
        actions = tree.map_leaves(
            lambda leaf: leaf.unflatten(0, (self.horizon, -1)), self.action(units.flatten(0, 1))
        )
        steps = scan(self._step, state, actions, self.horizon)
        predictions = tree.map_leaves(lambda leaf: leaf.flatten(0, 1), steps)
        returns = self.score(predictions).view(self.copies, slots, count).mean(0)
        return self._limited(returns, state, actions, steps) if any(self._limits) else returns

    def _limited(self, returns: Tensor, state: Tree, actions: Tree, steps: Prediction) -> Tensor:
        caution, budget = self._limits
        states = tree.map_leaves(
            lambda start, later: torch.cat([start[None], later[:-1]]), state, steps.state
        )
        survival = torch.cat([torch.ones_like(steps.cont[:1]), steps.cont[:-1]]).cumprod(0)

        def summed(function: Callable[[Tree, Tree], Tensor], copies: int) -> Tensor:
            """Over each plan's steps, in the mean of its first particles."""
            rollouts = copies * returns.numel()
            visited = tree.map_leaves(lambda leaf: leaf[:, :rollouts].flatten(0, 1), (states, actions))
            totals = (function(*visited).view(self.horizon, -1) * survival[:, :rollouts]).sum(0)
            # A rollout that has diverged is the worst of all.
            is_finite = totals.isfinite()
            worst = torch.where(is_finite, totals, 0.0).amax()
            return torch.where(is_finite, totals, worst).view(copies, *returns.shape).mean(0)

        if caution is not None:
            # It asks every member, so one particle is enough.
            returns = returns - summed(caution.penalty, 1)
        if budget is None or self._allowance is None:
            return returns
        return within_allowance(returns, summed(budget.cost, self.copies), self._allowance)

    def policy_plans(self, state: Tree, count: int) -> Tensor:
        """`[slots, count, horizon, width]` plans that follow the guide's policy, the first without noise."""
        assert self.guide is not None
        slots = tree.count_rows(state)
        state = tree.map_leaves(lambda leaf: leaf.repeat_interleave(count, dim=0), state)
        # Slots share it, so that none depends on another.
        noise = torch.randn(self.horizon, count, self.width, device=self.discounts.device)
        noise[:, 0] = 0
        steps = scan(self._follow_policy, state, noise.repeat(1, slots, 1), self.horizon)
        return steps.transpose(0, 1).unflatten(0, (slots, count))

    def _follow_policy(self, state: Tree, noise: Tensor) -> tuple[Tree, Tensor]:
        assert self.guide is not None
        units = self.guide.action(state, noise)
        return self.world.predict(state, self.action(units)).state, units

    def _step(self, state: Tree, action: Tree) -> tuple[Tree, Prediction]:
        prediction = self.world.predict_members(state, action, self.draws)
        return prediction.state, prediction

    def score(self, predictions: Prediction) -> Tensor:
        """The return of each rollout, from its predictions step after step, as `[horizon * rollouts]` rows.

        From where it diverges it earns the model's `forfeit` for each step. Cutting it off
        alone would make divergence the best escape from a task of costs.
        """
        plausible = self.world.plausible(predictions).view(self.horizon, -1).cumprod(0).bool()
        reward = torch.where(plausible, predictions.reward.view_as(plausible), self.world.forfeit)
        cont = torch.where(plausible, predictions.cont.view_as(plausible), 1.0)
        survival = torch.cat([torch.ones_like(cont[:1]), cont[:-1]]).cumprod(0)
        self.diverged.add_((~plausible & (survival > 0)).any(0).sum())
        returns = (self.discounts * survival * reward).sum(0)
        if self.guide is None:
            return returns
        final = tree.map_leaves(lambda leaf: leaf[-len(returns) :], predictions.state)
        reached = self.gamma**self.horizon * survival[-1] * cont[-1] * plausible[-1]
        return bootstrap(returns, reached, self.guide.value(final))
