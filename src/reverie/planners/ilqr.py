"""Iterative LQR with bounded actions (Tassa et al. 2012 and 2014), for every slot at once."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from reverie.core import tree
from reverie.core.options import Options, option
from reverie.core.records import Prediction
from reverie.core.tree import Tree
from reverie.planners.base import Planner, SmoothNoise
from reverie.planners.lookahead import Lookahead
from reverie.planners.smooth import SmoothModel

# The last leaves a plan as it is, so that an iteration never makes it worse.
STEP_SIZES = (1.0, 0.6, 0.35, 0.2, 0.1, 0.03, 0.01, 0.0)
GUESS_KNOTS = 4
# Standard deviations of the last search's rounds, with actions scaled to -1..1.
POLISH_STDS = (0.4, 0.1)
POLISH_CANDIDATES = 32
DAMPING_FACTOR = 10.0
LEAST_DAMPING_AFTER_FAILURE = 0.1
MOST_QP_PASSES = 8


class ILQRPlannerConfig(Options):
    iterations: int = option(2, "Backward passes, each with a line search.", low=1, high=1000)
    guesses: int = option(
        32, "Smooth random plans that compete with the warm start to be the initial plan.", low=0, high=4096
    )
    damping: float = option(
        1e-5, "Initial Levenberg-Marquardt regularisation, relative to the cost's size.", above=0
    )
    polish: bool = option(True, "End with a random search that varies only the first action.")


@dataclass
class Trajectory:
    """Rollouts as `[horizon, rollouts, ...]`. A state is the one in which its action is taken."""

    states: Tensor
    units: Tensor
    reward: Tensor
    cont: Tensor


class IterativeLQR(Planner):
    """Backward passes with bounds on the actions, and a line search (Tassa et al. 2012, 2014)."""

    Config = ILQRPlannerConfig
    config: ILQRPlannerConfig

    def __init__(self, lookahead: Lookahead, config: ILQRPlannerConfig | None = None) -> None:
        super().__init__(lookahead, config)
        self.smooth = SmoothModel(lookahead, "ilqr")
        self.noise = SmoothNoise(lookahead.horizon, GUESS_KNOTS)
        self.rollouts = max(self.config.guesses + 1, len(STEP_SIZES))
        self.step_sizes = nn.Buffer(torch.tensor(STEP_SIZES).view(-1, 1), persistent=False)

    def plan(self, state: Tree, guess: Tensor) -> Tensor:
        start = tree.flatten_rows(state)
        others = self.noise(self.config.guesses, self.lookahead.width).expand(len(guess), -1, -1, -1)
        candidates = torch.cat([guess.unsqueeze(1), others], dim=1).clamp(-1, 1)
        path, _ = self._best_rollout(start, candidates.permute(2, 0, 1, 3))
        damping = torch.full_like(start[:, :1, None], self.config.damping)
        for _ in range(self.config.iterations):
            gains = self._backward_pass(path, damping)
            trials = path.units.unsqueeze(2) + self.step_sizes * gains[..., -1].unsqueeze(2)
            feedback = (gains[..., :-1] / self.smooth.state_std).mT
            path, chosen = self._best_rollout(start, trials, (path.states.unsqueeze(2), feedback))
            failed = (chosen == len(STEP_SIZES) - 1).view_as(damping)
            raised = (damping * DAMPING_FACTOR).clamp(min=LEAST_DAMPING_AFTER_FAILURE)
            damping = torch.where(failed, raised, damping / DAMPING_FACTOR)
            damping = damping.clamp(1e-8, 1e6)
        for std in POLISH_STDS if self.config.polish else ():
            path = self._polished(start, path, feedback, std)
        return path.units.transpose(0, 1).nan_to_num()

    def _polished(self, start: Tensor, path: Trajectory, feedback: Tensor, std: float) -> Trajectory:
        """All steps share one line search, which at a kink in the reward may overshoot the first."""
        trials = path.units.unsqueeze(2).repeat(1, 1, POLISH_CANDIDATES, 1)
        trials[0, :, 1:] += std * torch.randn_like(trials[0, 0, 1:])
        return self._best_rollout(start, trials, (path.states.unsqueeze(2), feedback))[0]

    def _best_rollout(
        self, start: Tensor, trials: Tensor, tracking: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Trajectory, Tensor]:
        """Roll out `[horizon, slots, count, width]` plans, tracking a trajectory with its feedback gains."""
        horizon, slots, count, _ = trials.shape
        state = start.repeat_interleave(count, dim=0)
        states, actions, predictions = [], [], []
        for step, units in enumerate(trials):
            if tracking is not None:
                offset = state.view(slots, count, -1) - tracking[0][step]
                units = torch.baddbmm(units, offset, tracking[1][step]).clamp_(-1, 1)
            states.append(state)
            actions.append(units.flatten(0, 1))
            predictions.append(self.smooth(state, actions[-1]))
            state = predictions[-1].state
        joined: Prediction = tree.concatenate(*predictions)
        chosen = self.lookahead.score(joined).view(slots, count).argmax(1)
        rows = chosen + count * torch.arange(slots, device=chosen.device)
        reward, cont = joined.reward.view(horizon, -1), joined.cont.view(horizon, -1)
        every = Trajectory(torch.stack(states), torch.stack(actions), reward, cont)
        return tree.map_leaves(lambda leaf: leaf[:, rows].nan_to_num(0.0, 0.0, 0.0), every), chosen

    def _backward_pass(self, path: Trajectory, damping: Tensor) -> Tensor:
        """`[horizon, slots, width, states + 1]` gains, on the state's offset from the path and then on 1.

        With that 1 as part of the state, each step's cost is one matrix, and so is the cost to go.
        """
        size = self.smooth.size + 1
        dynamics, costs = self._quadratic_problem(path)
        extra = damping * torch.eye(self.lookahead.width, device=damping.device)
        keep_state = torch.eye(size, device=damping.device).expand(len(damping), -1, -1)
        low, high = (-1 - path.units).unsqueeze(3), (1 - path.units).unsqueeze(3)
        to_go = torch.zeros_like(keep_state)
        gains = []
        for step in reversed(range(len(costs))):
            total = torch.baddbmm(costs[step], dynamics[step].mT, torch.bmm(to_go, dynamics[step]))
            by_action = total[:, size:]
            gains.append(
                bounded_gains(by_action[:, :, size:] + extra, by_action[:, :, :size], low[step], high[step])
            )
            closed_loop = torch.cat([keep_state, gains[-1]], dim=1)
            to_go = torch.bmm(closed_loop.mT, torch.bmm(total, closed_loop))
        return torch.stack(gains[::-1]).nan_to_num(0.0, 0.0, 0.0)

    def _quadratic_problem(self, path: Trajectory) -> tuple[Tensor, Tensor]:
        """Each step's dynamics, with the discount inside, and its cost, over [state, 1, action]."""
        horizon, slots = path.reward.shape
        size = self.smooth.size
        discount = self.lookahead.gamma * path.cont
        ahead = [torch.zeros_like(discount[0])]
        for step in range(horizon - 1, 0, -1):
            ahead.append(torch.addcmul(path.reward[step], discount[step], ahead[-1]))
        future_return = self.lookahead.gamma * torch.stack(ahead[::-1]).flatten()
        found = self.smooth.expand(path.states.flatten(0, 1), path.units.flatten(0, 1), future_return)
        inputs = found.gradient.shape[1]
        costs = functional.pad(found.hessian, (0, 1, 0, 1))
        costs[:, :-1, -1] = costs[:, -1, :-1] = found.gradient
        dynamics = functional.pad(found.jacobian, (0, 1, 0, 1))
        dynamics[:, -1, -1] = 1
        order = [*range(size), inputs, *range(size, inputs)]
        costs = costs[:, order][:, :, order].unflatten(0, (horizon, slots))
        dynamics = dynamics[:, :, order].unflatten(0, (horizon, slots)) * discount.sqrt()[:, :, None, None]
        # In units of its own size, so that damping means the same whatever the reward's units.
        return dynamics, costs / (costs.abs().amax((2, 3), keepdim=True).mean(0) + 1e-30)


