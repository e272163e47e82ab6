"""Scoring a policy on recorded steps alone, by fitted Q evaluation (Le et al. 2019)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reverie.agents.base import Agent
from reverie.agents.costs import cost_limit_of
from reverie.agents.memory import has_memory
from reverie.agents.preprocessing import has_images
from reverie.core import masks, tree
from reverie.core.errors import ReverieError
from reverie.core.graphs import Graphs
from reverie.core.protocols import Policy
from reverie.core.records import Transitions, step_of
from reverie.core.seeding import forked
from reverie.core.tree import Tree
from reverie.flows.evaluation import Cancelled
from reverie.flows.model_trainer import without_outliers
from reverie.models.fitted_q import FittedQ, Support
from reverie.models.states import StateCoder
from reverie.nets.actions import ActionFeatures
from reverie.nets.normalizers import Scaler
from reverie.nets.outliers import believed_rewards
from reverie.nets.random_policy import RandomPolicy
from reverie.storage.replay import Replay

USUAL_GAMMA = 0.99
LONGEST_HORIZON = 500
MOST_ROWS = 200_000
# Each takes a search.
MOST_ROWS_OF_A_PLANNER = 4000
ROWS_AT_ONCE = 500
# With more of its actions outside the data, little of a policy's value rests on the data.
MOST_OUTSIDE = 0.1


class NoEstimateError(ReverieError):
    """The policy or the data is of a kind that fitted Q evaluation cannot take."""


@dataclass(frozen=True)
class ValueEstimate:
    """What a policy may earn, from where the log's episodes start. It is no measurement."""

    estimated_return: float
    """Discounted by `gamma`, over as many steps as each of the log's episodes has, up to `horizon`."""
    log_return: float
    """What the log itself earned over those steps, discounted alike."""
    outside_data: float
    """The fraction of the log's states in which the policy's action is unlike any that was logged there."""
    gamma: float
    horizon: int
    estimated_cost: float | None = None
    """Undiscounted, if the log has costs."""
    log_cost: float | None = None

    @property
    def leaves_data(self) -> bool:
        return self.outside_data > MOST_OUTSIDE

    def __str__(self) -> str:
        words = (
            f"Estimate, not measured: a return of {self.estimated_return:,.4g} against the log's "
            f"{self.log_return:,.4g}, discounted by {self.gamma:g} over up to {self.horizon:,} steps"
        )
        if self.estimated_cost is not None:
            words += f", and a cost of {self.estimated_cost:,.3g} against its {self.log_cost:,.3g}"
        doubt = ", so do not trust the estimate" if self.leaves_data else ""
        return f"{words}. The policy leaves the data in {self.outside_data:.0%} of the log's states{doubt}."


