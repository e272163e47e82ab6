"""What an augmentation is, and the two that suit any observation."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from reverie.core.errors import ReverieError
from reverie.core.options import Configurable, Options, option


class Augmentation(Configurable, nn.Module):
    """Changes each row of a batch by a random draw of its own, and all the frames of a row alike.

    A subclass writes `forward(batch)`, which takes and gives what the encoder gets, and leaves its input as
    it was. It is built with the shape of one leaf of the observation: (frames, channels, height, width) for
    an image, else (frames, numbers).
    """

    needs: ClassVar[str] = "anything"
    """Or "an image", or "a colour image"."""

    def __init__(self, shape: tuple[int, ...], config: Options | None = None) -> None:
        super().__init__()
        self.shape = shape
        self.config: Any = config or self.Config()

    @classmethod
    def fits(cls, shape: tuple[int, ...]) -> bool:
        is_image = len(shape) == 4
        is_met = {"anything": True, "an image": is_image, "a colour image": is_image and shape[1] == 3}
        return is_met[cls.needs]

    def by_frame(self, batch: Tensor) -> Tensor:
        """The batch as `[B, *shape]`. With a memory, a row has the frames of a whole sequence."""
        return batch.reshape(len(batch), -1, *self.shape[1:])

    def uniform(self, batch: Tensor, low: float, high: float) -> Tensor:
        """A draw for each row, which broadcasts over `by_frame(batch)`."""
        return batch.new_empty(len(batch), *[1] * len(self.shape)).uniform_(low, high)


class GaussianNoiseConfig(Options):
    scale: float = option(0.02, "Standard deviation of the noise, which is added after normalising.", low=0)


class GaussianNoise(Augmentation):
    """Adds Gaussian noise, after normalising."""

    Config = GaussianNoiseConfig

    def forward(self, batch: Tensor) -> Tensor:
        noise = torch.randn(len(batch), 1, *self.shape[1:], device=batch.device)
        return self.by_frame(batch).add(noise, alpha=self.config.scale).reshape(batch.shape)


class AmplitudeScalingConfig(Options):
    low: float = option(0.6, "The smallest factor.", low=0)
    high: float = option(1.2, "The largest factor.", low=0)

    def check(self) -> None:
        if self.low > self.high:
            raise ReverieError(f"low must not lie above high, but they are {self.low} and {self.high}.")


class AmplitudeScaling(Augmentation):
    """Multiplies a row by one factor (Laskin et al. 2020)."""

    Config = AmplitudeScalingConfig

    def forward(self, batch: Tensor) -> Tensor:
        factor = self.uniform(batch, self.config.low, self.config.high)
        return (self.by_frame(batch) * factor).reshape(batch.shape)
