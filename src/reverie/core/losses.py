"""Losses and targets as pure functions."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from reverie.core.records import Metrics, Transitions


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip: Tensor) -> Tensor:
    """PPO's policy loss (Schulman et al. 2017): no gain from a ratio of probabilities beyond 1 +- clip."""
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()


def ratio_metrics(log_ratio: Tensor, clip: Tensor | None = None) -> Metrics:
    """The approximate KL divergence from the old policy, and the fraction of the ratios beyond `clip`."""
    log_ratio = log_ratio.detach()
    metrics: Metrics = {"kl": (log_ratio.expm1() - log_ratio).mean()}
    if clip is not None:
        metrics["clip_fraction"] = (log_ratio.expm1().abs() > clip).float().mean()
    return metrics


def squared_td_loss(batch: Transitions, errors: Tensor) -> Tensor:
    """The mean square of `[critics, B]` errors, weighted as a prioritised replay asks."""
    return batch.weighted_mean(errors.square().mean(0), errors.detach().abs().mean(0))


def expectile_loss(errors: Tensor, expectile: float) -> Tensor:
    """The mean square of targets less predictions, in which those above 0 have the weight `expectile`."""
    return (torch.where(errors > 0, expectile, 1 - expectile) * errors.square()).mean()


def advantage_weights(advantage: Tensor, beta: float) -> Tensor:
    """exp(beta * advantage), up to 100. The unit is the batch's mean absolute advantage, not the reward's."""
    return (beta * advantage / (advantage.abs().mean() + 1e-12)).clamp(max=math.log(100)).exp()


def quantile_loss(quantiles: Tensor, levels: Tensor, targets: Tensor, kappa: float) -> Tensor:
    """The quantile Huber loss (Dabney et al. 2018) of `[B, N]` quantiles against `[B, M]` targets.

    One number a row: summed over the quantiles, and averaged over the targets. Errors below `kappa`
    count quadratically, which pulls the quantiles towards the mean; at 0 it is the pinball loss.
    """
    errors = targets.unsqueeze(1) - quantiles.unsqueeze(2)
    size = errors.abs()
    if kappa > 0:
        size = torch.where(size < kappa, errors.square() / (2 * kappa), size - kappa / 2)
    levels = levels.unsqueeze(2)
    return (torch.where(errors < 0, 1 - levels, levels) * size).mean(2).sum(1)


def spread_atoms(low: float, high: float, count: int, even: bool) -> Tensor:
    """Evenly spaced atoms, or ones that are dense near 0 and reach far, even in sign(x) * log(1 + |x|)."""
    if even:
        return torch.linspace(low, high, count)
    low, high = (math.copysign(math.log1p(abs(bound)), bound) for bound in (low, high))
    logs = torch.linspace(low, high, count)
    return logs.sign() * logs.abs().expm1()


def categorical_projection(probabilities: Tensor, atoms: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
    """Move `[B, K]` probabilities to reward + discount * atoms, and back onto the rising `atoms`.

    Each atom's mass is split between its two neighbours (Bellemare et al. 2017). A triangular kernel
    does that without the case in which both neighbours are one atom and the mass is lost.
    """
    discount = discount.unsqueeze(1)
    moved = (reward.unsqueeze(1) + discount * atoms).clamp(atoms[0], atoms[-1])
    # After a terminal state every atom moves to the reward, and the probabilities may be NaN.
    probabilities = torch.where(discount > 0, probabilities, 1 / len(atoms))
    gaps = atoms.diff()
    offsets = moved.unsqueeze(2) - atoms
    reach = torch.where(offsets < 0, torch.cat([gaps[:1], gaps]), torch.cat([gaps, gaps[-1:]]))
    shares = (1 - offsets.abs() / reach).clamp(min=0)
    return (probabilities.unsqueeze(2) * shares).sum(1)


def binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Of each logit. Unlike PyTorch's, its gradient is compiled."""
    return functional.softplus(logits) - targets * logits
