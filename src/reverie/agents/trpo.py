"""Trust region policy optimisation (Schulman et al. 2015)."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from reverie.agents.base import OnPolicyConfig
from reverie.agents.modes import eval_mode
from reverie.agents.policy_gradient import PolicyGradient, PolicyGradientOptions
from reverie.compile.control import needs_python
from reverie.core import tree
from reverie.core.devices import in_fp32
from reverie.core.options import option
from reverie.core.records import Metrics, Spec
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.optim import Rate, build_adam
from reverie.storage.rollout import RolloutRows

BACKTRACK = 0.7
BACKTRACKS = 12


class TRPOConfig(PolicyGradientOptions, OnPolicyConfig):
    lr: Schedule = option(2e-3, "Learning rate of the critic.", low=0)
    batch_size: int = option(128, "Transitions in each of the critic's steps.", low=1, high=2**20)
    rollout_steps: int = option(512)
    max_kl: Schedule = option(0.01, "Mean KL divergence that one update may move the policy by.", low=0)
    cg_iterations: int = option(
        10, "Conjugate gradient steps towards the natural gradient.", low=1, high=1000
    )
    cg_damping: float = option(0.1, "Added to the diagonal of the Fisher matrix.", above=0)
    epochs: int = option(4, "The critic's passes over each rollout.", low=1, high=1000)


class TRPO(PolicyGradient):
    """Trust region policy optimisation, for every kind of action: each update has a set KL divergence."""

    Config = TRPOConfig
    config: TRPOConfig

    def __init__(self, spec: Spec, config: TRPOConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.distribution.check_has_kl()
        self.max_kl = Rate(config.max_kl)
        actor = [*self.network.actor_weights(), *self.distribution.parameters()]
        self._actor_weights = [weight for weight in actor if weight.requires_grad]
        self.optimizer = build_adam(config, self.network.critic_weights())

    def optimize(self, rows: RolloutRows, columns: dict[str, Tensor]) -> Metrics:
        needs_python("TRPO's line search runs in PyTorch")
        config = self.config
        targets = {"target": columns.pop("target")}
        seen, columns = rows.without_repeats((rows.at_starts(), columns))
        seen = self.dealer.seen(seen)
        inputs = self.inputs(seen["obs"])
        with torch.no_grad():
            # The one pass in training mode, for an encoder that keeps statistics.
            self.network.encoder(inputs)
        # The line search compares passes, so they must be free of dropout and of bf16's rounding.
        with eval_mode(self), in_fp32(self.spec.device):
            metrics = self._step_policy(inputs, seen["mask"], **columns)
        value_loss = rows.run_epochs(self._step_critic, targets, config.epochs, config.batch_size)
        return metrics | {"value_loss": value_loss}

    def _step_critic(self, minibatch: dict[str, Tree]) -> Tensor:
        loss = functional.mse_loss(self.value(minibatch["obs"]), minibatch["target"])
        self.optimizer.minimize(loss)
        return loss.detach()

    def _step_policy(
        self, inputs: Tree, mask: Tensor | None, advantage: Tensor, sample: Tensor, log_prob: Tensor
    ) -> Metrics:
        distribution = self.distribution
        with torch.no_grad():
            before = tree.clone(distribution.describe(self.policy(inputs, mask)))

        def measure() -> tuple[Tensor, Tensor, Tensor]:
            params = self.policy(inputs, mask)
            entropy = distribution.entropy(params).mean()
            ratio = (distribution.log_prob(params, sample) - log_prob).exp()
            gain = (ratio * advantage).mean() + self.entropy_bonus.value * entropy
            return gain, distribution.kl(before, distribution.describe(params)).mean(), entropy

        gain, kl, entropy = measure()
        gradient = self._gradient(gain)
        kl_gradient = self._gradient(kl, create_graph=True)

        def times_fisher(vector: Tensor) -> Tensor:
            return self._gradient(kl_gradient @ vector) + self.config.cg_damping * vector

        direction = conjugate_gradient(times_fisher, gradient, self.config.cg_iterations)
        length = (2 * self.max_kl.value / (direction @ times_fisher(direction) + 1e-20)).sqrt()
        with torch.no_grad():
            moved_kl, fraction = self._search_line(length * direction, gain, measure)
        return {"kl": moved_kl, "step_share": fraction, "entropy": entropy.detach()}

    def _search_line(
        self, step: Tensor, gain: Tensor, measure: Callable[[], tuple[Tensor, Tensor, Tensor]]
    ) -> tuple[Tensor | float, float]:
        """Take the longest part of `step` that gains and keeps within the limit. Returns its KL and size."""
        weights = self._actor_weights
        origins = [weight.clone() for weight in weights]
        parts = step.split([weight.numel() for weight in weights])
        for attempt in range(BACKTRACKS):
            fraction = BACKTRACK**attempt
            for weight, origin, own in zip(weights, origins, parts, strict=True):
                weight.copy_(origin + fraction * own.view(weight.shape))
            new_gain, kl, _ = measure()
            if new_gain > gain and kl <= self.max_kl.value:
                return kl, fraction
        torch._foreach_copy_(list(weights), origins)
        return 0.0, 0.0

    def _gradient(self, output: Tensor, create_graph: bool = False) -> Tensor:
        gradients = torch.autograd.grad(
            output, self._actor_weights, retain_graph=True, create_graph=create_graph, materialize_grads=True
        )
        return torch.cat([gradient.reshape(-1) for gradient in gradients])


def conjugate_gradient(multiply: Callable[[Tensor], Tensor], target: Tensor, iterations: int) -> Tensor:
    """Solve `multiply(x) = target` for a positive definite matrix that is known only by its products."""
    solution = torch.zeros_like(target)
    residual = direction = target
    size = residual @ residual
    for _ in range(iterations):
        product = multiply(direction)
        length = size / (direction @ product + 1e-30)
        solution = solution + length * direction
        residual = residual - length * product
        size, earlier = residual @ residual, size
        direction = residual + size / (earlier + 1e-30) * direction
    return solution
