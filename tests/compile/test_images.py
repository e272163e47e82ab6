"""The layers of image encoders, and bf16, held to PyTorch."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from reverie.compile.program import Program
from reverie.core.devices import using_threads
from tests.compile.helpers import Cases, check, machine_of, own_width_by_default, with_gradients

rounds = pytest.mark.parametrize("count", [3, pytest.param(60, marks=pytest.mark.long)])
TYPES = [torch.float32, torch.bfloat16]


def small_integers(cases, shape, dtype):
    """Their sums are exact in float32, in whatever order they are added."""
    tensor = cases.tensor(shape, dtype).round_().clamp_(-3, 3)
    if len(shape) == 4 and cases.random() < 0.6:
        tensor = tensor.contiguous(memory_format=torch.channels_last)
    return tensor.requires_grad_()


def check_exactly(layer, *inputs, width=None):
    """Against float64, rounded once. PyTorch's own bf16 convolution is wrong on some narrow images."""
    slopes = torch.randint(-3, 4, [layer(*inputs).numel()]).float()
    program = Program(lambda: with_gradients(layer, *inputs, slopes), width and machine_of(width))
    assert program.left_to_pytorch == []
    output, gradients = program.run()
    expected, expected_gradients = with_gradients(layer, *(each.double() for each in inputs), slopes)
    layouts = [(each.shape, each.stride()) for each in inputs]
    for found, wanted in zip([output, *gradients], [expected, *expected_gradients], strict=True):
        assert torch.equal(found, wanted.to(inputs[0].dtype)), (layer, layouts)


@rounds
@own_width_by_default
@pytest.mark.parametrize("dtype", TYPES)
def test_convolutions_and_their_gradients(dtype, width, count):
    cases = Cases(count)
    for _ in range(count):
        size, stride = ([cases.choice(choices) for _ in range(2)] for choices in ([1, 2, 3, 4], [1, 1, 2, 3]))
        padding = [cases.choice([0, 0, 1, 4]) for _ in range(2)]
        channels, filters = cases.choice([1, 3, 4, 16]), cases.choice([1, 5, 16, 40])
        images = [cases.choice([1, 2, 5]), channels, *(side + cases.choice([0, 1, 4, 14]) for side in size)]
        shapes = [images, [filters, channels, *size], [filters]][: cases.choice([2, 3])]
        layer = partial(functional.conv2d, stride=stride, padding=padding)
        check_exactly(layer, *(small_integers(cases, shape, dtype) for shape in shapes), width=width)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("threads", [pytest.param(1, marks=pytest.mark.long), 2])
def test_a_large_convolution_is_summed_in_parts_and_shared_among_threads(dtype, threads):
    shapes = [[26, 16, 40, 40], [32, 16, 4, 4], [32]]
    with using_threads(threads):
        layer = partial(functional.conv2d, stride=2)
        check_exactly(layer, *(small_integers(Cases(1), shape, dtype) for shape in shapes))


