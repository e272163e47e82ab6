"""Linear dynamics and a quadratic reward, by least squares."""

import numpy as np
import torch
from torch import Tensor

from reverie.core.errors import ReverieError
from reverie.core.options import Options, option
from reverie.core.records import Metrics, Prediction, Spec, Transitions
from reverie.core.tree import Tree
from reverie.models.base import block_noise
from reverie.models.outcomes import LearnedEnding
from reverie.models.states import VectorModel
from reverie.models.trend import MOST_INPUTS, Trend, residuals
from reverie.nets.actions import BoxScale
from reverie.nets.normalizers import Scaler


class LinearConfig(Options):
    ridge: float = option(1e-9, "Penalty on the standardised weights, for each transition.", above=0)
    probabilistic: bool = option(True, "Add noise of the size of the fit's residuals.")


class Linear(VectorModel):
    """Linear dynamics and a quadratic reward, by least squares."""

    Config = LinearConfig
    config: LinearConfig
    name = "linear"
    takes_choices = False
    noise: Tensor

    def __init__(self, spec: Spec, config: LinearConfig | None = None) -> None:
        super().__init__(spec, config)
        if self.input_size > MOST_INPUTS:
            raise ReverieError(
                f"The model 'linear' takes at most {MOST_INPUTS} numbers in an observation and an action "
                f"together, not {self.input_size:,}. Use 'ensemble' or 'mlp'."
            )
        self.scaler = Scaler(self.input_size)
        self.ending = LearnedEnding(self.input_size)
        self.trend = Trend(self.input_size, self.states.size, self.config.ridge)
        self.register_buffer("noise", torch.zeros(self.states.size))

    def fit(self, data: Transitions) -> Metrics:
        inputs, targets = self.examples(data)
        went_on = self.next_states_to_fit(data)
        self.scaler.fit(inputs)
        standardised = self._standardised(inputs)
        self.trend.fit(standardised, targets, went_on)
        left = residuals(targets, self.trend(standardised), went_on)[:, :-1]
        self.noise.copy_((left.square().sum(0) / went_on.sum().clamp(min=1)).sqrt())
        self.ending.fit(inputs, data.cont[:, 0])
        return {}

    def predict(self, state: Tensor, action: Tree) -> Prediction:
        return self.predict_members(state, action, len(state))

    def predict_members(self, state: Tensor, action: Tree, draws: int = 0) -> Prediction:
        inputs = self.inputs(state, action)
        outcome = self.trend(self._standardised(inputs))
        change = outcome[:, :-1]
        if draws and self.config.probabilistic:
            change = torch.addcmul(change, block_noise(change, draws), self.noise)
        following = self.states.moved(state, change)
        return Prediction(state=following, reward=outcome[:, -1], cont=self.ending(inputs))

    def matrices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A, B and c of `next = A @ obs + B @ action + c`, in the env's units. Choices count as one-hot."""
        slopes = (self.trend.linear[:-1] * self.scaler.scale.unsqueeze(1)).T.cpu().double()
        offset = self.trend.linear[-1].cpu() - slopes @ self.scaler.mean.cpu().double()
        size = self.states.size
        columns = slopes[:, size:].split(self.actions.sizes, dim=1)
        for converter, own in zip(self.actions.converters, columns, strict=True):
            if isinstance(converter, BoxScale):
                own /= converter.half_range.cpu()
                offset -= own @ converter.center.cpu().double()
        return (slopes[:, :size] + torch.eye(size)).numpy(), slopes[:, size:].numpy(), offset.numpy()

    def _standardised(self, inputs: Tensor) -> Tensor:
        """Not clipped, as a network's inputs are: a linear model holds outside its data too."""
        return (inputs - self.scaler.mean) * self.scaler.scale
