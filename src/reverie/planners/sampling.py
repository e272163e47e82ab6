"""Planners that try many candidates: random shooting, the cross-entropy method and MPPI."""

import torch
from torch import Tensor, nn

from reverie.core.errors import ReverieError
from reverie.core.options import Options, option
from reverie.core.tree import Tree
from reverie.planners.base import Planner, SmoothNoise, best_of
from reverie.planners.lookahead import Lookahead

# Noise fades over times from this many steps to this many horizons.
QUICKEST_FADE, SLOWEST_FADE = 0.5, 4
# Multiples of it spread evenly over 0..1 in any run of them, so that each size of noise meets each fade.
GOLDEN_RATIO = (5**0.5 - 1) / 2
# A standard deviation, with actions scaled to -1..1. So a fresh plan spends most of its time at a bound.
FRESH_STD = 2.0


class SamplingConfig(Options):
    candidates: int = option(64, "Action sequences that are sampled in each iteration.", low=4, high=2**16)
    iterations: int = option(3, "Iterations, each sampled around the last one's result.", low=1, high=1000)
    spread: float = option(1.0, "Initial standard deviation, with actions scaled to -1..1.", above=0)
    finest: float = option(
        0.03, "Candidates' standard deviations range down to this fraction of `spread`.", above=0, high=1
    )
    knots: int = option(6, "Time points at which the noise is sampled; it is interpolated in between.", low=1)
    fade: bool = option(True, "Decay the noise along the horizon, at each candidate's own rate.")
    fresh: int = option(
        24, "Extra candidates in the first iteration, independent of the warm start.", low=0, high=2**16
    )
    from_policy: int = option(
        0,
        "Extra candidates in the first iteration that follow the agent's policy, if it has one.",
        low=0,
        high=2**16,
    )
    polish: bool = option(True, "End with an iteration that varies only the first action.")


class SamplingPlanner(Planner):
    """Every iteration also tries its mean and the best plan so far, so a good warm start is never lost."""

    Config = SamplingConfig

    def __init__(self, lookahead: Lookahead, config: SamplingConfig | None = None) -> None:
        super().__init__(lookahead, config)
        config = self.config
        if config.from_policy and lookahead.guide is None:
            raise ReverieError(
                "planner.from_policy needs an agent that learns a policy too, as td-mpc2 does."
            )
        self.rollouts = config.candidates
        self.noise = SmoothNoise(lookahead.horizon, config.knots)
        pair = (torch.arange(config.candidates - 2) // 2).view(-1, 1, 1)
        sizes = config.finest ** (pair / pair.max().clamp(min=1))
        span = SLOWEST_FADE * lookahead.horizon / QUICKEST_FADE
        lifetime = QUICKEST_FADE * span ** (pair * GOLDEN_RATIO % 1)
        fading = (-torch.arange(lookahead.horizon).view(-1, 1) / lifetime).exp()
        # Small changes to a discrete action's score do nothing, so those stay large.
        continuous = lookahead.continuous
        self.sizes = nn.Buffer(torch.where(continuous, sizes, 1.0), persistent=False)
        """`[candidates - 2, 1, width]`. Like `fading`, it is the same for both of an antithetic pair."""
        self.fading = nn.Buffer(torch.where(continuous & config.fade, fading, 1.0), persistent=False)

    def refit(self, candidates: Tensor, returns: Tensor) -> Tensor:
        """`[slots, count]` weights that sum to 1. The next iteration samples around their mean."""
        raise NotImplementedError

    # A decision is a hundred small calls, and this trims the bookkeeping of each.
    @torch.inference_mode()
    def plan(self, state: Tree, guess: Tensor) -> Tensor:
        config = self.config
        centre = best = guess
        std = config.spread * self.sizes * self.fading
        for iteration in range(config.iterations):
            noise = self.noise(config.candidates - 2, self.lookahead.width)
            candidates = self._around(centre, best, noise * std)
            if iteration == 0 and config.fresh:
                candidates = torch.cat([candidates, self._fresh_plans(len(guess))], dim=1)
            if iteration == 0 and config.from_policy:
                candidates = torch.cat(
                    [candidates, self.lookahead.policy_plans(state, config.from_policy)], dim=1
                )
            returns = self.lookahead.returns(state, candidates)
            best = best_of(candidates, returns)
            weights = self.refit(candidates, returns)[:, :, None, None]
            mean = (weights * candidates).sum(1)
            std = self.next_std(candidates, weights, mean, std)
            centre = mean
        return self._polish(state, centre, best) if config.polish else centre

    def next_std(self, candidates: Tensor, weights: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        return std / 2

    def _fresh_plans(self, slots: int) -> Tensor:
        """Noise around a plan that holds a bound hardly ever reaches the other bound, as a swing must."""
        plans = FRESH_STD * self.noise(self.config.fresh, self.lookahead.width)
        return plans.clamp(-1, 1).expand(slots, -1, -1, -1)

    def _polish(self, state: Tree, centre: Tensor, best: Tensor) -> Tensor:
        """Noise on later actions hides the first one's effect on the return, so here they get none."""
        changes = centre.new_zeros(self.config.candidates - 2, *centre.shape[1:])
        noise = self.noise(len(changes), self.lookahead.width)
        changes[:, 0] = (self.config.spread * self.sizes * noise)[:, 0]
        candidates = self._around(centre, best, changes)
        return best_of(candidates, self.lookahead.returns(state, candidates))

    def _around(self, centre: Tensor, best: Tensor, changes: Tensor) -> Tensor:
        centre = centre.unsqueeze(1)
        return torch.cat([centre, best.unsqueeze(1), centre + changes], dim=1).clamp_(-1, 1)


class RandomShootingConfig(SamplingConfig):
    candidates: int = option(256)
    iterations: int = option(1)


class RandomShooting(SamplingPlanner):
    """Takes the best of the candidates."""

    Config = RandomShootingConfig

    def refit(self, candidates: Tensor, returns: Tensor) -> Tensor:
        return torch.zeros_like(returns).scatter_(1, returns.argmax(1, keepdim=True), 1.0)


class CEMConfig(SamplingConfig):
    elite_share: float = option(
        0.1, "Fraction of the candidates that are elites, to which the Gaussian is refitted.", above=0, high=1
    )


class CEM(SamplingPlanner):
    """The cross-entropy method: fits a Gaussian to the best candidates (Rubinstein 1999)."""

    Config = CEMConfig

    def refit(self, candidates: Tensor, returns: Tensor) -> Tensor:
        count = max(round(self.config.elite_share * returns.shape[1]), 2)
        return torch.zeros_like(returns).scatter_(1, returns.topk(count, dim=1).indices, 1 / count)

    def next_std(self, candidates: Tensor, weights: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        elite_std = (weights * (candidates - mean.unsqueeze(1)).square()).sum(1, keepdim=True).sqrt()
        # Some go farther than the elites did, or a search that began with small steps could not speed up.
        return elite_std * self.sizes.sqrt() / self.sizes.sqrt().mean(0)


class MPPIConfig(SamplingConfig):
    temperature: float = option(
        0.1, "Softmax temperature, relative to the best return's lead over the median.", above=0
    )


class MPPI(SamplingPlanner):
    """Model predictive path integral: weights candidates by a softmax of returns (Williams et al. 2017)."""

    Config = MPPIConfig

    def refit(self, candidates: Tensor, returns: Tensor) -> Tensor:
        shortfall = returns.amax(1, keepdim=True) - returns
        lead = shortfall.quantile(0.5, dim=1, keepdim=True)
        return (-shortfall / (self.config.temperature * lead + 1e-30)).softmax(1)
