"""Batches for an agent with memory. Their rows are transitions, as ever, but each `obs` is a `History`.

So a loss needs no mask and no time axis: rows that end no transition are remembered, and never learned from.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from reverie.compile.control import pick, repeat
from reverie.core import tree
from reverie.core.errors import ReverieError
from reverie.core.protocols import declares
from reverie.core.records import REMEMBERED, History, Rollout, Spec, Transitions
from reverie.core.tree import Tree
from reverie.nets.actions import ActionFeatures
from reverie.storage.prioritized import PrioritizedReplay
from reverie.storage.replay import Replay
from reverie.storage.rollout import SingleRows


@dataclass(frozen=True)
class Chunks(SingleRows):
    """Deals a rollout slot after slot, in runs of `length` rows.

    Each row holds the state that the acting memory had before it. So a chunk may start anywhere, and go on
    into the next slot or episode: wherever a row does not follow the one before, its own state is taken.
    """

    length: int
    actions: ActionFeatures

    def table(self, rollout: Rollout) -> dict[str, Tree]:
        table = super().table(rollout)
        rows, slots = rollout.valid.shape
        numbers = torch.arange(slots * (rows + 1), device=rollout.valid.device).view(slots, -1)[:, :rows].T
        extras = rollout.decisions.extras
        stored = {
            name.removeprefix(REMEMBERED): extras[name] for name in extras if name.startswith(REMEMBERED)
        }
        past = {"action": rollout.decisions.action, "first": rollout.steps.first, "states": stored}
        return table | tree.map_leaves(lambda leaf: leaf.flatten(0, 1), past | {"number": numbers})

    def in_order(self, rows: Tensor) -> Tensor:
        return rows.T.flatten()

    def fit(self, size: int) -> int:
        return max(round(size / self.length), 1) * self.length

    def seen(self, table: dict[str, Tree]) -> dict[str, Tree]:
        count = len(table["first"])
        mask, rows = table["mask"], None
        if count % self.length:
            places = torch.arange(count + -count % self.length, device=table["first"].device)
            table, rows = tree.take(table, places.clamp(max=count - 1)), places[:count]
        first = table["first"].unsqueeze(1)
        number = table["number"].view(-1, self.length)
        follows = functional.pad(number.diff(dim=1) == 1, (1, 0))
        history = History(
            obs=table["obs"],
            previous_action=torch.where(first, 0.0, self.actions(table["action"])),
            restarts=~follows | first.view_as(follows),
            states={name: torch.where(first, 0.0, state) for name, state in table["states"].items()},
            rows=rows,
        )
        return {"obs": history, "mask": mask}

    def shuffled(self, count: Tensor, most: int, epochs: int, size: int) -> Iterator[Tensor]:
        """Each pass cuts the rows at other places, so that every two neighbours share some chunk."""
        device = count.device
        parts = (count / size).round().long().clamp(min=1)
        chunks = (count + self.length - 1) // self.length
        each, most_chunks = size // self.length, -(-most // self.length)
        for _ in repeat(epochs):
            order = torch.randperm(most_chunks, device=device)
            order = tree.marked_first(order, order < chunks, -(-most_chunks // each) * each)
            starts = order * self.length + torch.randint(self.length, (1,), device=device)
            rows = (starts.unsqueeze(1) + torch.arange(self.length, device=device)) % count
            for number in repeat(parts):
                yield pick(rows.view(-1, size), number)


class ReplayedSequences:
    """Draws runs of `length` rows from a replay, each after `burn_in` more that only warm the memory up.

    A run lies at a random offset around a transition that the replay draws. With priorities, its chance is
    then the sum of those of its transitions, and each of them gets a new priority from its own error.
    """

    def __init__(self, spec: Spec, length: int, burn_in: int) -> None:
        self.length = length
        self.burn_in = burn_in
        self.actions = ActionFeatures(spec.action_space).to(spec.device)

    def sample(self, *, replay: Replay, n: int, n_step: int = 1) -> Transitions:
        """`n` transitions. Where the runs hold fewer, the first ones come twice."""
        device = replay.spec.device
        count = -(-n // self.length)
        lead = self.burn_in + 1
        span = lead + self.length + n_step - 1
        slots, drawn = replay.draw(count)
        starts = drawn - torch.randint(self.length, (count,), device=device) - lead
        steps, is_held = replay.rows_from(slots, starts, span)
        first = steps["first"].view_as(is_held)
        has_past = is_held & functional.pad(is_held[:, :-1], (1, 0)) & ~first
        is_learned = has_past[:, lead : lead + self.length]

        numbers = torch.arange(count * self.length, device=device)
        chosen = tree.marked_first(numbers, is_learned.flatten(), n)
        runs, ends = chosen // self.length, chosen % self.length + lead
        batch = replay.transitions_at(slots[runs], starts[runs] + ends, n_step)
        if isinstance(replay, PrioritizedReplay):
            index, weights = replay.weights_at(
                slots[:, None], starts[:, None] + lead + numbers[: self.length]
            )
            means = torch.where(is_learned, weights, 0.0).sum(1) / is_learned.sum(1)
            batch.index, batch.weight = index.flatten()[chosen], replay.corrections(means)[runs]

        previous_action = torch.where(first.view(-1, 1), 0.0, self.actions(steps["action"]))
        history = History(obs=steps["obs"], previous_action=previous_action, restarts=~has_past)
        before = runs * span + ends - 1
        batch.obs = replace(history, rows=before)
        batch.next_obs = replace(history, rows=before + batch.valid.sum(1))
        return batch


def check_gives_sequences(storage: Any) -> None:
    if declares(storage, "relabels_goals"):
        raise ReverieError(
            "A memory does not work with hindsight replay, which changes the goal of single transitions. "
            "Use frame_stack and action_history."
        )
    if not isinstance(storage, Replay) or type(storage).sample not in (
        Replay.sample,
        PrioritizedReplay.sample,
    ):
        raise ReverieError(
            f"memory learns from sequences of a reverie.Replay, and not from {type(storage).__name__}.sample."
        )
