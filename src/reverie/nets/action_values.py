"""The parts of agents that score each of a Discrete space's choices."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from reverie.core import spaces
from reverie.core.masks import mask_of, masked
from reverie.core.records import Decision, Step
from reverie.core.tree import Tree
from reverie.nets.layers import MLP


class NoisyMLP(MLP):
    """An MLP with learned, factorised Gaussian noise on its weights (Fortunato et al. 2018).

    Each row gets noise of its own, so the slots explore independently.
    """

    def __init__(
        self, inputs: int, hidden: Sequence[int], outputs: int, scale: float, **options: Any
    ) -> None:
        super().__init__(inputs, hidden, outputs, **options)
        for weight, bias in self.layers:
            spread = scale / len(self.get_parameter(weight)) ** 0.5
            for name in (weight, bias):
                noise = torch.full_like(self.get_parameter(name), spread)
                self.register_parameter(f"{name}_noise", nn.Parameter(noise))

    def noisy(self, x: Tensor, rows: int) -> Tensor:
        """`x` holds the same number of consecutive entries for each of `rows`, which share their noise."""

        def noise(width: int) -> Tensor:
            normal = torch.randn(rows, width, device=x.device)
            return (normal.sign() * normal.abs().sqrt()).repeat_interleave(len(x) // rows, dim=0)

        def affine(weight: str, bias: str, x: Tensor) -> Tensor:
            parameters: dict = self._parameters
            mean = torch.addmm(parameters[bias], x, parameters[weight])
            spread = torch.addmm(
                parameters[f"{bias}_noise"], x * noise(x.shape[1]), parameters[f"{weight}_noise"]
            )
            return mean + spread * noise(mean.shape[1])

        return self._through_layers(x, affine)


class QNetwork(nn.Module):
    """Values each choice. Its target network both picks and values the next action.

    It gives `[B, choices, width]`: a value for each choice, or the logits of `width` atoms.
    """

    picks_next_action = False
    """Whether the online network picks the action that its target values, or the target does both."""
    weight_roles: ClassVar = {"encoder": ("encoder",)}

    def __init__(
        self,
        encoder: nn.Module,
        features: int,
        hidden: Sequence[int],
        choices: int,
        width: int,
        dueling: bool,
        noise_scale: float | None,
        layer_norm: bool,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.width = width
        self.dueling = dueling
        sizes = (features, hidden, (choices + dueling) * width)
        options: dict[str, Any] = {"layer_norm": layer_norm, "output_gain": 0.01}
        self.head = (
            MLP(*sizes, **options) if noise_scale is None else NoisyMLP(*sizes, noise_scale, **options)
        )

    def forward(self, inputs: Tree, noise: bool = False) -> Tensor:
        features = self.encoder(inputs)
        return self.score(features, len(features) if noise else None)

    def score(self, features: Tensor, noise_rows: int | None) -> Tensor:
        head = self.head
        outputs = (
            head.noisy(features, noise_rows) if noise_rows and isinstance(head, NoisyMLP) else head(features)
        )
        outputs = outputs.unflatten(1, (-1, self.width))
        if not self.dueling:
            return outputs
        # Wang et al. 2016: the state's value, plus each choice's advantage over the mean.
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return advantages + (value - advantages.mean(1, keepdim=True))

    def policy_layers(self) -> tuple[nn.Module, nn.Module] | None:
        return (self.encoder, self.head) if self.width == 1 else None


class DoubleQNetwork(QNetwork):
    """One network's overestimates are seldom the other's (van Hasselt et al. 2016)."""

    picks_next_action = True


Q_NETWORKS = {"double-q": DoubleQNetwork, "single-q": QNetwork}


def build_q_network(config: Any, encoder: nn.Module, features: int, choices: int, width: int = 1) -> QNetwork:
    noise_scale = config.noise_scale if config.noisy else None
    sizes = (features, config.hidden, choices, width)
    return config.network.build_a(QNetwork, encoder, *sizes, config.dueling, noise_scale, config.layer_norm)


class QuantileNetwork(nn.Module):
    """Gives `[B, choices, N]`: each choice's return at `[B, N]` quantile levels (Dabney et al. 2018)."""

    COSINES = 64

    def __init__(self, scorer: QNetwork, features: int) -> None:
        super().__init__()
        self.scorer = scorer
        self.embedding = nn.Linear(self.COSINES, features)
        self.frequencies = nn.Buffer(torch.pi * torch.arange(self.COSINES), persistent=False)

    def forward(self, inputs: Tree, levels: Tensor, noise: bool = False) -> Tensor:
        features = self.scorer.encoder(inputs)
        gates = self.embedding((levels.unsqueeze(2) * self.frequencies).cos()).relu()
        mixed = (features.unsqueeze(1) * gates).flatten(0, 1)
        returns = self.scorer.score(mixed, len(features) if noise else None)
        return returns.reshape(features.shape[0], levels.shape[1], -1).transpose(1, 2)


class Chooser:
    """Between the columns of a network's scores and the actions of a Discrete space."""

    def __init__(self, space: Space) -> None:
        (self.choices,), (self.first,) = spaces.categories(space)  # type: ignore[arg-type]

    def best(self, scores: Tensor, step: Step) -> Decision:
        """The allowed choice with the highest score."""
        return Decision(masked(scores, mask_of(step)).argmax(1) + self.first)

    def index(self, action: Tensor) -> Tensor:
        return action - self.first


def pick(scores: Tensor, index: Tensor) -> Tensor:
    """Each row's `[width]` scores of one choice, out of `[B, choices, width]`."""
    return scores.gather(1, index.view(-1, 1, 1).expand(-1, 1, scores.shape[2])).squeeze(1)
