"""Hindsight experience replay (Andrychowicz et al. 2017): what an episode reached stands in for its goal."""

from typing import Any, Literal

import torch
from torch import Tensor

from reverie.core import masks, tree
from reverie.core.errors import ReverieError, warn
from reverie.core.records import Decision, Spec, Step, Transitions
from reverie.storage.goals import ACHIEVED, DESIRED, GoalFunction, check_goal_env
from reverie.storage.prioritized import PrioritizedReplay
from reverie.storage.replay import Replay

Strategy = Literal["future", "final", "episode"]


class Hindsight(Replay):
    """A replay that gives transitions a goal that their own episode achieved, with its rewards and endings.

    `strategy`: That goal is of a later state (`future`), of the newest (`final`), or of any (`episode`).
    `share`: The fraction of the transitions that get one, from 0 to 1.
    """

    relabels_goals = True

    def __init__(
        self, spec: Spec, *, capacity: int | None = None, strategy: Strategy = "future", share: float = 0.8
    ) -> None:
        check_goal_env(spec)
        if not 0 <= share <= 1:
            raise ReverieError(f"storage.share must be at least 0 and at most 1, not {share}.")
        super().__init__(spec, capacity=capacity)
        self.table.add_column("began", like=self.written)
        self.strategy = strategy
        self.share = share
        self._reward = GoalFunction(spec.goals.compute_reward, "compute_reward")
        terminated = getattr(spec.goals, "compute_terminated", None)
        self._terminated = None if terminated is None else GoalFunction(terminated, "compute_terminated")
        self._has_warned = False

    def add(self, decision: Decision, step: Step) -> None:
        """Each row notes where its episode began. Where that ends is noted in a ring of episodes."""
        table = self.table
        before = table.columns["began"].index_select(0, table.place((self.written - 1) % self.ring))
        began = torch.where(step.first, self.written, before)
        table.write(table.place_if(step.ready, self.written % self.ring), {"began": began})
        table.write(table.place_if(step.ready, self._episode(step) % self.ring), {"reached": self.written})
        super().add(decision, step)

    def _episode(self, step: Step) -> Tensor:
        """The number of each slot's episode: every earlier first row is a row that ends no transition."""
        return self.written - self.transitions - 1 + step.first.long()

    def transitions_at(self, slots: Tensor, rows: Tensor, n_step: int) -> Transitions:
        batch = super().transitions_at(slots, rows, n_step)
        chosen = torch.rand(len(rows), device=rows.device) < self.share
        goal_places = self._place(slots, self._goal_rows(slots, rows))
        goal = self.table.take(self.table.columns["obs"][ACHIEVED], goal_places)
        reward, cont = self._outcomes(batch, slots, rows, goal)
        batch.reward = tree.select(chosen, reward, batch.reward)
        batch.cont = tree.select(chosen, cont, batch.cont)
        shown = goal.unsqueeze(1) if self.spec.frame_stack > 1 else goal
        for obs in (batch.obs, batch.next_obs):
            obs[DESIRED] = torch.where(
                tree.per_row(chosen, shown), shown.to(obs[DESIRED].dtype), obs[DESIRED]
            )
        return batch

    def _goal_rows(self, slots: Tensor, rows: Tensor) -> Tensor:
        columns = self.table.columns
        places = self._place(slots, rows)
        episode = rows - columns["ordinal"].index_select(0, places)
        newest = columns["reached"].index_select(0, self._place(slots, episode))
        if self.strategy == "final":
            return newest
        earliest = rows
        if self.strategy == "episode":
            oldest_held = self.written.index_select(0, slots) - self.held
            earliest = torch.maximum(columns["began"].index_select(0, places) + 1, oldest_held)
        return earliest + torch.randint_like(rows, 2**62) % (newest - earliest + 1)

    def _outcomes(
        self, batch: Transitions, slots: Tensor, rows: Tensor, goal: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each window's rewards and `cont` under its new goal. What no goal explains (a crash) stays."""
        columns = self.table.columns
        length = batch.valid.shape[1]
        ahead = rows.unsqueeze(1) + torch.arange(length, device=rows.device) * batch.valid
        window = self._place(slots.unsqueeze(1), ahead).flatten()
        achieved, desired = self.table.take((columns["obs"][ACHIEVED], columns["obs"][DESIRED]), window)
        info = tree.take({key: value for key, value in columns["info"].items() if key != masks.KEY}, window)
        goals = torch.cat([desired, goal.repeat_interleave(length, dim=0).to(desired.dtype)])
        arguments = (tree.tile(achieved, 2), goals, tree.tile(info, 2))
        old_reward, new_reward = self._reward(*arguments).view(2, -1, length)
        reward = new_reward + (batch.reward - old_reward)
        if self._terminated is None:
            self._warn_of_kept_endings(batch)
            return reward, batch.cont
        ended_by_old, ended_by_new = self._terminated(*arguments).view(2, -1, length) != 0
        return reward, torch.where(ended_by_new, 0.0, torch.where(ended_by_old, 1.0, batch.cont))

    def _warn_of_kept_endings(self, batch: Transitions) -> None:
        if not self._has_warned and (batch.valid & (batch.cont == 0)).any():
            self._has_warned = True
            warn(
                "The env terminates episodes but has no compute_terminated, so hindsight replay keeps each "
                "ending whatever the goal. If reaching the goal ends an episode, add that method."
            )


class PrioritizedHindsight(Hindsight, PrioritizedReplay):
    """A priority belongs to a stored transition, whichever goal it was last given."""

    def __init__(self, spec: Spec, *, alpha: float = 0.5, **options: Any) -> None:
        super().__init__(spec, **options)
        self.alpha = alpha
