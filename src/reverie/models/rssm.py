"""Dreamer's recurrent state-space model (Hafner et al. 2019, 2025).

A state is a GRU's deterministic part and then a stochastic one, of one-hot variables. The prior predicts
those from the GRU alone, and the posterior also sees the observation.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from reverie.compile.recurrence import unroll
from reverie.core.devices import without_autocast
from reverie.core.records import History
from reverie.core.returns import discounted_sums
from reverie.nets.layers import MLP, TrainingOnly

# Of every variable's probabilities, so that no divergence is unbounded.
UNIFORM_SHARE = 0.01
# An observation fades from the trace that a state recalls by this factor a step.
TRACE_DECAY = 0.9


@dataclass(frozen=True)
class Sizes:
    deterministic: int
    blocks: int
    """The GRU's own weights are so many diagonal blocks."""
    variables: int
    classes: int
    hidden: tuple[int, ...]


def perceptron(inputs: int, hidden: tuple[int, ...], outputs: int, output_gain: float = 1.0) -> MLP:
    return MLP(inputs, hidden, outputs, activation="silu", layer_norm=True, output_gain=output_gain)


def _activated(x: Tensor) -> Tensor:
    return functional.silu(functional.layer_norm(x, x.shape[-1:]))


class RSSM(nn.Module):
    """Logits are `[B, classes, variables]`, which keeps the long axis last."""

    def __init__(self, features: int, action_size: int, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        width, deterministic = sizes.hidden[0], sizes.deterministic
        stochastic, block = sizes.variables * sizes.classes, deterministic // sizes.blocks
        self.state_size = deterministic + stochastic
        self.from_state = perceptron(self.state_size, (), width)
        # Apart from the state's, whose many numbers would drown a single action.
        self.from_action = perceptron(action_size, (), width, output_gain=math.sqrt(width / action_size) / 2)
        self.gates = perceptron(width, (), 3 * deterministic)
        self.own_gates = nn.Parameter(torch.randn(sizes.blocks, block, 3 * block) / math.sqrt(3 * block))
        self.prior = perceptron(deterministic, (width,), stochastic)
        self.embedding = perceptron(features, sizes.hidden[1:], width)
        self.from_deterministic = perceptron(deterministic, (), width)
        self.posterior = perceptron(width, (), stochastic)

    def observe(self, features: Tensor, history: History, draws: bool) -> tuple[Tensor, Tensor]:
        """The state and the posterior's logits in each of a history's steps, from their `features`."""
        sequences, length = history.restarts.shape
        columns = [
            self.embedding(features),
            history.previous_action,
            history.restarts,
            *history.states.values(),
        ]
        by_step = [column.reshape(sequences, length, -1).transpose(0, 1) for column in columns]
        zeros = history.previous_action.new_zeros(sequences, self.state_size)
        recurrent = (self.from_state, self.from_action, self.gates, self.from_deterministic, self.posterior)
        weights = [self.own_gates, *(weight for part in recurrent for weight in part.parameters())]
        with without_autocast(features):
            outputs, last = unroll(partial(self._observe_step, draws), zeros, by_step, weights)
        if history.last_states is not None:
            history.last_states["policy"] = last
        rows = outputs.transpose(0, 1).flatten(0, 1)
        return rows[:, : self.state_size], self._by_class(rows[:, self.state_size :])

    def imagine(self, state: Tensor, action: Tensor, draws: bool = True) -> Tensor:
        """The next state, by the prior."""
        deterministic = self._advance(state, action)
        return torch.cat(
            [deterministic, self._choose(self._by_class(self.prior(deterministic)), draws)], dim=1
        )

    def prior_logits(self, states: Tensor) -> Tensor:
        return self._by_class(self.prior(states[:, : self.sizes.deterministic]))

    def _observe_step(
        self,
        draws: bool,
        state: Tensor,
        embedding: Tensor,
        action: Tensor,
        restarts: Tensor,
        stored: Tensor | float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        deterministic = self._advance(torch.where(restarts, stored, state), action)
        logits = self.posterior(_activated(embedding + self.from_deterministic(deterministic)))
        state = torch.cat([deterministic, self._choose(self._by_class(logits), draws)], dim=1)
        return torch.cat([state, logits], dim=1), state

    def _advance(self, state: Tensor, action: Tensor) -> Tensor:
        blocks = self.sizes.blocks
        before = state[:, : self.sizes.deterministic].unflatten(1, (blocks, -1))
        inputs = _activated(self.from_state(state) + self.from_action(action))
        own = torch.bmm(before.transpose(0, 1), self.own_gates).transpose(0, 1)
        reset, candidate, update = (self.gates(inputs).unflatten(1, (blocks, -1)) + own).chunk(3, dim=2)
        candidate = (reset.sigmoid() * candidate).tanh()
        return (before + (update - 1).sigmoid() * (candidate - before)).flatten(1)

    def _by_class(self, logits: Tensor) -> Tensor:
        return logits.unflatten(1, (self.sizes.classes, -1))

    def _choose(self, logits: Tensor, draws: bool) -> Tensor:
        """One-hot, with the gradient of the probabilities (straight-through)."""
        chances = probabilities(logits)
        if draws:
            level = torch.rand(chances.shape[0], 1, chances.shape[2], device=chances.device)
            chosen = (chances.detach().cumsum(1)[:, :-1] < level).sum(1, keepdim=True)
        else:
            chosen = chances.argmax(1, keepdim=True)
        one_hot = chosen == torch.arange(self.sizes.classes, device=chances.device).unsqueeze(1)
        return (one_hot + (chances - chances.detach())).flatten(1)


class TraceRecall(TrainingOnly):
    """Asks the GRU for a fading trace of its episode's earlier observations.

    Otherwise it drops what predicts nothing yet. A reward that depends on an old cue and on the action
    together then has no gradient by which to bring the cue back.
    """

    def __init__(self, sizes: Sizes, features: int) -> None:
        super().__init__()
        self.deterministic = sizes.deterministic
        self.head = perceptron(sizes.deterministic, (), features, output_gain=0.1)

    def errors(self, states: Tensor, features: Tensor, restarts: Tensor) -> Tensor:
        """The mean squared error in each step of `[sequences, length]` of them."""
        steps = features.detach().float().unflatten(0, restarts.shape).transpose(0, 1)
        follows = ~restarts.T.unsqueeze(2)
        previous = torch.where(follows, torch.cat([steps[:1], steps[:-1]]), 0.0)
        traces = discounted_sums(previous.flip(0), TRACE_DECAY * follows.flip(0)).flip(0)
        recalled = self.head(states[:, : self.deterministic])
        return (recalled - traces.transpose(0, 1).flatten(0, 1)).square().mean(1)


def probabilities(logits: Tensor) -> Tensor:
    return (1 - UNIFORM_SHARE) * logits.softmax(1) + UNIFORM_SHARE / logits.shape[1]


def divergences(posterior: Tensor, prior: Tensor, free_nats: float) -> tuple[Tensor, Tensor]:
    """KL(posterior || prior) of each row's logits, twice: to move the prior, and to move the posterior.

    It is summed over the variables first. Below `free_nats` it has no gradient.
    """

    def kl(seen: Tensor, expected: Tensor) -> Tensor:
        return (seen * (seen.log() - expected.log())).sum((1, 2)).clamp(min=free_nats)

    seen, expected = probabilities(posterior), probabilities(prior)
    return kl(seen.detach(), expected), kl(seen, expected.detach())
