"""ATen's elementwise operators as expressions. The parameters have the names of ATen's own."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from reverie.compile.expressions import COMPARISONS, Expr, argument, checked, maximum, minimum, select
from reverie.compile.functions import LIBM

ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}
# These parameters stay Python values, since they choose the formula.
STATIC = (
    "rounding_mode",
    "decimals",
    "approximate",
    "nan",
    "posinf",
    "neginf",
    "eps",
    "non_blocking",
    "is_result",
)
# These operands keep their own type.
CONDITIONS = ("condition", "mask")


class Unsupported(Exception):
    """PyTorch is to run this operation."""


def _is(value: Expr | float, number: float) -> bool:
    if isinstance(value, Expr):
        return value.op in ("const", "scalar") and value.detail == number
    return value == number


def _scaled(value: Expr, factor: Any) -> Expr:
    return value if _is(factor, 1) else value * factor


def _truncating(op: str, self: Expr, other: Expr) -> Expr:
    """Integer division, or its remainder. Dividing the lowest integer by -1 would trap."""
    if other.op == "const" and other.detail > 0:
        return self.apply(op, other)
    other = checked(other, other.eq(0), "division")
    if not self.dtype.is_signed:
        return self.apply(op, other)
    usual = self.apply(op, select(other.eq(-1), 1, other))
    return select(other.eq(-1), -self, usual) if op == "div" else usual


def fmod(self: Expr, other: Expr) -> Expr:
    return self.apply("fmod", other) if self.dtype.is_floating_point else _truncating("rem", self, other)


def _crosses_zero(rest: Expr, other: Expr) -> Expr:
    return rest.ne(0) & (rest < 0).ne(other < 0)


def remainder(self: Expr, other: Expr) -> Expr:
    rest = fmod(self, other)
    return select(_crosses_zero(rest, other), rest + other, rest)


def div(self: Expr, other: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is None:
        return self / other
    if self.dtype.is_floating_point:
        raise Unsupported
    quotient = _truncating("div", self, other)
    if rounding_mode == "trunc":
        return quotient
    return select(_crosses_zero(self - quotient * other, other), quotient - 1, quotient)


def power(self: Expr, exponent: Expr) -> Expr:
    for whole in (1, 2, 3, 4):
        if _is(exponent, whole):
            return reduce(Expr.__mul__, [self] * whole)
    if not self.dtype.is_floating_point:
        raise Unsupported
    return self.apply("sqrt") if _is(exponent, 0.5) else self.apply("pow", exponent)


def clamp(self: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    raised = self if min is None else maximum(self, min)
    return raised if max is None else minimum(raised, max)


def lerp(self: Expr, end: Expr, weight: Expr) -> Expr:
    """From the nearer end, so that both ends are exact."""
    is_near = abs(weight) < 0.5
    return select(is_near, weight, weight - 1).apply("fmuladd", end - self, select(is_near, self, end))


def softplus(self: Expr, beta: Any = 1, threshold: Any = 20) -> Expr:
    scaled = _scaled(self, beta)
    soft = scaled.apply("exp").apply("log1p")
    return select(scaled > threshold, self, soft if _is(beta, 1) else soft / beta)


def softplus_backward(grad_output: Expr, self: Expr, beta: Expr, threshold: Expr) -> Expr:
    scaled = _scaled(self, beta)
    return select(scaled > threshold, grad_output, grad_output * scaled.apply("sigmoid"))


def silu_backward(grad_output: Expr, self: Expr) -> Expr:
    gate = self.apply("sigmoid")
    return grad_output * gate * (1 + self * (1 - gate))


def elu(self: Expr, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Expr:
    below = _scaled(_scaled(self, input_scale).apply("expm1"), alpha)
    return _scaled(select(self > 0, self, below), scale)


def elu_backward(
    grad_output: Expr, alpha: Expr, scale: Expr, input_scale: Expr, is_result: bool, self_or_result: Expr
) -> Expr:
    floor = alpha * scale
    below = self_or_result + floor if is_result else floor * (self_or_result * input_scale).apply("exp")
    return grad_output * select(self_or_result <= 0, input_scale * below, scale)


def nan_to_num(self: Expr, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Expr:
    if not self.dtype.is_floating_point:
        return self
    limits = torch.finfo(self.dtype)
    value = select(self.eq(math.inf), limits.max if posinf is None else posinf, self)
    value = select(self.eq(-math.inf), limits.min if neginf is None else neginf, value)
    return select(self.ne(self), argument(nan or 0, self.dtype), value)


def logit(self: Expr, eps: float | None = None) -> Expr:
    inside = self if eps is None else minimum(maximum(self, eps), 1 - eps)
    return (inside / (1 - inside)).apply("log")


def xlogy(self: Expr, other: Expr) -> Expr:
    return select(self.eq(0) & other.eq(other), 0.0, self * other.apply("log"))


def _rounding(op: str) -> Callable[..., Expr]:
    def rounded(self: Expr, decimals: int = 0) -> Expr:
        if decimals:
            raise Unsupported
        return self.apply(op) if self.dtype.is_floating_point else self

    return rounded


def _operation(op: str) -> Callable[..., Expr]:
    return lambda self, other=None: self.apply(op) if other is None else self.apply(op, other)


def _logical(op: str) -> Callable[..., Expr]:
    return lambda self, other: self.ne(0).apply(op, other.ne(0))


FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: _operation(name) for name in (*LIBM, *COMPARISONS, "mul", "sqrt")},
    **{name: _rounding(op) for name, op in ROUNDINGS.items()},
    **{f"bitwise_{op}": _operation(op) for op in ("and", "or", "xor")},
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor")},
    "add": lambda self, other, alpha=1: self + _scaled(other, alpha),
    "sub": lambda self, other, alpha=1: self - _scaled(other, alpha),
    "rsub": lambda self, other, alpha=1: other - _scaled(self, alpha),
    "addcmul": lambda self, tensor1, tensor2, value=1: self + _scaled(tensor1, value) * tensor2,
    "addcdiv": lambda self, tensor1, tensor2, value=1: self + _scaled(tensor1, value) / tensor2,
    "div": div,
    "floor_divide": lambda self, other: div(self, other, "floor"),
    "remainder": remainder,
    "fmod": fmod,
    "pow": power,
    "neg": lambda self: -self,
    "abs": lambda self: abs(self),
    "sign": lambda self: (self > 0).to(self.dtype) - (self < 0).to(self.dtype),
    "sgn": lambda self: (self > 0).to(self.dtype) - (self < 0).to(self.dtype),
    "reciprocal": lambda self: 1 / self,
    "rsqrt": lambda self: 1 / self.apply("sqrt"),
    "maximum": lambda self, other: maximum(self, other),
    "minimum": lambda self, other: minimum(self, other),
    "clamp": clamp,
    "clamp_min": clamp,
    "clamp_max": lambda self, max: minimum(self, max),
    "lerp": lerp,
    "where": lambda condition, self, other: select(condition, self, other),
    "masked_fill": lambda self, mask, value: select(mask, value, self),
    "bitwise_not": lambda self: ~self,
    "logical_not": lambda self: self.eq(0),
    "isnan": lambda self: self.ne(self),
    "isinf": lambda self: abs(self).eq(math.inf) if self.dtype.is_floating_point else self.ne(self),
    "nan_to_num": nan_to_num,
    "logit": logit,
    "xlogy": xlogy,
    "relu": lambda self: maximum(self, 0),
    "silu": lambda self: self * self.apply("sigmoid"),
    "softplus": softplus,
    "elu": elu,
    "elu_backward": elu_backward,
    "threshold_backward": lambda grad_output, self, threshold: select(self <= threshold, 0.0, grad_output),
    "tanh_backward": lambda grad_output, output: grad_output * (1 - output * output),
    "sigmoid_backward": lambda grad_output, output: grad_output * (1 - output) * output,
    "silu_backward": silu_backward,
    "softplus_backward": softplus_backward,
}
