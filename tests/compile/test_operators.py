"""Each operator is held to PyTorch on random shapes, strides, types and special values, at each width."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional

from reverie.compile.decompositions import DECOMPOSITIONS
from reverie.compile.elementwise import FORMULAS
from reverie.compile.lowering import RULES
from reverie.compile.program import Program
from reverie.compile.recorder import Recorder
from tests.compile.helpers import Cases, check, every_width, machine_of, own_width_by_default, with_gradients

aten = torch.ops.aten
FLOATS = [torch.float32, torch.float32, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
NUMBERS = FLOATS + INTEGERS
ALL = [*NUMBERS, torch.bool]
rounds = pytest.mark.parametrize("count", [4, pytest.param(40, marks=pytest.mark.long)])


def named(names, dtypes):
    return {name: (getattr(torch, name), dtypes) for name in names.split()}


def nonzero(x):
    return torch.where(x == 0, 3, x)


MAPS = {
    1: named("exp expm1 log log1p log2 log10 tanh sigmoid sin cos tan asin acos atan erf erfc", NUMBERS)
    | named("asinh acosh atanh sqrt rsqrt reciprocal neg abs sign sgn relu floor ceil trunc round", NUMBERS)
    | named("isnan isinf isfinite logical_not clone nan_to_num zeros_like ones_like", ALL)
    | named("logit", FLOATS)
    | {
        "sinh, cosh": (lambda x: (x.clamp(-80, 80).sinh(), x.clamp(-80, 80).cosh()), FLOATS),
        "bitwise_not": (torch.bitwise_not, [*INTEGERS, torch.bool]),
        "silu": (functional.silu, FLOATS),
        "elu": (lambda x: (functional.elu(x), aten.elu(x, 0.5, 2.0, 3.0)), FLOATS),
        "softplus": (lambda x: (functional.softplus(x), functional.softplus(x, 2, 5)), FLOATS),
        "powers": (lambda x: (x**2, x**3, x.abs() ** 0.5, x.abs() ** 0.3, 0.9 ** x.clamp(-50, 50)), FLOATS),
        "with numbers": (
            lambda x: (x + 2, 2.5 - x, x * 0.1, x / 3, x // 1 if not x.is_floating_point() else x),
            NUMBERS,
        ),
        "compared with numbers": (lambda x: (x > 2, x <= 0.5, x == 1, x % 7), NUMBERS),
        "clamps": (lambda x: (x.clamp(1, 2), x.clamp_min(1), x.clamp_max(1), x.clamp(max=0.5)), NUMBERS),
        "nan_to_num with values": (lambda x: x.nan_to_num(1.0, 2.0, -3.0), FLOATS),
        "casts": (lambda x: [x.to(dtype) for dtype in ALL], [*INTEGERS, torch.bool]),
        "casts of floats": (lambda x: [x.nan_to_num().clamp(0, 99).to(dtype) for dtype in ALL], FLOATS),
        "fills": (
            lambda x: (torch.full_like(x, 3), x.new_full((2, 3), 1), x.new_ones(3), x.new_zeros(())),
            ALL,
        ),
        "in place": (lambda x: x.mul_(3).add_(1).clamp_(max=50), NUMBERS),
        "filled in place": (lambda x: (x.clone().zero_(), x.fill_(1), torch.empty_like(x).copy_(x)), ALL),
    },
    2: named("add mul maximum minimum eq ne lt le gt ge logical_and logical_or logical_xor", ALL)
    | named("sub rsub div", NUMBERS)
    | named("atan2 xlogy", FLOATS)
    | named("bitwise_and bitwise_or bitwise_xor", [*INTEGERS, torch.bool])
    | {
        "alpha": (partial(torch.add, alpha=3), INTEGERS),
        "floor_divide": (lambda x, y: x // nonzero(y), INTEGERS),
        "truncating": (
            lambda x, y: torch.div(x, nonzero(y).abs().clamp(min=1), rounding_mode="trunc"),
            INTEGERS,
        ),
        "remainder": (lambda x, y: x % nonzero(y), INTEGERS),
        "float remainders": (
            lambda x, y: (x.clamp(-99, 99) % y.abs().clamp(1, 9), x.clamp(-9, 9).fmod(2.5)),
            FLOATS,
        ),
        "masked_fill": (lambda x, y: x.masked_fill(y > 0, 2), ALL),
        "threshold_backward": (lambda x, y: aten.threshold_backward(x, y, 0), [torch.float32]),
        "tanh_backward": (lambda x, y: aten.tanh_backward(x, y.tanh() / 2), [torch.float32]),
        "sigmoid_backward": (lambda x, y: aten.sigmoid_backward(x, y.sigmoid() / 2), [torch.float32]),
        "elu_backward": (
            lambda x, y: [
                aten.elu_backward(x.clamp(-9, 9), 0.5, 2, 3, kind, y.nan_to_num().clamp(-9, 9))
                for kind in (True, False)
            ],
            [torch.float32],
        ),
        "silu_backward": (lambda x, y: aten.silu_backward(x.clamp(-9, 9), y), [torch.float32]),
        "softplus_backward": (lambda x, y: aten.softplus_backward(x.clamp(-9, 9), y, 1, 20), [torch.float32]),
    },
    3: {
        "where": (lambda x, y, z: torch.where(x > 0, y, z), ALL),
        "clamp": (torch.clamp, [torch.float32]),
        "addcmul": (lambda x, y, z: torch.addcmul(x, y.clamp(-9, 9), z, value=0.5), [torch.float32]),
        "addcdiv": (lambda x, y, z: torch.addcdiv(x, y, z, value=2), [torch.float32]),
        "lerp": (lambda x, y, z: torch.lerp(x.clamp(-9, 9), y.clamp(-9, 9), z.sigmoid()), [torch.float32]),
    },
}


@rounds
@own_width_by_default
@pytest.mark.parametrize(("arity", "name"), [(arity, name) for arity in MAPS for name in MAPS[arity]])
def test_maps(arity, name, width, count):
    function, dtypes = MAPS[arity][name]
    cases = Cases(name)
    for _ in range(count):
        shape = cases.shape()
        shapes = [shape] + [cases.broadcast(shape) for _ in range(arity - 1)]
        tensors = [cases.tensor(each, cases.choice(dtypes), special=True) for each in shapes]
        check(function, *tensors, width=width, atol=1e-5)


@every_width
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos"])
def test_polynomials_are_accurate_over_the_whole_range(name, width):
    sizes = torch.logspace(-37, 38, 20_000)
    x = torch.cat([sizes, -sizes, torch.linspace(-110, 110, 20_001), torch.linspace(-9000, 9000, 20_001)])
    found = Program(lambda: getattr(torch, name)(x), machine_of(width)).run()
    exact = getattr(torch, name)(x.double()).float()
    # Near a zero of the sine, only the absolute error is small. Denormal results are flushed.
    atol = 1e-9 if name in ("sin", "cos") else 2e-38
    torch.testing.assert_close(found, exact, rtol=5e-7, atol=atol, equal_nan=True)


ALONG_AN_AXIS = {
    "sum": (lambda x, dim: (x.sum(dim), x.sum(dim, True), x.sum(), x.sum([0, -1][: x.dim()])), ALL),
    "prod": (lambda x, dim: x.clamp(-1, 1).prod(dim), NUMBERS),
    "extremes": (lambda x, dim: (x.amax(dim), x.amin(dim, True), x.max(), x.min()), ALL),
    "places": (lambda x, dim: (x.argmax(dim), x.argmin(dim, True)), NUMBERS),
    "any, all": (
        lambda x, dim: (x.any(dim), x.all(dim, True), x.any(), x.all()),
        [torch.bool, torch.float32],
    ),
    "mean": (lambda x, dim: (x.mean(dim), x.mean()), FLOATS),
    "var": (lambda x, dim: (x.var(dim, correction=0), x.std(dim, correction=0, keepdim=True)), FLOATS),
    "norm": (lambda x, dim: torch.linalg.vector_norm(x, dim=dim), FLOATS),
    "cumsum": (lambda x, dim: x.cumsum(dim), ALL),
    "cumprod": (lambda x, dim: (x.clamp(-1, 1) if x.is_floating_point() else x).cumprod(dim), ALL),
    "softmax": (lambda x, dim: (x.softmax(dim), x.log_softmax(dim)), FLOATS),
    "flip": (lambda x, dim: x.flip(dim) + x, ALL),
    "roll": (lambda x, dim: (x.roll(1, dim), x.roll(-3, dim)), ALL),
    "cat": (lambda x, dim: torch.cat([x, x.narrow(dim, 0, 0), x.narrow(dim, 0, 1).float()], dim), ALL),
    "stack": (lambda x, dim: torch.stack([x, x * x], dim), ALL),
    "repeat": (lambda x, dim: (x.repeat(2, *[3] * x.dim()), x.repeat_interleave(2, dim)), ALL),
    "pad": (lambda x, dim: functional.pad(x, (2, 1), value=1), NUMBERS),
}


@rounds
@own_width_by_default
@pytest.mark.parametrize("name", ALONG_AN_AXIS)
def test_operators_along_an_axis(name, width, count):
    function, dtypes = ALONG_AN_AXIS[name]
    cases = Cases(name)
    for number in range(2 * count):
        shape = cases.shape(least=1)
        x = cases.tensor(shape, cases.choice(dtypes), special=number % 2)
        if x.is_floating_point():
            # Whether huge terms cancel, or their squares overflow, depends on the order of a sum.
            x[x.isfinite() & (x.abs() > 1e3)] = 7
        check(
            partial(function, dim=cases.randrange(-len(shape), len(shape))),
            x,
            width=width,
            rtol=1e-4,
            atol=2e-3,
        )


@rounds
@own_width_by_default
def test_matrix_products(width, count):
    cases = Cases(0)
    for _ in range(12 * count):
        groups, rows, columns = (
            cases.choice([1, 2]),
            cases.choice([1, 3, 7, 25, 64]),
            cases.choice([1, 2, 3, 8, 21, 64, 70]),
        )
        depth = cases.choice([1, 3, 6, 64, 67, 600])
        left, right = cases.tensor([groups, rows, depth]), cases.tensor([groups, depth, columns])
        bias = cases.tensor(cases.broadcast([groups, rows, columns]))
        function = cases.choice(
            [
                lambda a, b, c: torch.baddbmm(c, a, b).relu_(),
                lambda a, b, c: torch.where(c > 0, a @ b, 0.0),
                lambda a, b, c: (a[0] @ b[0], a[0] @ b[0, :, 0], a[0, 0] @ b[0, :, 0]),
                lambda a, b, c: functional.linear(a[0], b[0].T, b[0, 0]),
            ]
        )
        check(function, left, right, bias, width=width, atol=2e-5 * depth)


@every_width
def test_a_product_passes_nan_on_to_its_own_row_and_column_only(width):
    left, right = torch.randn(30, 9), torch.randn(9, 21)
    left[3, 2], right[4, 0] = math.nan, math.inf
    check(torch.mm, left, right, width=width, atol=1e-5)


INDEXED = {
    "index_select": lambda x, dim, index: x.index_select(dim, index.flatten()),
    "gather": lambda x, dim, index: x.gather(dim, index),
    "take": lambda x, dim, index: x.contiguous().take(index - 1),
    "index": lambda x, dim, index: x[(slice(None),) * dim + (index - 1,)],
    "two indices": lambda x, dim, index: x.movedim(dim, 0)[:, None][index, index * 0],
    "scatter": lambda x, dim, index: (
        x.scatter(dim, index, 1),
        x.scatter(dim, index, x.gather(dim, index) * 2),
    ),
    "scatter_add": lambda x, dim, index: x.scatter_add(dim, index, index.to(x.dtype)),
    "index_add": lambda x, dim, index: x.index_add(
        dim, index.flatten(), torch.ones_like(x.index_select(dim, index.flatten()))
    ),
    "scatter_reduce": lambda x, dim, index: x.scatter_reduce(
        dim, index, index.flip(dim).to(x.dtype), "amax", include_self=False
    ),
    "index_copy": lambda x, dim, index: x.index_copy(
        dim, index.flatten(), x.index_select(dim, index.flatten()) + 1
    ),
}


@rounds
@own_width_by_default
@pytest.mark.parametrize("name", INDEXED)
def test_gathers_and_scatters(name, width, count):
    cases = Cases(name)
    for _ in range(2 * count):
        shape = cases.shape(least=1)
        dim = cases.randrange(len(shape))
        index_shape = [
            cases.randint(1, 9 if axis == dim else min(extent, 9)) for axis, extent in enumerate(shape)
        ]
        x = cases.tensor(shape, cases.choice(NUMBERS), special=True)
        check(partial(_indexed, INDEXED[name], dim), x, torch.randint(shape[dim], index_shape), width=width)


def _indexed(function, dim, x, index):
    return function(x, dim, index)


@pytest.mark.parametrize("bad", [5, -6, 2**62, -(2**63)])
@pytest.mark.parametrize("name", INDEXED)
def test_a_bad_index_raises(name, bad):
    x, index = torch.zeros(5), torch.ones(11, dtype=torch.int64)
    program = Program(lambda: INDEXED[name](x, 0, index))
    program.run()
    index[9] = bad + 1 if bad == 5 else bad
    with pytest.raises(IndexError, match="out of range"):
        program.run()


def test_a_scatter_with_a_bad_index_writes_nowhere_else():
    memory, index = torch.zeros(9), torch.tensor([4])
    with pytest.raises(IndexError, match="out of range"):
        Program(lambda: memory[:4].index_copy_(0, index, torch.ones(1))).run()
    assert not memory.any()


def test_an_index_that_was_nan_raises():
    x, place = torch.zeros(5), torch.full((9,), math.nan)
    with pytest.raises(IndexError, match="out of range"):
        Program(lambda: x.gather(0, place.long())).run()


@pytest.mark.parametrize("divide", [torch.remainder, torch.floor_divide])
def test_an_integer_division_by_zero_raises(divide):
    x, y = torch.tensor([7, -(2**63)]), torch.tensor([0, -1])
    program = Program(lambda: divide(x, y))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        program.run()
    y[0] = 2
    assert program.run().tolist() == ([1, 0] if divide is torch.remainder else [3, -(2**63)])


@every_width
@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("length", [1, 2, 7, 64])
def test_searchsorted(length, right, width):
    entries = torch.randint(20, (length,)).sort().values
    check(partial(torch.searchsorted, right=right), entries, torch.arange(-1, 22), width=width)


DRAWS = {
    "rand": lambda n: (
        torch.rand(n),
        torch.rand(n, 2, dtype=torch.float64),
        torch.rand_like(torch.ones(2, n).T),
    ),
    "uniform": lambda n: torch.empty(n).uniform_(-2, 3),
    "randn": lambda n: (
        torch.randn(n),
        torch.randn_like(torch.ones(3, n).T),
        torch.empty(n, 3).normal_(1, 2),
    ),
    "randint": lambda n: (
        torch.randint(7, (n,)),
        torch.randint(-5, 2**40, (n,)),
        torch.randint(2**62, (n, 2)),
    ),
    "randperm": torch.randperm,
    "arange": lambda n: (
        torch.arange(n),
        torch.arange(n, -3, -2),
        torch.arange(0.5, n),
        torch.ones(n) + torch.zeros(n),
    ),
}


@own_width_by_default
@pytest.mark.parametrize("n", [1, 3, 16, 37, 700])
@pytest.mark.parametrize("name", DRAWS)
def test_compiled_code_draws_what_pytorch_would(name, n, width):
    check(partial(DRAWS[name], n), width=width, runs=3, atol=1e-5)


def test_a_generator_of_ones_own_is_drawn_from_and_kept_up_to_date():
    ours, theirs = torch.Generator().manual_seed(3), torch.Generator().manual_seed(3)
    program = Program(lambda: torch.rand(5, generator=ours) + torch.rand(5, generator=ours))
    for _ in range(3):
        assert torch.equal(program.run(), torch.rand(5, generator=theirs) + torch.rand(5, generator=theirs))
        assert torch.equal(torch.rand(2, generator=ours), torch.rand(2, generator=theirs))


LOSSES = {
    "layer_norm": lambda x, y: functional.layer_norm(x, x.shape[-1:], y[0], y[1]) * y,
    "plain layer_norm": lambda x, y: functional.layer_norm(x, x.shape) * y,
    "softmax": lambda x, y: x.softmax(1) * y + x.log_softmax(0) * y,
    "mse_loss": lambda x, y: functional.mse_loss(x, y) + functional.mse_loss(x, y, reduction="none"),
    "logistic": lambda x, y: functional.binary_cross_entropy_with_logits(x, y.detach().sigmoid()) + y,
    "slices": lambda x, y: x[1:, ::2].sum() * y[0],
    "gather": lambda x, y: x.gather(1, y.argmax(1, keepdim=True)) * y.amin(0),
}


@own_width_by_default
@pytest.mark.parametrize("name", LOSSES)
def test_gradients(name, width):
    def gradients(x, y):
        return torch.autograd.grad(LOSSES[name](x, y).square().mean(), [x, y])

    cases = Cases(name)
    for shape in ([2, 3], [17, 37]):
        x, y = (cases.tensor(shape).requires_grad_() for _ in range(2))
        check(gradients, x, y, width=width, rtol=1e-3, atol=1e-4)


@every_width
@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_the_optimisers_operators(decay, width):
    def step(weight, gradient, mean, square, count, lr, slow):
        (norm,) = torch._foreach_norm([gradient])
        clipped = torch._foreach_div([gradient], norm.clamp(min=1))
        options = {
            "beta1": 0.9,
            "beta2": 0.99,
            "weight_decay": decay,
            "eps": 1e-5,
            "amsgrad": False,
            "maximize": False,
        }
        torch._fused_adamw_([weight], clipped, [mean], [square], [], [count.add_(1)], lr=lr, **options)
        torch._foreach_lerp_([slow], [weight], 0.1)

    weight, gradient, slow = torch.randn(3, 5, 9)
    zeros = torch.zeros(5, 9)
    check(
        step, weight, gradient, zeros, zeros, torch.zeros(()), torch.tensor(0.01), slow, width=width, runs=4
    )


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3)])
def test_empty_tensors(shape):
    x = torch.zeros(shape)
    check(
        lambda x: (x + 1, x.sum(), x.sum(0), torch.cat([x, x]), x.T @ x if x.dim() == 2 else x),
        x,
        native=False,
    )


def test_operators_without_a_rule_run_in_pytorch_between_native_stretches():
    def mixed(x, running):
        ordered, places = (x * 2).sort(1)
        normal = functional.batch_norm(ordered + 1, running[0], running[1], training=True)
        noisy = functional.dropout(normal, 0.5) + torch.rand(6)
        return noisy.bfloat16().exp().float(), places + 1, x.index_add_(0, places[0, :1] % 4, x[:1].exp())

    program = check(mixed, torch.randn(4, 6), torch.ones(2, 6), native=False, runs=2, rtol=1e-2)
    assert {"aten.sort.default", "aten.index_add_.default"} <= set(program.left_to_pytorch)


def test_every_rule_is_tested_here(monkeypatch):
    """Only the operators are noted, and nothing is compiled."""
    met = set()
    dispatch = Recorder._dispatch

    def noting(self, operator, args, kwargs):
        met.update(
            [
                operator.__name__,
                operator.overloadpacket.__name__,
                operator.overloadpacket.__name__.rstrip("_"),
            ]
        )
        return dispatch(self, operator, args, kwargs)

    def record(function, *tensors, **options):
        Recorder().record(lambda: function(*tensors))

    monkeypatch.setattr(Recorder, "_dispatch", noting)
    monkeypatch.setitem(globals(), "check", record)
    for arity, maps in MAPS.items():
        for name in maps:
            test_maps(arity, name, None, 1)
    for test, names in [(test_operators_along_an_axis, ALONG_AN_AXIS), (test_gathers_and_scatters, INDEXED)]:
        for name in names:
            test(name, None, 2)
    for name in DRAWS:
        test_compiled_code_draws_what_pytorch_would(name, 3, None)
    for name in LOSSES:
        test_gradients(name, None)
    test_matrix_products(None, 2)
    test_searchsorted(2, False, None)
    test_the_optimisers_operators(0.0, None)
    images, filters = (torch.ones(2, 2, 2, 2, requires_grad=True) for _ in range(2))
    # test_images.py holds these to PyTorch.
    record(partial(with_gradients, functional.conv2d), images, filters, torch.ones(16))
    for layer in (functional.max_pool2d, functional.avg_pool2d, functional.group_norm):
        record(partial(with_gradients, lambda x, layer=layer: layer(x, 2)), images, torch.ones(16))
    # They share their rules with operators that are tested.
    synonyms = {"fill", "full", "empty_strided", "new_empty", "new_empty_strided"}
    assert {*FORMULAS, *RULES, *DECOMPOSITIONS} - met <= synonyms
