"""A storage that writes each episode to a dataset as soon as it ends."""

from collections.abc import Container

import torch

from reverie.core import masks, tree
from reverie.core.protocols import State
from reverie.core.records import Decision, Step
from reverie.core.tree import Tree
from reverie.storage.datasets import DatasetWriter
from reverie.storage.table import row_of
from reverie.storage.trajectories import Trajectory

# Minari's reader takes an Arrow file in batches of 32,768 rows, and expects one batch for an episode.
LONGEST_EPISODE = 30_000


class Recording:
    """What is cut short, by a crash of the env or the end of the run, is kept as a truncated episode."""

    def __init__(self, writer: DatasetWriter) -> None:
        self.writer = writer
        self.slots: Container[int] = range(writer.spec.num_envs)
        """Those that are recorded."""
        self._rows: dict[int, list[Tree]] = {}

    def add(self, decision: Decision, step: Step) -> None:
        rows = row_of(Decision(decision.action), step, self.writer.spec.info_keys)
        rows = tree.to_device(rows, torch.device("cpu"))
        for slot in rows_where(step.first):
            self._write(slot)
        ended = set(rows_where(step.last))
        for slot in rows_where(step.ready):
            if slot not in self.slots:
                continue
            row = tree.map_leaves(lambda leaf, slot=slot: leaf[slot].clone(), rows)
            self._rows.setdefault(slot, []).append(row)
            if slot in ended:
                self._write(slot)
            elif len(self._rows[slot]) > LONGEST_EPISODE:
                self._write(slot)
                self._rows[slot] = [row]

    def close(self) -> None:
        for slot in sorted(self._rows):
            self._write(slot)
        self.writer.close()

    def state_dict(self) -> State:
        unfinished = {slot: _stacked(rows) for slot, rows in self._rows.items()}
        return {"size": self.writer.size, "name": self.writer.owner, "unfinished": unfinished}

    def load_state_dict(self, state: State) -> None:
        """What was written since then is about to be played again."""
        self.writer.cut_back(*state["size"])
        for slot, columns in state["unfinished"].items():
            self._rows[slot] = [
                tree.map_leaves(lambda leaf, row=row: leaf[row], columns)
                for row in range(tree.count_rows(columns))
            ]

    def _write(self, slot: int) -> None:
        rows = self._rows.pop(slot, [])
        if len(rows) < 2:
            return
        columns = _stacked(rows)
        outcomes = {name: columns[name] for name in ("action", "reward", "cont")}
        outcomes = tree.map_leaves(lambda leaf: leaf[1:], outcomes)
        self.writer.write(Trajectory(obs=columns["obs"], info=columns["info"], **outcomes))


def _stacked(rows: list[Tree]) -> Tree:
    if masks.KEY in rows[-1]["info"]:
        for row in rows:
            row["info"].setdefault(masks.KEY, torch.ones_like(rows[-1]["info"][masks.KEY]))
    return tree.map_leaves(lambda *leaves: torch.stack(leaves), *rows)


def rows_where(mask: torch.Tensor) -> list[int]:
    return mask.nonzero().flatten().tolist()
