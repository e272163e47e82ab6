"""What a model of dynamics, reward and termination answers."""

from typing import Any, ClassVar

from torch import nn

from reverie.core.options import Configurable, Options
from reverie.core.records import Metrics, Prediction, Spec, Transitions
from reverie.core.tree import Tree


class Model(Configurable, nn.Module):
    """A model's state is any tree. It is the raw observation, unless `encode` and `decode` say otherwise."""

    Config: ClassVar[Any] = Options

    def __init__(self, spec: Spec, config: Options | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.config: Any = config or self.Config()

    def fit(self, data: Transitions) -> Metrics:
        """Learn from real one-step transitions, with raw observations and the task's own rewards."""
        raise NotImplementedError

    def predict(self, state: Tree, action: Tree) -> Prediction:
        """What follows each state and action. The action is in the env's units."""
        raise NotImplementedError

    def encode(self, obs: Tree) -> Tree:
        return obs

    def decode(self, state: Tree) -> Tree:
        return state
