"""Holding compiled functions to PyTorch, on random tensors."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.utils._pytree import tree_leaves

from reverie.compile.machine import Machine, host
from reverie.compile.program import Program
from tests.quick import long_except

NARROWER = {8: ("haswell", 12), 4: ("x86-64", 12)}
SPECIAL = [float("nan"), float("inf"), -float("inf"), 0.0, -0.0, 1.0, -1.0, 1e30, -1e30, 1e-30, 88.0, -100.0]
EXTENTS = [1, 1, 2, 3, 5, 8, 17, 37]


def runnable_widths():
    processor = host().processor
    narrower = [width for width in NARROWER if width < processor.width and processor.triple.startswith("x86")]
    return [processor.width, *narrower]


@cache
def machine_of(width):
    if width == host().processor.width:
        return host()
    name, accumulators = NARROWER[width]
    return Machine(replace(host().processor, name=name, features="", width=width, accumulators=accumulators))


every_width = pytest.mark.parametrize("width", runnable_widths())
own_width_by_default = pytest.mark.parametrize(
    "width", long_except([host().processor.width], runnable_widths())
)


class Cases(random.Random):
    def shape(self, least=0, most=3):
        return [self.choice(EXTENTS) for _ in range(self.randint(least, most))]

    def broadcast(self, shape):
        return [self.choice([extent, extent, 1]) for extent in shape[self.randint(0, len(shape)) // 2 :]]

    def tensor(self, shape, dtype=torch.float32, special=False):
        """Dense, or with its axes in another order and gaps between its elements."""
        order = self.sample(range(len(shape)), len(shape)) if self.random() < 0.4 else range(len(shape))
        step = self.choice([1, 1, 2])
        stored = [shape[axis] * step + step - 1 for axis in order]
        values = self.values(stored, dtype, special)[tuple(slice(step - 1, None, step) for _ in shape)]
        return values.permute([list(order).index(axis) for axis in range(len(shape))])

    def values(self, shape, dtype, special):
        if dtype == torch.bool:
            return torch.rand(shape) < 0.5
        if dtype.is_floating_point:
            usual, rare = 3 * torch.randn(shape, dtype=dtype), torch.tensor(SPECIAL, dtype=dtype)
        else:
            limits = torch.iinfo(dtype)
            usual = torch.randint(max(limits.min, -20), 20, shape, dtype=dtype)
            rare = torch.tensor([limits.min, limits.max, 0, 1], dtype=dtype)
        return torch.where(torch.rand(shape) < 0.2 * special, rare[torch.randint(len(rare), shape)], usual)


def with_gradients(layer, *tensors):
    """The last tensor's first values are the output's gradient."""
    *inputs, slopes = tensors
    output = layer(*inputs)
    gradient = slopes[: output.numel()].view(output.shape).to(output.dtype)
    return output.detach(), torch.autograd.grad(output, inputs, gradient)


def copy_of(tensor):
    """With the same strides."""
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().clone())
    alike = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return alike.requires_grad_(tensor.requires_grad)


def check(function, *tensors, width=None, native=True, rtol=2e-5, atol=1e-6, runs=1):
    """The results, what is left in the arguments, and the generator's state all equal PyTorch's."""
    ours, theirs = [copy_of(each) for each in tensors], [copy_of(each) for each in tensors]
    start = torch.get_rng_state()
    program = Program(lambda: function(*ours), None if width is None else machine_of(width))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(torch.get_rng_state(), start)
    assert not native or program.left_to_pytorch == []
    for _ in range(runs):
        start = torch.get_rng_state()
        expected = function(*theirs)
        end = torch.get_rng_state()
        torch.set_rng_state(start)
        found = program.run()
        assert torch.equal(torch.get_rng_state(), end)
        layouts = [(each.dtype, each.shape, each.stride()) for each in tensors]
        for got, wanted in zip(tree_leaves((found, ours)), tree_leaves((expected, theirs)), strict=True):
            is_float = torch.is_tensor(wanted) and wanted.is_floating_point()
            tolerance = {"rtol": rtol * is_float, "atol": atol * is_float}
            torch.testing.assert_close(
                got, wanted, **tolerance, equal_nan=True, msg=lambda text, at=layouts: f"{text}\n{at}"
            )
    return program
