"""What passes between simulators and the learner: results one way, and actions the other."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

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
        self._columns = [self.actions[name] for name in self.actions.dtype.names or ()]
        space = spec.action_space
        self._is_choice = isinstance(space, Discrete)
        self._is_plain = isinstance(space, Box) and space.dtype == np.float32 and space.shape != ()
        self._source: Tree = None
        self._source_arrays: list[np.ndarray] = []

    def put_actions(self, action: Tree, slots: np.ndarray | slice = slice(None)) -> None:
        for rows, given in zip(self._columns, self._arrays_of(action), strict=True):
            rows[slots] = given.reshape(rows.shape)[slots]

    def put_actions_again(self, action: Tree) -> None:
        """For a caller that changes its tensors in place. NumPy's views of them are then made only once."""
        if action is not self._source:
            self._source, self._source_arrays = action, self._arrays_of(action)
        for rows, given in zip(self._columns, self._source_arrays, strict=False):
            rows[...] = given if given.shape == rows.shape else given.reshape(rows.shape)

    def action_of(self, slot: int) -> Any:
        """As a Gymnasium env takes it."""
        if self._is_plain:
            return self._columns[0][slot].copy()
        if self._is_choice:
            return self._columns[0].item(slot)
        action = spaces.assemble(self._action_paths, [rows[slot] for rows in self._columns])
        return spaces.from_arrays(self.spec.action_space, action)

    def _arrays_of(self, action: Tree) -> list[np.ndarray]:
        return [spaces.at(action, path).numpy(force=True) for path in self._action_paths]
