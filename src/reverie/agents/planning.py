"""Acting by a planner: a search in every step, which starts from the last plan."""

from contextlib import nullcontext

import torch
from torch import Tensor

from reverie.compile.control import needs_python
from reverie.core import tree
from reverie.core.graphs import Graphs
from reverie.core.masks import mask_of
from reverie.core.records import Step
from reverie.core.seeding import forked
from reverie.core.tree import Tree
from reverie.planners.base import Planner

FIXED_SEED = 0
# More rollouts at once than this would only push the model's activations out of a CPU's cache.
ROLLOUTS_AT_ONCE = {"cpu": 2048}
ROLLOUTS_AT_ONCE_ELSEWHERE = 2**17


class Planning:
    """For an agent that has a `planner`."""

    planner: Planner
    graphs: Graphs

    def no_plans(self, n: int) -> Tensor:
        lookahead = self.planner.lookahead
        return torch.zeros(n, lookahead.horizon, lookahead.width)

    def next_plans(
        self, step: Step, last_plans: Tensor, explore: bool, allowance: Tensor | None = None
    ) -> Tensor:
        """Without `explore`, the planner's noise is always the same, and so is its answer."""
        needs_python("a planner's decision is compiled by itself")
        device = last_plans.device
        room = ROLLOUTS_AT_ONCE.get(device.type, ROLLOUTS_AT_ONCE_ELSEWHERE)
        slots_at_once = max(room // (self.planner.rollouts * self.planner.lookahead.copies), 1)
        plans = []
        for slots in torch.arange(len(step.first), device=device).split(slots_at_once):
            given = tree.take((step.obs, step.first, mask_of(step), last_plans, allowance), slots)
            with nullcontext() if explore else forked(device, FIXED_SEED), torch.no_grad():
                plans.append(self.graphs.loop(self._plan, *given))
        return torch.cat(plans)

    def _plan(
        self, obs: Tree, first: Tensor, mask: Tensor | None, last_plan: Tensor, allowance: Tensor | None
    ) -> Tensor:
        lookahead = self.planner.lookahead
        shifted = torch.cat([last_plan[:, 1:], last_plan[:, -1:]], dim=1)
        guess = torch.where(first.view(-1, 1, 1), 0.0, shifted)
        with lookahead.masking(mask), lookahead.allowing(allowance):
            return self.planner.plan(lookahead.world.encode(obs), guess)
