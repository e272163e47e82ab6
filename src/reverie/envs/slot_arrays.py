"""What passes between simulators and the learner: results one way, and actions the other."""

from typing import Any

import numpy as np

from reverie.core import spaces
from reverie.core.records import Spec
from reverie.core.tree import Tree
from reverie.envs.step_arrays import Place, StepArrays, in_place


class SlotArrays(StepArrays):
    def __init__(self, spec: Spec, action_masks: bool = True, place: Place = in_place) -> None:
        super().__init__(spec, action_masks, place)
        leaves = list(spaces.leaves(spec.action_space))
        columns = [("", spaces.array_dtype(leaf), spaces.shape_of(leaf)) for _, leaf in leaves]
        # One record a slot, so that an action is logged as one run of bytes.
        self.actions = place(np.zeros(spec.num_envs, dtype=columns))
        self.episode = place(np.full(spec.num_envs, -1))
        """In a simulator's first slot: the number of its latest episode, which decides the seed."""
        self._action_paths = [path for path, _ in leaves]
        self._columns = self.actions.dtype.names or ()

    def put_actions(self, action: Tree, slots: np.ndarray | slice = slice(None)) -> None:
        for column, path in zip(self._columns, self._action_paths, strict=True):
            rows = self.actions[column]
            rows[slots] = spaces.at(action, path).numpy(force=True).reshape(rows.shape)[slots]

    def action_of(self, slot: int) -> Any:
        """As a Gymnasium env takes it."""
        record = self.actions[slot]
        action = spaces.assemble(self._action_paths, [record[column] for column in self._columns])
        return spaces.from_arrays(self.spec.action_space, action)
