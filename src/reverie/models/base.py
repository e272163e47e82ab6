"""What a model of dynamics, reward and termination answers."""

from typing import Any

import torch
from torch import Tensor, nn

from reverie.core import tree
from reverie.core.options import Configurable, Options
from reverie.core.protocols import State
from reverie.core.records import Metrics, Prediction, Spec, Transitions
from reverie.core.state import attribute_state, load_attribute_state
from reverie.core.tree import Tree


class Model(Configurable, nn.Module):
    """A subclass writes `fit` and `predict`. Its public attributes are saved, as an agent's are.

    A model's state is any tree. It is the raw observation, unless `encode` and `decode` say otherwise.
    """

    members: int = 1
    """The opinions that `predict_members` gives."""
    exact: bool = False
    """Whether its dynamics also hold far from any data."""
    _supplied: frozenset[str] = frozenset()
    """Which of "reward" and "termination" a user's function decides."""

    def __init__(self, spec: Spec, config: Options | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.config: Any = config or self.Config()

    @property
    def holds_observations(self) -> bool:
        """Whether `encode` undoes `decode`, so that Reverie can put the known past into a predicted state."""
        return type(self).encode is Model.encode

    def fit(self, data: Transitions) -> Metrics:
        """Learn from real one-step transitions, with raw observations and the task's own rewards."""
        raise NotImplementedError

    def predict(self, state: Tree, action: Tree) -> Prediction:
        """A draw of what follows each state and action. The action is in the env's units."""
        raise NotImplementedError

    def predict_members(self, state: Tree, action: Tree, draws: int = 0) -> Prediction:
        """As `predict`, but the rows are `members` equal blocks, and member k answers block k.

        The rows are also `draws` equal blocks that each share one draw of noise, so that a planner's
        candidates meet the same noise. With 0 there is no noise.
        """
        return self.predict(state, action)

    def encode(self, obs: Tree) -> Tree:
        """The state for a batch of raw observations."""
        return obs

    def decode(self, state: Tree) -> Tree:
        """The observations for a batch of states."""
        return state

    def plausible(self, prediction: Prediction) -> Tensor:
        """Whether each row may be learned from and planned on."""
        numbers = tree.flatten_rows(prediction)
        return numbers.isfinite().all(1)

    def learned_outcomes(self) -> set[str]:
        """Which of "dynamics", "reward" and "termination" it needs data for."""
        return {"dynamics", "reward", "termination"}

    def next_states_to_fit(self, data: Transitions) -> Tensor:
        """The rows whose next state is to be learned: as a rule, those where the episode went on.

        Otherwise a survivor could be handed a terminal state, and the risk of ending would count twice.
        But supplied functions read the next state, so they must be shown terminal ones too.
        """
        return (data.cont[:, 0] > 0) | bool(self._supplied)

    def get_extra_state(self) -> State:
        return attribute_state(self, skip=("training",))

    def set_extra_state(self, state: State) -> None:
        load_attribute_state(self, state)


def block_noise(like: Tensor, draws: int) -> Tensor:
    """Standard normal noise of the shape of `like`, the same in each of `draws` equal blocks of rows."""
    noise = torch.randn(draws, like.shape[1], device=like.device)
    return noise if draws == len(like) else noise.repeat_interleave(len(like) // draws, dim=0)
