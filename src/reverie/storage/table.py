"""The columns that storages write into."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.compile.control import lasting, needs_python
from reverie.core import masks, spaces, tree
from reverie.core.devices import check_fits, upload
from reverie.core.protocols import State
from reverie.core.records import Decision, Spec, Step
from reverie.core.tree import Tree

SPLIT = "the stored observations lie in the host's memory"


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


def check_room(template: dict[str, Tree], rows: int, spec: Spec, what: str, fix: str) -> None:
    """Refuse `rows` rows for each slot, if the memory of a device is too small for its share of them."""
    count = rows * spec.num_envs
    size = count * size_of(template)
    if spec.storage_device not in (None, spec.device):
        moved = count * size_of(template["obs"])
        check_fits(moved, spec.storage_device, what, f"{fix}.")
        size -= moved
    elif spec.device.type != "cpu":
        fix += ", or keep its observations in the host's memory with storage_device='cpu'"
    check_fits(size, spec.device, what, f"{fix}.")


class Table:
    """`rows` rows for each slot, row after row, so that what is filled is one leading run of memory.

    One spare entry at the end takes the writes of idle slots: a write then has a fixed shape.
    The entry after it is never written, so reading it gives zeros.
    A column that is not in the template is added when it is first written.
    The observations may lie on an `obs_device` of their own. Reads and writes are always on `device`.
    """

    def __init__(
        self,
        template: dict[str, Tree],
        rows: int,
        slots: int,
        device: torch.device,
        obs_device: torch.device | None = None,
    ) -> None:
        self.slots = slots
        self.device = device
        self.spare = rows * slots
        self.zeros = self.spare + 1
        self.is_split = obs_device not in (None, device)
        self.columns: dict[str, Any] = {}
        for name, like in template.items():
            new_column = partial(self._new_column, device=obs_device if name == "obs" else None)
            self.columns[name] = tree.map_leaves(new_column, like)
        self._spare = torch.tensor(self.spare, device=device)
        self._slot_numbers = torch.arange(slots, device=device)

    def add_column(self, name: str, like: Tensor) -> None:
        """For a column that is read before it is first written."""
        self.columns[name] = self._new_column(like)

    def _new_column(self, like: Tensor, device: torch.device | None = None) -> Tensor:
        shape = (self.spare + 2, *like.shape[1:])
        device = device or self.device
        with lasting():
            if device.type != "cpu":
                return torch.zeros(shape, dtype=like.dtype, device=device)
            # NumPy's zeros are pages that cost nothing until they are written; PyTorch's are filled at once.
            raw = np.zeros(math.prod(shape) * like.element_size(), np.uint8)
            return torch.from_numpy(raw).view(like.dtype).view(shape)

    def place(self, rows: Tensor, slots: Tensor | None = None) -> Tensor:
        """Where those rows of those slots lie. With no slots given, `rows` has one for each."""
        return torch.add(self._slot_numbers if slots is None else slots, rows, alpha=self.slots)

    def place_if(self, mask: Tensor, rows: Tensor) -> Tensor:
        return torch.where(mask, self.place(rows), self._spare)

    def take(self, columns: Tree, places: Tensor) -> Tree:
        """For columns that may hold observations."""
        if not self.is_split:
            return tree.take(columns, places)
        needs_python(SPLIT)
        return tree.map_leaves(
            lambda column: upload(column.index_select(0, places.to(column.device)), self.device), columns
        )

    def write(self, places: Tensor, values: dict[str, Tree]) -> None:
        if self.is_split:
            needs_python(SPLIT)
        self._write(self.columns, places, values)

    def _write(self, columns: dict[str, Any], places: Tensor, values: dict[str, Tree]) -> None:
        for name, value in values.items():
            if isinstance(value, dict):
                self._write(columns.setdefault(name, {}), places, value)
                continue
            if name not in columns:
                columns[name] = self._new_column(value)
            column = columns[name]
            if self.is_split or value.dtype != column.dtype:
                column.index_copy_(0, places.to(column.device), value.to(column.device, column.dtype))
            else:
                column.index_copy_(0, places, value)

    def leading(self, rows: int) -> dict[str, Tree]:
        """Views of every slot's first `rows` rows."""
        return tree.map_leaves(lambda column: column[: min(rows * self.slots, self.spare)], self.columns)

    def load(self, saved: State, columns: dict[str, Any] | None = None) -> None:
        columns = self.columns if columns is None else columns
        for name, value in saved.items():
            if isinstance(value, dict):
                self.load(value, columns.setdefault(name, {}))
                continue
            if name not in columns:
                columns[name] = self._new_column(value)
            columns[name][: len(value)].copy_(value)
