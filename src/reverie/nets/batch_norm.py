"""The networks of XQC (Palenicek et al. 2025): batch norm around every layer, and weights of unit length."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from reverie.core.devices import without_autocast

MOMENTUM = 0.01
EPSILON = 1e-3
# Weights of unit length would give random first outputs, which a critic takes long to unlearn.
FIRST_OUTPUT_GAIN = 0.1


class _Standardized(torch.autograd.Function):
    """Over the rows. Autograd's own gradient would pass over them twice as often."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean = x.mean(-2, keepdim=True)
        variance = (x - mean).square().mean(-2, keepdim=True)
        scale = (variance + EPSILON).rsqrt()
        standardized = (x - mean) * scale
        context.save_for_backward(standardized, scale)
        context.mark_non_differentiable(mean, variance)
        return standardized, mean, variance

    @staticmethod
    def backward(context: Any, *given: Tensor) -> Tensor:
        standardized, scale = context.saved_tensors
        gradient = given[0]
        along = (gradient * standardized).mean(-2, keepdim=True)
        return (gradient - gradient.mean(-2, keepdim=True) - standardized * along) * scale


class BatchNorm(nn.Module):
    """Of `[..., B, features]`, where `shape` is that of one row. Its caller says which statistics to use."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(*shape))
        self.shift = nn.Parameter(torch.zeros(*shape))
        self.mean = nn.Buffer(torch.zeros(*shape))
        self.variance = nn.Buffer(torch.ones(*shape))

    def forward(self, x: Tensor, by_batch: bool) -> Tensor:
        x = x.float()
        if not by_batch:
            return torch.addcmul(self.shift, x - self.mean, self.gain * (self.variance + EPSILON).rsqrt())
        standardized, mean, variance = _Standardized.apply(x)
        self.mean.lerp_(mean, MOMENTUM)
        self.variance.lerp_(variance, MOMENTUM)
        return torch.addcmul(self.shift, standardized, self.gain)


class NormalizedMLP(nn.Module):
    """It has the shapes of an `MLP`, also as a stack of `members`. A call uses the running statistics."""

    def __init__(
        self, inputs: int, hidden: Sequence[int], outputs: int, *, members: int | None = None
    ) -> None:
        super().__init__()
        stack = () if members is None else (members,)
        self.members = members
        sizes = list(pairwise([inputs, *hidden, outputs]))
        self.norms = nn.ModuleList(BatchNorm((*stack, 1, fan_in)) for fan_in, _ in sizes)
        self.weights = nn.ParameterList(torch.randn(*stack, *size) for size in sizes)
        self.bias = nn.Parameter(torch.zeros(*stack, 1, outputs))
        self.norms[-1].gain.data.fill_(FIRST_OUTPUT_GAIN)  # type: ignore[operator]
        self.rescale_weights()

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.hidden(x, by_batch=False))

    def hidden(self, x: Tensor, *, by_batch: bool) -> Tensor:
        """The last hidden layer. With `by_batch`, the rows' own statistics are used, and noted."""
        if self.members and x.dim() == 2:
            x = x.expand(self.members, -1, -1)
        x = self.norms[0](x, by_batch)
        for weight, norm in zip(self.weights, self.norms[1:], strict=False):
            x = norm(x @ weight, by_batch).relu()
        return x

    def output(self, hidden: Tensor) -> Tensor:
        with without_autocast(hidden):
            return hidden @ self.weights[-1] + self.bias

    @torch.no_grad()
    def rescale_weights(self) -> None:
        """Each unit's weights get the length 1, which keeps the effective learning rate from decaying."""
        for weight in self.weights:
            weight.mul_(weight.square().sum(-2, keepdim=True).rsqrt())
