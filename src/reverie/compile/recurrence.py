"""A loop over time that gradients pass through, and whose recording is as long as one step's.

A recording sees the step once, and so autograd builds its graph once. What that graph saves goes into a row
of a stack in every round. The backward loop runs the same graph on those rows, from the last to the first.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from reverie.compile.control import is_recording, pick, repeat

Step = Callable[..., tuple[Tensor, Tensor]]


def unroll(
    step: Step, state: Tensor, inputs: Sequence[Tensor], weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Call `step(state, *rows)` on each row of the `[T, ...]` inputs. It gives an output and the next state.

    Returns the stacked outputs, and the last state, which passes no gradient. `weights` are all the other
    tensors that the step learns through.
    """
    if is_recording() and len(inputs[0]) > 1:
        return _Unrolled.apply(step, torch.is_grad_enabled(), len(inputs), state, *inputs, *weights)
    outputs = []
    for rows in zip(*(each.unbind() for each in inputs), strict=True):
        output, state = step(state, *rows)
        outputs.append(output)
    return torch.stack(outputs), state.detach()


class _Saved:
    """What the step's graph saves, for every round."""

    def __init__(self, length: int, weights: Sequence[Tensor]) -> None:
        self.length = length
        self.number: Any = None
        """Of the round that is under way."""
        self._weights = {weight.untyped_storage()._cdata for weight in weights}
        self._tensors: dict[Hashable, Tensor] = {}
        self._stacks: dict[Hashable, Tensor] = {}
        self._rows: dict[Hashable, Tensor] = {}

    def pack(self, tensor: Tensor) -> Hashable:
        memory = tensor.untyped_storage()._cdata
        key = (memory, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor._version)
        if key not in self._tensors:
            self._tensors[key] = tensor = tensor.detach()
            if memory not in self._weights:
                self._stacks[key] = self.stack(tensor)
        return key

    def unpack(self, key: Hashable) -> Tensor:
        if key not in self._rows:
            self._rows[key] = pick(self._stacks[key], self.number)
        return self._rows[key]

    def stack(self, row: Tensor) -> Tensor:
        """Making an empty tensor does nothing, so every round writes to the same one."""
        rows = row.new_empty((self.length, *row.shape))
        return rows.index_copy_(0, self.number.view(1), row.detach().unsqueeze(0))

    def turn_back(self) -> None:
        """The backward pass multiplies by the transposes of the weights, so those are laid out once."""
        unchanging = {key: tensor for key, tensor in self._tensors.items() if key not in self._stacks}
        self._rows = {
            key: weight.mT.contiguous().mT if weight.dim() >= 2 else weight
            for key, weight in unchanging.items()
        }


class _Unrolled(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, step: Step, learns: bool, count: int, state: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        inputs, weights = tensors[:count], tensors[count:]
        saved = _Saved(len(inputs[0]), weights)
        learns = learns and any(context.needs_input_grad)
        state = state.clone()
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack)
        for number in repeat(saved.length):
            saved.number = number
            before = state.clone().requires_grad_(learns)
            rows = [pick(each, number).detach().requires_grad_(each.requires_grad) for each in inputs]
            with torch.set_grad_enabled(learns), hooks:
                output, after = step(before, *rows)
            outputs = saved.stack(output)
            state.copy_(after)
        context.graph = (saved, output, after, before, rows, weights)
        context.mark_non_differentiable(state)
        return outputs, state

    @staticmethod
    def backward(context: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        saved, output, after, before, rows, weights = context.graph
        sources = [each for each in (before, *rows, *weights) if each.requires_grad]
        sums = [torch.zeros_like(weight) for weight in weights]
        carried = torch.zeros_like(after)
        saved.turn_back()
        for number in repeat(saved.length):
            saved.number = saved.length - 1 - number
            # Passing the two as `grad_outputs` would import SymPy, which takes a second.
            with torch.enable_grad():
                objective = (output * pick(given[0], saved.number)).sum() + (after * carried.clone()).sum()
            found = torch.autograd.grad(objective, sources, retain_graph=True, allow_unused=True)
            gradients = dict(zip(sources, found, strict=True))
            stacks = [None if gradients.get(row) is None else saved.stack(gradients[row]) for row in rows]
            for total, weight in zip(sums, weights, strict=True):
                if gradients.get(weight) is not None:
                    total += gradients[weight]
            if gradients[before] is not None:
                carried.copy_(gradients[before])
        totals = [
            None if gradients.get(each) is None else total for each, total in zip(weights, sums, strict=True)
        ]
        return None, None, None, carried, *stacks, *totals
