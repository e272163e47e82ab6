"""Exploration noise on Box actions that are scaled to -1..1, or on the scores of discrete actions."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from reverie.core import spaces
from reverie.core.errors import ReverieError
from reverie.core.options import Configurable, Options, option
from reverie.core.parts import Part
from reverie.core.records import Metrics, Step
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.optim import Rate


class Noise(Configurable, nn.Module):
    """A subclass writes `forward`. The agent then clips to the bounds, or takes the best allowed action.

    This base class adds nothing.
    """

    def __init__(self, space: Space, config: Options | None = None) -> None:
        super().__init__()
        self.config: Any = config or self.Config()
        leaves = [leaf for _, leaf in spaces.leaves(space)]
        self.width = (
            int(space.n) if isinstance(space, Discrete) else sum(math.prod(leaf.shape) for leaf in leaves)
        )

    def initial(self, n: int) -> Tree:
        """The memory of `n` new slots. `forward` clears a slot's where `step.first` holds."""
        return {}

    def forward(self, proposal: Tensor, step: Step, carry: Tree) -> tuple[Tensor, Tree]:
        """Takes and gives `[slots, width]` numbers."""
        return proposal, carry

    def metrics(self) -> Metrics:
        return {}


class EpsilonGreedyConfig(Options):
    epsilon: Schedule | None = option(
        None, "Probability of a random action; by default the agent's epsilon, or 0.1.", low=0, high=1
    )


class EpsilonGreedy(Noise):
    """With probability `epsilon`, a slot takes a uniformly random action."""

    Config = EpsilonGreedyConfig
    USUAL_EPSILON = 0.1

    def __init__(self, space: Space, config: EpsilonGreedyConfig | None = None) -> None:
        super().__init__(space, config)
        self.epsilon = Rate(self.config.epsilon or self.USUAL_EPSILON)

    def forward(self, proposal: Tensor, step: Step, carry: Tree) -> tuple[Tensor, Tree]:
        is_random = torch.rand(len(proposal), 1, device=proposal.device) < self.epsilon.value
        return torch.where(is_random, torch.empty_like(proposal).uniform_(-1, 1), proposal), carry

    def metrics(self) -> Metrics:
        return {"epsilon": self.epsilon.value}


class NormalConfig(Options):
    scale: Schedule = option(
        0.2, "Standard deviation, with a Box scaled to -1..1, or in the units of the Q-values.", low=0
    )


class Normal(Noise):
    """Gaussian noise, independent for each slot, step and dimension."""

    Config: ClassVar[Any] = NormalConfig

    def __init__(self, space: Space, config: NormalConfig | None = None) -> None:
        super().__init__(space, config)
        self.scale = Rate(self.config.scale)

    def forward(self, proposal: Tensor, step: Step, carry: Tree) -> tuple[Tensor, Tree]:
        return torch.addcmul(proposal, torch.randn_like(proposal), self.scale.value), carry

    def metrics(self) -> Metrics:
        return {"noise_scale": self.scale.value}


class OrnsteinUhlenbeckConfig(NormalConfig):
    theta: float = option(0.15, "Fraction of the noise that decays in each step.", above=0, high=1)


class OrnsteinUhlenbeck(Normal):
    """Correlated in time, which moves a body with inertia. `scale` is its stationary standard deviation."""

    Config = OrnsteinUhlenbeckConfig

    def initial(self, n: int) -> Tree:
        return {"drift": torch.zeros(n, self.width)}

    def forward(self, proposal: Tensor, step: Step, carry: Tree) -> tuple[Tensor, Tree]:
        kept = 1 - self.config.theta
        fresh = torch.randn_like(proposal)
        drifted = kept * carry["drift"] + math.sqrt(1 - kept**2) * fresh
        drift = torch.where(step.first.unsqueeze(1), fresh, drifted)
        return torch.addcmul(proposal, drift, self.scale.value), {"drift": drift}


class TruncatedNormalConfig(NormalConfig):
    clip: float = option(2.0, "The largest noise, with actions scaled to -1..1.", above=0)


class TruncatedNormal(Normal):
    """Gaussian noise that is sampled within the bounds. Clipping would pile actions up on them."""

    Config = TruncatedNormalConfig

    def __init__(self, space: Space, config: TruncatedNormalConfig | None = None) -> None:
        super().__init__(space, config)
        if not all(isinstance(leaf, Box) for _, leaf in spaces.leaves(space)):
            raise ReverieError(f"The noise 'truncated-normal' needs Box actions, not {space}. Use 'normal'.")

    def forward(self, proposal: Tensor, step: Step, carry: Tree) -> tuple[Tensor, Tree]:
        scale = self.scale.value.clamp(min=1e-12)
        low = (-1 - proposal).clamp(min=-self.config.clip)
        high = (1 - proposal).clamp(max=self.config.clip)
        level = torch.special.ndtr(low / scale).lerp(torch.special.ndtr(high / scale), torch.rand_like(low))
        noise = scale * torch.special.ndtri(level.clamp(1e-7, 1 - 1e-7))
        return proposal + noise.clamp(low, high), carry


NOISES = {
    "none": None,
    "epsilon-greedy": EpsilonGreedy,
    "normal": Normal,
    "ornstein-uhlenbeck": OrnsteinUhlenbeck,
    "truncated-normal": TruncatedNormal,
}


def build_noise(choice: Part, space: Space, epsilon: Schedule | None = None) -> Noise:
    """`epsilon` is the agent's own option, if it has one."""
    if choice.source is None:
        return Noise(space)
    has_epsilon = issubclass(choice.config_class or object, EpsilonGreedyConfig)
    if has_epsilon and choice.resolved()["epsilon"] == "none":
        choice = replace(choice, options=choice.options | {"epsilon": epsilon})
    return choice.build_a(Noise, space)
