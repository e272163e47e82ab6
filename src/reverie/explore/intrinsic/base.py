"""What a bonus is, and what several bonuses share."""

from collections.abc import Callable, Hashable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from reverie.core.options import Configurable, Options, option
from reverie.core.records import Metrics, Moves, Spec, Step
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.actions import ActionFeatures
from reverie.nets.features import ImageLayout, Inputs
from reverie.nets.outliers import usual_range

Shared = TypeVar("Shared")
# The rows that a running mean and variance remember.
MOMENTS_WINDOW = 4096
LARGEST_Z_SCORE = 5.0


class Senses:
    """What a run's bonuses are built with: `spec`, `inputs` and `actions` as floats, and shared parts."""

    def __init__(
        self,
        spec: Spec,
        layout: ImageLayout = "auto",
        rollout_steps: int | None = None,
        scale_images: bool = True,
    ) -> None:
        self.spec = spec
        self.rollout_steps = rollout_steps
        self.inputs = Inputs(
            spec.observation_space,
            normalize=True,
            center_images=True,
            scale_images=scale_images,
            layout=layout,
            frame_stack=spec.frame_stack,
        )
        self.actions = ActionFeatures(spec.action_space)
        self._parts: dict[Hashable, Any] = {}

    def shared(self, kind: Callable[..., Shared], *settings: Hashable) -> Shared:
        """`kind(self, *settings)`, built once for all the bonuses that ask for it."""
        if (kind, settings) not in self._parts:
            self._parts[kind, settings] = kind(self, *settings)
        return self._parts[kind, settings]


class Adaptive(nn.Module):
    """A bonus, or a part of one. However many bonuses share it, each call reaches it once."""

    def observe(self, obs: Tree) -> None:
        """Take in real observations, as rows in time order. Each is shown once."""

    def refresh_embeddings(self) -> None:
        """The scaling of `senses.inputs` has moved, so what was embedded before is stale."""

    def learn(self, moves: Moves) -> Metrics:
        """Take one optimiser step on real transitions."""
        return {}


class BonusConfig(Options):
    """The options of every intrinsic reward."""

    weight: Schedule | None = option(
        None, "Coefficient of the standardised bonus. By default it decays to 0, unless reward-free.", low=0
    )


class Bonus(Configurable, Adaptive):
    """A transition's bonus is `episodic` times `lifelong`. A subclass writes one of them, or both.

    It is in training mode while it scores real transitions, and not for imagined ones.
    """

    Config: ClassVar[Any] = BonusConfig

    def __init__(self, senses: Senses, config: BonusConfig | None = None) -> None:
        super().__init__()
        self.config: Any = config or self.Config()

    def initial(self, slots: int, longest: int | None) -> dict[str, Tensor]:
        """The memory of episodes of at most `longest` observations. With none, `episodic` is never called."""
        return {}

    def episodic(self, step: Step, memory: dict[str, Tensor]) -> Tensor:
        """How new each slot's observation is in its episode. It updates the ready slots' memory in place."""
        raise NotImplementedError

    def lifelong(self, moves: Moves) -> Tensor:
        """How new each transition is, given all that was learned so far."""
        return torch.ones((), device=moves.device)


class Moments(nn.Module):
    """Standardises by a moving mean and variance, since errors shrink as a network learns."""

    def __init__(self) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros(()))
        self.mean = nn.Buffer(torch.zeros(()))
        self.variance = nn.Buffer(torch.zeros(()))

    def forward(self, values: Tensor) -> Tensor:
        if self.training:
            self.count.clamp_(max=MOMENTS_WINDOW).add_(len(values))
            rate = len(values) / self.count
            variance, mean = torch.var_mean(values.clamp(*usual_range(values)), correction=0)
            self.variance.lerp_(variance + (1 - rate) * (mean - self.mean).square(), rate)
            self.mean.lerp_(mean, rate)
        # Values that differ only by rounding must not be blown up to a variance of 1.
        return (values - self.mean) / (self.variance.sqrt() + 1e-4 * self.mean.abs() + 1e-20)


class Centred(Moments):
    """A running mean lags behind an error that shrinks, and what is left would reward ending episodes."""

    def forward(self, values: Tensor) -> Tensor:
        standard = super().forward(values).clamp(-LARGEST_Z_SCORE, LARGEST_Z_SCORE)
        return standard - standard.mean()
