"""How far the real data reaches, which tells a rollout that has diverged from one that has not."""

import torch
from torch import Tensor, nn


class Extent(nn.Module):
    """Bounds for each of `size` columns: the data's range, and `margin` times as much on each side."""

    low: Tensor
    high: Tensor
    deviation: Tensor
    """The standard deviation, or 1 for a column that has not varied."""

    def __init__(self, size: int, margin: float) -> None:
        super().__init__()
        self.margin = margin
        self.register_buffer("low", torch.full((size,), -torch.finfo().max))
        self.register_buffer("high", torch.full((size,), torch.finfo().max))
        self.register_buffer("deviation", torch.ones(size))

    def fit(self, rows: Tensor) -> None:
        """A column that has not varied says nothing about its scale, so it stays unbounded."""
        low, high = rows.aminmax(dim=0)
        varies = high > low
        reach = self.margin * (high - low)
        self.low.copy_(torch.where(varies, low - reach, -torch.finfo().max))
        self.high.copy_(torch.where(varies, high + reach, torch.finfo().max))
        self.deviation.copy_(torch.where(varies, rows.std(0, correction=0), 1.0))

    def holds(self, rows: Tensor) -> Tensor:
        """NaN and infinity lie outside any bounds."""
        return ((rows >= self.low) & (rows <= self.high)).all(1)
