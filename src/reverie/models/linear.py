"""Linear dynamics and a quadratic reward, by least squares."""

import numpy as np
import torch
from torch import Tensor, nn

from reverie.core.errors import ReverieError
from reverie.core.options import Options, option
from reverie.core.records import Metrics, Prediction, Spec, Transitions
from reverie.core.tree import Tree
from reverie.models.base import block_noise
from reverie.models.outcomes import LearnedTermination
from reverie.models.states import VectorModel
from reverie.models.trend import MOST_INPUTS, Trend, residuals
from reverie.nets.actions import BoxScale
from reverie.nets.normalizers import Scaler


class LinearConfig(Options):
    ridge: float = option(1e-9, "L2 penalty on the standardised weights, per transition.", above=0)
    probabilistic: bool = option(True, "Add Gaussian noise with the variance of the residuals.")


class Linear(VectorModel):
    """Linear dynamics and a quadratic reward, by least squares."""

    Config = LinearConfig
    config: LinearConfig
    name = "linear"
    takes_choices = False

    def __init__(self, spec: Spec, config: LinearConfig | None = None) -> None:
        super().__init__(spec, config)
        if self.input_size > MOST_INPUTS:
            raise ReverieError(
                f"The model 'linear' takes at most {MOST_INPUTS} numbers in an observation and an action "
                f"together, not {self.input_size:,}. Use 'ensemble' or 'mlp'."
            )
        self.scaler = Scaler(self.input_size)
        self.ending = LearnedTermination(self.input_size)
        self.trend = Trend(self.input_size, self.states.size, self.config.ridge)
        self.noise = nn.Buffer(torch.zeros(self.states.size))

    def fit(self, data: Transitions) -> Metrics:
        inputs, targets = self.examples(data)
        continued = self.next_states_to_fit(data)
        self.scaler.fit(inputs)
        standardised = self._standardised(inputs)
        self.trend.fit(standardised, targets, continued)
        residual = residuals(targets, self.trend(standardised), continued)[:, :-1]
        self.noise.copy_((residual.square().sum(0) / continued.sum().clamp(min=1)).sqrt())
        self.ending.fit(inputs, data.cont[:, 0])
        return {}

    def predict_members(self, state: Tensor, action: Tree, draws: int = 0) -> Prediction:
        inputs = self.inputs(state, action)
        outcome = self.trend(self._standardised(inputs))
        change = outcome[:, :-1]
        if draws and self.config.probabilistic:
            change = torch.addcmul(change, block_noise(change, draws), self.noise)
        next_state = self.states.step(state, change)
        return Prediction(state=next_state, reward=outcome[:, -1], cont=self.ending(inputs))

    def matrices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A, B and c of `next = A @ obs + B @ action + c`, in the env's units. Discrete ones are one-hot."""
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
