"""Linear dynamics and a quadratic reward by least squares, as most systems are near an operating point."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

# The reward has a weight for each pair of inputs, and solving for them takes the cube of that count.
MOST_INPUTS = 64
ROWS_AT_ONCE = 4096


class Trend(nn.Module):
    """From standardised inputs to the change of each number, and then the reward."""

    def __init__(self, inputs: int, numbers: int, ridge: float) -> None:
        super().__init__()
        self.ridge = ridge
        self.linear = nn.Buffer(torch.zeros(inputs + 1, numbers))
        """Its last row is the offset."""
        self.quadratic = nn.Buffer(torch.zeros(inputs + 1, inputs + 1))

    def forward(self, inputs: Tensor) -> Tensor:
        terms = _with_one(inputs)
        reward = (terms @ self.quadratic * terms).sum(1, keepdim=True)
        return torch.cat([terms @ self.linear, reward], dim=1)

    def fit(self, inputs: Tensor, targets: Tensor, continued: Tensor) -> None:
        terms = _with_one(inputs)
        if continued.any():
            weights = self._least_squares(terms[continued], targets[continued, :-1], lambda rows: rows)
            self.linear.copy_(weights)
        first, second = torch.triu_indices(*self.quadratic.shape)
        weights = self._least_squares(terms, targets[:, -1:], lambda rows: rows[:, first] * rows[:, second])
        self.quadratic[first, second] = weights[:, 0].to(self.quadratic)

    def keep(self, targets: Tensor) -> None:
        """Predict 0 for every target but these."""
        self.linear.mul_(targets[:-1])
        self.quadratic.mul_(targets[-1])

    def _least_squares(self, terms: Tensor, targets: Tensor, expand: Callable[[Tensor], Tensor]) -> Tensor:
        """In float64 on the CPU, through the normal equations, so that memory does not grow with the rows."""
        width = expand(terms[:1].cpu()).shape[1]
        gram = self.ridge * len(terms) * torch.eye(width, dtype=torch.float64)
        moments = torch.zeros(width, targets.shape[1], dtype=torch.float64)
        for rows, wanted in zip(terms.split(ROWS_AT_ONCE), targets.split(ROWS_AT_ONCE), strict=True):
            features = expand(rows.cpu().double())
            gram.addmm_(features.T, features)
            moments.addmm_(features.T, wanted.cpu().double())
        return torch.linalg.solve(gram, moments).float()


def residuals(targets: Tensor, predicted: Tensor, continued: Tensor) -> Tensor:
    """Of the changes and the reward; 0 where there is no change to fit."""
    return torch.where(fitted_targets(continued, targets), targets - predicted, 0.0)


def fitted_targets(continued: Tensor, targets: Tensor) -> Tensor:
    """Every row has a reward to fit, but only some have a change."""
    return functional.pad(continued.unsqueeze(1).expand(-1, targets.shape[1] - 1), (0, 1), value=True)


def _with_one(inputs: Tensor) -> Tensor:
    return functional.pad(inputs, (0, 1), value=1.0)
