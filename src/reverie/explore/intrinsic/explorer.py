"""A run's bonuses together: it scores transitions, and keeps their networks and statistics up to date."""

import copy

import torch
from torch import Tensor, nn

from reverie.core import tree
from reverie.core.devices import check_fits, in_fp32
from reverie.core.errors import ReverieError
from reverie.core.parts import Part
from reverie.core.protocols import State
from reverie.core.records import EPISODIC, Metrics, Moves, Step
from reverie.core.schedules import Schedule
from reverie.core.status import Status
from reverie.explore.intrinsic.base import Adaptive, Bonus, Centred, Senses
from reverie.nets.outliers import LARGEST

# Beside a task whose normalised returns are near 1.
USUAL_WEIGHT = 0.05
# The networks learn from each real step about this often, however many updates the agent takes.
REUSE = 2
MINIBATCH = 128
ROWS_AT_ONCE = 4096
# Stored embeddings go stale when the inputs' scaling moves. So it moves only when the run has grown so much.
RESCALING_GROWTH = 1.1


class Explorer(nn.Module):
    def __init__(self, choice: Part, senses: Senses, reward_free: bool) -> None:
        super().__init__()
        self.inputs = senses.inputs
        self.latest_inputs = copy.deepcopy(senses.inputs)
        self.names = [member.short_name for member in choice.members]
        self.bonuses = [member.build_a(Bonus, senses) for member in choice.members]
        self.registered = nn.ModuleList(self.bonuses)
        self.moments = nn.ModuleList(Centred() for _ in self.bonuses)
        usual = Schedule.constant(USUAL_WEIGHT) if reward_free else Schedule("linear", USUAL_WEIGHT, 0.0)
        self.weights = [bonus.config.weight or usual for bonus in self.bonuses]
        self.adaptive = [module for module in self.modules() if isinstance(module, Adaptive)]
        self.seen = 0
        self.rescaled_at = 0
        self.learned = 0

    @property
    def wants_real_moves(self) -> bool:
        return self.learned + MINIBATCH <= REUSE * self.seen

    @torch.no_grad()
    def observe(self, steps: Step) -> None:
        """Take in real `[T, N]` steps, each of them once."""
        self.latest_inputs.observe(steps)
        obs = tree.map_leaves(lambda leaf: leaf[steps.ready], steps.obs)
        if not (count := tree.count_rows(obs)):
            return
        self.seen += count
        if self.seen >= RESCALING_GROWTH * self.rescaled_at:
            self.rescaled_at = self.seen
            self.inputs.load_state_dict(self.latest_inputs.state_dict())
            for part in self.adaptive:
                part.refresh_embeddings()
        for part in self.adaptive:
            part.observe(obs)

    def score(self, moves: Moves, status: Status, *, real: bool) -> tuple[Tensor, Metrics]:
        """The sum of the weighted bonuses. Real transitions then update the statistics and the networks."""
        if not self.seen:
            raise ReverieError("A bonus needs a flow that shows it the real steps, by `observe`.")
        if self.training != real:
            self.train(real)
        metrics: Metrics = {}
        total = torch.zeros(len(moves), device=moves.device)
        # Distances between near states need every digit.
        with in_fp32(moves.device):
            for index, name in enumerate(self.names):
                raw = self.raw(index, moves)
                total.add_(self.moments[index](raw), alpha=self.weights[index](status))
                metrics[f"bonus/{name}"] = raw.mean()
            if real:
                metrics |= self._learn(moves)
        return total, metrics | {"bonus": total.abs().mean()}

    @torch.no_grad()
    def raw(self, index: int, moves: Moves) -> Tensor:
        bonus = self.bonuses[index]
        parts = [moves[start : start + ROWS_AT_ONCE] for start in range(0, len(moves), ROWS_AT_ONCE)]
        name = self.names[index]
        lifelong = torch.cat([_one_each(bonus.lifelong(part), len(part), name) for part in parts])
        return lifelong.clamp(-LARGEST, LARGEST) * moves.episodic.get(EPISODIC + name, 1.0)

    def _learn(self, moves: Moves) -> Metrics:
        losses: Metrics = {}
        rows_due = min(REUSE * self.seen - self.learned, REUSE * max(len(moves), MINIBATCH))
        for _ in range(rows_due // MINIBATCH):
            minibatch = tree.take(moves, torch.randint(len(moves), (MINIBATCH,), device=moves.device))
            self.learned += MINIBATCH
            with torch.enable_grad():
                for part in self.adaptive:
                    losses |= part.learn(minibatch)
        return {f"bonus/{name}": loss for name, loss in losses.items()}

    def get_extra_state(self) -> State:
        return {"seen": self.seen, "rescaled_at": self.rescaled_at, "learned": self.learned}

    def set_extra_state(self, state: State) -> None:
        self.seen = state["seen"]
        self.rescaled_at = state["rescaled_at"]
        self.learned = state["learned"]


class Novelty:
    """The episodic memories of one env's slots. It scores each tick, for a storage to keep.

    An entry with no axis is a statistic of the whole run. In imagination it is that of the `real` env.
    """

    def __init__(
        self,
        explorer: Explorer,
        slots: int,
        decisions: int | None,
        device: torch.device,
        real: "Novelty | None" = None,
    ) -> None:
        self._real = real
        longest = None if decisions is None else decisions + 1
        self._bonuses = dict(zip(explorer.names, explorer.bonuses, strict=True))
        self.memories = {}
        for name, bonus in self._bonuses.items():
            size = slots * sum(leaf.nbytes for leaf in bonus.initial(1, longest).values())
            check_fits(size, device, f"The episodic memory of {name}", "Lower its memory, or num_envs.")
            if memory := bonus.initial(slots, longest):
                self.memories[name] = tree.to_device(memory, device)

    @torch.no_grad()
    def __call__(self, step: Step) -> dict[str, Tensor]:
        scores = {}
        for name, memory in self.memories.items():
            if self._real is not None:
                memory |= {
                    key: each.clone() for key, each in self._real.memories[name].items() if not each.dim()
                }
            score = self._bonuses[name].episodic(step, memory)
            scores[EPISODIC + name] = _one_each(score, len(step.ready), name)
        return scores

    def state_dict(self) -> State:
        return dict(self.memories)

    def load_state_dict(self, state: State) -> None:
        tree.map_leaves(Tensor.copy_, self.memories, state)


def _one_each(values: Tensor, rows: int, name: str) -> Tensor:
    if values.shape not in ((), (rows,)):
        raise ReverieError(f"The bonus {name} must give the shape ({rows},), not {tuple(values.shape)}.")
    return values.expand(rows)
