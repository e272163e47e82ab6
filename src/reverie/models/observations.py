"""Observations as a model sees them: numbers that change, and choices that are drawn anew."""

import math
from typing import Any

import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor, nn

from reverie.core import spaces
from reverie.core.errors import ReverieError
from reverie.core.tree import Tree
from reverie.nets.distributions import usual_distribution
from reverie.nets.encoders import Identity
from reverie.nets.features import Inputs, is_image


class ObservationCoder(nn.Module):
    def __init__(self, space: Space, frame_stack: int = 1) -> None:
        super().__init__()
        leaves = list(spaces.leaves(space))
        for path, leaf in leaves:
            if is_image(leaf, frame_stack):
                raise ReverieError(
                    f"This model cannot predict pixels, and {spaces.label('the observation', path)} "
                    f"is an image of shape {leaf.shape}. Use a model-free agent, or a model of your own."
                )
        self.inputs = Inputs(space, frame_stack=frame_stack)
        self.flatten = Identity(self.inputs.space)
        self.boxes = [(path, leaf) for path, leaf in leaves if isinstance(leaf, Box)]
        self.box_sizes = [math.prod(leaf.shape) for _, leaf in self.boxes]
        self.choice_paths = [path for path, leaf in leaves if not isinstance(leaf, Box)]
        self.choices: Any = nn.ModuleList(
            usual_distribution(leaf) for _, leaf in leaves if not isinstance(leaf, Box)
        )
        self.logit_sizes: list[Any] = [choice.inputs for choice in self.choices]
        self.feature_count = self.flatten.size
        self.number_count = sum(self.box_sizes)
        self.logit_count = sum(self.logit_sizes)

    def features(self, obs: Tree) -> Tensor:
        return self.flatten(self.inputs(obs))

    def numbers(self, obs: Tree, like: Tensor) -> Tensor:
        """The Box leaves side by side, unscaled. `like` gives the rows and the device if there are none."""
        columns = [spaces.at(obs, path).reshape(len(like), -1).float() for path, _ in self.boxes]
        return torch.cat(columns, dim=1) if columns else like.new_zeros(len(like), 0)

    def choice_log_prob(self, logits: Tensor, obs: Tree) -> Tensor:
        total = logits.new_zeros(len(logits))
        for path, choice, own in self._choices(logits):
            drawn = spaces.at(obs, path).reshape(len(logits), -1) - getattr(choice, "starts", 0)
            total = total + choice.log_prob(own, drawn.float())
        return total

    def assemble(self, numbers: Tensor, logits: Tensor, like: Tree) -> Tree:
        """An observation from predicted numbers, with its choices drawn from `logits`."""
        found = {path: choice.action(choice.sample(own)) for path, choice, own in self._choices(logits)}
        columns = numbers.split(self.box_sizes, dim=1) if self.boxes else ()
        for (path, leaf), values in zip(self.boxes, columns, strict=True):
            if leaf.dtype.kind != "f":
                values = values.nan_to_num().round().clamp(float(leaf.low.min()), float(leaf.high.max()))
            found[path] = values.reshape(-1, *leaf.shape)
        typed = [values.to(spaces.at(like, path).dtype) for path, values in found.items()]
        return spaces.assemble(list(found), typed)

    def _choices(self, logits: Tensor) -> list[tuple[spaces.Path, Any, Tensor]]:
        columns = logits.split(self.logit_sizes, dim=1) if self.logit_sizes else ()
        return list(zip(self.choice_paths, self.choices, columns, strict=True))
