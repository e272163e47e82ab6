"""Keeping the best weights of each member of a stack of networks."""

import copy

import torch
from torch import Tensor

from reverie.nets.layers import MLP

# A score is a mean of logarithms, so this is a gain of 1%.
LEAST_GAIN = 0.01
AVERAGED_UPDATES = 15


class EarlyStopping:
    """It judges a running average of the weights, which is free of the optimiser's jitter."""

    def __init__(self, network: MLP, patience: int) -> None:
        self.network = network
        self.patience = patience
        self.average = copy.deepcopy(network).requires_grad_(False)
        self.best = copy.deepcopy(self.average)
        self._weights: list[Tensor] = list(network.parameters())
        self._averages: list[Tensor] = list(self.average.parameters())
        self.scores = torch.full_like(self._weights[0][:, 0, 0], torch.inf, requires_grad=False)
        self._updates = torch.zeros_like(self.scores[0])
        self._checks_without_gain = 0

    def restart(self) -> None:
        """For the next fit. A recorded update holds the addresses of the averages, so they are used again."""
        self.best.load_state_dict(self.network.state_dict())
        self.average.load_state_dict(self.network.state_dict())
        self.scores.fill_(torch.inf)
        self._updates.zero_()
        self._checks_without_gain = 0

    @torch.no_grad()
    def follow(self) -> None:
        share = 1 / self._updates.add_(1).clamp(max=AVERAGED_UPDATES)
        for average, weight in zip(self._averages, self._weights, strict=True):
            average.lerp_(weight, share)

    def should_stop(self, scores: Tensor) -> bool:
        """Take in each member's held-out score of the averaged weights. Lower is better."""
        gained = bool((scores < self.scores - LEAST_GAIN).any())
        better = scores < self.scores
        self.scores.copy_(torch.where(better, scores, self.scores))
        for best, average in zip(self.best.parameters(), self._averages, strict=True):
            best.copy_(torch.where(better.view(-1, 1, 1), average, best))
        self._checks_without_gain = 0 if gained else self._checks_without_gain + 1
        return self._checks_without_gain >= self.patience

    def restore_best(self) -> None:
        self.network.load_state_dict(self.best.state_dict())
