"""A user's function of one observation, as a policy for a batch of slots."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box

from reverie.core import masks, spaces, tree
from reverie.core.errors import ReverieError
from reverie.core.records import Decision, Spec, Step
from reverie.core.tree import Tree


class FunctionPolicy:
    """A function from one observation to one action, both as Gymnasium has them. Boxes are clipped.

    If it has a parameter named `action_mask`, it is also given that.
    """

    def __init__(self, function: Callable[..., Any] | list[Any], spec: Spec, name: str) -> None:
        """A list has a function for each slot."""
        self.function: Any = function
        self.takes_mask = _takes_mask(function[0] if isinstance(function, list) else function)
        self.spec = spec
        self.name = name

    def initial(self, n: int) -> Tree:
        return {}

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        spec = self.spec
        mask = masks.mask_of(step) if self.takes_mask else None
        actions = spaces.blank_arrays(spec.action_space, len(step.ready))
        for slot in (step.ready & ~step.last).nonzero().flatten().tolist():
            arrays = tree.map_leaves(lambda leaf, slot=slot: leaf[slot].numpy(force=True), step.obs)
            keywords = {} if mask is None else {masks.KEY: mask[slot].numpy(force=True)}
            function = self.function[slot] if isinstance(self.function, list) else self.function
            answer = function(spaces.from_arrays(spec.observation_space, arrays), **keywords)
            try:
                given = spaces.to_arrays(spec.action_space, answer, "action")
            except ReverieError as error:
                raise ReverieError(f"{self.name} gave {answer!r:.60}. {error}") from None
            for path, leaf in spaces.leaves(spec.action_space):
                spaces.at(actions, path)[slot] = self._member(leaf, spaces.at(given, path))
        action = spaces.map_space(lambda _, array: torch.from_numpy(array), spec.action_space, actions)
        return Decision(tree.to_device(action, spec.device)), carry

    def _member(self, leaf: Any, given: np.ndarray) -> np.ndarray:
        if given.size == np.prod(leaf.shape):
            value = given.reshape(leaf.shape)
            if isinstance(leaf, Box):
                return np.clip(value, leaf.low, leaf.high)
            if leaf.contains(value):
                return value
        raise ReverieError(f"{self.name} gave the action {given}, which is not in {leaf}.")


def _takes_mask(function: Callable[..., Any]) -> bool:
    try:
        return masks.KEY in inspect.signature(function).parameters
    except ValueError:
        # Some functions that are written in C have no signature.
        return False
