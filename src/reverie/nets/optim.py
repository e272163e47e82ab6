"""Scheduled rates, and an optimiser that costs little a call."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from reverie.core.counters import Counters
from reverie.core.devices import without_autocast
from reverie.core.schedules import Schedule
from reverie.nets.layers import TrainingOnly

FUSED_DEVICES = ("cpu", "cuda")


class Rate(nn.Module):
    """A scheduled number, held in a tensor that changes in place. Its agent keeps it up to date."""

    weight_roles: ClassVar = {"setting": ("value",)}

    def __init__(self, schedule: Schedule | float) -> None:
        super().__init__()
        self.schedule = schedule if isinstance(schedule, Schedule) else Schedule.constant(schedule)
        self.value = nn.Buffer(torch.tensor(float(self.schedule.start)))

    def step_schedules(self, counters: Counters) -> None:
        self.value.fill_(self.schedule.as_tensor(counters))


class Adam(TrainingOnly):
    """Adam with gradient clipping and decoupled weight decay, straight on PyTorch's fused kernel.

    `torch.optim.Adam` gives the same numbers, but takes over a second to import its compiler,
    and on a small network spends ten times the kernel's time on each step's bookkeeping.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: Schedule | float,
        *,
        max_grad_norm: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__()
        self.weights = [weight for weight in dict.fromkeys(parameters) if weight.requires_grad]
        self.lr = Rate(lr)
        self.max_grad_norm = max_grad_norm
        self.betas = betas
        self.eps = eps
        self.weight_decay = weight_decay
        self.count = nn.Buffer(torch.zeros(()))
        self._means = [f"mean{index}" for index in range(len(self.weights))]
        self._squares = [f"square{index}" for index in range(len(self.weights))]
        for name, weight in zip(self._means + self._squares, self.weights * 2, strict=True):
            self.register_buffer(name, torch.zeros_like(weight))

    def minimize(self, loss: Tensor) -> None:
        """Take one step down `loss`. Only this optimiser's weights get a gradient."""
        if torch.compiler.is_compiling():
            # The compiler traces neither `grad` nor the fused kernel.
            torch.compiler.disable(self.minimize)(loss)
            return
        # The backward pass must keep the types that the forward pass chose.
        with without_autocast(loss):
            gradients = torch.autograd.grad(loss, self.weights, allow_unused=True, materialize_grads=True)
        with torch.no_grad():
            self._apply_gradients(list(map(_laid_out_like, gradients, self.weights)))

    def _apply_gradients(self, gradients: list[Tensor]) -> None:
        if self.max_grad_norm is not None:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            gradients = list(torch._foreach_div(gradients, (norm / self.max_grad_norm).clamp_(min=1.0)))
        buffers: dict = self._buffers
        count = buffers["count"].add_(1)
        means = [buffers[name] for name in self._means]
        squares = [buffers[name] for name in self._squares]
        if count.device.type not in FUSED_DEVICES:
            self._step_unfused(gradients, means, squares)
            return
        torch._fused_adamw_(
            self.weights,
            gradients,
            means,
            squares,
            [],
            [count] * len(gradients),
            lr=self.lr.value,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=self.weight_decay,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
        )

    def _step_unfused(self, gradients: list[Tensor], means: list[Tensor], squares: list[Tensor]) -> None:
        beta1, beta2 = self.betas
        step_size = self.lr.value / (1 - beta1**self.count)
        for weight, gradient, mean, square in zip(self.weights, gradients, means, squares, strict=True):
            mean.lerp_(gradient, 1 - beta1)
            square.lerp_(gradient.square(), 1 - beta2)
            spread = (square / (1 - beta2**self.count)).sqrt() + self.eps
            weight.mul_(1 - self.lr.value * self.weight_decay).sub_(step_size * mean / spread)


def build_adam(config: Any, parameters: Iterable[Tensor], **options: Any) -> Adam:
    """With an agent's `lr` and `max_grad_norm`."""
    return Adam(parameters, config.lr, max_grad_norm=config.max_grad_norm, **options)


def adapted_rate(rate: Tensor, kl: Any, desired_kl: float) -> Tensor:
    """As rsl_rl does: 1.5 times lower above twice the desired divergence, and higher below half of it."""
    rate = torch.where(kl > 2 * desired_kl, (rate / 1.5).clamp(min=1e-5), rate)
    return torch.where((kl > 0) & (kl < desired_kl / 2), (rate * 1.5).clamp(max=1e-2), rate)


def _laid_out_like(gradient: Tensor, weight: Tensor) -> Tensor:
    """The fused kernel walks raw memory, so a transposed or expanded gradient must be copied first."""
    if gradient.stride() == weight.stride():
        return gradient
    return torch.empty_like(weight).copy_(gradient)