def estimate_on(
    replay: Replay, policy: Policy, gamma: float | None, seed: int, cancelled: Callable[[], bool] = bool
) -> ValueEstimate:
    """By default with an agent's own `gamma`. It draws nothing from the caller's random generators."""
    spec = replay.spec
    config = policy.unwrapped.config if isinstance(policy, Agent) else None
    if has_images(spec) or has_memory(config):
        raise NoEstimateError("There is no estimate with images, or with a memory.")
    if isinstance(policy, Agent) and policy.is_planner and cost_limit_of(config) is not None:
        raise NoEstimateError("There is no estimate for a limited planner, which acts by what it has spent.")
    if not replay.table.leading(replay.held)["reward"].any():
        raise NoEstimateError("There is no estimate from steps without rewards.")
    plans = isinstance(policy, Agent) and policy.is_planner
    if gamma is None:
        # A planner's is for its short plans.
        gamma = USUAL_GAMMA if plans else getattr(config, "gamma", USUAL_GAMMA)
    graphs = Graphs(spec.device, capture=None)
    with forked(spec.device, seed):
        most = MOST_ROWS_OF_A_PLANNER if plans else MOST_ROWS
        data = without_outliers(replay.everything(most=most), spec.observation_space)
        starts, steps = _starts(replay, most // 10)
        states, actions = (
            StateCoder(spec, "estimate").to(spec.device),
            ActionFeatures(spec.action_space).to(spec.device),
        )
        scaler = Scaler(states.size).to(spec.device)
        scaler.fit(states.encode(data.obs))

        def pairs(obs: Tree, action: Tree) -> Tensor:
            return torch.cat([scaler(states.encode(obs)), actions(action)], dim=1)

        def chosen_by(chooser: Policy, obs: Tree, mask: Tensor | None, explore: bool = False) -> Tensor:
            return pairs(obs, _actions_of(chooser, obs, mask, explore, cancelled))

        logged = pairs(data.obs, data.action)
        following = chosen_by(policy, data.next_obs, data.next_action_mask)
        discounts = torch.tensor([gamma, 1.0], device=spec.device)
        values = FittedQ(
            logged, _outcomes(data)[:, 0], data.cont[:, 0], following, discounts, int(steps.max())
        )
        for _ in values.fit(graphs):
            if cancelled():
                raise Cancelled
        estimated = values.of(chosen_by(policy, starts.obs, starts.action_mask), steps).mean(0).tolist()

        at_random = [
            chosen_by(RandomPolicy(spec), data.obs, data.action_mask, explore=True) for _ in range(4)
        ]
        support = Support(logged, torch.cat(at_random))
        list(support.fit(graphs))
        goes_on = data.cont[:, 0] > 0
        outside = support.lacks(following[goes_on] if goes_on.any() else following).float().mean()

    weights = discounts ** torch.arange(starts.valid.shape[1], device=spec.device).unsqueeze(1)
    earned = (_outcomes(starts) * weights).sum(1).mean(0).tolist()
    costs = () if data.cost is None or data.cost.isnan().all() else (estimated[1], earned[1])
    return ValueEstimate(estimated[0], earned[0], float(outside), gamma, int(steps.max()), *costs)


def _starts(replay: Replay, most: int) -> tuple[Transitions, Tensor]:
    """The log's episodes as windows, and the steps for which a policy is valued from each one's start."""
    slots, rows, lengths = replay.episodes()
    horizon = min(int(lengths.max()), LONGEST_HORIZON)
    # A longer episode, as a plant's that never stops, is cut into several.
    windows = (lengths // horizon).clamp(min=1)
    numbers = torch.arange(int(windows.sum()), device=rows.device) - (
        windows.cumsum(0) - windows
    ).repeat_interleave(windows)
    slots, rows = slots.repeat_interleave(windows), rows.repeat_interleave(windows) + horizon * numbers
    stride = math.ceil(len(rows) / most)
    starts = replay.transitions_at(slots[::stride], rows[::stride] + 1, horizon)
    has_terminated = (starts.valid & (starts.cont == 0)).any(1)
    # Where the log failed, a better policy goes on: to the time limit, if the log shows one.
    has_limit = bool((starts.valid.all(1) & ~has_terminated).any())
    return starts, torch.where(has_terminated, horizon if has_limit else LONGEST_HORIZON, starts.valid.sum(1))


def _outcomes(batch: Transitions) -> Tensor:
    """`[B, n, 2]` rewards and costs."""
    cost = torch.zeros_like(batch.reward) if batch.cost is None else batch.cost.nan_to_num(0.0)
    return torch.where(
        batch.valid.unsqueeze(2), torch.stack([believed_rewards(batch.reward), cost], dim=2), 0.0
    )


@torch.no_grad()
def _actions_of(
    policy: Any, obs: Tree, mask: Tensor | None, explore: bool, cancelled: Callable[[], bool]
) -> Tree:
    device = tree.leaves(obs)[0].device
    actions = []
    for rows in torch.arange(tree.count_rows(obs), device=device).split(ROWS_AT_ONCE):
        if cancelled():
            raise Cancelled
        info = {} if mask is None else {masks.KEY: mask[rows]}
        step = step_of(tree.take(obs, rows), torch.ones_like(rows, dtype=torch.bool), info)
        carry = tree.to_device(policy.initial(len(rows)), device)
        actions.append(policy.act(step, carry, explore=explore)[0].action)
    return tree.concatenate(*actions)
