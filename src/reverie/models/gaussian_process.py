"""A Gaussian process for each state dimension and the reward, as in PILCO (Deisenroth and Rasmussen 2011).

GPyTorch fits the kernels. Predictions come from cached weights, because a planner makes a hundred
calls a decision, and GPyTorch's own cost far more than their arithmetic.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from reverie.core.devices import check_fits, widest_float
from reverie.core.errors import require, warn
from reverie.core.options import Options, option
from reverie.core.records import Metrics, Prediction, Spec, Transitions
from reverie.core.tree import Tree
from reverie.models.base import block_noise
from reverie.models.outcomes import LearnedTermination
from reverie.models.states import VectorModel
from reverie.models.trend import MOST_INPUTS, Trend, fitted_targets, residuals
from reverie.nets.normalizers import Scaler
from reverie.nets.optim import Adam

MOST_POINTS = 4096
# The kernel's few hyperparameters are known well enough from this many points, and the cost is cubic.
KERNEL_POINTS = 200
# Ranges in standardised units, and where a first fit starts.
LENGTH, SIGNAL, NOISE = (0.05, 200.0, 2.0), (1e-3, 200.0, 1.0), (1e-6, 2.0, 0.01)
MATRICES_IN_A_FIT = 6
# Large enough that a trend of few points stays tame far from them.
TREND_RIDGE = 1e-3


class GaussianProcessConfig(Options):
    max_points: int = option(
        300, "The most transitions that it keeps, chosen by farthest-point sampling.", low=2, high=MOST_POINTS
    )
    fit_updates: int = option(40, "Gradient steps on the marginal likelihood in each fit.", low=1)
    lr: float = option(0.15, "Learning rate of the kernels' log hyperparameters.", low=0)
    trend: bool = option(True, "Take linear dynamics and a quadratic reward as the prior mean.")
    probabilistic: bool = option(True, "Sample from the posterior, instead of taking its mean.")


class GaussianProcess(VectorModel):
    """Gaussian processes, for few dimensions and a few hundred steps. It needs the extra `gp`."""

    Config = GaussianProcessConfig
    config: GaussianProcessConfig
    name = "gp"
    takes_choices = False

    def __init__(self, spec: Spec, config: GaussianProcessConfig | None = None) -> None:
        super().__init__(spec, config)
        require("gpytorch", "gp")
        targets, most = self.states.size + 1, self.config.max_points
        size = MATRICES_IN_A_FIT * 8 * targets * most**2
        check_fits(size, spec.device, f"A Gaussian process of {most:,} points", "Lower model.max_points.")
        self.input_scaler = Scaler(self.input_size)
        self.target_scaler = Scaler(targets)
        has_trend = self.config.trend and self.input_size <= MOST_INPUTS
        self.trend = Trend(self.input_size, self.states.size, TREND_RIDGE) if has_trend else None
        self.ending = LearnedTermination(self.input_size)
        self.point_count = 0
        self.has_warned = False
        # With little noise the weights are large and cancel, which float32 cannot follow.
        wide = widest_float(spec.device)
        self.lengths = nn.Buffer(torch.full((targets, 1, self.input_size), LENGTH[2]).to(wide))
        self.signal = nn.Buffer(torch.full((targets,), SIGNAL[2]).to(wide))
        self.noise = nn.Buffer(torch.full((targets, 1), NOISE[2]).to(wide))
        self.points = nn.Buffer(torch.zeros(targets, self.input_size + 2, most, dtype=wide))
        """`[targets, inputs + 2, max_points]`, such that one product gives the logarithm of the kernel."""
        self.weights = nn.Buffer(torch.zeros(targets, most, 1, dtype=wide))
        self.whitening = nn.Buffer(torch.zeros(targets, most, most, dtype=wide))

    def fit(self, data: Transitions) -> Metrics:
        inputs, targets = self.examples(data)
        self.ending.fit(inputs, data.cont[:, 0])
        self.input_scaler.fit(inputs)
        self.input_scaler.cover(inputs)
        if len(inputs) > self.config.max_points and not self.has_warned:
            self.has_warned = True
            warn(
                f"The Gaussian process keeps {self.config.max_points:,} transitions, and from now on picks "
                f"the most spread out. Raise model.max_points (up to {MOST_POINTS:,}), or use 'ensemble'."
            )
        inputs = self.input_scaler(inputs)
        continued = self.next_states_to_fit(data)
        if self.trend is not None:
            self.trend.fit(inputs, targets, continued)
            targets = residuals(targets, self.trend(inputs), continued)
        self.target_scaler.fit(targets)
        kept = farthest_points(inputs, self.config.max_points)
        targets = (targets - self.target_scaler.mean) * self.target_scaler.scale
        known = fitted_targets(continued, targets)
        inputs, targets = inputs[kept].to(self.points), targets[kept].T.to(self.points)
        # With this much noise, a target that is not to be fitted has no effect.
        extra_noise = torch.where(known[kept].T, 0.0, 1e6).to(self.points)
        few = slice(KERNEL_POINTS)
        loss = self._fit_kernels(inputs[few], targets[:, few], extra_noise[:, few])
        self._condition(inputs, targets, extra_noise)
        return {"model_loss": loss, "model_points": len(kept)}

    def _fit_kernels(self, inputs: Tensor, targets: Tensor, extra_noise: Tensor) -> Tensor:
        gpytorch: Any = require("gpytorch", "gp")
        batch = torch.Size([len(targets)])
        logarithmic = {"transform": torch.exp, "inv_transform": torch.log}
        positive = gpytorch.constraints.Positive
        radial = gpytorch.kernels.RBFKernel(
            ard_num_dims=self.input_size, batch_shape=batch, lengthscale_constraint=positive(**logarithmic)
        )
        kernel = gpytorch.kernels.ScaleKernel(
            radial, batch_shape=batch, outputscale_constraint=positive(**logarithmic)
        ).to(inputs)
        # A module would take a `Buffer` for one of its own.
        radial.lengthscale = self.lengths.detach()
        kernel.outputscale = self.signal.detach()
        log_noise = self.noise.log().requires_grad_()
        ranges = [(radial.raw_lengthscale, LENGTH), (kernel.raw_outputscale, SIGNAL), (log_noise, NOISE)]
        optimizer = Adam([weight for weight, _ in ranges], self.config.lr).to(inputs.device)
        for _ in range(self.config.fit_updates):
            covariance = kernel(inputs).add_diagonal(log_noise.exp() + extra_noise)
            prior = gpytorch.distributions.MultivariateNormal(torch.zeros_like(targets), covariance)
            loss = -prior.log_prob(targets).sum() / targets.numel()
            optimizer.minimize(loss)
            for weight, (low, high, _) in ranges:
                weight.detach().clamp_(math.log(low), math.log(high))
        for buffer, (weight, _) in zip((self.lengths, self.signal, self.noise), ranges, strict=True):
            buffer.copy_(weight.detach().exp())
        return loss.detach()

    def _condition(self, inputs: Tensor, targets: Tensor, extra_noise: Tensor) -> None:
        count = self.point_count = len(inputs)
        scaled = (inputs / self.lengths).mT
        half_square = 0.5 * scaled.square().sum(1, keepdim=True)
        offset = self.signal.log().view(-1, 1, 1) - half_square
        self.points[:, :, :count] = torch.cat([scaled, torch.full_like(offset, -0.5), offset], dim=1)
        factor = torch.linalg.cholesky(self._kernel(inputs) + torch.diag_embed(self.noise + extra_noise))
        self.weights[:, :count] = torch.cholesky_solve(targets.unsqueeze(2), factor)
        identity = torch.eye(count).to(factor)
        self.whitening[:, :count, :count] = torch.linalg.solve_triangular(factor, identity, upper=False).mT

    def _kernel(self, inputs: Tensor) -> Tensor:
        """`[targets, rows, points]` covariances with the kept points."""
        scaled = inputs / self.lengths
        square = scaled.square().sum(2, keepdim=True)
        terms = torch.cat([scaled, square, torch.ones_like(square)], dim=2)
        return torch.bmm(terms, self.points[:, :, : self.point_count]).exp_()

    def predict_members(self, state: Tensor, action: Tree, draws: int = 0) -> Prediction:
        inputs = self.inputs(state, action)
        count = self.point_count
        scaled = self.input_scaler(inputs)
        kernel = self._kernel(scaled.to(self.points.dtype))
        outcome = torch.bmm(kernel, self.weights[:, :count]).squeeze(2).T.float()
        if draws and self.config.probabilistic:
            explained = torch.bmm(kernel[:-1], self.whitening[:-1, :count, :count]).square().sum(2)
            variance = (self.signal[:-1, None] - explained).clamp(min=0) + self.noise[:-1]
            std = variance.sqrt().T.float()
            outcome = outcome + torch.nn.functional.pad(std * block_noise(std, draws), (0, 1))
        outcome = torch.addcmul(self.target_scaler.mean, outcome, self.target_scaler.variance.sqrt())
        if self.trend is not None:
            outcome = outcome + self.trend(scaled)
        next_state = self.states.step(state, outcome[:, :-1])
        return Prediction(state=next_state, reward=outcome[:, -1], cont=self.ending(inputs))


def farthest_points(points: Tensor, count: int) -> Tensor:
    """Farthest-point sampling of up to `count` rows, starting from the newest."""
    chosen = [len(points) - 1]
    distance = torch.full_like(points[:, 0], torch.inf)
    while len(chosen) < min(count, len(points)):
        distance = torch.minimum(distance, (points - points[chosen[-1]]).square().sum(1))
        distance[chosen[-1]] = -1
        chosen.append(int(distance.argmax()))
    return torch.tensor(chosen, device=points.device)
