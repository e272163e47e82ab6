"""Multi-layer perceptrons, alone and stacked, and target networks."""

import copy
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from reverie.compile.control import when
from reverie.core.devices import is_autocasting

Activation = Literal["relu", "tanh", "silu"]
ACTIVATIONS = {"relu": torch.relu_, "tanh": torch.tanh_, "silu": functional.silu}


class TrainingOnly(nn.Module):
    """A part that only training needs. Checkpoints hold it, and policy files leave it out."""


class MLP(nn.Module):
    """Hidden layers and a linear output; with `members`, that many in one batched product a layer.

    A stack takes `[B, inputs]` or `[members, B, inputs]`, and gives `[members, B, outputs]`.
    The layers are plain tensors, because a small network's time goes into calls, not arithmetic.
    """

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        *,
        activation: Activation = "relu",
        layer_norm: bool = False,
        output_gain: float = 1.0,
        members: int | None = None,
    ) -> None:
        super().__init__()
        self.activation = activation
        self.layer_norm = layer_norm
        self.members = members
        self.features = hidden[-1] if hidden else inputs
        self.layers: list[tuple[str, str]] = []
        for index, (fan_in, fan_out) in enumerate(pairwise([inputs, *hidden, outputs])):
            gain = output_gain if index == len(hidden) else math.sqrt(2)
            weights = [nn.init.orthogonal_(torch.empty(fan_in, fan_out), gain) for _ in range(members or 1)]
            weight = torch.stack(weights) if members else weights[0]
            bias = torch.zeros(members, 1, fan_out) if members else torch.zeros(fan_out)
            if layer_norm and index < len(hidden):
                # Without a bias, normalising would throw away the length of the input.
                bias.uniform_(-1, 1).mul_(weight.std())
            self.layers.append((f"weight{index}", f"bias{index}"))
            self.register_parameter(f"weight{index}", nn.Parameter(weight))
            self.register_parameter(f"bias{index}", nn.Parameter(bias))

    def forward(self, x: Tensor) -> Tensor:
        if self.members and x.dim() == 2:
            x = x.expand(self.members, -1, -1)
        return self._through_layers(x, self._affine)

    def with_features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the last hidden layer, for a further head."""
        features = self._hidden(x, self._affine)
        return self._output(features, self._affine), features

    def _affine(self, weight: str, bias: str, x: Tensor) -> Tensor:
        parameters: dict = self._parameters
        return (torch.baddbmm if self.members else torch.addmm)(parameters[bias], x, parameters[weight])

    def _through_layers(self, x: Tensor, affine: Callable[[str, str, Tensor], Tensor]) -> Tensor:
        return self._output(self._hidden(x, affine), affine)

    def _hidden(self, x: Tensor, affine: Callable[[str, str, Tensor], Tensor]) -> Tensor:
        activate = ACTIVATIONS[self.activation]
        for weight, bias in self.layers[:-1]:
            x = affine(weight, bias, x)
            x = activate(functional.layer_norm(x, x.shape[-1:]) if self.layer_norm else x)
        return x

    def _output(self, x: Tensor, affine: Callable[[str, str, Tensor], Tensor]) -> Tensor:
        if not is_autocasting(x):
            return affine(*self.layers[-1], x)
        # bf16 has three digits, too few to tell the values of two actions apart.
        with torch.autocast(x.device.type, enabled=False):
            return affine(*self.layers[-1], x.float())


def log_parameter(value: float, *, learns: bool) -> nn.Parameter:
    """The logarithm of `value`. For 0 it is finite, and its exponential is 0."""
    return nn.Parameter(torch.tensor(value).log().clamp(min=-200), learns)


class Target(TrainingOnly):
    """A target network: a slow copy of the online one, which never trains."""

    def __init__(self, online: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(online).requires_grad_(False).eval()
        # In a tuple, so that the online network is not registered as a child.
        self._online = (online,)
        self._weights: list[Tensor] = list(self.network.parameters())
        self._online_weights: list[Tensor] = list(online.parameters())
        self.crossings = torch.tensor(0)
        self._has_statistics = any(True for _ in online.buffers())

    def forward(self, *inputs: object) -> Tensor:
        return self.network(*inputs)

    @torch.no_grad()
    def soft_update(self, tau: float) -> None:
        """Polyak averaging: move `tau` of the way to the online weights. Running statistics are copied."""
        torch._foreach_lerp_(self._weights, self._online_weights, tau)
        if self._has_statistics:
            for mine, theirs in zip(self.network.buffers(), self._online[0].buffers(), strict=True):
                mine.copy_(theirs)

    def hard_update(self) -> None:
        self.soft_update(1.0)

    def copy_on_crossing(self, steps: Tensor, every: int) -> None:
        """Steps arrive many at a time, so this looks for a crossing rather than for a multiple."""
        when(steps // every > self.crossings, self.hard_update)
        self.crossings.clamp_(min=steps // every)

    def get_extra_state(self) -> int:
        return int(self.crossings)

    def set_extra_state(self, state: int) -> None:
        self.crossings.fill_(state)

    def train(self, mode: bool = True) -> Self:
        return self
