"""A network's output as `asinh(value / knee)`, so that large values do not drown the errors of small ones."""

import torch
from torch import Tensor, nn

from reverie.nets.layers import TrainingOnly

# Beyond this an output stands for a value that float32 could not square.
LARGEST_OUTPUT = 20.0


def unscale_values(outputs: Tensor, knee: float) -> Tensor:
    return knee * outputs.clamp(-LARGEST_OUTPUT, LARGEST_OUTPUT).sinh()


def relative_errors(outputs: Tensor, targets: Tensor, knee: float) -> Tensor:
    """The values' errors over their own size, with the gradient of `outputs`.

    Their squares are least where a value is the mean of its targets. Compressing the targets as well
    (Pohlen et al. 2018), or clipping the errors, would misjudge every gamble.
    """
    with torch.no_grad():
        values = unscale_values(outputs, knee)
        errors = (values - targets) / (values.square() + knee**2).sqrt()
    return errors + (outputs - outputs.detach())


class ValueRange(TrainingOnly):
    """Holds values to what the rewards so far could add up to.

    A value is exponential in its output, so one stray target would otherwise raise the next without end.
    """

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.horizon = 1 / max(1 - gamma, 1e-9)
        self.lowest_reward = nn.Buffer(torch.zeros(()))
        self.highest_reward = nn.Buffer(torch.zeros(()))

    def widen(self, rewards: Tensor) -> None:
        self.lowest_reward.clamp_(max=rewards.min())
        self.highest_reward.clamp_(min=rewards.max())

    def forward(self, values: Tensor) -> Tensor:
        return values.clamp(self.horizon * self.lowest_reward, self.horizon * self.highest_reward)
