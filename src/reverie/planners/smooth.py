"""A model as a smooth function of one vector, and its derivatives."""

from dataclasses import dataclass

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from reverie.core import spaces, tree
from reverie.core.errors import ReverieError
from reverie.core.records import Prediction
from reverie.core.seeding import forked
from reverie.core.tree import Tree
from reverie.nets.actions import BoxScale
from reverie.planners.lookahead import Lookahead


@dataclass
class Expansion:
    """Derivatives for each row, by its state (in standard deviations of the data) and then its action."""

    jacobian: Tensor
    """`[rows, states, states + actions]`"""
    gradient: Tensor
    """Of the cost, which is minus the reward."""
    hessian: Tensor
    """With its negative curvature removed: a learned cost is not convex."""


class SmoothModel(nn.Module):
    """The mean over the members, between flat states. Refuses what has no derivatives."""

    def __init__(self, lookahead: Lookahead, planner: str) -> None:
        super().__init__()
        self._lookahead = (lookahead,)
        spec = lookahead.world.spec
        paths, leaves = zip(*spaces.leaves(spec.action_space), strict=True)
        if not all(isinstance(leaf, Box) and leaf.dtype.kind == "f" for leaf in leaves):
            raise ReverieError(
                f"The planner '{planner}' needs Box actions of floats, not {spec.action_space}. "
                "Use 'cem', 'mppi' or 'random-shooting'."
            )
        self.paths = list(paths)
        self.scales = nn.ModuleList(BoxScale(leaf) for leaf in leaves)
        self._action_sizes = [leaf.low.size for leaf in leaves]
        with torch.no_grad(), forked(torch.device("cpu")):
            blank = spaces.blank(spec.observation_space, 1, torch.device("cpu"))
            self._like = tree.clone(lookahead.world.encode(blank))
        self.size = tree.flatten_rows(self._like).shape[1]
        self._is_flat = isinstance(self._like, Tensor) and self._like.dim() == 2
        if fault := self._find_fault():
            raise ReverieError(
                f"The planner '{planner}' needs a differentiable model, and with "
                f"{type(lookahead.world.model).__name__} {fault}. Use 'cem', 'mppi' or 'random-shooting'."
            )

    @property
    def state_std(self) -> Tensor:
        return self._lookahead[0].world.state_extent.deviation

    def forward(self, state: Tensor, units: Tensor) -> Prediction:
        world = self._lookahead[0].world
        members = world.members
        state = state if self._is_flat else tree.unflatten_rows(state, self._like)
        prediction = world.predict_members(tree.tile(state, members), tree.tile(self._action(units), members))
        if not self._is_flat:
            prediction = Prediction(**vars(prediction) | {"state": tree.flatten_rows(prediction.state)})
        if members == 1:
            return prediction
        return tree.map_leaves(lambda leaf: leaf.unflatten(0, (members, -1)).mean(0), prediction)

    def expand(self, state: Tensor, units: Tensor, ahead: Tensor) -> Expansion:
        """`ahead` is the return that follows each row, which a termination would lose."""
        size = self.size
        scale = torch.cat([self.state_std, torch.ones_like(units[0])])
        point = torch.cat([state, units], dim=1)

        def cost(shift: Tensor) -> tuple[Tensor, Tensor]:
            moved = torch.addcmul(point, shift, scale)
            prediction = self(moved[:, :size], moved[:, size:])
            return -(prediction.reward + prediction.cont * ahead).sum(), prediction.state

        def state_and_gradient(shift: Tensor) -> tuple[Tensor, Tensor]:
            gradient, following = torch.func.grad(cost, has_aux=True)(shift)
            # Rows do not depend on each other, so the derivative of their sum holds that of each.
            return torch.cat([following / self.state_std, gradient], dim=1).sum(0), gradient

        derivatives, gradient = torch.func.jacrev(state_and_gradient, has_aux=True)(torch.zeros_like(point))
        derivatives = derivatives.transpose(0, 1).nan_to_num(0.0, 0.0, 0.0)
        hessian = derivatives[:, size:]
        # mps has no kernel for it, and CUDA's waits for the host anyway.
        levels, directions = torch.linalg.eigh(((hessian + hessian.mT) / 2).cpu())
        convex = (directions * levels.clamp(min=0).unsqueeze(1) @ directions.mT).to(hessian.device)
        return Expansion(derivatives[:, :size], gradient.nan_to_num(0.0, 0.0, 0.0), convex)

    def _action(self, units: Tensor) -> Tree:
        """Not clipped, since an action on its bound still has a derivative."""
        columns = [units] if len(self.paths) == 1 else units.split(self._action_sizes, dim=1)
        actions = [
            torch.addcmul(scale.center, own, scale.half_range).view(-1, *scale.action_shape)  # type: ignore[arg-type, misc]
            for scale, own in zip(self.scales, columns, strict=True)
        ]
        return spaces.assemble(self.paths, actions)

    def _find_fault(self) -> str | None:
        space = self._lookahead[0].world.spec.observation_space
        for path, leaf in spaces.leaves(space):
            if not isinstance(leaf, Box) or leaf.dtype.kind != "f":
                return f"{spaces.label('the observation', path)} is {leaf}, which changes in steps"
        state = tree.flatten_rows(self._like).requires_grad_()
        units = torch.zeros(1, self._lookahead[0].width, requires_grad=True)
        try:
            with torch.enable_grad(), forked(torch.device("cpu")):
                prediction = self(state, units)
                if not prediction.state.requires_grad:
                    return "the next state has no gradient"
                if not (prediction.reward.requires_grad or prediction.cont.requires_grad):
                    return "the reward has no gradient"
                self.expand(state.detach(), units.detach(), torch.zeros(1))
        except (RuntimeError, ReverieError) as error:
            return f"taking a derivative failed ({str(error).rstrip('.')})"
        return None
