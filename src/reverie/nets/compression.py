"""A network's output as `asinh(value / knee)`, so that large values do not drown the errors of small ones."""

import torch
from torch import Tensor

# Beyond this an output stands for a value that float32 could not square.
LARGEST_OUTPUT = 20.0


def expanded(outputs: Tensor, knee: float) -> Tensor:
    return knee * outputs.clamp(-LARGEST_OUTPUT, LARGEST_OUTPUT).sinh()


def relative_errors(outputs: Tensor, targets: Tensor, knee: float) -> Tensor:
    """The values' errors over their own size, with the gradient of `outputs`.

    Their squares are least where a value is the mean of its targets. Compressing the targets as well
    (Pohlen et al. 2018), or clipping the errors, would misjudge every gamble.
    """
    with torch.no_grad():
        values = expanded(outputs, knee)
        errors = (values - targets) / (values.square() + knee**2).sqrt()
    return errors + (outputs - outputs.detach())
