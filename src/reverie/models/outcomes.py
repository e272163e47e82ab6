"""Reward and termination, for the models whose dynamics have no way to learn them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from reverie.nets.layers import MLP
from reverie.nets.normalizers import Scaler
from reverie.nets.optim import Adam

HIDDEN = (64, 64)
BATCH_SIZE = 128
UPDATES = 300
LR = 5e-3


class Regressor(nn.Module):
    """A small network from features to one number."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.scaler = Scaler(inputs)
        self.network = MLP(inputs, HIDDEN, 1, activation="silu", output_gain=0.1)
        self.optimizer = Adam(self.network.parameters(), LR, max_grad_norm=10.0)

    def output(self, features: Tensor) -> Tensor:
        return self.network(self.scaler(features)).squeeze(1)

    def train_on(self, features: Tensor, targets: Tensor, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.scaler.fit(features)
        minibatches = torch.randint(len(targets), (UPDATES, BATCH_SIZE), device=targets.device)
        for update, rows in enumerate(minibatches):
            self.optimizer.lr.value.fill_(LR * (1 - update / UPDATES))
            self.optimizer.minimize(loss(self.output(features[rows]), targets[rows]))


class LearnedReward(Regressor):
    def __init__(self, inputs: int) -> None:
        super().__init__(inputs)
        self.rewards = Scaler(1)

    def fit(self, features: Tensor, reward: Tensor) -> None:
        self.rewards.fit(reward.unsqueeze(1))
        self.train_on(features, (reward - self.rewards.mean) * self.rewards.scale, functional.mse_loss)

    def forward(self, features: Tensor) -> Tensor:
        return torch.addcmul(self.rewards.mean, self.output(features), self.rewards.variance.sqrt())


class LearnedTermination(Regressor):
    """The probability of continuing. It is 1, at no cost, until an episode has been seen to end."""

    def __init__(self, inputs: int) -> None:
        super().__init__(inputs)
        self.can_end = False

    def fit(self, features: Tensor, cont: Tensor) -> None:
        self.can_end = self.can_end or bool((cont < 1).any())
        if self.can_end:
            self.train_on(features, cont, functional.binary_cross_entropy_with_logits)

    def forward(self, features: Tensor) -> Tensor:
        return self.output(features).sigmoid() if self.can_end else features.new_ones(len(features))

    def get_extra_state(self) -> bool:
        return self.can_end

    def set_extra_state(self, state: bool) -> None:
        self.can_end = state
