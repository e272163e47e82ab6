"""Prioritised replay (Schaul et al. 2016): transitions with larger errors are drawn more often."""

import math

import torch
from torch import Tensor

from reverie.core.counters import Counters
from reverie.core.protocols import State
from reverie.core.records import Decision, Spec, Step, Transitions
from reverie.core.schedules import Schedule
from reverie.storage.replay import Replay

# So that a transition which was once predicted exactly can still be drawn.
SMALLEST_PRIORITY = 1e-6
# A weight this far above the highest so far is an outlier's. It would leave no draws for the others.
MOST_GROWTH = 30.0
USUAL_ALPHA, USUAL_BETA = 0.5, 0.4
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


class PrioritizedReplay(Replay):
    """Draws in proportion to priority ** alpha. A new transition has the highest priority seen so far.

    A batch's weights are (its least probability / a row's probability) ** beta.

    `alpha`: By default the agent's `priority_alpha`, or 0.5.
    `beta`: By default the agent's `priority_beta`, or 0.4.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        capacity: int | None = None,
        alpha: float | None = None,
        beta: float | None = None,
    ) -> None:
        super().__init__(spec, capacity=capacity)
        self.given = {"alpha": alpha, "beta": beta}
        """A flow fills in what is None from the agent's options."""
        self.alpha = USUAL_ALPHA if alpha is None else alpha
        self.beta = torch.tensor(float(USUAL_BETA if beta is None else beta), device=spec.device)
        self.beta_schedule: Schedule | None = None
        # The table's spare entry is a leaf too, and always has the weight 0.
        self.tree = SumTree(self.table.spare + 1, spec.device)
        self.highest = torch.ones((), device=spec.device)

    def add(self, decision: Decision, step: Step) -> None:
        added = self.table.place_if(step.ready, self.written % self.ring)
        super().add(decision, step)
        # The row that is now the oldest has lost the row before it, and so ends no transition.
        oldest = self.table.place((self.written - self.held).clamp(min=0) % self.ring)
        weights = torch.where(step.ready & ~step.first, self.highest, 0.0)
        self.tree.set(torch.cat([added, oldest]), torch.cat([weights, torch.zeros_like(weights)]))

    def step_schedules(self, counters: Counters) -> None:
        if self.beta_schedule is not None:
            self.beta.fill_(self.beta_schedule.as_tensor(counters))

    def sample(self, n: int, n_step: int = 1) -> Transitions:
        slots, rows = self.draw(n)
        batch = self.transitions_at(slots, rows, n_step)
        batch.index, weights = self.weights_at(slots, rows)
        batch.weight = self.corrections(weights)
        return batch

    def draw(self, n: int) -> tuple[Tensor, Tensor]:
        places = self.tree.draw(n)
        slots = places % self.spec.num_envs
        newest = self.written.index_select(0, slots) - 1
        return slots, newest - (newest - places // self.spec.num_envs) % self.ring

    def weights_at(self, slots: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The `index` of the transitions that end in these rows, and their priorities ** alpha."""
        index = self._place(slots, rows)
        return index, self.tree.weights[index]

    def corrections(self, weights: Tensor) -> Tensor:
        return (weights.min() / weights) ** self.beta

    def reprioritize(self, index: Tensor, errors: Tensor) -> None:
        """Set the priorities of a batch's `index`, before anything else is added."""
        # An error that is not finite stops the run when the cycle ends. Until then the tree must work.
        weights = errors.abs().nan_to_num(1.0, posinf=1.0).clamp(SMALLEST_PRIORITY, 1e20) ** self.alpha
        # If all of a batch is that large, the errors' scale has changed.
        limit = MOST_GROWTH * self.highest.maximum(weights.min())
        self.highest.clamp_(min=torch.where(weights <= limit, weights, 0.0).max())
        self.tree.set(index, weights.minimum(limit))

    def state_dict(self) -> State:
        state = super().state_dict()
        filled = len(state["columns"]["reward"])
        return state | {"priorities": self.tree.weights[:filled], "highest": self.highest}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.highest.copy_(state["highest"])
        self.tree.fill(state["priorities"])