def bounded_gains(curvature: Tensor, slopes: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The box QP: minimise u'Cu / 2 + u'S [x, 1] over low <= u <= high at x = 0, by a primal-dual active set.

    Takes `[B, m, m]`, `[B, m, n + 1]` and two of `[B, m, 1]`. Returns `[B, m, n + 1]` gains G, with
    u = G [x, 1]. An action that rests on a bound gets no feedback.
    """
    actions = curvature.shape[1]
    if actions == 1:
        gains = -slopes / curvature
        step = gains[:, :, -1:]
        bounded = step.clamp(low, high)
        return torch.cat([gains[:, :, :-1] * (bounded == step), bounded], dim=2)
    identity = torch.eye(actions, dtype=curvature.dtype, device=curvature.device)
    diagonal = curvature.diagonal(dim1=1, dim2=2).unsqueeze(2)
    gains = -torch.linalg.solve_ex(curvature, slopes)[0]
    held = torch.zeros_like(low, dtype=torch.bool)
    for _ in range(MOST_QP_PASSES):
        step = gains[:, :, -1:]
        wanted = step - torch.baddbmm(slopes[:, :, -1:], curvature, step) / diagonal
        bounded = wanted.clamp(low, high)
        now_held = bounded != wanted
        if not ((now_held != held) | (now_held & ~torch.isclose(bounded, step, atol=1e-5))).any():
            break
        held = now_held
        # The equation of an action that is held says only that it lies on its bound.
        on_bound = torch.nn.functional.pad(bounded, (slopes.shape[2] - 1, 0))
        gains = torch.linalg.solve_ex(
            torch.where(held, identity, curvature), torch.where(held, on_bound, -slopes)
        )[0]
    return torch.cat([gains[:, :, :-1], gains[:, :, -1:].clamp(low, high)], dim=2)
