"""Storage for on-policy agents: fill it, then drain it."""

import math

import torch
from torch import Tensor

from reverie.core import tree
from reverie.core.protocols import State
from reverie.core.records import Decision, PaddedRollout, Rollout, Spec, Step
from reverie.storage.table import Table, check_room, row_of, row_template


class RolloutStorage:
    """Holds a rollout. It is `full` at `decisions` valid rows over all slots, or once a slot has no room."""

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
