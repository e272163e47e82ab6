"""What an estimate fits to a log: a fixed policy's values, and which actions the log covers.

Both take pairs: a row of a standardised state's numbers, and then an action's.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from reverie.compile.control import repeat
from reverie.core.graphs import Graphs
from reverie.core.losses import binary_cross_entropy
from reverie.core.returns import bootstrap
from reverie.nets.layers import MLP, Target
from reverie.nets.optim import Adam

HIDDEN = (128, 128)
BATCH_SIZE = 256
LR = 2e-3
UPDATES_AT_ONCE = 100
TAU = 0.1
# A value passes one step further back in about 1 / TAU updates, and the rest are for settling.
UPDATES_A_STEP = 30
FEWEST_UPDATES = 3000
# An action is outside the data if it was logged this much less often than chance would have it,
RAREST = 0.1
# and less often than all but this fraction of the logged ones.
RAREST_SHARE = 0.01


class Regression(nn.Module):
    """A subclass writes `_step`."""

    def __init__(self, inputs: int, outputs: int, updates: int, device: torch.device) -> None:
        super().__init__()
        self.network = MLP(inputs, HIDDEN, outputs, activation="silu", output_gain=0.1)
        self.optimizer = Adam(self.network.parameters(), LR, max_grad_norm=10.0)
        self.updates = updates
        self.to(device)

    def fit(self, graphs: Graphs) -> Iterator[None]:
        """It yields now and then, for a caller that may want to stop."""
        for done in range(0, self.updates, UPDATES_AT_ONCE):
            self.optimizer.lr.value.fill_(LR * (1 + math.cos(math.pi * done / self.updates)) / 2)
            with torch.enable_grad():
                graphs.loop(self._steps, graphs=graphs)
            yield

    def _steps(self, *, graphs: Graphs) -> None:
        for _ in repeat(UPDATES_AT_ONCE):
            graphs.update(self._step)

    def _step(self) -> None:
        raise NotImplementedError


class FittedQ(Regression):
    """Q(s, a, h) = r + discount * cont * Q(s', policy(s'), h - 1), for each column of the outcomes.

    With the steps to go as an input, it values as many steps as the log's own return sums.
    """

    def __init__(
        self,
        logged: Tensor,
        outcomes: Tensor,
        cont: Tensor,
        following: Tensor,
        discounts: Tensor,
        horizon: int,
    ) -> None:
        device = logged.device
        steps = torch.arange(horizon + 1.0, device=device).unsqueeze(1)
        clock = torch.cat([steps / horizon, (-steps / 5).exp(), (-steps / 25).exp()], dim=1)
        updates = max(UPDATES_A_STEP * horizon, FEWEST_UPDATES)
        super().__init__(logged.shape[1] + clock.shape[1], len(discounts), updates, device)
        self.target = Target(self.network)
        self._rows = (logged, outcomes, cont.unsqueeze(1), following)
        self._discounts = discounts
        self._clock = clock
        # For each number of steps to go: the value of a constant 1.
        ones = (discounts**steps).cumsum(0) - discounts**steps
        self._usual = ones * outcomes.mean(0)
        spread = outcomes.std(0, correction=0) + (cont < 1).any() * outcomes.mean(0).abs()
        self._scale = 2 * ones.sqrt() * torch.where(spread > 0, spread, 1e-6)
        self._lowest = ones * outcomes.amin(0).clamp(max=0)
        self._highest = ones * outcomes.amax(0).clamp(min=0)

    @torch.no_grad()
    def of(self, pairs: Tensor, steps: Tensor) -> Tensor:
        """The values with so many steps to go. No value lies beyond what the log's rewards could sum to."""
        outputs = self.target(torch.cat([pairs, self._clock[steps]], dim=1))
        values = self._usual[steps] + self._scale[steps] * outputs
        return values.maximum(self._lowest[steps]).minimum(self._highest[steps])

    def _step(self) -> None:
        device = self._clock.device
        rows = torch.randint(len(self._rows[0]), (BATCH_SIZE,), device=device)
        steps = 1 + torch.randint(len(self._clock) - 1, (BATCH_SIZE,), device=device)
        logged, outcomes, cont, following = (column[rows] for column in self._rows)
        values = bootstrap(outcomes, self._discounts * cont, self.of(following, steps - 1))
        outputs = self.network(torch.cat([logged, self._clock[steps]], dim=1))
        self.optimizer.minimize(
            (outputs - (values - self._usual[steps]) / self._scale[steps]).square().mean()
        )
        self.target.soft_update(TAU)


class Support(Regression):
    """Tells logged actions from random ones. Its logit is how much likelier than chance the log makes one."""

    def __init__(self, logged: Tensor, at_random: Tensor) -> None:
        super().__init__(logged.shape[1], 1, FEWEST_UPDATES, logged.device)
        self._pairs = (logged, at_random)
        self._is_logged = (torch.arange(BATCH_SIZE, device=logged.device) < BATCH_SIZE // 2).float()

    @torch.no_grad()
    def lacks(self, pairs: Tensor) -> Tensor:
        least = self.network(self._pairs[0]).quantile(RAREST_SHARE).clamp(max=math.log(RAREST))
        return self.network(pairs).squeeze(1) < least

    def _step(self) -> None:
        halves = [
            each[torch.randint(len(each), (BATCH_SIZE // 2,), device=each.device)] for each in self._pairs
        ]
        logits = self.network(torch.cat(halves)).squeeze(1)
        self.optimizer.minimize(binary_cross_entropy(logits, self._is_logged).mean())