@pytest.mark.parametrize("options", [{"groups": 2}, {"dilation": 2}])
def test_other_convolutions_are_left_to_pytorch(options):
    weight = torch.randn(4, 4 // options.get("groups", 1), 2, 2, requires_grad=True)
    function = partial(with_gradients, partial(functional.conv2d, **options))
    images = torch.randn(2, 4, 5, 5, requires_grad=True)
    program = check(function, images, weight, torch.randn(200), native=False)
    assert program.left_to_pytorch == ["aten.convolution.default", "aten.convolution_backward.default"]


@rounds
@own_width_by_default
@pytest.mark.parametrize("dtype", TYPES)
def test_linear_layers_of_every_form(dtype, width, count):
    cases = Cases(count)
    # The first is multiplied transposed, and the second in parts.
    for rows, depth, columns in [(8, 700, 96), (70, 1100, 5), *(cases.shape(3, 3) for _ in range(count - 2))]:
        shapes = [[rows, depth], [columns, depth], [columns]]
        check_exactly(
            functional.linear, *(small_integers(cases, shape, dtype) for shape in shapes), width=width
        )


@own_width_by_default
def test_rounding_to_bf16_is_pytorchs(width):
    ties = (torch.arange(0x3F80, 0x3FC0, dtype=torch.int32) << 16 | 0x8000).view(torch.float32)
    largest = torch.tensor([torch.finfo(torch.float32).max])
    values = torch.cat([Cases().values([100], torch.float32, special=True), ties, -ties, largest])

    def function(x):
        narrow = x.bfloat16()
        return narrow, (narrow * 0.3 + narrow).relu().float(), narrow > 1, narrow.double(), narrow.amax()

    check(function, values, width=width, rtol=0, atol=0)


def test_what_meets_bf16_is_rounded_to_it_first():
    def function(x, whole):
        return x == 0.1, x > 0.1, x <= 0.3, x >= 257, x == whole, x - whole, x > torch.tensor(0.1), x * 0.1

    check(
        function,
        torch.tensor([0.1, 0.3, 256, 256]).bfloat16(),
        torch.tensor([0, 1, 257, 1001]),
        rtol=0,
        atol=0,
    )


@rounds
@pytest.mark.parametrize("pool", [functional.max_pool2d, functional.avg_pool2d])
def test_pooling_and_its_gradient(pool, count):
    cases = Cases(count)
    for size, stride in [(3, 2), *((cases.randint(1, 4), cases.randint(1, 3)) for _ in range(count - 1))]:
        shape = [2, cases.choice([1, 3, 16]), *(size + cases.choice([0, 1, 6]) for _ in range(2))]
        layer = partial(pool, kernel_size=size, stride=stride, padding=cases.randint(0, size // 2))
        # Whole numbers make many ties.
        images = small_integers(cases, shape, torch.float32)
        check(partial(with_gradients, layer), images, torch.randn(5000), atol=1e-5)
        if pool is functional.max_pool2d:
            check(partial(layer, return_indices=True), cases.tensor(shape, special=True))


@pytest.mark.parametrize(
    "layout", [torch.channels_last, pytest.param(torch.contiguous_format, marks=pytest.mark.long)]
)
@pytest.mark.parametrize("groups", [1, 3])
def test_group_normalisation_and_its_gradients(groups, layout):
    images = torch.randn(2, 6, 5, 4).contiguous(memory_format=layout).requires_grad_()
    affine = [torch.randn(6, requires_grad=True) for _ in range(2)]
    layer = partial(with_gradients, lambda x, *affine: functional.group_norm(x, groups, *affine))
    check(layer, images, *affine, torch.randn(240), atol=1e-5)


@pytest.mark.parametrize("norm", ["group_norm", "layer_norm"])
def test_normalising_bf16_with_weights_of_float32_rounds_once(norm):
    def layer(x, *affine):
        return getattr(functional, norm)(x, 2 if norm == "group_norm" else [6], *affine)

    images = torch.randn(2, 6, 5, 6).bfloat16().requires_grad_()
    affine = [torch.randn(6, requires_grad=True) for _ in range(2)]
    slopes = torch.randn(360).bfloat16()
    output, gradients = Program(lambda: with_gradients(layer, images, *affine, slopes)).run()
    expected, expected_gradients = with_gradients(layer, images.float(), *affine, slopes)
    assert [each.dtype for each in (output, *gradients)] == [torch.bfloat16] * 2 + [torch.float32] * 2
    for found, wanted in zip([output, *gradients], [expected, *expected_gradients], strict=True):
        torch.testing.assert_close(found.float(), wanted, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("threads", [1, 2])
def test_large_maps_and_reductions_are_shared_with_their_ragged_ends(threads):
    def function(x, images):
        return x.mul_(3).tanh(), images.sum((1, 2, 3)), functional.pad(images, (1, 2, 0, 3), value=2.0)

    images = torch.randn(7, 5, 70, 70).contiguous(memory_format=torch.channels_last)
    with using_threads(threads):
        check(function, torch.randn(200_003), images, atol=2e-3)
