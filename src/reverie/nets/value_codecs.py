"""How a network's outputs stand for a value or a reward: as it is, as its asinh, or two-hot."""

import torch
from torch import Tensor, nn

from reverie.nets.layers import TrainingOnly

# Beyond this an output stands for a value that float32 could not square.
LARGEST_OUTPUT = 20.0
# Normalised returns are near 1, and their rewards near 0.01. The published codes see a hundred times that.
NORMALIZED_UNIT = 0.01


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


class ValueCodec(nn.Module):
    """One output, which is the value. Outputs are `[..., width]`, and values and targets `[...]`."""

    width = 1
    first_gain = 0.1
    """For the weights of the layer that gives the outputs."""
    entropy_weight = 1.0
    """0 where `scores` are not in the units of values, so that a temperature means nothing in a target."""

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)

    def scores(self, outputs: Tensor) -> Tensor:
        """What an actor maximises. It rises with the value."""
        return self.values(outputs)

    def next_values(self, outputs: Tensor, rewards: Tensor) -> Tensor:
        """The values to bootstrap from, for a batch with these rewards."""
        return self.values(outputs)

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Their mean square is the loss, and is least where the value is the mean of its targets."""
        return self.values(outputs) - targets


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


class Asinh(ValueCodec):
    """The output is `asinh(value / knee)`, so that large values do not drown the errors of small ones."""

    entropy_weight = 0.0

    def __init__(self, knee: float, gamma: float) -> None:
        super().__init__()
        self.knee = knee
        self.range = ValueRange(gamma)

    def values(self, outputs: Tensor) -> Tensor:
        return self.knee * outputs.squeeze(-1).clamp(-LARGEST_OUTPUT, LARGEST_OUTPUT).sinh()

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)

    def next_values(self, outputs: Tensor, rewards: Tensor) -> Tensor:
        self.range.widen(rewards)
        return self.range(self.values(outputs))

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The values' errors over their own size, with the gradient of the outputs.

        Compressing the targets too (Pohlen et al. 2018), or clipping the errors, would misjudge gambles.
        """
        with torch.no_grad():
            values = self.values(outputs)
            errors = (values - targets) / (values.square() + self.knee**2).sqrt()
        return errors + (outputs - outputs.detach()).squeeze(-1)


class TwoHot(ValueCodec):
    """Logits of atoms at `unit * symexp(x)`, for an odd number of x within +-`reach` (Hafner et al. 2025).

    A number is shared between its two nearest atoms so that their mean is the number. So cross-entropy learns
    the mean of any targets, with gradients that do not depend on their size.
    """

    # Mirrored atoms must start out exactly as likely, or the far ones would swamp the mean.
    first_gain = 0.0

    def __init__(self, atoms: int = 81, reach: float = 10.0, unit: float = 1.0) -> None:
        super().__init__()
        self.width = atoms
        self.reach = reach
        self.unit = unit
        above = unit * symexp(torch.linspace(0, reach, atoms // 2 + 1))
        self.atoms = nn.Buffer(torch.cat([-above[1:].flip(0), above]), persistent=False)

    @classmethod
    def for_rewards(cls, are_normalized: bool) -> "TwoHot":
        return cls(unit=NORMALIZED_UNIT if are_normalized else 1.0)

    def values(self, outputs: Tensor) -> Tensor:
        return self.mean(outputs.softmax(-1))

    def mean(self, probabilities: Tensor) -> Tensor:
        """Mirrored atoms are summed in pairs, so that far ones which were never seen cancel exactly."""
        half = self.width // 2
        return (
            (probabilities[..., half + 1 :] - probabilities[..., :half].flip(-1)) * self.atoms[half + 1 :]
        ).sum(-1)

    def encode(self, numbers: Tensor) -> Tensor:
        """`[..., width]` weights, of which at most two are not 0."""
        below, share = self._neighbours(numbers)
        places = torch.arange(self.width, device=numbers.device)
        return (1 - (places - (below + share).unsqueeze(-1)).abs()).clamp(min=0)

    def project(self, probabilities: Tensor, places: Tensor) -> Tensor:
        """The distribution over the atoms that has the mean of `[B, K]` probabilities at `places`."""
        below, share = self._neighbours(places)
        masses = probabilities.new_zeros(len(places), self.width)
        masses = masses.scatter_add(1, below, probabilities * (1 - share))
        return masses.scatter_add(1, below + 1, probabilities * share)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy of each two-hot target."""
        return -(self.encode(targets) * outputs.log_softmax(-1)).sum(-1)

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The root of the KL divergence, so that its square has the gradient of `losses`."""
        weights = self.encode(targets)
        divergence = (torch.xlogy(weights, weights) - weights * outputs.log_softmax(-1)).sum(-1)
        return (divergence.clamp(min=0) + 1e-8).sqrt()

    def _neighbours(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """The index of the atom below each number, and the share of the one above. A NaN has a NaN share."""
        half = self.width // 2
        position = symlog(numbers.nan_to_num() / self.unit) * (half / self.reach) + half
        below = position.floor().clamp(0, self.width - 2).long()
        low, high = self.atoms[below], self.atoms[below + 1]
        return below, ((numbers - low) / (high - low)).clamp(0, 1)
