"""Observations as the built-in models hold them: one vector of Box values, then of one-hot discrete ones."""

import math

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor, nn

from reverie.core import action_history, spaces
from reverie.core.errors import ReverieError
from reverie.core.records import Prediction, Spec, Transitions
from reverie.core.tree import Tree
from reverie.models.base import Model, block_noise
from reverie.nets.actions import ActionFeatures
from reverie.nets.distributions import Joint, usual_distribution
from reverie.nets.features import is_image


class DiscreteLeaves(nn.Module):
    """The leaves that are not Boxes. Their one-hot features have the layout of their logits."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        leaves = {path: leaf for path, leaf in spaces.leaves(space) if not isinstance(leaf, Box)}
        self.paths = list(leaves)
        self.features = ActionFeatures(space, only=self.paths)
        self.distribution = Joint(self.paths, [usual_distribution(leaf) for leaf in leaves.values()])
        binary = [isinstance(leaf, MultiBinary) for leaf in leaves.values()]
        columns = np.repeat(binary, self.distribution.input_sizes)
        self.binary = nn.Buffer(torch.tensor(columns), persistent=False)

    def likeliest(self, logits: Tensor) -> Tree:
        return self.distribution.action(self.distribution.mode(logits))

    def draw(self, logits: Tensor, draws: int) -> Tensor:
        """One-hot samples from `logits`, by the Gumbel-max trick."""
        if draws:
            uniform = torch.special.ndtr(block_noise(logits, draws)).clamp(1e-7, 1 - 1e-7)
            logits = logits + torch.where(self.binary, uniform.logit(), -(-uniform.log()).log())
        return self.features(self.likeliest(logits))

    def log_prob(self, logits: Tensor, features: Tensor) -> Tensor:
        return self.distribution.log_prob(logits, self.distribution.mode(features))


class StateCoder(nn.Module):
    def __init__(self, spec: Spec, model: str, *, takes_choices: bool = True) -> None:
        super().__init__()
        leaves = list(spaces.leaves(spec.observation_space))
        for path, leaf in leaves:
            name = spaces.label("the observation", path)
            if is_image(leaf, spec.frame_stack):
                raise ReverieError(
                    f"The model '{model}' cannot predict pixels, and {name} is an image of shape "
                    f"{leaf.shape}. Use a model-free agent, or a model of your own."
                )
            if not takes_choices and not isinstance(leaf, Box):
                raise ReverieError(
                    f"The model '{model}' predicts only Box observations, and {name} is {leaf}. "
                    "Use 'ensemble' or 'mlp'."
                )
        self.boxes = [(path, leaf) for path, leaf in leaves if isinstance(leaf, Box)]
        self.box_sizes = [math.prod(leaf.shape) for _, leaf in self.boxes]
        self.choices = DiscreteLeaves(spec.observation_space) if len(self.boxes) < len(leaves) else None
        self.number_count = sum(self.box_sizes)
        self.logit_count = self.choices.features.size if self.choices else 0
        self.size = self.number_count + self.logit_count
        whole = [leaf.dtype.kind != "f" for _, leaf in self.boxes]
        self.has_integers = any(whole)
        columns = np.repeat(np.array(whole, bool), np.array(self.box_sizes, int))
        self.whole = nn.Buffer(torch.tensor(columns), persistent=False)
        """Which of the numbers are integers."""
        is_new = [
            _newest_frame(spec, path, size)
            for (path, _), size in zip(self.boxes, self.box_sizes, strict=True)
        ]
        self.is_new = nn.Buffer(torch.cat([torch.zeros(0, dtype=torch.bool), *is_new]), persistent=False)
        """Which need predicting. The others are older frames and past actions, which only move."""
        self.has_past = not self.is_new.all()

    def encode(self, obs: Tree) -> Tensor:
        pairs = zip(self.boxes, self.box_sizes, strict=True)
        columns = [spaces.at(obs, path).reshape(-1, size).float() for (path, _), size in pairs]
        if self.choices:
            columns.append(self.choices.features(obs))
        return columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)

    def decode(self, state: Tensor) -> Tree:
        *numbers, features = state.split([*self.box_sizes, self.logit_count], dim=1)
        found = {path: _as_member(leaf, own) for (path, leaf), own in zip(self.boxes, numbers, strict=True)}
        if self.choices:
            chosen = self.choices.likeliest(features)
            found |= {path: spaces.at(chosen, path) for path in self.choices.paths}
        return spaces.assemble(list(found), list(found.values()))

    def step(self, state: Tensor, change: Tensor, logits: Tensor | None = None, draws: int = 0) -> Tensor:
        """The next state: `change` is added to the Box values, and the discrete ones are sampled."""
        numbers = (state[:, : self.number_count] if self.logit_count else state) + change
        if self.has_integers:
            numbers = torch.where(self.whole, numbers.round().detach(), numbers)
        if logits is None or not self.choices:
            return numbers
        return torch.cat([numbers, self.choices.draw(logits, draws)], dim=1)


def _newest_frame(spec: Spec, path: spaces.Path, size: int) -> Tensor:
    is_history = spec.action_history and path == (action_history.KEY,)
    return torch.arange(size) >= (size if is_history else size - size // spec.frame_stack)


def _as_member(leaf: Box, numbers: Tensor) -> Tensor:
    numbers = numbers.reshape(-1, *leaf.shape)
    if leaf.dtype.kind == "f":
        return numbers
    dtype = spaces.tensor_dtype(leaf)
    return numbers.nan_to_num().round().clamp(float(leaf.low.min()), float(leaf.high.max())).to(dtype)


class VectorModel(Model):
    """A model whose state is a `StateCoder`'s vector, and which predicts the change of its numbers."""

    name: str
    takes_choices = True
    holds_observations = True

    def __init__(self, spec: Spec, config: object = None) -> None:
        super().__init__(spec, config)  # type: ignore[arg-type]
        self.states = StateCoder(spec, self.name, takes_choices=self.takes_choices)
        self.actions = ActionFeatures(spec.action_space)
        self.input_size = self.states.size + self.actions.size

    def encode(self, obs: Tree) -> Tensor:
        return self.states.encode(obs)

    def decode(self, state: Tensor) -> Tree:
        return self.states.decode(state)

    def predict(self, state: Tensor, action: Tree) -> Prediction:
        """A subclass writes `predict_members`. Here each row gets noise of its own."""
        return self.predict_members(state, action, len(state))

    def inputs(self, state: Tensor, action: Tree) -> Tensor:
        return torch.cat([state, self.actions(action)], dim=1)

    def examples(self, data: Transitions) -> tuple[Tensor, Tensor]:
        """The inputs, and as targets the change of the numbers and then the reward.

        The change is 0 in the rows that `next_states_to_fit` leaves out.
        """
        state = self.encode(data.obs)
        change = (self.encode(data.next_obs) - state)[:, : self.states.number_count]
        change = torch.where(self.next_states_to_fit(data).unsqueeze(1), change, 0.0)
        targets = torch.cat([change, data.reward], dim=1)
        return self.inputs(state, data.action), targets
