"""Operators that are written in simpler ones. The recorder calls these in their place."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reverie.compile.expressions import computed_in

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
"""One may return NotImplemented, and PyTorch then runs the operator itself."""
MEAN, SUM = 1, 2
"""ATen's numbers for a loss's reduction."""


def decomposes(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        DECOMPOSITIONS.update(dict.fromkeys(names, function))
        return function

    return register


def in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """For bf16 tensors, so that only the result is rounded."""

    def is_narrow(value: Any) -> bool:
        return isinstance(value, Tensor) and value.dtype == torch.bfloat16

    def widened(*args: Any, **kwargs: Any) -> Any:
        if not any(map(is_narrow, args)) or kwargs.get("dtype") is not None:
            return function(*args, **kwargs)
        result = function(*(each.float() if is_narrow(each) else each for each in args), **kwargs)
        return result if result is NotImplemented else result.bfloat16()

    return widened


@decomposes("mean.default", "mean.dim")
@in_float32
def mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = x.sum(dim, keepdim, dtype=dtype)
    return total.div_(x.numel() // max(total.numel(), 1))


@decomposes("var.correction")
@in_float32
def var(x: Tensor, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    squares = (x - x.mean(dim, True)).square().sum(dim, keepdim)
    count = x.numel() // max(squares.numel(), 1)
    return squares.div_(max(count - (1 if correction is None else correction), 0))


@decomposes("std.correction")
@in_float32
def std(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return var(x, *args, **kwargs).sqrt()


@decomposes("linalg_vector_norm.default")
@in_float32
def vector_norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return x.square().sum(dim, keepdim).sqrt() if ord == 2 and dtype is None else NotImplemented


@decomposes("max.default")
def overall_max(x: Tensor) -> Tensor:
    return x.amax()


@decomposes("min.default")
def overall_min(x: Tensor) -> Tensor:
    return x.amin()


def _first_place(x: Tensor, extreme: Callable[..., Tensor], dim: int | None, keepdim: bool) -> Any:
    if dim is None or not x.dim():
        return NotImplemented
    places = torch.arange(x.shape[dim]).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))
    is_extreme = (x == extreme(x, dim, True)) | x.isnan()
    return torch.where(is_extreme, places, x.shape[dim] - 1).amin(dim, keepdim)


@decomposes("argmax.default")
def argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return _first_place(x, torch.amax, dim, keepdim)


@decomposes("argmin.default")
def argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return _first_place(x, torch.amin, dim, keepdim)


@decomposes("dot.default", "mv.default")
@in_float32
def dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1, dtype=x.dtype)


@decomposes("_softmax.default")
@in_float32
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    weights = (x - x.amax(dim, True)).exp()
    return (weights / weights.sum(dim, True)).contiguous()


@decomposes("_log_softmax.default")
@in_float32
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = x - x.amax(dim, True)
    return (shifted - shifted.exp().sum(dim, True).log()).contiguous()


@decomposes("_softmax_backward_data.default")
@in_float32
def softmax_backward(gradient: Tensor, output: Tensor, dim: int, input_dtype: Any) -> Tensor:
    return (output * (gradient - (gradient * output).sum(dim, True))).contiguous()


@decomposes("_log_softmax_backward_data.default")
@in_float32
def log_softmax_backward(gradient: Tensor, output: Tensor, dim: int, input_dtype: Any) -> Tensor:
    return (gradient - output.exp() * gradient.sum(dim, True)).contiguous()


@decomposes("native_layer_norm.default")
def layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    axes = list(range(-len(shape), 0))
    dtype = x.dtype
    x = x.to(computed_in(dtype))
    center = x.mean(axes, True)
    scale = ((x - center).square().mean(axes, True) + eps).rsqrt()
    # Subtracting again costs less than storing the difference.
    output = (x - center) * scale
    output = output if weight is None else output * weight
    return (output if bias is None else output + bias).to(dtype).contiguous(), center, scale


@decomposes("native_layer_norm_backward.default")
def layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    center: Tensor,
    scale: Tensor,
    weight: Any,
    bias: Any,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    axes = list(range(-len(shape), 0))
    gradient = gradient.to(center.dtype)
    normal = (x - center) * scale
    inner = gradient if weight is None else gradient * weight
    along = (inner * normal).mean(axes, True)
    of_input = (inner - inner.mean(axes, True) - normal * along) * scale
    return (
        of_input.to(x.dtype).contiguous() if wanted[0] else None,
        (gradient * normal).reshape(-1, *shape).sum(0).to(weight.dtype) if wanted[1] else None,
        gradient.reshape(-1, *shape).sum(0).to(bias.dtype) if wanted[2] else None,
    )


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == MEAN else losses.sum() if reduction == SUM else losses


@decomposes("mse_loss.default")
def mse_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return _reduced((x - target).square(), reduction)


@decomposes("mse_loss_backward.default")
def mse_loss_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return (x - target) * (2 / x.numel() if reduction == MEAN else 2) * gradient


@decomposes("binary_cross_entropy_with_logits.default")
def logistic_loss(
    x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = MEAN
) -> Any:
    if weight is not None or pos_weight is not None:
        return NotImplemented
    return _reduced((1 - target) * x - x.clamp(max=0) + (-x.abs()).exp().log1p(), reduction)


@decomposes("stack.default")
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@decomposes("roll.default")
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if len(dims) != 1 or not x.numel():
        return NotImplemented
    length = x.shape[dims[0]]
    moved = shifts[0] % length
    return torch.cat(x.split([length - moved, moved], dims[0])[::-1], dims[0])


@decomposes("repeat.default")
def repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    shape = [1] * (len(counts) - x.dim()) + list(x.shape)
    pairs = list(zip(counts, shape, strict=True))
    spread = x.reshape([side for extent in shape for side in (1, extent)])
    copies = spread.expand([side for pair in pairs for side in pair])
    return copies.clone(memory_format=torch.contiguous_format).view([math.prod(pair) for pair in pairs])


@decomposes("constant_pad_nd.default")
def pad(x: Tensor, widths: Sequence[int], value: float = 0) -> Any:
    if min(widths, default=-1) < 0:
        return NotImplemented
    if len(widths) > 2:
        return _pad_image(x, widths, value)
    before, after = (x.new_full((*x.shape[:-1], width), value) for width in widths)
    return torch.cat([before, x, after], -1)


def _pad_image(x: Tensor, widths: Sequence[int], value: float) -> Any:
    if len(widths) != 4 or x.dim() != 4:
        return NotImplemented
    left, right, top, bottom = widths
    whole = filled_images(x, (top + x.shape[2] + bottom, left + x.shape[3] + right), value)
    whole.narrow(2, top, x.shape[2]).narrow(3, left, x.shape[3]).copy_(x)
    return whole


def filled_images(like: Tensor, sides: Sequence[int], value: float) -> Tensor:
    """With other sides, and the same layout."""
    is_channels_last = like.stride(1) == 1 and not like.is_contiguous()
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    return torch.empty(*like.shape[:2], *sides, dtype=like.dtype, memory_format=layout).fill_(value)


@decomposes("slice_backward.default")
def slice_backward(gradient: Tensor, shape: Sequence[int], *where: int) -> Tensor:
    whole = gradient.new_zeros(shape)
    torch.ops.aten.slice(whole, *where).copy_(gradient)
    return whole


@decomposes("select_backward.default")
def select_backward(gradient: Tensor, shape: Sequence[int], dim: int, index: int) -> Tensor:
    whole = gradient.new_zeros(shape)
    whole.select(dim, index).copy_(gradient)
    return whole


@decomposes("index_add.default")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Any:
    if alpha != 1 or not x.dim():
        return NotImplemented
    along = [-1 if axis == dim % x.dim() else 1 for axis in range(x.dim())]
    return x.scatter_add(dim, index.long().view(along).expand_as(source), source)


def _on_a_copy(name: str) -> Callable[..., Tensor]:
    return lambda x, *args, **kwargs: getattr(x.clone(), f"{name}_")(*args, **kwargs)


for _name in (
    "scatter.src",
    "scatter.value",
    "scatter_add.default",
    "scatter_reduce.two",
    "index_copy.default",
):
    DECOMPOSITIONS[_name] = _on_a_copy(_name.partition(".")[0])


@decomposes("_foreach_norm.Scalar")
def each_norm(tensors: Sequence[Tensor], ord: float = 2, dtype: Any = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, ord, dtype=dtype) for tensor in tensors]


@decomposes("_foreach_div.Tensor")
def each_quotient(tensors: Sequence[Tensor], divisor: Tensor) -> list[Tensor]:
    factor = divisor.reciprocal()
    return [tensor * factor for tensor in tensors]


@decomposes("_foreach_lerp_.Scalar")
def each_lerp(tensors: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    for tensor, end in zip(tensors, ends, strict=True):
        tensor.lerp_(end, weight)
