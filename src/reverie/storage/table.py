"""The columns that storages write into."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.core import masks, spaces, tree
from reverie.core.protocols import State
from reverie.core.records import Decision, Spec, Step
from reverie.core.tree import Tree


def row_template(spec: Spec) -> dict[str, Tree]:
    """One blank row of the columns that every storage has."""
    cpu = torch.device("cpu")
    return {
        "obs": spaces.blank(spec.observation_space, 1, cpu),
        "action": spaces.blank(spec.action_space, 1, cpu),
        "reward": torch.zeros(1),
        "cont": torch.zeros(1),
        "first": torch.zeros(1, dtype=torch.bool),
        "last": torch.zeros(1, dtype=torch.bool),
        "info": {},
        "extras": {},
    }


def row_of(decision: Decision, step: Step, info_keys: tuple[str, ...]) -> dict[str, Tree]:
    return {
        "obs": step.obs,
        "action": decision.action,
        "reward": step.reward,
        "cont": step.cont,
        "first": step.first,
        "last": step.last,
        "info": {key: value for key, value in step.info.items() if key in info_keys or key == masks.KEY},
        "extras": decision.extras,
    }


def size_of(template: Tree) -> int:
    return sum(leaf.nbytes for _, leaf in tree.named_leaves(template))


class Table:
    """`rows` rows for each slot, row after row, so that what is filled is one leading run of memory.

    One spare entry at the end takes the writes of idle slots: a write then has a fixed shape.
    The entry after it is never written, so reading it gives zeros.
    A column that is not in the template is added when it is first written.
    """

    def __init__(self, template: dict[str, Tree], rows: int, slots: int, device: torch.device) -> None:
        self.slots = slots
        self.device = device
        self.spare = rows * slots
        self.zeros = self.spare + 1
        self.columns = tree.map_leaves(self._new_column, template)
        self._spare = torch.tensor(self.spare, device=device)
        self._slot_numbers = torch.arange(slots, device=device)

    def _new_column(self, like: Tensor) -> Tensor:
        shape = (self.spare + 2, *like.shape[1:])
        if self.device.type != "cpu":
            return torch.zeros(shape, dtype=like.dtype, device=self.device)
        # NumPy's zeros are pages that cost nothing until they are written; PyTorch's are filled at once.
        raw = np.zeros(math.prod(shape) * like.element_size(), np.uint8)
        return torch.from_numpy(raw).view(like.dtype).view(shape)

    def place(self, rows: Tensor, slots: Tensor | None = None) -> Tensor:
        """Where those rows of those slots lie. With no slots given, `rows` has one for each."""
        return torch.add(self._slot_numbers if slots is None else slots, rows, alpha=self.slots)

    def place_if(self, mask: Tensor, rows: Tensor) -> Tensor:
        return torch.where(mask, self.place(rows), self._spare)

    def write(self, places: Tensor, values: dict[str, Tree]) -> None:
        self._write(self.columns, places, values)

    def _write(self, columns: dict[str, Any], places: Tensor, values: dict[str, Tree]) -> None:
        for name, value in values.items():
            if isinstance(value, dict):
                self._write(columns.setdefault(name, {}), places, value)
                continue
            if name not in columns:
                columns[name] = self._new_column(value)
            column = columns[name]
            column.index_copy_(0, places, value if value.dtype == column.dtype else value.to(column.dtype))

    def leading(self, rows: int) -> dict[str, Tree]:
        """Views of every slot's first `rows` rows."""
        return tree.map_leaves(lambda column: column[: min(rows * self.slots, self.spare)], self.columns)

    def load(self, saved: State) -> None:
        self._load(self.columns, saved)

    def _load(self, columns: dict[str, Any], saved: State) -> None:
        for name, value in saved.items():
            if isinstance(value, dict):
                self._load(columns.setdefault(name, {}), value)
                continue
            if name not in columns:
                columns[name] = self._new_column(value)
            columns[name][: len(value)].copy_(value)
