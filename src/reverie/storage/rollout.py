"""The rollout buffer of on-policy agents, and its transitions as rows for advantages and minibatches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reverie.compile.control import pick, repeat
from reverie.core import masks, tree
from reverie.core.graphs import EAGER, Graphs
from reverie.core.protocols import State
from reverie.core.records import REMEMBERED, Decision, PaddedRollout, Rollout, Spec, Step
from reverie.core.returns import gae
from reverie.core.tree import Tree
from reverie.storage.table import Table, check_room, row_of, row_template

# Rows that are valued in one pass. More would only push a convolution's activations out of the cache.
NUMBERS_AT_ONCE = 2**21
NUMBERS_AT_ONCE_ON_A_GPU = 2**26
# The last pass is filled up with repeats, which several passes keep to a small fraction.
FEWEST_PASSES = 4
MOST_METRICS = 15


class RolloutStorage:
    """Holds a rollout. It is `full` at `decisions` valid rows over all slots, or once a slot has no room."""

    has_fixed_shapes = True

    def __init_subclass__(cls) -> None:
        # It may mean something else by `full` or `drain`.
        cls.has_fixed_shapes = vars(cls).get("has_fixed_shapes", False)

    def __init__(self, spec: Spec, decisions: int) -> None:
        self.spec = spec
        self.decisions = decisions
        # Row 0 comes from the previous rollout, and every decision may follow an episode's first row.
        self.rows = 2 * math.ceil(decisions / spec.num_envs) + 1
        template = row_template(spec)
        # A drained rollout is a second copy.
        check_room(template, 2 * self.rows, spec, f"A rollout of {decisions:,} steps", "Lower rollout_steps")
        self.table = Table(template, self.rows, spec.num_envs, spec.device, spec.storage_device)
        self.cursor = torch.ones(spec.num_envs, dtype=torch.int64, device=spec.device)
        self.valid_rows = torch.zeros_like(self.cursor)

    def add(self, decision: Decision, step: Step) -> None:
        places = self.table.place_if(step.ready, self.cursor)
        self.table.write(places, row_of(decision, step, self.spec.info_keys))
        self.cursor += step.ready
        self.valid_rows += step.ready & ~step.first

    def __len__(self) -> int:
        return int(self.valid_rows.sum())

    @property
    def full(self) -> bool:
        return bool(self.is_full())

    def is_full(self) -> Tensor:
        return (self.valid_rows.sum() >= self.decisions) | (self.cursor.max() >= self.rows)

    def room(self) -> int:
        """It cannot be full before the ticks of so many steps have passed."""
        rows = (self.rows - self.cursor.max()) * self.spec.num_envs
        return int(rows.minimum(self.decisions - self.valid_rows.sum()))

    def drain(self) -> Rollout:
        """Hand over the rows, and keep each slot's newest as the next row 0.

        In the result, `steps.ready` marks the rows that were written since the last drain.
        """
        return self._drain(Rollout, int(self.cursor.max()))

    def drain_padded(self) -> Rollout:
        return self._drain(PaddedRollout, self.rows)

    def _drain(self, kind: type[Rollout], length: int) -> Rollout:
        rows = tree.map_leaves(
            lambda flat: flat.unflatten(0, (length, -1)).to(self.spec.device, copy=True),
            self.table.leading(length),
        )
        written = torch.arange(length, device=self.spec.device).unsqueeze(1) < self.cursor
        written[0] = False
        newest = self.table.take(self.table.columns, self.table.place(self.cursor - 1))
        self.table.write(self.table.place(torch.zeros_like(self.cursor)), newest)
        self.cursor.fill_(1)
        self.valid_rows.zero_()
        decisions = Decision(rows.pop("action"), rows.pop("extras"))
        steps = Step(**rows, ready=written)
        return kind(steps=steps, decisions=decisions, valid=written & ~steps.first)

    def state_dict(self) -> State:
        columns = self.table.leading(int(self.cursor.max()))
        return {"columns": columns, "cursor": self.cursor, "valid_rows": self.valid_rows}

    def load_state_dict(self, state: State) -> None:
        self.table.load(state["columns"])
        self.cursor.copy_(state["cursor"])
        self.valid_rows.copy_(state["valid_rows"])


@dataclass(frozen=True)
class SingleRows:
    """Deals a rollout's rows one by one. An agent with memory has `Chunks` in its place."""

    def table(self, rollout: Rollout) -> dict[str, Tree]:
        """What a decision is made on, for each of the `T * N` rows."""
        obs = tree.map_leaves(lambda leaf: leaf.flatten(0, 1), rollout.steps.obs)
        mask = masks.mask_of(rollout.steps)
        return {"obs": obs, "mask": None if mask is None else masks.or_all(mask.flatten(0, 1))}

    def seen(self, table: dict[str, Tree]) -> dict[str, Tree]:
        """The `obs` and the `mask` of some rows of a table."""
        return table

    def in_order(self, rows: Tensor) -> Tensor:
        return rows.flatten()

    def fit(self, size: int) -> int:
        """The nearest size that a minibatch can have."""
        return size

    def shuffled(self, count: Tensor, most: int, epochs: int, size: int) -> Iterator[Tensor]:
        """Row numbers below `count`, which is at most `most`, in minibatches of exactly `size`.

        To fill them, each pass repeats or leaves out a few random rows.
        """
        parts = (count / size).round().long().clamp(min=1)
        for _ in repeat(epochs):
            order = torch.randperm(most, device=count.device)
            minibatches = tree.marked_first(order, order < count, -(-most // size) * size).view(-1, size)
            for number in repeat(parts):
                yield pick(minibatches, number)


class RolloutRows:
    """A column has `size` rows, whatever the rollout holds: its `count` transitions, and then repeats."""

    def __init__(self, rollout: Rollout, graphs: Graphs = EAGER, dealer: SingleRows | None = None) -> None:
        self.steps = rollout.steps
        self.decisions = rollout.decisions
        self.valid = rollout.valid
        self.dealer = dealer or SingleRows()
        self.table = self.dealer.table(rollout)
        self.size = rollout.most_transitions
        self.count = self.valid.sum()
        self.ends = self._places_of(self.valid, self.size)
        self.starts = self.ends - self.valid.shape[1]
        self._minibatch_graphs = graphs
        self.graphs = graphs if isinstance(rollout, PaddedRollout) else EAGER
        """Without padding their shapes vary, and each new shape would be recorded."""

    def at_ends(self, rows: Tree) -> Tree:
        """Of `[T, N, ...]` rows, those that end a transition. Such a row holds the transition's decision."""
        return tree.map_leaves(lambda leaf: leaf.flatten(0, 1).index_select(0, self.ends), rows)

    def at_starts(self) -> dict[str, Tree]:
        """The table's rows that the transitions were decided on."""
        return tree.take(self.table, self.starts)

    def without_repeats(self, columns: Tree) -> Tree:
        count = int(self.count)
        return tree.map_leaves(lambda column: column[:count], columns)

    def mean(self, column: Tensor) -> Tensor:
        is_real = torch.arange(self.size, device=column.device) < self.count
        return torch.where(is_real, column, 0.0).sum() / self.count

    def standardized(self, centred: Tensor, otherwise: Tensor) -> Tensor:
        """`centred` over its standard deviation. A single transition has none, and keeps `otherwise`."""
        variance = self.mean((centred - self.mean(centred)).square()) * self.count / (self.count - 1)
        return torch.where(self.count > 1, centred / (variance.sqrt() + 1e-8), otherwise)

    def explained_variance(self, value: Tensor, target: Tensor) -> Tensor:
        """1 for a perfect critic, and 0 for a constant one or where the targets do not vary."""
        left, whole = (self.mean((each - self.mean(each)).square()) for each in (target - value, target))
        return torch.where(whole > 0, 1 - left / whole, 0.0)

    def values(self, value_of: Callable[..., Tensor], *more: Tensor, width: tuple[int, ...] = ()) -> Tensor:
        """`[T, N]` values of the observations and masks that start or end a transition, and 0 elsewhere."""
        is_needed = self.valid | self.valid.roll(-1, dims=0)
        size = self.dealer.fit(min(rows_at_once(self.table["obs"]), max(self.size // FEWEST_PASSES, 32)))
        needed = self._places_of(is_needed, -(-is_needed.numel() // size) * size).view(-1, size)
        values = torch.zeros(is_needed.numel(), *width, device=needed.device)
        for number in repeat((is_needed.sum() + size - 1) // size):
            rows = pick(needed, number)
            seen = self.dealer.seen(tree.take(self.table, rows))
            values.index_copy_(0, rows, value_of(seen["obs"], seen["mask"], *tree.take(more, rows)).float())
        return values.view(*self.valid.shape, *width)

    @torch.no_grad()
    def advantages(
        self,
        value_of: Callable[[Tree], Tensor],
        scaled: Callable[[Tensor], Tensor],
        gamma: float,
        gae_lambda: float,
        standardize: bool = True,
    ) -> dict[str, Tensor]:
        """Each transition's `advantage` on the `scaled` rewards, value, `target` and decision's extras."""
        values = self.values(lambda obs, _: value_of(obs))
        rewards = scaled(self.steps.reward)
        advantage = self.at_ends(gae(rewards, self.steps.cont, values, self.valid, gamma, gae_lambda))
        value = values.flatten()[self.starts]
        target = advantage + value
        if standardize:
            advantage = self.standardized(advantage - self.mean(advantage), advantage)
        extras = {
            name: each for name, each in self.decisions.extras.items() if not name.startswith(REMEMBERED)
        }
        return {"advantage": advantage, "target": target, "value": value} | self.at_ends(extras)

    def run_epochs(
        self,
        step: Callable[[dict[str, Tree]], Any],
        columns: dict[str, Tensor],
        epochs: int,
        batch_size: int | None,
    ) -> Any:
        """Run `step` on shuffled minibatches of the columns, with `obs` and `mask`.

        Returns the means of its results if those are metrics, and otherwise the last result.
        """
        size = minibatch_size(self.size, batch_size)
        graphs = self._minibatch_graphs if size == batch_size else self.graphs
        rows = (self.table, self.starts, self.count, columns)
        how = {"dealer": self.dealer, "epochs": epochs, "size": self.dealer.fit(size)}
        return self.graphs.loop(_run_epochs, *rows, step=step, graphs=graphs, **how)

    def _places_of(self, marks: Tensor, size: int) -> Tensor:
        places = torch.arange(marks.numel(), device=marks.device).view_as(marks)
        return tree.marked_first(self.dealer.in_order(places), self.dealer.in_order(marks), size)


def _run_epochs(
    table: dict[str, Tree],
    starts: Tensor,
    count: Tensor,
    columns: dict[str, Tensor],
    *,
    step: Callable[[dict[str, Tree]], Any],
    graphs: Graphs,
    dealer: SingleRows,
    epochs: int,
    size: int,
) -> Any:
    sums = torch.zeros(1 + MOST_METRICS, device=count.device)
    for chosen in dealer.shuffled(count, len(starts), epochs, size):
        minibatch = dealer.seen(tree.take(table, starts.index_select(0, chosen))) | tree.take(columns, chosen)
        result = graphs.update(step, minibatch)
        if isinstance(result, dict):
            sums[0] += 1
            sums[1 : 1 + len(result)] += torch.stack([value.float() for value in result.values()])
    return dict(zip(result, sums[1:] / sums[0], strict=False)) if isinstance(result, dict) else result


def rows_at_once(obs: Tree) -> int:
    leaves = tree.leaves(obs)
    row_size = sum(leaf[0].numel() for leaf in leaves)
    if not leaves[0].is_cpu:
        return min(max(NUMBERS_AT_ONCE_ON_A_GPU // row_size, 64), 65_536)
    return min(max(NUMBERS_AT_ONCE // row_size, 64), 4096)


def minibatch_size(rows: int, batch_size: int | None) -> int:
    """Rows that make only one minibatch are taken whole."""
    return rows if batch_size is None or round(rows / batch_size) <= 1 else batch_size
